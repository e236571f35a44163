"""The candidates and files that a record names, for the commands that only read a run."""

import hashlib
from pathlib import Path, PurePosixPath

from gears_engine.core.errors import InputError
from gears_engine.core.scoring import STEERING
from gears_engine.runs.layout import Record

_SCORES_LOOK_AHEADS = {"dlbs"}
"""Before their last round, these methods score rough guesses at videos that are not finished."""


class DamagedFileError(InputError):
    """One of an item's files cannot be used. The other items may be sound."""


def finished_candidates(record: Record) -> list[Record]:
    """Those that are whole videos and were scored on the full decoder, so that their scores can be compared.

    The winner's `video` is filled in, since that is always kept.
    """
    candidates = [each for each in record["candidates"] if each["scores"] and not each.get("is_preview")]
    if record["method"] in _SCORES_LOOK_AHEADS:
        candidates = [each for each in candidates if each["route"] == "final" or each["id"] == record["winner"]]
    return [
        {**each, "video": each.get("video") or record["video"]} if each["id"] == record["winner"] else each
        for each in candidates
    ]


def flat_scores(scores: Record) -> dict[str, float | None]:
    """The four that steer, and then the named ones."""
    return {name: scores[name] for name in STEERING} | scores.get("named", {})


def intact_content(folder: Path, record: Record, path: str) -> bytes:
    """One of the record's files, or `DamagedFileError` if it is not as the run wrote it."""
    relative = PurePosixPath(path)
    if relative.is_absolute() or ".." in relative.parts:  # A folder may come from someone else.
        raise DamagedFileError(f"{path!r} lies outside {folder}")
    try:
        content = (folder / path).read_bytes()
    except OSError as error:
        raise DamagedFileError(f"cannot read {folder / path}: {error.strerror}") from error
    written = record.get("sha256", {}).get(path)
    if written and hashlib.sha256(content).hexdigest() != written:
        raise DamagedFileError(f"{folder / path} has changed since the run wrote it")
    return content


def intact_file(folder: Path, record: Record, path: str) -> Path:
    """Where that file is, after the same checks."""
    intact_content(folder, record, path)
    return folder / path

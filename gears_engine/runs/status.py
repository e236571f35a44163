"""Whether an item is done: the one definition, for resuming, summaries and exports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from gears_engine.core.types import MODERATED
from gears_engine.runs.layout import Record, image_digest
from gears_engine.runs.videos import Checksums, Videos

_MLLM_STAGES = ("diagnosis", "expansion")


class Status(Enum):
    """All but `DONE` are made by the next command that asks for them. A value says why."""

    DONE = "done"
    NEW = "new"
    FAILED = "the last attempt failed"
    DAMAGED = "a video is missing or damaged"
    UNGUIDED = "the MLLM gave no usable reply"


class Outcome(NamedTuple):
    """As much of a record as its status and a summary need, since a large run's records would fill the memory."""

    checksums: Checksums
    columns: Record | None
    fallback_stages: tuple[str, ...]
    mllm_calls: int
    failed_calls: int
    moderated_calls: int
    """Those of the failed calls that the server's moderation blocked."""
    image: str | None = None
    """The digest of its first frame."""

    @staticmethod
    def of(record: Record) -> Outcome:
        fallbacks = record.get("fallbacks", ())
        reasons = [fallback["reason"] for fallback in fallbacks if fallback["stage"] in _MLLM_STAGES]
        return Outcome(
            checksums=_checksums(record),
            columns=record.get("columns") or None,
            fallback_stages=tuple([fallback["stage"] for fallback in fallbacks]),
            mllm_calls=record.get("mllm_calls", 0),
            failed_calls=len(reasons),
            moderated_calls=reasons.count(MODERATED),
            image=image_digest(record),
        )

    @property
    def has_mllm_replies(self) -> bool:
        return self.mllm_calls > self.failed_calls

    def is_unguided(self, mllm_mostly_failed: bool = False) -> bool:
        """Moderation would block the same item again. But a server that blocks most items is itself at fault."""
        excused_calls = 0 if mllm_mostly_failed else self.moderated_calls
        return self.failed_calls > excused_calls


def statuses_of(
    names: Iterable[str], outcomes: Mapping[str, Outcome], videos: Videos, failed: set[str]
) -> dict[str, Status]:
    """`outcomes` are all those of the folder or, for a shard, of its part. `failed` holds items' names."""
    mllm_mostly_failed = mostly_failed(outcomes.values())
    return {
        name: status_of(outcomes.get(name), videos, has_failed=name in failed, mllm_mostly_failed=mllm_mostly_failed)
        for name in names
    }


def status_of(outcome: Outcome | None, videos: Videos, *, has_failed: bool, mllm_mostly_failed: bool) -> Status:
    if outcome is None:
        return Status.FAILED if has_failed else Status.NEW
    if not videos.are_whole(outcome.checksums):
        return Status.DAMAGED
    if outcome.is_unguided(mllm_mostly_failed):
        return Status.UNGUIDED
    return Status.DONE


def mostly_failed(outcomes: Iterable[Outcome]) -> bool:
    """Whether more than half of the MLLM's calls for these items gave no prompt."""
    return sum(2 * outcome.failed_calls - outcome.mllm_calls for outcome in outcomes) > 0


def whole_winners(folder: Path, records: Iterable[Record]) -> set[str]:
    """The paths of the winners that are there and undamaged, for an export that needs no kept candidate."""
    videos = Videos(folder)
    checksums = {record["video"]: _checksums(record)[record["video"]] for record in records}
    return {path for path, checksum in checksums.items() if videos.are_whole({path: checksum})}


def _checksums(record: Record) -> Checksums:
    listed = record.get("sha256") or {}
    checksums = {record["video"]: listed.get(record["video"])}
    for candidate in record.get("candidates", ()):
        for path in (candidate.get("video"), candidate.get("latent")):
            if path:
                checksums[path] = listed.get(path)
    return checksums

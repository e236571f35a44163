"""`jobs/` in the run folder: a file for each accepted job, with what was asked for and, later, how it ended.

A job exists from the moment that its file does, and until that is renamed to mark it as deleted.
Each is one atomic step, so after a kill the files say exactly which work is left.
"""

import json
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.files import write_whole
from gears_engine.runs.layout import JOBS, Record, is_item_name

_ID = re.compile(r"video_(?P<microseconds>[0-9a-f]{14})[0-9a-f]{16}")
_KEPT = ".json"
_DELETED = ".deleted"


def is_job_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def new_job_id(after: str | None) -> str:
    """Ids sort in the order of acceptance, even if the clock goes back. So a list can go on from a deleted job."""
    microseconds = time.time_ns() // 1000
    earlier = _ID.fullmatch(after or "")
    if earlier:
        microseconds = max(microseconds, int(earlier["microseconds"], 16) + 1)
    return f"video_{microseconds:014x}{secrets.token_hex(8)}"


class JobFiles:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / JOBS

    def write(self, record: Record) -> None:
        write_whole(self._path(record["id"], _KEPT), json.dumps(record).encode() + b"\n")

    def read(self, job_id: str) -> Record:
        """Raises `FileNotFoundError` once the job is deleted."""
        return _read(self._path(job_id, _KEPT))

    def mark_deleted(self, job_id: str) -> None:
        """A rename, which works on a full disk too."""
        try:
            self._path(job_id, _KEPT).replace(self._path(job_id, _DELETED))
        except FileNotFoundError:
            return

    def forget(self, job_id: str) -> None:
        """The mark goes last, since a job that ended while it was being deleted has written its file again."""
        for suffix in (_KEPT, _DELETED):
            self._path(job_id, suffix).unlink(missing_ok=True)

    def kept(self) -> Iterator[Record]:
        """The oldest first."""
        for job_id in sorted(self._ids(_KEPT) - self._ids(_DELETED)):
            yield self.read(job_id)

    def deleted(self) -> Iterator[Record]:
        for job_id in self._ids(_DELETED):
            yield _read(self._path(job_id, _DELETED))

    def _ids(self, suffix: str) -> set[str]:
        return {path.stem for path in self._folder.glob(f"*{suffix}") if is_job_id(path.stem)}

    def _path(self, job_id: str, suffix: str) -> Path:
        return self._folder / f"{job_id}{suffix}"


def _read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if record["id"] != path.stem or not is_item_name(record["name"]):
            raise ValueError("it belongs to another job")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged; delete it to forget that job") from error
    return record

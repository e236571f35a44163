"""Who may write to a run's folder: one process, or one for each shard of its items."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from filelock import FileLock, Timeout

from gears_engine.core.errors import InputError
from gears_engine.runs.layout import LOCKS, STATE, is_item_name


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    def owns(self, name: str) -> bool:
        """Decided by the item's name alone, so that other prompts and their order make no difference."""
        if self.total == 1:
            return True
        return is_item_name(name) and int(name[-12:], 16) % self.total == self.number


class WriterLock:
    """Each shard holds a lock of its own, and all take turns at the files that they share."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._folder = folder
        self._shard = shard
        self.turn = FileLock(folder / LOCKS / "turn")
        self._own = FileLock(folder / LOCKS / f"{shard.number}-of-{shard.total}", timeout=0)
        self._marker = folder / STATE / f"writer-{shard.number}"
        self._token = uuid4().bytes

    def claim(self) -> bool:
        """Take this shard's lock, and return whether no other shard is running. The caller has the `turn`."""
        running = [path.name for path in (self._folder / LOCKS).glob("*-of-*") if _is_held(path)]
        for name in running:
            number, total = map(int, name.split("-of-"))
            if number == self._shard.number or total != self._shard.total:
                as_shard = f" as shard {number}/{total}" if total > 1 else ""
                raise InputError(f"another run is writing to {self._folder}{as_shard}")
        self._own.acquire()
        return not running

    def turn_among_shards(self) -> AbstractContextManager[object]:
        """For after the claim. The writer of a whole folder then has no one to take turns with."""
        return self.turn if self._shard.total > 1 else nullcontext()

    def mark_folder(self) -> None:
        """A lock moves with its folder, so only a mark can tell that the path still leads to the same one."""
        self._marker.parent.mkdir(exist_ok=True)
        self._marker.write_bytes(self._token)

    def is_in_place(self) -> bool:
        try:
            with self._marker.open("rb", buffering=0) as marker:
                return marker.read() == self._token
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        with suppress(OSError):
            if self.is_in_place():
                self._marker.unlink()
        self._own.release()


def _is_held(lock: Path) -> bool:
    with suppress(Timeout), FileLock(lock, timeout=0):
        return False
    return True

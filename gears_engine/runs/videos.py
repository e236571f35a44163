"""A run's video files: whether they are still as they were written, and writing them without destroying another's."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gears_engine.core.files import write_whole
from gears_engine.runs.layout import CANDIDATES, LATENTS, SET_ASIDE, STATE, VIDEOS

Checksums = Mapping[str, str | None]
"""The SHA-256 of each of an item's videos, by its path in the folder. None in a record of format 1."""

_BOX_HEADER_BYTES = 8
_READ_BYTES = 8192
"""The index comes before the frames, so one read of this size usually has the header of every box."""


class Videos:
    """Reading every video at each resume would take hours, so the size and time of each whole one are noted.

    A video is read only if those have changed. The notes are a cache: without them, every video is read once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._prefix = f"{folder}{os.sep}"  # Joining with pathlib would cost more than the look at the file.
        self._notes_path = folder / STATE / "whole-videos"
        self._notes: set[str] | None = None
        self._new_notes: list[str] = []

    def are_whole(self, checksums: Checksums) -> bool:
        return all(self._is_whole(path, checksum) for path, checksum in checksums.items())

    def write(self, path: str, content: bytes, earlier: Checksums) -> None:
        """A file in the way is set aside, unless it is the `earlier` result's. The user may have edited it."""
        target = self._folder / path
        checksum = hashlib.sha256(content).hexdigest()
        if target.exists() and target.stat().st_size:
            found = _sha256(target)
            if found not in (checksum, earlier.get(path)):
                aside = (self._folder / SET_ASIDE / path).with_suffix(f".{found[:12]}{target.suffix}")
                aside.parent.mkdir(parents=True, exist_ok=True)
                target.replace(aside)
        write_whole(target, content)
        self._new_notes.append(_note(path, checksum, target.stat()))

    def remove_candidates(self, name: str, checksums: Checksums) -> None:
        """Delete those of the item's kept candidates and latents that are in `checksums`, and still match them."""
        for place in (CANDIDATES, LATENTS):
            for file in list((self._folder / place / name).glob("*")):
                checksum = checksums.get(f"{place}/{name}/{file.name}")
                if checksum and checksum == _sha256(file):
                    file.unlink()

    def remove_item(self, name: str) -> None:
        (self._folder / VIDEOS / f"{name}.mp4").unlink(missing_ok=True)
        for place in (CANDIDATES, LATENTS):
            shutil.rmtree(self._folder / place / name, ignore_errors=True)

    def save_notes(self) -> None:
        if self._new_notes:
            with suppress(OSError), self._notes_path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(f"{note}\n" for note in self._new_notes)
            self._new_notes.clear()

    def _is_whole(self, path: str, checksum: str | None) -> bool:
        file = self._prefix + path
        try:
            status = os.stat(file)  # noqa: PTH116
            note = _note(path, checksum, status)
            if note in self._known_notes():
                return True
            is_whole = _sha256(Path(file)) == checksum if checksum else _is_complete_mp4(file, status.st_size)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        if is_whole:
            self._new_notes.append(note)
        return is_whole

    def _known_notes(self) -> set[str]:
        if self._notes is None:
            self._notes = set()
            with suppress(OSError):
                self._notes.update(self._notes_path.read_text(encoding="utf-8", errors="replace").splitlines())
        return self._notes


def _note(path: str, checksum: str | None, status: os.stat_result) -> str:
    return f"{path} {checksum} {status.st_size} {status.st_mtime_ns}"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_complete_mp4(path: str, size: int) -> bool:
    """Whether the file's boxes end exactly where it does, and include the index and the frames."""
    kinds = set()
    position = 0
    with open(path, "rb", buffering=_READ_BYTES) as file:  # noqa: PTH123
        while position < size:
            file.seek(position)
            header = file.read(_BOX_HEADER_BYTES)
            length = int.from_bytes(header[:4], "big")
            if length < _BOX_HEADER_BYTES:
                return False
            kinds.add(header[4:])
            position += length
    return position == size and {b"moov", b"mdat"} <= kinds

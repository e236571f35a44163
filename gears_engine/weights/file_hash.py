"""The SHA-256 of a weights file that the user named. Imports no torch."""

import functools
import hashlib
from pathlib import Path

from gears_engine.core.bad_downloads import unreadable


def sha256(path: Path) -> str:
    """A transformer's file takes many seconds to read, so a process reads it again only if it has changed."""
    try:
        return _sha256(path.resolve(), file_version(path))
    except OSError as error:
        raise unreadable(path, error) from error


def file_version(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Small file helpers."""

import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from platformdirs import user_cache_path

from gears_engine.core.bad_downloads import unreadable
from gears_engine.core.errors import CheckpointError

_PARTIAL_SUFFIX = ".partial"
_UUID_PATTERN = "[0-9a-f]" * 32
PARTIAL_PATTERN = f".{_UUID_PATTERN}{_PARTIAL_SUFFIX}"
"""Matches what `replacing` leaves behind when it is killed."""


def cache_folder() -> Path:
    chosen = os.environ.get("GEARS_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    usual = user_cache_path("gears-engine")
    if os.access(usual, os.R_OK) or is_writable(usual):
        return usual
    return node_folder() / "assets"


def node_folder() -> Path:
    """A temporary folder that only this user can write to, since compiled code is loaded from it."""
    user = os.getuid() if hasattr(os, "getuid") else None  # On Windows the temporary folder is the user's own.
    folder = Path(tempfile.gettempdir(), f"gears-engine-{user or 0}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if user is None or (status.st_uid == user and not others_can_write):
            return folder
    return Path(tempfile.mkdtemp(prefix="gears-engine-"))


def is_writable(folder: Path) -> bool:
    """Whether `folder` takes new files. It is created if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def read_json(path: Path) -> dict[str, Any]:
    """A model's config."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"cannot read {path}: it holds a JSON {type(content).__name__}, not an object")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file to write to. It reaches the disk and becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)

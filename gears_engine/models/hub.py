"""Turns a folder name or a Hugging Face id into a local folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gears_engine.errors import CheckpointError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    revision: str | None
    """The hub commit, or None for a folder of the user's."""


def fetch(source: str, patterns: Sequence[str], revision: str | None = None) -> Snapshot:
    """Return `source` if it is a folder; otherwise download the hub files matching `patterns`, once."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return Snapshot(folder, None)
    if not _HUB_ID.fullmatch(source):
        raise CheckpointError(f"{source!r} is not a known model, a folder or a Hugging Face id")

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client raises its own, its HTTP library's and OS errors.
        raise CheckpointError(f"{source!r} is not a folder, and downloading it failed: {first_line(error)}") from error
    return Snapshot(folder, folder.name)

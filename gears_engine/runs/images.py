"""`images/`: a copy of each item's first frame, named by its content, so that items can share one."""

import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.files import write_whole
from gears_engine.core.pictures import Picture
from gears_engine.runs.layout import IMAGES, Record

_PREVIEW_SIDE = 768
_COPY = re.compile(r"[0-9a-f]{64}\.(preview\.)?[a-z]+")


def image_paths(picture: Picture) -> Record:
    """`file` is the file as it was given. `preview` is small and upright, and any browser shows it."""
    return {
        "file": f"{IMAGES}/{picture.digest}.{picture.format}",
        "preview": f"{IMAGES}/{picture.digest}.preview.jpg",
    }


def keep(folder: Path, picture: Picture) -> Picture:
    """Write whichever of the two files is missing or damaged, and return the picture that reads the copy."""
    record = image_paths(picture)
    copy = _intact_copy(folder / record["file"], picture)
    if copy is None:
        write_whole(folder / record["file"], picture.file_bytes())
        copy = replace(picture, source=(folder / record["file"]).absolute())
    if not (folder / record["preview"]).exists():
        write_whole(folder / record["preview"], copy.jpeg(_PREVIEW_SIDE))
    return copy


def _intact_copy(path: Path, picture: Picture) -> Picture | None:
    with suppress(InputError):
        copy = replace(picture, source=path.absolute())
        copy.file_bytes()
        return copy
    with suppress(InputError):  # Another file may have had the same pixels.
        other = Picture.of(path)
        if other == picture:
            return replace(other, name=picture.name)
    return None


def digests_in(folder: Path) -> set[str]:
    return set(_copies(folder).values())


def remove(folder: Path, digests: Container[str]) -> None:
    for path, digest in _copies(folder).items():
        if digest in digests:
            path.unlink()


def _copies(folder: Path) -> dict[Path, str]:
    """The digest of each file that `keep` wrote. Anything else there is the user's."""
    return {path: path.name.partition(".")[0] for path in (folder / IMAGES).glob("*") if _COPY.fullmatch(path.name)}

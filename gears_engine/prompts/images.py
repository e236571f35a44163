"""The column that gives each row its first frame."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gears_engine.core.errors import InputError
from gears_engine.core.pictures import Picture
from gears_engine.prompts.fields import EXACT, IMAGE, hints_at_an_image, image_rank
from gears_engine.prompts.rows import Row

_MOST_DECODERS = 8
"""Each holds a few copies of a photo, which is some 200 MB."""
_PICTURE_SUFFIX = re.compile(r"\.(jpe?g|png|webp|avif|tiff?|bmp|gif|ppm|hei[cf])\s*(\?|$)", re.IGNORECASE)


def _fits_any_model(has_image: bool) -> None:
    return None


@dataclass(frozen=True)
class ImageRules:
    """What a run makes of its rows' images."""

    default: Picture | None = None
    """For rows that name none."""
    is_read: bool = True
    """If not, the column is one like any other, and pictures that a file embeds are skipped."""
    refuses_column: bool = False
    """For a model that takes no image: whether a column that is plainly called `image` is an error."""
    require_fit: Callable[[bool], None] = _fits_any_model
    """Is told whether a row has an image, and raises `InputError` if the model cannot do with that."""


class NamedImage(NamedTuple):
    """One that a row names, and that has not been opened yet."""

    place: str
    source: Path | bytes


def take_image(row: Row, rules: ImageRules) -> NamedImage | None:
    """Remove the image from the row's other columns, and return it."""
    names = [name for name in row.others if image_rank(name) is not None and not _is_blank(row.others[name])]
    exact_names = [name for name in names if image_rank(name) == EXACT]
    if exact_names and rules.refuses_column:
        _refuse_column(exact_names[0], rules)
    has_own = bool(names) and rules.is_read
    if rules.is_read and not has_own:
        _refuse_image_under_another_name(row)
    rules.require_fit(has_own or rules.default is not None)
    if not has_own:
        return None

    surest = exact_names or names
    if len(surest) > 1:
        raise InputError(f"{IMAGE} is given twice, as {surest[0]!r} and {surest[1]!r}; remove or rename one")
    value = row.others.pop(surest[0])
    for name in names:
        if isinstance(row.others.get(name), bytes):  # No record could hold it.
            del row.others[name]
    if isinstance(value, bytes):
        return NamedImage(row.place, value)
    if not isinstance(value, str):
        raise InputError(f"the {IMAGE} must be the path of one file")
    return NamedImage(row.place, _path(value.strip(), row.file))


def open_images(images: Sequence[NamedImage]) -> dict[Path | bytes, Picture]:
    """Check each once, several at a time. The first bad one is reported, and the rest are then not read."""
    distinct: dict[Path | bytes, NamedImage] = {}
    for image in images:
        distinct.setdefault(image.source, image)
    decoders = ThreadPoolExecutor(min(_MOST_DECODERS, os.cpu_count() or 1), "gears-images")
    try:
        return dict(zip(distinct, decoders.map(_open, distinct.values()), strict=True))
    finally:
        decoders.shutdown(cancel_futures=True)


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _refuse_column(name: str, rules: ImageRules) -> None:
    try:
        rules.require_fit(True)
    except InputError as error:
        raise InputError(f"{error}. To do without the images, rename the column {name!r}") from None


def _refuse_image_under_another_name(row: Row) -> None:
    """Otherwise a model whose image is optional would make every video from the text alone."""
    for name, value in row.others.items():
        if hints_at_an_image(name) and isinstance(value, str) and _PICTURE_SUFFIX.search(value):
            raise InputError(
                f"the column {name!r} seems to name an image. Call it {IMAGE!r} to start the video from that, "
                "or give it a clearly different name, such as 'note'"
            )


def _path(text: str, prompt_file: str) -> Path:
    if "://" in text or text.startswith("data:"):
        raise InputError(f"an {IMAGE} must be a file on this machine, not a URL: {text[:80]}")
    # A pipe has no folder of its own.
    is_stream = prompt_file == "-" or prompt_file.startswith("/dev/std") or not Path(prompt_file).is_file()
    folder = Path() if is_stream else Path(prompt_file).parent
    # A file that was written on Windows separates folders by backslashes.
    written = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111  Path's own raises for an unknown user.
    return _as_on_disk(folder, written)


def _as_on_disk(folder: Path, written: str) -> Path:
    """An accent can be spelled in two ways that look alike, and names that come from macOS often have the rarer one."""
    if not written.isascii():
        for spelling in (written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)):
            if os.path.exists(folder / spelling):  # noqa: PTH110  Path's own raises for a name that is too long.
                return folder / spelling
    return folder / written


def _open(image: NamedImage) -> Picture:
    try:
        return Picture.of(image.source)
    except InputError as error:
        raise InputError(f"{image.place}: {error}") from None

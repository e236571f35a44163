"""The image that a video starts from. `gears --help` imports this, so numpy and Pillow are imported on use."""

from __future__ import annotations

import hashlib
import io
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine.core.arguments import path_text
from gears_engine.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from gears_engine.core.types import Frames

MAX_PIXELS = 80_000_000
MAX_BYTES = 200_000_000


@dataclass(frozen=True)
class Picture:
    """An upright 8-bit sRGB image that is known to decode. Two are equal if their pixels are.

    It holds only its file's path or bytes, so a long list of them is small. Make one with `Picture.of`.
    """

    digest: str
    """The SHA-256 of its size and pixels, in hexadecimal."""
    width: int
    height: int
    format: str = field(compare=False, repr=False)
    """Of its file, in lower case, such as "jpeg"."""
    source: Path | bytes = field(compare=False, repr=False)
    file_digest: str = field(compare=False, repr=False)
    """Tells whether the file at `source` is still the one that was checked."""
    name: str | None = field(default=None, compare=False)
    """The name of its file without the folder, if it came from one."""

    @classmethod
    def of(cls, image: Any, *, max_pixels: int = MAX_PIXELS) -> Picture:
        """Check a path, a file's bytes, a PIL image or an array of [height, width, channels]."""
        from gears_engine.core import picture_decoding

        if isinstance(image, Picture):
            return image
        if isinstance(image, str | os.PathLike):
            path = _absolute_path(image)
            picture = cls._checked(_read(path), f"the image {path}", max_pixels)
            return replace(picture, source=path, name=path.name)
        if isinstance(image, bytes | bytearray | memoryview):
            return cls._checked(bytes(image), "the image", max_pixels)
        return cls._checked(picture_decoding.as_png(image, max_pixels), "the image", max_pixels)

    @classmethod
    def _checked(cls, contents: bytes, label: str, max_pixels: int) -> Picture:
        from gears_engine.core import picture_decoding

        _check_length(len(contents), label)
        image, file_format = picture_decoding.decode(contents, label, max_pixels)
        digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
        digest.update(image.tobytes())
        return cls(
            digest=digest.hexdigest(),
            width=image.width,
            height=image.height,
            format=file_format,
            source=contents,
            file_digest=hashlib.sha256(contents).hexdigest(),
        )

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.width, self.height

    def file_bytes(self) -> bytes:
        """The contents of its file, from which `Picture.of` makes an equal picture."""
        if isinstance(self.source, bytes):
            return self.source
        contents = _read(self.source)
        if hashlib.sha256(contents).hexdigest() != self.file_digest:
            raise InputError(f"the image {self.source} has changed since it was first read")
        return contents

    def in_memory(self) -> Picture:
        """A copy that no longer needs its file, for another machine or for a search that has begun."""
        return replace(self, source=self.file_bytes())

    def pil(self) -> Image:
        """A new RGB image. Each call decodes the file, which takes a tenth of a second for a phone's photo."""
        from gears_engine.core import picture_decoding

        image, _ = picture_decoding.decode(self.file_bytes(), "the image", self.width * self.height)
        return image

    def pixels(self) -> Frames:
        """A new uint8 array of [height, width, 3]."""
        import numpy as np

        return np.array(self.pil())

    def jpeg(self, longest_side: int) -> bytes:
        """A copy to look at, no larger than `longest_side`, without the file's metadata."""
        image = self.pil()
        image.thumbnail((longest_side, longest_side))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()


def _absolute_path(image: str | os.PathLike[str]) -> Path:
    text = path_text("image", image)
    if text.startswith(("http://", "https://", "data:")):
        raise InputError(f"an image must be a file on this machine, not a URL: {text[:80]}")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  Path's own raises for an unknown user.


def _read(path: Path) -> bytes:
    try:
        if not path.exists():
            raise InputError(f"the image {path} does not exist")
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise InputError(f"the image {path} is not a file")
        _check_length(path.stat().st_size, f"the image {path}")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}") from error


def _check_length(length: int, label: str) -> None:
    if length > MAX_BYTES:
        raise InputError(f"{label} has {length / 1e6:,.0f} MB; the limit is {MAX_BYTES / 1e6:,.0f} MB")

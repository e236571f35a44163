"""Turns an image, however it was saved, into what a viewer shows: upright, opaque, 8-bit sRGB."""

import io
import reprlib
import struct
import threading
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from gears_engine.core.errors import InputError, first_line

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
"""Pillow knows more, but for some of those it starts other programs."""
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
_BACKGROUND = "white"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""
_CHANGING_WARNINGS = threading.Lock()


def decode(contents: bytes, label: str, max_pixels: int) -> tuple[Image.Image, str]:
    """The picture in a file, or the first of several, and the file's format. `label` names it in messages."""
    try:
        with _open(contents) as image:
            _check_size(image.size, label, max_pixels)  # From the header, before any pixels are decoded.
            file_format = "jpeg" if image.format == "MPO" else str(image.format).lower()
            return _as_shown(image, label), file_format
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{label} is too large; the limit is {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{label} {_why_unknown(contents)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds, down to SyntaxError.
        raise InputError(f"{label} is damaged or cut short: {first_line(error)}") from error


def as_png(image: Any, max_pixels: int) -> bytes:
    """A PIL image or an array as a file that loses nothing of what is shown."""
    if not isinstance(image, Image.Image):
        image = _from_array(image)
    _check_size(image.size, "the image", max_pixels)
    try:
        shown = _as_shown(image, "the image")
    except InputError:
        raise
    except Exception as error:  # A PIL image reads its file only now.
        raise InputError(f"the image cannot be read: {first_line(error)}") from error
    buffer = io.BytesIO()
    shown.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _open(contents: bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with _CHANGING_WARNINGS, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
        return Image.open(io.BytesIO(contents), formats=formats)


def _why_unknown(contents: bytes) -> str:
    if not contents:
        return "is empty"
    if contents[4:12] in _HEIC_BRANDS:
        return "is a HEIC file, which cannot be read; export it as JPEG or PNG"
    return "is damaged, or is not a JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF or PPM file"


def _check_size(size: tuple[int, int], label: str, max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels:
        raise InputError(f"{label} is too large at {width}x{height}; the limit is {max_pixels:,} pixels")
    if not width or not height:
        raise InputError(f"{label} has no pixels")


def _from_array(value: Any) -> Image.Image:
    wanted = "a path, a file's bytes, a PIL image or an array"
    if not hasattr(value, "__array__"):
        raise InputError(f"image must be {wanted}, not {reprlib.repr(value)}")
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:  # Such as a tensor on a GPU.
        raise InputError(f"image must be {wanted} in host memory: {first_line(error)}") from error

    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    has_channels_last = array.ndim == 3 and array.shape[2] in (3, 4)
    if not array.size or not (array.ndim == 2 or has_channels_last):
        raise InputError(f"an image's array must be [height, width, 1, 3 or 4 channels], not {list(array.shape)}")
    if array.dtype.kind not in "fb" and array.dtype not in (np.uint8, np.uint16):
        raise InputError(f"an image's array must hold uint8, uint16 or floats from 0 to 1, not {array.dtype}")
    return Image.fromarray(array if array.dtype == np.uint8 else _to_8_bits(array, "the image"))


def _as_shown(image: Image.Image, label: str) -> Image.Image:
    upright = _upright(image)
    profile = upright.info.get("icc_profile")
    if upright.mode.startswith(("I", "F")):
        upright = _narrowed(upright, label)

    opacity = None
    if upright.has_transparency_data:
        upright = upright.convert("LA" if upright.mode in ("L", "LA", "La") else "RGBA")
        opacity = upright.getchannel("A")

    # Pasting onto a new image also leaves the metadata behind.
    shown = Image.new("RGB", upright.size, _BACKGROUND)
    shown.paste(_in_srgb(upright, profile), mask=opacity)
    return shown


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags back, which fails on odd ones that cameras store."""
    image.load()  # This turns a TIFF, and drops its orientation.
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over metadata that they cannot read.
        return image
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _narrowed(grey: Image.Image, label: str) -> Image.Image:
    """Pillow's own conversion clips deep grey values at 255, which turns nearly all of a picture white."""
    values = np.asarray(grey)
    narrowed = Image.fromarray(_to_8_bits(values, label))
    transparent_value = grey.info.get("transparency")
    if transparent_value is not None:
        narrowed.putalpha(Image.fromarray(values != transparent_value))
    return narrowed


def _to_8_bits(values: np.ndarray, label: str) -> np.ndarray:
    white = 1 if values.dtype.kind in "fb" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        found = f"{values.min():g} to {values.max():g}"
        raise InputError(f"{label} holds values from {found}, where 0 to {white} is expected; save it with 8 bits")
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones save Display P3, and print files a CMYK profile. As in a browser, an unusable profile is passed over."""
    colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    if not profile:
        return colours.convert("RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):  # Converting would only add rounding.
            return colours.convert("RGB")
        converted = ImageCms.profileToProfile(colours, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        return colours.convert("RGB")
    assert converted is not None  # It is None only when converting in place.
    return converted

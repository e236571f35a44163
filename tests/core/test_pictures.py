"""However an image was saved, it gives the picture that a viewer shows, or a message that names the cause."""

import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from gears_engine import InputError, Item
from gears_engine.core import pictures
from gears_engine.core.pictures import Picture

SCENE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
ORIENTATION = 0x0112


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def png_file(width, height, depth, colour_type, rows, extra=()):
    """Written from the PNG specification, since Pillow cannot save 16-bit colour."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in [(b"IHDR", header), *extra, (b"IDAT", data), (b"IEND", b"")]:
        content += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return content


def shown(source):
    return Picture.of(source).pixels()


def test_a_path_bytes_a_pil_image_and_arrays_give_the_same_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(SCENE))
    sources = [tmp_path / "a.png", str(tmp_path / "a.png"), saved(SCENE, "BMP"), saved(SCENE, "WEBP", lossless=True)]
    sources += [Image.fromarray(SCENE), SCENE, SCENE / 255, SCENE.astype(np.uint16) * 257, SCENE[::-1].copy()[::-1]]
    assert len({Item("a", image=source) for source in sources}) == 1
    assert np.array_equal(shown(tmp_path / "a.png"), SCENE)
    assert Picture.of(SCENE) not in (Picture.of(SCENE.reshape(8, 6, 3)), Picture.of(SCENE ^ 1))


AS_A_CAMERA_STORES_IT = {
    1: SCENE,
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.transpose(1, 0, 2),
    6: np.rot90(SCENE),
    7: SCENE[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(SCENE, -1),
}


def test_odd_metadata_neither_refuses_a_photo_nor_loses_its_rotation():
    orientation = struct.pack("<HHII", ORIENTATION, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert np.array_equal(shown(saved(AS_A_CAMERA_STORES_IT[6], exif=exif)), SCENE)
    assert np.array_equal(shown(saved(SCENE, exif=b"no EXIF at all")), SCENE)


@pytest.mark.parametrize("orientation", AS_A_CAMERA_STORES_IT)
def test_a_photo_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = AS_A_CAMERA_STORES_IT[orientation]
    for format in ("PNG", "TIFF"):
        assert np.array_equal(shown(saved(stored, format, exif=exif)), SCENE)
    jpeg = saved(stored, "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(shown(jpeg).astype(int) - SCENE).max() <= 4
    assert Picture.of(Image.open(io.BytesIO(jpeg))) == Picture.of(jpeg)
    assert not Image.open(io.BytesIO(Picture.of(jpeg).jpeg(64))).getexif()


def test_transparent_parts_are_white_whatever_colour_they_hide():
    alpha = np.linspace(0, 255, 48).astype(np.uint8).reshape(6, 8, 1)
    expected = SCENE * (alpha / 255) + (255 - alpha)
    assert np.abs(shown(saved(np.concatenate([SCENE, alpha], 2))) - expected).max() <= 1
    grey = np.concatenate([SCENE[..., :1], alpha], 2)
    assert np.abs(shown(saved(grey)) - expected[..., :1]).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_gives_its_colours_and_its_transparency(format):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 50])
    assert shown(saved(image, format)).tolist() == [[[200, 0, 0], [0, 100, 0], [0, 0, 50]]]
    assert shown(saved(image, format, transparency=1)).tolist() == [[[200, 0, 0], [255, 255, 255], [0, 0, 50]]]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(format):
    red_ink = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert np.abs(shown(saved(red_ink, format)).astype(int) - (255, 0, 0)).max() <= 2


def test_sixteen_bits_are_scaled_and_not_clipped():
    deep = SCENE.astype(np.uint16) * 257
    colour = png_file(8, 6, 16, 2, [row.astype(">u2").tobytes() for row in deep])
    assert np.array_equal(shown(colour), SCENE)

    grey = deep[..., 0]
    expected = SCENE[..., :1].repeat(3, 2)
    rows = [row.astype(">u2").tobytes() for row in grey]
    pgm = b"P5 8 6 65535\n" + b"".join(rows)
    for file in (png_file(8, 6, 16, 0, rows), saved(grey, "TIFF"), pgm, saved(np.float32(grey / 65535), "TIFF")):
        assert np.array_equal(shown(file), expected)
    with_a_hole = png_file(8, 6, 16, 0, rows, extra=[(b"tRNS", rows[0][:2])])
    assert shown(with_a_hole)[0, :2].tolist() == [[255, 255, 255], expected[0, 1].tolist()]


def test_a_colour_profile_is_applied_and_a_broken_one_passed_over():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert np.abs(shown(saved(SCENE, icc_profile=swapped)).astype(int) - SCENE[..., ::-1]).max() <= 2
    for profile in (srgb, b"no profile"):
        assert np.array_equal(shown(saved(SCENE, icc_profile=profile)), SCENE)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not a JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC.*export it"),
        (saved(SCENE)[:-60], "cut short"),
        (saved(np.tile(SCENE, (9, 9, 1)), "JPEG")[:-200], "cut short"),
        (png_file(10_000, 10_000, 8, 2, []), "too large at 10000x10000"),
        (png_file(90_000, 90_000, 8, 2, []), "too large"),
        ("no/such.png", "such.png does not exist"),
        (".", "is not a file"),
        ("https://example.invalid/a.png", "not a URL"),
        (SCENE.transpose(2, 0, 1), r"\[height, width"),
        (SCENE * 1.0, "0 to 1 is expected"),
        (np.full((2, 2), np.nan), "0 to 1 is expected"),
        (SCENE.astype(int), "not int64"),
        (7, "must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_an_unusable_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        Item("a", image=source)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(pictures.MAX_BYTES + 10**6)
    with pytest.raises(InputError, match="201 MB; the limit is 200 MB"):
        Picture.of(tmp_path / "huge.png")


@given(st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "WEBP"]), st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_file_gives_a_picture_or_an_input_error(format, position, value):
    content = bytearray(saved(SCENE, format))
    content[position % len(content)] = value
    try:
        picture = Picture.of(content, max_pixels=10_000)
    except InputError:
        return
    assert picture.pixels().shape == (picture.height, picture.width, 3)


def test_a_picture_holds_no_pixels_and_notices_that_its_file_has_changed(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(saved(np.tile(SCENE, (50, 50, 1)), compress_level=0))
    picture = Picture.of(path)
    assert len(pickle.dumps(picture)) < 1000
    travelling = pickle.loads(pickle.dumps(picture.in_memory()))

    path.write_bytes(saved(SCENE))
    assert travelling == picture
    assert np.array_equal(travelling.pixels()[:6, :8], SCENE)
    with pytest.raises(InputError, match="has changed"):
        picture.pixels()

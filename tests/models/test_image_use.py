"""The size of a video that starts from an image, and how the image is brought to it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from gears_engine.core.pictures import Picture
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED
from tests.support.wan import tiny_photo

I2V = NAMED["wan2.2-i2v-a14b"]
TI2V = NAMED["wan2.2-5b"]
SIDES = st.integers(1, 9000)


def first_frame(spec, image, width, height):
    return np.array(spec.first_frame(Picture.of(image), Geometry(width, height, 1))).astype(int)


@pytest.mark.parametrize(
    ("spec", "image", "size"),
    [
        (I2V, (1920, 1080), (832, 464)),
        (I2V, (500, 500), (624, 624)),
        (I2V, (4032, 3024), (720, 544)),
        (I2V, (832, 480), (832, 480)),  # Wan's own code loses a row of tokens here, to rounding.
        (TI2V, (1920, 1080), (1248, 704)),
        (TI2V, (500, 500), (960, 928)),
        (TI2V, (4032, 3024), (1088, 800)),
        (TI2V, (704, 1280), (704, 1280)),
        (NAMED["mini"], (1920, 1080), (64, 64)),
    ],
)
def test_the_video_has_the_images_shape_by_the_models_own_rule(spec, image, size):
    assert spec.size_for_image(*image, spec.defaults.size) == size


@given(st.sampled_from([I2V, TI2V]), SIDES, SIDES)
def test_any_image_gives_a_valid_size_within_the_area(spec, width, height):
    size = spec.size_for_image(width, height, spec.defaults.size)
    assert spec.settings(size=size).size == size
    assert np.prod(size) <= np.prod(spec.defaults.size)


@pytest.mark.parametrize(
    ("image", "covering", "corner"), [((300, 128), (150, 64), (27, 0)), ((50, 70), (96, 134), (0, 35))]
)
def test_the_5b_scales_an_image_to_cover_the_video_and_keeps_its_centre(image, covering, corner):
    photo = tiny_photo(*image).point(lambda value: 64 + value // 2)  # Pale, so that no overshoot is clipped.
    left, top = corner
    wanted = np.array(photo.resize(covering, Image.Resampling.LANCZOS))[top : top + 64, left : left + 96]
    assert np.abs(first_frame(TI2V, photo, 96, 64) - wanted).max() <= 1


@pytest.mark.parametrize("spec", [I2V, TI2V])
def test_a_portrait_in_a_landscape_video_is_cropped_and_not_squashed(spec):
    portrait = Image.new("RGB", (300, 600))
    ImageDraw.Draw(portrait).ellipse((100, 250, 200, 350), fill="white")
    is_white = first_frame(spec, portrait, 192, 96)[..., 0] > 127
    assert is_white.any(0).sum() == pytest.approx(is_white.any(1).sum(), abs=1)


def test_a_thread_of_an_image_is_not_scaled_up_whole():
    """To cover the video it would be 2048 by 61 million pixels."""
    assert first_frame(TI2V, Image.new("RGB", (1, 30_000), "red"), 2048, 64).mean((0, 1)).tolist() == [255, 0, 0]

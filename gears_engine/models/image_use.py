"""How a model starts from an image, and the sizes of video that suit one. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from gears_engine.core.settings import MAX_SIDE

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""Width and height."""

SizeRule = Callable[[Fraction, int, int], Size]
"""From an image's width over its height, an area, and the stride of a side, to a video's size."""


@dataclass(frozen=True, kw_only=True)
class ImageUse:
    is_required: bool
    stays_clean: bool
    """Whether the image's own latent is the video's first. Otherwise the model is only shown it."""
    size_rule: SizeRule | None
    """None for a model that knows one shape of video only."""
    stretches: bool = False
    """Whether an image is stretched, and not cropped, to make up for the rounding of the sides."""

    def fit(self, image: Image, size: Size, stride: int) -> Image:
        """`image` at `size`. It is never distorted by more than rounding a side to `stride` explains."""
        from PIL.Image import Resampling

        width, height = size
        shape = image.width / image.height
        is_near = width / (height + stride) <= shape <= (width + stride) / height
        if self.stretches and is_near:
            return image.resize(size, Resampling.LANCZOS)

        scale = max(width / image.width, height / image.height)
        left = (round(scale * image.width) - width) // 2
        top = (round(scale * image.height) - height) // 2
        # Only the part that is kept is resized. The whole of a long, thin image could be huge.
        x_step = image.width / round(scale * image.width)
        y_step = image.height / round(scale * image.height)
        right = min((left + width) * x_step, image.width)
        bottom = min((top + height) * y_step, image.height)
        return image.resize(size, Resampling.LANCZOS, box=(left * x_step, top * y_step, right, bottom))


def each_side_rounded_down(shape: Fraction, area: int, stride: int) -> Size:
    """In whole numbers: floating point would turn an image of 832x480 into a video of 832x464."""
    width = math.isqrt(math.floor(area * shape))
    height = math.isqrt(math.floor(area / shape))
    return _side(width, stride), _side(height, stride)


def nearest_shape(shape: Fraction, area: int, stride: int) -> Size:
    """Round one side down, and give the other what is left of the area. The better order wins."""
    width, height = each_side_rounded_down(shape, area, stride)
    height_first = (_side(area // height, stride), height)
    width_first = (width, _side(area // width, stride))

    def distortion(size: Size) -> Fraction:
        ratio = Fraction(*size) / shape
        return max(ratio, 1 / ratio)

    return min(height_first, width_first, key=distortion)


def _side(length: int, stride: int) -> int:
    whole_strides = min(length, MAX_SIDE) // stride
    return stride * max(whole_strides, 1)

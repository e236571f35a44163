"""How much of a video the Wan decoder takes at once, and the memory that it needs. Imports no torch."""

from typing import NamedTuple

from gears_engine.core.types import Geometry
from gears_engine.models.spec import ModelSpec

_FRAME_GROUP = 4
"""A chunk is whole groups of frames, as `gears_kernels.winograd` needs."""
_CHUNK_VALUES = 80_000_000
"""The size of a chunk's activation, unless one group is larger. Larger chunks gain only a few percent."""


class _Needs(NamedTuple):
    """Of a published VAE, in values of the model's type."""

    per_frame_pixel: int
    """Two frames of history for each convolution, and the activations of one group."""
    extra_weights: int
    """What its decoder holds beyond Wan2.1's."""


_BY_PIXEL_STRIDE = {
    16: _Needs(per_frame_pixel=5_300, extra_weights=0),
    32: _Needs(per_frame_pixel=4_600, extra_weights=1_000_000_000),
}
_ACTIVATIONS_OF_A_CHUNK = 8


def chunk_frames(values_per_frame: int, is_smallest: bool) -> int:
    """How many frames a stage makes at once."""
    groups = 1 if is_smallest else _CHUNK_VALUES // (_FRAME_GROUP * values_per_frame)
    return _FRAME_GROUP * max(1, groups)


def decode_values(spec: ModelSpec, geometry: Geometry) -> int:
    """The most that a decode holds, apart from the video that it makes."""
    needs = _BY_PIXEL_STRIDE.get(spec.pixel_stride, _BY_PIXEL_STRIDE[16])
    one_group = needs.per_frame_pixel * geometry.width * geometry.height
    # Small frames go in longer chunks. Their history is at most half of what a group takes.
    long_chunks = one_group // 2 + _ACTIVATIONS_OF_A_CHUNK * _CHUNK_VALUES
    return needs.extra_weights + max(one_group, long_chunks)

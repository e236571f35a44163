"""How much of a video the Wan decoder takes at once. Imports no torch."""

_FRAME_GROUP = 4
"""A chunk is whole groups of frames, as `gears_kernels.winograd` needs."""
_CHUNK_VALUES = 320_000_000
"""The size of a chunk's activation: eight frames of Wan2.1's last stage at 832x480."""


def chunk_frames(values_per_frame: int, is_smallest: bool) -> int:
    """How many frames a stage makes at once."""
    groups = 1 if is_smallest else _CHUNK_VALUES // (_FRAME_GROUP * values_per_frame)
    return _FRAME_GROUP * max(1, groups)

"""A tiny checkpoint of each kind of model, with heads of the sizes that the GPU kernels take."""

from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.wan import save_tiny_5b, save_tiny_a14b, save_tiny_anyflow, save_tiny_fastwan, save_tiny_wan

SAVERS = {
    "wan": lambda folder: save_tiny_wan(folder, heads=2, head_dim=128),
    "vace": lambda folder: save_tiny_wan(folder, heads=2, head_dim=128, vace=True),
    "cogvideox": lambda folder: save_tiny_cogvideox(folder, heads=2, head_dim=64),
}

LATER_WAN_SAVERS = {
    "a14b": save_tiny_a14b,
    "i2v": lambda folder, **shape: save_tiny_a14b(folder, from_image=True, **shape),
    "5b": save_tiny_5b,
    "anyflow": save_tiny_anyflow,
    "fastwan": save_tiny_fastwan,
}
"""These take `heads` and `head_dim`."""

_SAVED = {}


def later_wan(kind, tmp_path_factory, **shape):
    """The folder of one of `LATER_WAN_SAVERS`, which is written once a process. Copy it before changing it."""
    key = (kind, *shape.items())
    if key not in _SAVED:
        _SAVED[key] = LATER_WAN_SAVERS[kind](tmp_path_factory.mktemp("model"), **shape)
    return _SAVED[key]

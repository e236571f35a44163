"""Progressive resolution: when a draft that began at half size must grow, and how.

While the noise drowns a latent's fine detail, the steps lose nothing by leaving that detail out
(arXiv 2605.18736). `enlarge.py` applies a `Growth` to tensors.
"""

import math
from typing import NamedTuple

from gears_engine.core.types import Geometry


class Spectrum(NamedTuple):
    """A latent's power at a spatial frequency w, in cycles per side, is `power * w ** -exponent`."""

    power: float
    exponent: float
    latent_stride: int = 8
    """Pixels along each side of a latent's element."""


WAN21_SPECTRUM = Spectrum(power=219.4847, exponent=2.422687)
"""As the paper's authors fitted it to Wan2.1's VAE. It holds for no other."""


class Growth(NamedTuple):
    """How a small latent x becomes a full-size one, frame by frame and channel by channel.

    In the orthonormal cosine spectrum, the frequencies that x has become `keep * x + low_std * z`
    and all higher ones `high_std * z`. The white noise z is of full size, and is drawn from `key`.
    """

    source: Geometry
    """The size of x."""
    keep: float
    low_std: float
    high_std: float
    key: int


def halved(geometry: Geometry, stride: int) -> Geometry:
    """Half the height and width, each rounded up to a multiple of `stride`, with all frames."""
    return Geometry(
        width=stride * math.ceil(geometry.width / (2 * stride)),
        height=stride * math.ceil(geometry.height / (2 * stride)),
        frames=geometry.frames,
    )

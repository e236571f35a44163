"""Progressive resolution: when a draft that began at half size must grow, and how.

While the noise drowns a latent's fine detail, the steps lose nothing by leaving that detail out
(arXiv 2605.18736). `enlarge.py` applies a `Growth` to tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gears_engine.core.types import Geometry

_TOLERANCE = 0.01
"""The paper's delta: the error in the prediction that leaving the detail out may cause."""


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


def growth_level(spectrum: Spectrum, small: Geometry) -> float:
    """The noise level below which the detail that `small` cannot hold starts to show."""
    shorter_side = min(small.width, small.height) / spectrum.latent_stride
    finest_frequency = shorter_side / 2
    power = spectrum.power * finest_frequency**-spectrum.exponent
    return 1 / (1 + math.sqrt(_TOLERANCE / (power * (1 + power - _TOLERANCE))))


@dataclass(frozen=True)
class Enlargement:
    """Growth from `small` to `full` on a flow schedule with these `levels`.

    Spreading a latent over more elements dilutes its signal, so it arrives at a higher noise level
    than it left. The paper's deterministic solvers make up for that in one long step. Under our
    stochastic solver that step loses a fifth of the power of the coarsest shapes. So the latent
    rejoins the grid where its level really is, and takes the steps from there again.
    """

    small: Geometry
    full: Geometry
    levels: Sequence[float]

    def growth_step(self, level: float, latest: int) -> int:
        """The step on entering which a draft grows, for a growth `level`. It is at most `latest`."""
        due = [step for step in range(latest) if self.levels[step] <= level]
        step = min(due, default=latest)
        # Rejoining can only add noise. If the grown latent just misses a level of the grid, one
        # more small step is cheaper than a full one from the level above.
        grown = self._grown_level(step)
        nearest = min(self.levels, key=lambda candidate: abs(candidate - grown))
        return step + 1 if grown > nearest and step < latest else step

    def rejoining_step(self, step: int) -> int:
        """The step that a latent takes next, if it grows on entering `step`."""
        grown = self._grown_level(step)
        noisy_enough = [earlier for earlier in range(step + 1) if self.levels[earlier] >= grown]
        return max(noisy_enough, default=0)

    def growth(self, step: int, key: int) -> Growth:
        """From the small latent that enters `step` to the full one that enters `rejoining_step`."""
        level = self.levels[step]
        new_level = self.levels[self.rejoining_step(step)]
        # From pure noise there is no signal to keep.
        keep = self._side_ratio * (1 - new_level) / (1 - level) if level < 1 else 0.0
        missing_variance = max(0.0, new_level**2 - (keep * level) ** 2)
        return Growth(
            source=self.small,
            keep=keep,
            low_std=math.sqrt(missing_variance),
            high_std=new_level,
            key=key,
        )

    @property
    def _side_ratio(self) -> float:
        """An orthonormal transform divides the signal by this: 2, unless a side was rounded."""
        return math.sqrt(self.full.width * self.full.height / (self.small.width * self.small.height))

    def _grown_level(self, step: int) -> float:
        """The level whose ratio of signal to noise a latent has once it is enlarged."""
        level = self.levels[step]
        return self._side_ratio * level / (1 + (self._side_ratio - 1) * level)

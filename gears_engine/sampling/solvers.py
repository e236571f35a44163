"""The coefficients of every sampler, in float64 and free of tensors.

A latent at noise level u is x = (1 - u) * clean + u * noise. Every step has one form, so that one
kernel can take it for any mix of samplers. With m as the estimate of the clean latent, and z as
fresh noise:

    m = p * x + q * prediction
    x' = a * x + b * m + c * m_prev + d * z

Equation numbers are those of the GEARS paper.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

_MA_SDE_CAP = 0.997
"""Equation 13 diverges at pure noise, so the level inside its logarithm is capped at this value."""


class Step(NamedTuple):
    """One solver step. A step with q = 0 needs no prediction, and leaves m_prev as it is."""

    number: int
    """Its place in the schedule, which also keys its noise."""
    timestep: float
    """What the transformer is told of the noise level."""
    p: float
    """The latent's weight in the clean estimate."""
    q: float
    """The prediction's weight in the clean estimate."""
    # The step's `Update`:
    a: float
    b: float
    c: float
    d: float
    next_timestep: float = 0
    """The timestep at which it ends, for a model that is told that too. The last step's is 0."""


class Update(NamedTuple):
    """The weights that make up the next latent."""

    a: float
    """Of the latent."""
    b: float
    """Of the clean estimate."""
    c: float
    """Of the previous clean estimate. It is 0 in a first-order step."""
    d: float
    """Of fresh noise."""


LAST_UPDATE = Update(a=0.0, b=1.0, c=0.0, d=0.0)
"""Every sampler ends on its clean estimate, with no noise."""


class Interval(NamedTuple):
    """The noise levels of one step."""

    level: float
    next_level: float
    previous_level: float | None
    """Where the previous clean estimate was made, if there is one."""


def timestep_of(level: float) -> int:
    return int(1000 * level)


def _dpm_solver(interval: Interval, kappa: float) -> Update:
    """Second-order DPM-Solver++ whose noise has strength `kappa`: 0 is the ODE, 1 the usual SDE."""
    u = interval.level
    u_next = interval.next_level
    u_prev = interval.previous_level

    # This is exp(-h), where h is the step's gain in the log of the signal-to-noise ratio.
    decay = u_next * (1 - u) / (u * (1 - u_next))
    slope = 0.0
    if u_prev is not None and u_prev < 1:  # A step from pure noise has an infinite h.
        previous_decay = u * (1 - u_prev) / (u_prev * (1 - u))
        slope = math.log(decay) / (2 * math.log(previous_decay))
    gain = (1 - u_next) * (1 - decay ** (1 + kappa))
    return Update(
        a=u_next / u * decay**kappa,
        b=gain * (1 + slope),
        c=-gain * slope,
        d=u_next * math.sqrt(1 - decay ** (2 * kappa)),
    )


def _ma_sde_variance(u: float, u_next: float, eta: float) -> float:
    """The square of equation 13: the integral of eta**2 * u / (1 - u) over the step."""
    capped = min(u, _MA_SDE_CAP)
    capped_next = min(u_next, capped)
    integral = math.log((1 - capped_next) / (1 - capped)) - (u - u_next)
    return eta**2 * max(0.0, integral)  # On a fine grid the cap can make it negative.


def _ode(interval: Interval, eta: float) -> Update:
    return _dpm_solver(interval, kappa=0)


def _sde(interval: Interval, eta: float) -> Update:
    return _dpm_solver(interval, kappa=1)


def _ma_sde(interval: Interval, eta: float) -> Update:
    """An Euler step with equation 13's noise, and the score term that makes up for that noise."""
    u = interval.level
    u_next = interval.next_level
    variance = _ma_sde_variance(u, u_next, eta)
    pull = variance / (2 * u**2)
    return Update(
        a=u_next / u - pull,
        b=1 - u_next / u + pull * (1 - u),
        c=0.0,
        d=math.sqrt(variance),
    )


def _ma_sde_integrated(interval: Interval, eta: float) -> Update:
    """Equation 13 diffuses eta**2 / 2 times as fast as the usual SDE, so one solver takes both."""
    return _dpm_solver(interval, kappa=eta**2 / 2)


def _released(interval: Interval, eta: float) -> Update:
    """The authors' code: the SDE step, with equation 13's noise on top."""
    update = _sde(interval, eta)
    # That code takes equation 13's levels from the integer timesteps.
    u = timestep_of(interval.level) / 1000
    u_next = timestep_of(interval.next_level) / 1000
    variance = update.d**2 + _ma_sde_variance(u, u_next, eta)
    return update._replace(d=math.sqrt(variance))


def _euler(interval: Interval, eta: float) -> Update:
    ratio = interval.next_level / interval.level
    return Update(a=ratio, b=1 - ratio, c=0.0, d=0.0)


def _renoise(interval: Interval, eta: float) -> Update:
    """A consistency model's step: the clean estimate, under noise that is all new."""
    return Update(a=0.0, b=1 - interval.next_level, c=0.0, d=interval.next_level)


SAMPLERS: dict[str, Callable[[Interval, float], Update]] = {
    "ode": _ode,
    "sde": _sde,
    "ma-sde-integrated": _ma_sde_integrated,
    "ma-sde": _ma_sde,
    "released": _released,
    "euler": _euler,
    "renoise": _renoise,
}
"""Each is given a step's levels and eta."""

"""What follows for the other settings when a user gives a distilled model's timesteps."""

import functools
import logging
from typing import Any

from gears_engine.core.errors import InputError
from gears_engine.sampling.schedule import flow_schedule

log = logging.getLogger(__name__)

FEW_STEP_DEFAULTS: dict[str, Any] = {
    "guidance": 1.0,
    "guidance_2": None,
    "skip_steps": 0,
    "reuse_guidance": 0.0,
    "progressive": False,
}
"""A distilled model has learnt its guidance, and needs each of its steps, at its trained levels."""


def as_the_model_sees(timesteps: tuple[float, ...], shift: float | None, usual_shift: float) -> tuple[float, ...]:
    """`timesteps` after the `shift` that was given beside them, if any.

    Some configs list timesteps before their shift, and others after it. Only the first kind is
    evenly spaced, so only that is ever shifted.
    """
    count = len(timesteps)
    is_even = all(abs(timestep - 1000 * (1 - i / count)) < 1 for i, timestep in enumerate(timesteps))
    if not is_even:
        refuse_another_shift(shift, usual_shift)
        return timesteps
    if shift is not None:
        return _shifted(count, shift)
    if count > 1:
        _warn_once(count, usual_shift)
    return timesteps


def refuse_another_shift(shift: float | None, usual_shift: float) -> None:
    if shift not in (None, usual_shift):
        raise InputError("shift cannot be changed, because the model's timesteps have had their shift already")


def _shifted(count: int, shift: float) -> tuple[float, ...]:
    return tuple(1000 * level for level in flow_schedule(count, shift).levels[:-1])


@functools.cache
def _warn_once(count: int, shift: float) -> None:
    shifted = ",".join(f"{timestep:.4g}" for timestep in _shifted(count, shift))
    log.warning(
        "These timesteps are evenly spaced, as configs list them before a shift, and are used as they are. "
        "Add --shift %g to get %s, or --shift 1 to keep them.",
        shift,
        shifted,
    )

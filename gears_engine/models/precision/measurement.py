"""Measures each block's 8-bit error on a short guided rollout."""

import logging
import math
from collections.abc import Hashable

import torch
from torch import Tensor

from gears_engine.core.settings import Settings
from gears_engine.models.backbone import Backbone, Denoiser
from gears_engine.models.precision.comparing import ComparingArithmetic
from gears_engine.sampling.schedule import Schedule
from gears_engine.sampling.solvers import Step
from gears_kernels.rehearsal import rehearsal

log = logging.getLogger(__name__)

METHOD_VERSION = 2
"""Part of the cache key. Raise it when the 8-bit arithmetic or the measurement changes."""

_PROMPTS = ("A red fox runs to the right through a snowy forest, in sharp detail", "")
"""The positive and the negative one."""
_BRANCHES = len(_PROMPTS)
_GUIDANCE = 3
_STEPS = 6
_SHIFT = 1
"""Spreads the steps' noise levels evenly, from pure noise down."""

Errors = dict[str, list[float]]
"""For the attention and for the linear layers, each block's worst relative error.

The blocks of a second expert follow those of the first.
"""


def guidance_for(settings: Settings) -> float:
    """A distilled model has learnt its guidance, and more would give it latents that it never sees."""
    return 1 if settings.is_few_step else _GUIDANCE


@torch.inference_mode()
def measure_errors(backbone: Backbone, settings: Settings) -> Errors:
    """It leaves the backbone in the comparing arithmetic, so the caller must set another."""
    log.info("Checking which layers of this checkpoint can run in 8 bits")
    size = math.prod(backbone.latent_shape(settings.geometry))
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(1, size, generator=generator).to(backbone.device)
    texts = [backbone.text_rows(backbone.tokenize(prompt)) for prompt in _PROMPTS]

    blocks: list[ComparingArithmetic] = []
    for expert, steps in enumerate(_steps_of_each_expert(settings)):
        denoiser = backbone.denoiser(settings.geometry, slots=1, branches=_BRANCHES, compiled=False, expert=expert)
        variant = denoiser.assign(0, [backbone.project_text(rows, expert) for rows in texts])
        own_blocks = [ComparingArithmetic(backbone.ops) for _ in range(backbone.block_count)]
        backbone.set_arithmetic(own_blocks, expert)
        blocks += own_blocks

        if backbone.device.type == "cuda":
            # A rehearsal compiles all the kernels at once. Its values mean nothing.
            with rehearsal():
                _predict(denoiser, variant, latent, time_row=0)
            for block in own_blocks:
                block.worst_errors.clear()

        for step in steps:
            time_row = denoiser.time_row(step.timestep, step.next_timestep)
            positive, negative = _predict(denoiser, variant, latent, time_row)
            guided = negative.lerp(positive, guidance_for(settings))
            latent = step.a * latent + step.b * (step.p * latent + step.q * guided)

    errors: Errors = {}
    for part in sorted(backbone.ops.eight_bit):
        errors[part] = [round(float(block.worst_errors[part]), 4) for block in blocks]
    return errors


def _steps_of_each_expert(settings: Settings) -> list[list[Step]]:
    """Together they go from pure noise to none. Each expert gets only levels that it was trained on."""
    boundary = settings.boundary
    if boundary is None:
        return [settings.make_schedule(_STEPS, _SHIFT).jumps(range(_STEPS + 1))]

    high_levels = [1.0, (1 + boundary) / 2, boundary]
    low_levels = [boundary * number / _STEPS for number in reversed(range(_STEPS))]
    schedule = Schedule(high_levels + low_levels)
    steps = schedule.jumps(range(len(schedule) + 1))
    return [steps[: len(high_levels)], steps[len(high_levels) :]]


def _predict(denoiser: Denoiser, variant: Hashable, latent: Tensor, time_row: int) -> Tensor:
    """Both branches, for the one candidate in slot 0."""
    slots = torch.zeros(1, dtype=torch.long, device=latent.device)
    time_rows = torch.full_like(slots, time_row)
    return denoiser(latent, time_rows, slots, variant, _BRANCHES).float()

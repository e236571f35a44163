"""Decides which blocks run in 8 bits, from their measured errors."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gears_engine.core.settings import Settings
from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.backbone import Backbone
from gears_engine.models.precision.measurement import METHOD_VERSION, Errors, guidance_for, measure_errors
from gears_engine.weights.measurements import measured_once
from gears_kernels.ops import ATTENTION, LINEARS

log = logging.getLogger(__name__)

BUDGETS = {ATTENTION: 0.07, LINEARS: 0.09}
"""Relative error of a layer's output: about 1.5 times what Gaussian inputs give."""

BlocksByPart = dict[str, list[int]]


def use_8_bits_where_safe(backbone: Backbone, settings: Settings) -> dict[str, Any]:
    """Switch the blocks to 8 bits, except those over budget. Returns the decision, for the run record.

    There, the blocks of a second expert are numbered on from those of the first.
    """
    errors = _cached_errors(backbone, settings)
    over_budget: BlocksByPart = {}
    for part, block_errors in errors.items():
        over_budget[part] = [block for block, error in enumerate(block_errors) if error > BUDGETS[part]]

    for expert in range(backbone.expert_count):
        first_block = expert * backbone.block_count
        arithmetic = [
            Arithmetic(
                backbone.ops,
                linears_8bit=_is_safe(LINEARS, block, over_budget),
                attention_8bit=_is_safe(ATTENTION, block, over_budget),
            )
            for block in range(first_block, first_block + backbone.block_count)
        ]
        backbone.set_arithmetic(arithmetic, expert)
    _report(over_budget)
    record: dict[str, Any] = {"budgets": BUDGETS, "kept_in_16_bits": over_budget, "errors": errors}
    if backbone.ops.int8_timings:
        record["int8_timings"] = backbone.ops.int8_timings
    return record


def _is_safe(part: str, block: int, over_budget: BlocksByPart) -> bool:
    """A part for which this GPU has no 8-bit kernel was not measured, and has no entry."""
    return part in over_budget and block not in over_budget[part]


def _report(over_budget: BlocksByPart) -> None:
    for part in BUDGETS:
        if part not in over_budget:
            log.warning("This GPU has no faster 8-bit kernel for the %s, so 16 bits are used", part)
        elif over_budget[part]:
            blocks = ", ".join(str(block) for block in over_budget[part])
            log.info("Keeping the %s of blocks %s in 16 bits", part, blocks)


def _cached_errors(backbone: Backbone, settings: Settings) -> Errors:
    if not backbone.ops.eight_bit:
        return {}
    identity = [
        METHOD_VERSION,
        backbone.ops.chosen,
        settings.size,
        settings.frames,
        settings.boundary,
        guidance_for(settings),
        [_fingerprint(backbone.block_weights(expert)) for expert in range(backbone.expert_count)],
    ]
    return measured_once("precision", identity, measure=lambda: measure_errors(backbone, settings), parse=dict)


def _fingerprint(tensors: Iterable[Tensor]) -> list[float]:
    """Tells checkpoints apart without moving their bytes to the host."""
    norms = [torch.linalg.vector_norm(tensor, ord=1, dtype=torch.float32) for tensor in tensors]
    return torch.stack(norms).tolist()

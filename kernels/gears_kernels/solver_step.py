"""Guidance, the solver step and keyed noise in one pass. Without a prediction, it re-noises or skips a step.

    v = negative + w * (positive - negative)      m = p * x + q * v      x' = a * x + b * m + c * m_prev + d * z

`z` is Philox4x32-10 of (key; element // 4, step), made normal by Box-Muller, so it depends on nothing else.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.rehearsal import Launchable

_LOW_32 = 0xFFFFFFFF


def philox(key: Tensor, counter: list[Tensor]) -> list[Tensor]:
    """Four 32-bit words from a 64-bit key and a four-word counter, all held in int64."""
    key_low, key_high = key & _LOW_32, (key >> 32) & _LOW_32
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [(second >> 32) ^ counter[1] ^ key_low, second, (first >> 32) ^ counter[3] ^ key_high, first]
        counter = [word & _LOW_32 for word in counter]
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return counter


def keyed_noise(keys: Tensor, steps: Tensor, size: int) -> Tensor:
    """Standard normal values, [len(keys), size]."""
    quad = torch.arange(-(-size // 4), device=keys.device).expand(len(keys), -1)
    zero = torch.zeros_like(quad)
    words = torch.stack(philox(keys[:, None], [quad, zero + steps[:, None], zero, zero]), -1)
    radial, angular = (((words >> 9).float() + 0.5) * 2.0**-23).unflatten(-1, (2, 2)).unbind(-1)
    radius, angle = (-2 * radial.log()).sqrt(), math.tau * angular
    return torch.stack((radius * angle.cos(), radius * angle.sin()), -1).flatten(1)[:, :size]


def reference(state: Tensor, prediction: Tensor | None, index: Tensor, coefficients: Tensor) -> Tensor:
    """Advance some slots of `state`, fp32 [slots, 2, size], which holds x and m. Returns `state`.

    Per row, `index` starts (slot, key, step) and `coefficients` is (w, p, q, a, b, c, d). `prediction` is
    [branches, rows, size], positive first. A term whose coefficient is zero is left out, since a slot may still hold
    its last user's NaNs.
    """
    slots = index[:, 0]
    w, p, q, a, b, c, d = coefficients.T[..., None]
    x, previous = state[slots].unbind(1)
    new = torch.where(a == 0, 0.0, a * x) + d * keyed_noise(index[:, 1], index[:, 2], state.shape[-1])
    pull = torch.where(c == 0, 0.0, c * previous)
    if prediction is not None:
        positive, negative = prediction[0].float(), prediction[-1].float()
        estimate = p * x + q * (negative + w * (positive - negative))
        pull += b * estimate
        state[:, 1].index_copy_(0, slots, estimate)
    state[:, 0].index_copy_(0, slots, new + pull)
    return state


@triton.jit
def _normal_pair(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    radius = tl.sqrt(-2.0 * tl.log(((first >> 9).to(tl.float32) + 0.5) / 8388608.0))
    angle = 6.283185307179586 * (((second >> 9).to(tl.float32) + 0.5) / 8388608.0)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@Launchable
def _solver_step(
    state: tl.tensor,
    positive: tl.tensor,
    negative: tl.tensor,
    index: tl.tensor,
    coefficients: tl.tensor,
    size: int,
    index_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    index += row * index_stride
    coefficients += row * 7
    quad = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    zero = tl.zeros_like(quad)
    words = tl.philox(tl.load(index + 1), quad, zero + tl.load(index + 2).to(tl.int32), zero, zero)
    z0, z1 = _normal_pair(words[0], words[1])
    z2, z3 = _normal_pair(words[2], words[3])
    noise = tl.interleave(tl.interleave(z0, z2), tl.interleave(z1, z3))

    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = element < size
    at = state + tl.load(index) * 2 * size + element
    x, a = tl.load(at, inside), tl.load(coefficients + 3)
    new = tl.where(a == 0, 0.0, a * x) + tl.load(coefficients + 6) * noise
    c = tl.load(coefficients + 5)
    pull = tl.where(c == 0, 0.0, c * tl.load(at + size, inside))
    if positive is not None:
        wanted = tl.load(positive + row * size + element, inside).to(tl.float32)
        unwanted = tl.load(negative + row * size + element, inside).to(tl.float32)
        guided = unwanted + tl.load(coefficients) * (wanted - unwanted)
        estimate = tl.load(coefficients + 1) * x + tl.load(coefficients + 2) * guided
        pull += tl.load(coefficients + 4) * estimate
        tl.store(at + size, estimate, inside)
    tl.store(at, new + pull, inside)


def fused(state: Tensor, prediction: Tensor | None, index: Tensor, coefficients: Tensor) -> Tensor:
    size, block = state.shape[-1], 1024
    branches = (None, None) if prediction is None else (prediction[0].contiguous(), prediction[-1].contiguous())
    _solver_step[triton.cdiv(size, block), len(index)](
        state, *branches, index, coefficients.contiguous(), size, index.stride(0), block
    )
    return state


def _example(probe: Probe) -> tuple[Any, ...]:
    size, rows = probe.tokens * 64, probe.rows
    index = probe.integers([[rows - row, (2**62 + probe.seed) // (row + 1), 7 * row] for row in range(rows)])
    return probe.floats(rows + 1, 2, size), probe.values(2, rows, size), index, probe.floats(rows, 7)


KERNEL = Kernel("solver_step", fused, reference, _example)

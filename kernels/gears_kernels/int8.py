"""Rotates and quantises vectors to INT8, each with its own scale.

INT8's steps are even, so one outlier channel would leave the others few of them. An orthogonal
rotation first spreads it over a group of channels. Both sides of a product get the same rotation,
which leaves the product as it was.

The rotation is a Kronecker power of the 4x4 matrix that has -1/2 on its diagonal and 1/2 elsewhere,
after ConvRot (arXiv 2512.03673). It is its own inverse. Unlike Sylvester's Hadamard matrix, it does
not pile a group's mean into one channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.fp8 import whole_tokens
from gears_kernels.kernel import ceil_div
from gears_kernels.rehearsal import Launchable

INT8_MAX = 127
"""Triton kernels cannot read a plain global, so they spell it out."""
FIRST_CAPABILITY = (8, 0)
"""The compute capability from which Triton multiplies INT8 on tensor cores."""
_MOST_STAGES = 4
"""They mix groups of 256 channels."""


def rotation_stages(width: int) -> int:
    """Each stage makes the groups 4 times larger, as long as they divide `width`."""
    stages = 0
    while stages < _MOST_STAGES and width % 4 ** (stages + 1) == 0:
        stages += 1
    return stages


def rotated(x: Tensor) -> Tensor:
    """`x` in fp32, with its last dimension rotated."""
    x = x.float()
    for stage in range(rotation_stages(x.shape[-1])):
        fours = x.unflatten(-1, (-1, 4, 4**stage))
        x = (fours.sum(-2, keepdim=True) / 2 - fours).flatten(-3)
    return x


def scale_of(x: Tensor, dims: tuple[int, ...] = (-1,)) -> Tensor:
    """The smallest scale at which `x` fits INT8 along `dims`, which are kept."""
    return x.abs().amax(dims, keepdim=True).clamp(min=1e-12) / INT8_MAX


def reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """The INT8 values of `x` rotated, and an fp32 scale for each vector."""
    x = rotated(x)
    scales = scale_of(x)
    return (x / scales).round().to(torch.int8), scales.squeeze(-1)


@triton.jit
def _mix_fours(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    fours = tl.reshape(x, (x.shape[0], x.shape[1] // (4 * STRIDE), 4, STRIDE))
    mixed = 0.5 * tl.sum(fours, 2, keep_dims=True) - fours
    return tl.reshape(mixed, (x.shape[0], x.shape[1]))


@triton.jit
def rotate_tile(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """`rotated` for an fp32 tile, [vectors, channels]."""
    for stage in tl.static_range(STAGES):
        x = _mix_fours(x, 1 << 2 * stage)
    return x


@triton.jit
def to_int8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.floor(x * (1 / scale) + 0.5).to(tl.int8)


@Launchable
def _quantise_to_int8(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes TOKENS whole tokens."""
    token, offset, inside = whole_tokens(tokens, WIDTH, BLOCK, TOKENS)
    x = tl.load(source + offset, mask=inside, other=0.0).to(tl.float32)
    x = rotate_tile(x, STAGES)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / 127
    tl.store(values + offset, to_int8(x, scale), mask=inside)
    tl.store(scales + token, scale, mask=token < tokens)


def fused(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    tile_tokens = max(1, 2048 // block)
    grid = (ceil_div(scales.numel(), tile_tokens),)
    _quantise_to_int8[grid](
        source=x.contiguous(),
        values=values,
        scales=scales,
        tokens=scales.numel(),
        WIDTH=width,
        STAGES=rotation_stages(width),
        BLOCK=block,
        TOKENS=tile_tokens,
        num_warps=max(4, block // 1024),
    )
    return values, scales

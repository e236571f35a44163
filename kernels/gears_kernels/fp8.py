"""Quantises tokens to FP8, each with its own scale."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.rehearsal import Launchable

E4M3 = torch.float8_e4m3fn
TOLERANCE = 0.04
"""Of a kernel that gives E4M3, where a value that rounds the other way is off by a whole step."""


def reference(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    """E4M3 values of `x` or its GELU, and their sizes: [2, ...], each row's scale and its Euclidean length."""
    x = F.gelu(x.float(), approximate="tanh") if gelu else x.float()
    scale = x.abs().amax(-1).clamp(min=1e-12) / 448
    return (x / scale[..., None]).to(E4M3), torch.stack((scale, x.norm(dim=-1)))


def within(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values of `x`, and sizes without lengths, for a kernel that sees no whole row and so takes a bound's scale.

    E4M3 is a floating type, so a bound some hundreds of times too high costs no precision.
    """
    scale = scale.expand(x.shape[:-1])
    return (x / scale[..., None]).clamp(-448, 448).to(E4M3), scale[None].contiguous()


def unscaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """An output that is not FP8, and its empty sizes."""
    return x, x.new_empty(0, dtype=torch.float32)


def empty_output(like: Tensor, in_fp8: bool) -> tuple[Tensor, Tensor]:
    """As `within` or `unscaled` returns it."""
    if not in_fp8:
        return unscaled(like.new_empty(like.shape))
    return like.new_empty(like.shape, dtype=E4M3), like.new_empty(1, *like.shape[:-1], dtype=torch.float32)


@triton.jit
def store_quantised(
    x: tl.tensor, values: tl.tensor, inside: tl.tensor, sizes: tl.tensor, in_rows: tl.tensor, rows: int
) -> None:
    """Store a tile of whole rows as `reference` returns them. `x` is zero outside its width."""
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / 448
    tl.store(values, (x * (1 / scale)).to(values.dtype.element_ty), inside)
    tl.store(sizes, scale, in_rows)
    tl.store(sizes + rows, tl.sqrt(tl.sum(x * x, 1, keep_dims=True)), in_rows)


@Launchable
def _quantise(
    source: tl.tensor,
    values: tl.tensor,
    sizes: tl.tensor,
    rows: int,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    if GELU:
        x *= tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
    store_quantised(x, values + at, inside, sizes + row, row < rows, rows)


def empty_quantised(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty(like.shape, dtype=E4M3), like.new_empty(2, *like.shape[:-1], dtype=torch.float32)


def fused(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    values, sizes = empty_quantised(x)
    rows, block = sizes[0].numel(), triton.next_power_of_2(x.shape[-1])
    tile = max(1, 4096 // block)
    _quantise[(triton.cdiv(rows, tile),)](
        x.contiguous(), values, sizes, rows, gelu, x.shape[-1], block, tile, num_warps=max(4, block // 1024)
    )
    return values, sizes


def example(probe: Probe) -> tuple[Any, ...]:
    return (probe.values(probe.rows, probe.tokens, probe.width) * probe.values(probe.rows, probe.tokens, 1).exp(),)


KERNEL = Kernel("quantise", opaque("quantise", fused, reference), reference, example)

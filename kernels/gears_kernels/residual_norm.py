"""Gate, residual add, LayerNorm and modulation in one pass over the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8
from gears_kernels._triton import tl, triton
from gears_kernels.fp8 import store_quantised
from gears_kernels.kernel import Kernel, Probe, opaque


def reference(
    x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return `x + gate * update` and its LayerNorm times `scale` plus `shift`.

    `x` and `update` are [rows, tokens, width]. The others are fp32, [rows, width] or [width].
    """
    total = torch.addcmul(x.float(), update.float(), gate.unsqueeze(-2))
    normed = F.layer_norm(total, total.shape[-1:], eps=eps)
    return total.to(x.dtype), torch.addcmul(shift.unsqueeze(-2), normed, scale.unsqueeze(-2)).to(x.dtype)


def reference_fp8(
    x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same, with the normed tokens quantised for an FP8 linear layer."""
    total, normed = reference(x.float(), update, gate, scale, shift, eps)
    return total.to(x.dtype), *fp8.quantise_reference(normed)


@triton.jit
def _residual_norm(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    total_out: tl.tensor,
    normed_out: tl.tensor,
    sizes_out: tl.tensor,
    tokens: int,
    gate_stride: int,
    scale_stride: int,
    shift_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    in_width = channel < WIDTH
    inside = in_width & (token < tokens)
    at = (row * tokens + token) * WIDTH + channel

    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    change = tl.load(update + at, inside, 0.0).to(tl.float32)
    total += change * tl.load(gate + row * gate_stride + channel, in_width, 0.0)
    tl.store(total_out + at, total, inside)

    centred = tl.where(in_width, total - tl.sum(total, 1, keep_dims=True) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    normed *= tl.load(scale + row * scale_stride + channel, in_width, 0.0)
    normed += tl.load(shift + row * shift_stride + channel, in_width, 0.0)
    if sizes_out is None:
        tl.store(normed_out + at, normed, inside)
    else:
        sizes = sizes_out + row * tokens + token
        store_quantised(normed, normed_out + at, inside, sizes, token < tokens, tl.num_programs(1) * tokens)


def _launch(
    x: Tensor, update: Tensor, vectors: Sequence[Tensor], eps: float, normed: Tensor, sizes: Tensor | None
) -> Tensor:
    rows, tokens, width = x.shape
    vectors = [(vector if vector.stride(-1) == 1 else vector.contiguous()).expand(rows, width) for vector in vectors]
    total, block = x.new_empty(x.shape), triton.next_power_of_2(width)
    tile = max(1, 2048 // block)
    _residual_norm[triton.cdiv(tokens, tile), rows](
        *(x.contiguous(), update.contiguous(), *vectors, total, normed, sizes),
        *(tokens, *(vector.stride(0) for vector in vectors), eps, width, block, tile),
        num_warps=max(4, block // 512),
    )
    return total


def fused(x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed = x.new_empty(x.shape)
    return _launch(x, update, (gate, scale, shift), eps, normed, None), normed


def fused_fp8(
    x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    values, sizes = fp8.empty_quantised(x)
    return _launch(x, update, (gate, scale, shift), eps, values, sizes), values, sizes


def _example(probe: Probe) -> tuple[Any, ...]:
    x, update = probe.values(2, probe.rows, probe.tokens, probe.width)
    gate, scale = probe.floats(probe.rows, 2, probe.width).unbind(1)
    return x + 3, update, gate, scale, probe.floats(probe.width), 1e-6


KERNEL = Kernel("residual_norm", opaque("residual_norm", fused, reference), reference, _example)
KERNEL_FP8 = Kernel(
    "residual_norm_fp8", opaque("residual_norm_fp8", fused_fp8, reference_fp8), reference_fp8, _example, 0.02
)

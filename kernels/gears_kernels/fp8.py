"""FP8 linear layers, with a scale per token and per output channel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque

E4M3 = torch.float8_e4m3fn


class Fp8Affine(NamedTuple):
    weight: Tensor
    scale: Tensor
    bias: Tensor
    reach: Tensor
    """The longest row of the weight and the largest bias: `length * reach[0] + reach[1]` bounds every output."""

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> Fp8Affine:
        values, (scale, length) = quantise_reference(weight)
        return cls(values, scale.clone(), bias, torch.stack((length.max(), bias.float().abs().max())))


def quantise_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, and [2, ...] that holds each row's scale and its Euclidean length."""
    x = x.float()
    scale = x.abs().amax(-1).clamp(min=1e-12) / 448
    return (x / scale[..., None]).to(E4M3), torch.stack((scale, x.norm(dim=-1)))


@triton.jit
def store_quantised(
    x: tl.tensor, values: tl.tensor, inside: tl.tensor, sizes: tl.tensor, in_rows: tl.tensor, rows: int
) -> None:
    """Store a tile of whole rows as `quantise_reference` returns them. `x` is zero outside its width."""
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / 448
    tl.store(values, (x * (1 / scale)).to(values.dtype.element_ty), inside)
    tl.store(sizes, scale, in_rows)
    tl.store(sizes + rows, tl.sqrt(tl.sum(x * x, 1, keep_dims=True)), in_rows)


@triton.jit
def _quantise(
    x: tl.tensor,
    values: tl.tensor,
    sizes: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    store_quantised(tl.load(x + at, inside, 0.0).to(tl.float32), values + at, inside, sizes + row, row < rows, rows)


def empty_quantised(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty(like.shape, dtype=E4M3), like.new_empty(2, *like.shape[:-1], dtype=torch.float32)


def quantise_fused(x: Tensor) -> tuple[Tensor, Tensor]:
    values, sizes = empty_quantised(x)
    rows, block = sizes[0].numel(), triton.next_power_of_2(x.shape[-1])
    tile = max(1, 4096 // block)
    _quantise[(triton.cdiv(rows, tile),)](x.contiguous(), values, sizes, rows, x.shape[-1], block, tile)
    return values, sizes


def linear_reference(
    values: Tensor, sizes: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, reach: Tensor
) -> Tensor:
    return (F.linear(values.float(), weight.float()) * sizes[0, ..., None] * scale + bias).to(bias.dtype)


def linear_fused(values: Tensor, sizes: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, reach: Tensor) -> Tensor:
    rows = values.flatten(0, -2)
    out = torch._scaled_mm(
        rows, weight.T, sizes[0].view(-1, 1), scale[None], bias, None, bias.dtype, use_fast_accum=True
    )
    return out.unflatten(0, values.shape[:-1])


def linear_gelu_reference(
    values: Tensor, sizes: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's output scale comes from a bound, since no tile of the product sees a whole row.

    E4M3 is a floating type, so a bound some tens of times too high costs no precision. The lengths are not measured.
    """
    out = F.gelu(linear_reference(values, sizes, weight, scale, bias.float(), reach), approximate="tanh")
    out_scale = (sizes[1] * reach[0] + reach[1] + 1e-12) / 448
    return (out / out_scale[..., None]).clamp(max=448).to(E4M3), out_scale[None]


@triton.jit
def _linear_gelu(
    values: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    reach: tl.tensor,
    out_scales: tl.tensor,
    rows: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    # Neighbouring programs share a few tiles of rows, which then stay in the L2 cache.
    per_group = GROUP * tl.cdiv(OUTPUTS, COLUMNS)
    group, within = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(rows, ROWS) - group * GROUP, GROUP)
    top, left = (group * GROUP + within % height) * ROWS, within // height * COLUMNS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, INPUTS, DEPTH):
        total = tl.dot(values.load([top, depth]), weight.load([left, depth]).T, total)

    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    x = total * tl.load(sizes + row, row < rows)[:, None] * tl.load(scale + column, column < OUTPUTS)[None, :]
    x += tl.load(bias + column, column < OUTPUTS).to(tl.float32)[None, :]
    out_scale = (tl.load(sizes + rows + row, row < rows) * tl.load(reach) + tl.load(reach + 1) + 1e-12) / 448
    tl.store(out_scales + row, out_scale, (row < rows) & (left == 0))
    half = x * (0.5 / out_scale)[:, None]
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [inner], tl.float32, True, 1)
    out.store([top, left], (half + half * tanh).to(tl.float8e4nv))


GELU_TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 128, "GROUP": 16, "num_warps": 4, "num_stages": 3}


def linear_gelu_fused(
    values: Tensor, sizes: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    (outputs, inputs), rows = weight.shape, sizes[0].numel()
    out, out_scales = values.new_empty(*values.shape[:-1], outputs), torch.empty_like(sizes[:1])
    height, width, depth = (GELU_TILE[name] for name in ("ROWS", "COLUMNS", "DEPTH"))
    _linear_gelu[(triton.cdiv(rows, height) * triton.cdiv(outputs, width),)](
        TensorDescriptor.from_tensor(values.view(rows, inputs), [height, depth]),
        TensorDescriptor.from_tensor(weight, [width, depth]),
        TensorDescriptor.from_tensor(out.view(rows, outputs), [height, width]),
        *(sizes, scale, bias, reach, out_scales, rows, inputs, outputs),
        **GELU_TILE,
    )
    return out, out_scales


def _tokens(probe: Probe) -> tuple[Any, ...]:
    return (probe.values(probe.rows, probe.tokens, probe.width) * probe.values(probe.rows, probe.tokens, 1).exp(),)


def _tokens_and_layer(probe: Probe) -> tuple[Any, ...]:
    weight = probe.values(2 * probe.width + 16, probe.width, std=probe.width**-0.5)
    return *quantise_reference(*_tokens(probe)), *Fp8Affine.of(weight, probe.values(len(weight)))


def _kernel(name: str, fused: Any, reference: Any, example: Any) -> Kernel:
    # A value that rounds the other way is off by a whole E4M3 step.
    return Kernel(name, opaque(name, fused, reference), reference, example, 0.02)


QUANTISE = _kernel("quantise", quantise_fused, quantise_reference, _tokens)
LINEAR = _kernel("linear_fp8", linear_fused, linear_reference, _tokens_and_layer)
LINEAR_GELU = _kernel("linear_gelu_fp8", linear_gelu_fused, linear_gelu_reference, _tokens_and_layer)

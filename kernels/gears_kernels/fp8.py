"""Quantises tokens to FP8, each with its own scale.

Operations pass tokens on as a pair, the values and their fp32 `token_scales`:

- `token_scales[0]` is what each token's E4M3 values are to be multiplied by.
- `token_scales[1]` is each token's Euclidean length, if the kernel that made them saw whole tokens.
- An output in 16 bits has empty `token_scales`, because a torch operator cannot return None.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, ceil_div, opaque
from gears_kernels.rehearsal import Launchable

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448
"""Its largest value. Triton kernels cannot read a plain global, so they spell it out."""
TOLERANCE = 0.04
"""Of a kernel that gives E4M3, where a value that rounds the other way is off by a whole step."""


def reference(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    """E4M3 values of `x` or its GELU, and their token scales with lengths."""
    x = x.float()
    if gelu:
        x = F.gelu(x, approximate="tanh")
    scale = x.abs().amax(-1).clamp(min=1e-12) / E4M3_MAX
    values = (x / scale[..., None]).to(E4M3)
    length = x.norm(dim=-1)
    return values, torch.stack((scale, length))


def at_scale(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values of `x` at a given `scale`, and their token scales without lengths.

    A kernel that sees no whole token takes the scale from a bound on its values. E4M3 is a floating
    type, so a bound some hundreds of times too high costs no precision.
    """
    scale = scale.expand(x.shape[:-1])
    values = (x / scale[..., None]).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return values, scale[None].contiguous()


def unscaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """An output that is not FP8, and its empty token scales."""
    return x, x.new_empty(0, dtype=torch.float32)


def empty_output(like: Tensor, in_fp8: bool) -> tuple[Tensor, Tensor]:
    """Room for what `at_scale` returns if `in_fp8`, and otherwise for what `unscaled` does."""
    if not in_fp8:
        return unscaled(like.new_empty(like.shape))
    values = like.new_empty(like.shape, dtype=E4M3)
    token_scales = like.new_empty(1, *like.shape[:-1], dtype=torch.float32)
    return values, token_scales


def empty_quantised(like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for what `reference` returns."""
    values = like.new_empty(like.shape, dtype=E4M3)
    token_scales = like.new_empty(2, *like.shape[:-1], dtype=torch.float32)
    return values, token_scales


@triton.jit
def store_quantised(
    x: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    token_scales: tl.tensor,
    is_token: tl.tensor,
    tokens: int,
) -> None:
    """Store a tile of whole tokens as `reference` returns them. `x` is zero outside its width.

    `values` and `token_scales` point at the tile's places, with `inside` and `is_token` as their
    masks. `tokens` counts those of the whole tensor, which is how far on the lengths lie.
    """
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / 448
    tl.store(values, (x * (1 / scale)).to(values.dtype.element_ty), mask=inside)
    tl.store(token_scales, scale, mask=is_token)
    lengths = token_scales + tokens
    tl.store(lengths, tl.sqrt(tl.sum(x * x, 1, keep_dims=True)), mask=is_token)


@triton.jit
def whole_tokens(tokens: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The numbers of this program's tokens, the offsets of their values, and which of those exist."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    return token, token * WIDTH + channel, (token < tokens) & (channel < WIDTH)


@triton.jit
def tanh_gelu(x: tl.tensor) -> tl.tensor:
    """GELU's tanh form, since (1 + tanh(u)) / 2 = sigmoid(2u)."""
    return x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


@Launchable
def _quantise(
    source: tl.tensor,
    values: tl.tensor,
    token_scales: tl.tensor,
    tokens: int,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes TOKENS whole tokens."""
    token, offset, inside = whole_tokens(tokens, WIDTH, BLOCK, TOKENS)
    x = tl.load(source + offset, mask=inside, other=0.0).to(tl.float32)
    if GELU:
        x = tanh_gelu(x)
    store_quantised(x, values + offset, inside, token_scales + token, token < tokens, tokens)


def fused(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    values, token_scales = empty_quantised(x)
    tokens = token_scales[0].numel()
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    tile_tokens = max(1, 4096 // block)
    grid = (ceil_div(tokens, tile_tokens),)
    _quantise[grid](
        source=x.contiguous(),
        values=values,
        token_scales=token_scales,
        tokens=tokens,
        GELU=gelu,
        WIDTH=width,
        BLOCK=block,
        TOKENS=tile_tokens,
        num_warps=max(4, block // 1024),
    )
    return values, token_scales


def example(probe: Probe) -> tuple[Any, ...]:
    x = probe.values(probe.rows, probe.tokens, probe.width)
    magnitudes = probe.values(probe.rows, probe.tokens, 1).exp()
    return (x * magnitudes,)


KERNEL = Kernel(
    name="quantise",
    fused=opaque("quantise", fused, shapes=reference),
    reference=reference,
    example=example,
)

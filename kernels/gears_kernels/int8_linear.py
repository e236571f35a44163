"""A linear layer in INT8, for GPUs from Ampere on. `linear` calls it for a layer with INT8 weights.

It takes 16-bit tokens and quantises them itself, because their rotation needs whole groups of channels.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from gears_kernels import int8
from gears_kernels._triton import tl
from gears_kernels.fp8 import tanh_gelu
from gears_kernels.kernel import ceil_div
from gears_kernels.rehearsal import Launchable

# With 3 stages these take 96 KiB of shared memory. A block gets 99 on sm_86, sm_89 and sm_120.
_TILE_TOKENS = 128
_TILE_OUTPUTS = 256
_STEP_DEPTH = 64
_BAND = 8
"""Tiles of tokens that pass over the weights together, so that both stay in the L2 cache."""


def reference(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    """`weight` and `scale` are what `int8.reference` makes of the layer's weights."""
    values, token_scales = int8.reference(x)
    products = F.linear(values.float(), weight.float())
    return (products * token_scales[..., None] * scale + bias).to(bias.dtype)


@Launchable
def _int8_product(
    x: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GELU: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A program makes one tile of the output. Programs go down a band's tiles, then across."""
    tiles_per_band = BAND * tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    band_top = tl.program_id(0) // tiles_per_band * BAND
    band_height = tl.minimum(BAND, tl.cdiv(tokens, TILE_TOKENS) - band_top)
    in_band = tl.program_id(0) % tiles_per_band
    token = (band_top + in_band % band_height) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    output = in_band // band_height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]

    # Past either edge the last vector is read again, so that the loop needs no masks for them.
    channel = tl.arange(0, STEP)
    x += tl.minimum(token, tokens - 1).to(tl.int64) * DEPTH + channel[None, :]
    weight += tl.minimum(output, OUTPUTS - 1) * DEPTH + channel[:, None]

    products = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.int32)
    # Two products a turn. With one, Triton 3.8 carries its operands into the next turn at a register
    # for each byte, and spills.
    for turn in range(0, DEPTH, 2 * STEP):
        for half in tl.static_range(2):
            start = turn + half * STEP
            if DEPTH % (2 * STEP) == 0:
                x_part = tl.load(x + start)
                weight_part = tl.load(weight + start)
            else:
                in_depth = start + channel < DEPTH
                x_part = tl.load(x + start, mask=in_depth[None, :], other=0)
                weight_part = tl.load(weight + start, mask=in_depth[:, None], other=0)
            products = tl.dot(x_part, weight_part, products, out_dtype=tl.int32)

    is_token = token < tokens
    is_output = output < OUTPUTS
    y = products.to(tl.float32) * tl.load(token_scales + token, mask=is_token, other=0.0)
    y *= tl.load(weight_scales + output, mask=is_output, other=0.0)
    y += tl.load(bias + output, mask=is_output, other=0.0).to(tl.float32)
    if GELU:
        y = tanh_gelu(y)
    tl.store(out + token.to(tl.int64) * OUTPUTS + output, y, mask=is_token & is_output)


def fused(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, gelu: bool = False) -> Tensor:
    """`reference`, or its tanh GELU, in two launches."""
    values, token_scales = int8.fused(x)
    tokens = token_scales.numel()
    outputs, depth = weight.shape
    out = bias.new_empty(*x.shape[:-1], outputs)
    grid = (ceil_div(tokens, _TILE_TOKENS) * ceil_div(outputs, _TILE_OUTPUTS),)
    _int8_product[grid](
        x=values,
        token_scales=token_scales,
        weight=weight.contiguous(),
        weight_scales=scale,
        bias=bias,
        out=out,
        tokens=tokens,
        DEPTH=depth,
        OUTPUTS=outputs,
        GELU=gelu,
        TILE_TOKENS=_TILE_TOKENS,
        TILE_OUTPUTS=_TILE_OUTPUTS,
        STEP=_STEP_DEPTH,
        BAND=_BAND,
        num_warps=8,
        num_stages=3,
    )
    return out

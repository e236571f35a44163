"""8-bit self-attention from the QKV projection's output.

`quantise` norms, rotates and quantises it, and `csrc/attention.cu` attends.

Two changes prepare INT8, and neither alters the softmax. Keys lose an estimate of their mean, which
is often far larger than what tells them apart. A Hadamard rotation then spreads any outlier channel
of queries and keys over 32 channels.
"""

from __future__ import annotations

import math
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8, hopper_attention, nvrtc, qk_norm_rope
from gears_kernels._triton import tl
from gears_kernels.attention import query_gain
from gears_kernels.hopper_attention import NATURAL_SCALE, VALUE_PANEL, Scales
from gears_kernels.kernel import Kernel, Probe, ceil_div, contiguous_or_none, opaque
from gears_kernels.qk_norm_rope import rotate
from gears_kernels.rehearsal import Launchable

KEYS = hopper_attention.KEYS[8]
"""Per tile. Its values share a scale."""
_RUN = KEYS // 4
"""Consecutive keys that share a scale."""
_SAMPLED_KEYS = 64
"""Evenly spaced keys whose mean stands for that of all.

Any vector would be exact; a close one is accurate.
"""
_LONGEST = 506
"""The greatest length of a query or key in steps of INT8, before rounding.

It keeps logits within 2^18, and is a typical query's length.
"""
_HADAMARD_CHANNELS = 32
"""Per transform. They are also what one thread of `csrc/quantise_attention.cu` holds."""
_MOST_BLOCK_HEADS = 6
_TOP_CODE = 126
"""The bits of the largest finite E4M3 value."""


class Quantised(NamedTuple):
    """The inputs of `hopper_attention.run` in 8 bits."""

    q: Tensor
    k: Tensor
    v: Tensor
    scales: Scales


class Problem(nvrtc.Parameters):
    """`Problem` of `csrc/quantise_attention.cu`."""

    __slots__ = ()
    _fields_ = (
        ("qkv", c_void_p),
        ("squares", c_void_p),
        ("weight", c_void_p),
        ("rope", c_void_p),
        ("means", c_void_p),
        ("out", c_void_p),
        ("query_scales", c_void_p),
        ("tile_scales", c_void_p),
        ("tokens", c_int),
        ("heads", c_int),
        ("block_heads", c_int),
        ("eps", c_float),
    )


def reference(
    qkv: Tensor,
    squares: Tensor | None,
    weight: Tensor | None,
    rope: Tensor | None,
    eps: float,
    in_fp8: bool,
) -> tuple[Tensor, Tensor]:
    """The kernels' arithmetic, step by step. Returns the output and its token scales.

    Arguments are those of `qk_norm_rope`, and per token the sums of squares of its query, key and
    value. Without them queries and keys are taken as they are. The softmax scale is `NATURAL_SCALE`.
    """
    if weight is None or rope is None:
        qk = qkv[:, :, :2].float()
    else:
        qk = qk_norm_rope.reference(qkv.float(), weight, rope, eps)
    # From here on they are [rows, heads, tokens, head_dim].
    q, k = qk.permute(2, 0, 3, 1, 4)
    v = qkv[:, :, 2].transpose(1, 2).float()

    tokens = qkv.shape[1]
    sampled = torch.arange(_SAMPLED_KEYS, device=qkv.device) * tokens // _SAMPLED_KEYS
    q = _hadamard(q)
    k = _hadamard(k - k[:, :, sampled].mean(2, keepdim=True))

    # Copies of the last key fill the last tile, since they change no scale.
    to_whole_tiles = (0, 0, 0, -tokens % KEYS)
    k = F.pad(k, to_whole_tiles, "replicate")
    v = F.pad(v, to_whole_tiles).unflatten(2, (-1, KEYS))

    logits = _int8_logits(q, k)
    logits[..., tokens:] = -math.inf
    weights = _e4m3_weights(logits)

    v_scales = v.abs().amax((-2, -1), keepdim=True).clamp(min=1e-12) / fp8.E4M3_MAX
    v = (v / v_scales).to(fp8.E4M3).float() * v_scales
    out = weights @ v.flatten(2, 3) / weights.sum(-1, keepdim=True)
    out = out.transpose(1, 2).flatten(2).contiguous()
    if not in_fp8:
        return fp8.unscaled(out.to(qkv.dtype))
    # No mean of a row's values can pass the largest of them.
    row_scales = v_scales.flatten(1).amax(1, keepdim=True)
    return fp8.at_scale(out, row_scales)


def _hadamard(x: Tensor) -> Tensor:
    """Rotate groups of channels. Their order changes too, but alike for queries and keys."""
    matrix = x.new_ones(1, 1)
    while len(matrix) < _HADAMARD_CHANNELS:
        top = torch.cat((matrix, matrix), 1)
        bottom = torch.cat((matrix, -matrix), 1)
        matrix = torch.cat((top, bottom))
    # A group is what one of the kernel's threads holds: 8 channels from each quarter of the head.
    groups = x.unflatten(-1, (4, -1, 8)).transpose(-3, -2).flatten(-2)
    return (groups @ matrix).flatten(-2) * _HADAMARD_CHANNELS**-0.5


def _int8_scale(x: Tensor) -> Tensor:
    """For each vector, the smallest scale at which it fits INT8 and is no longer than `_LONGEST`."""
    by_peak = x.abs().amax(-1) / 127
    by_length = x.norm(dim=-1) / _LONGEST
    return torch.maximum(by_peak, by_length).clamp(min=1e-14)[..., None]


def _int8_logits(q: Tensor, k: Tensor) -> Tensor:
    """The logits of queries with a scale each, and of keys with a scale for each run."""
    q_scales = _int8_scale(q)
    runs = k.unflatten(2, (-1, _RUN))
    run_scales = _int8_scale(runs).amax(-2, keepdim=True)
    k_scales = run_scales.expand_as(runs[..., :1]).flatten(2, 3)
    products = (q / q_scales).round() @ (k / k_scales).round().mT
    # The kernel drops their low 8 bits, and takes the middle of what those could have been.
    return ((products / 256).floor() + 0.5) * (256 * q_scales) * k_scales.mT


def _e4m3_weights(logits: Tensor) -> Tensor:
    """The softmax's weights before they are normalised, rounded against the peak of their tile."""
    logits = logits.unflatten(-1, (-1, KEYS))
    tile_peaks = logits.amax(-1, keepdim=True)
    # E4M3 has 8 codes to a power of two, so the code stands in for the exponential.
    codes = (8 * (logits - tile_peaks) + _TOP_CODE).round().clamp(min=0).to(torch.uint8)
    tile_weights = (tile_peaks - tile_peaks.amax(-2, keepdim=True)).exp2()
    return (codes.view(fp8.E4M3).float() * tile_weights).flatten(-2)


@Launchable
def _key_means(
    qkv: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    means: tl.tensor,
    row_scales: tl.tensor,
    tokens: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """A program averages the sampled keys of one head and row, after their norm and rotation."""
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token = (tl.arange(0, SAMPLES) * tokens // SAMPLES)[:, None]
    channel = tl.arange(0, HEAD_DIM)
    key = (row * tokens + token) * 3 + 1  # Its index among all queries, keys and values.
    x = tl.load(qkv + (key * HEADS + head) * HEAD_DIM + channel[None, :]).to(tl.float32)
    if weight is not None:
        x *= tl.rsqrt(tl.load(squares + key) / (HEADS * HEAD_DIM) + eps)
        x *= tl.load(weight + (HEADS + head) * HEAD_DIM + channel)[None, :]
        x = rotate(x, tl.load(rope + token * HEAD_DIM + channel[None, :]))
    tl.store(means + (row * HEADS + head) * HEAD_DIM + channel, tl.sum(x, 0) / SAMPLES)
    if head == 0:
        tl.store(row_scales + row, 0.0)  # For `_quantise_values` to raise.


@Launchable
def _quantise_values(
    qkv: tl.tensor,
    out: tl.tensor,
    tile_scales: tl.tensor,
    row_scales: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one tile of one head's values, and stores it as `csrc/softmax_8.cuh` reads it."""
    head = tl.program_id(0)
    tile = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    place = tl.arange(0, TILE)[:, None]
    channel = tl.arange(0, HEAD_DIM)[None, :]
    # Of every 16 places in the second product, each lane of a quad supplies the weights of its
    # next 4 keys.
    token = tile * TILE + place // 4 % 4 * (TILE // 4) + place // 16 * 4 + place % 4
    value = (row * tokens + token) * 3 + 2  # Its index among all queries, keys and values.
    source = qkv + (value * HEADS + head) * HEAD_DIM + channel
    x = tl.load(source, mask=token < tokens, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / 448
    tl.atomic_max(row_scales + row, scale, sem="relaxed")

    # Each lane of a quad gets 2 of every 8 output columns. In this order they are runs of 16
    # channels.
    column = channel // 64 * 64 + channel % 16 // 2 * 8 + channel % 64 // 16 * 2 + channel % 2
    row_and_head = row * HEADS + head
    tiles = tl.num_programs(1)
    # After a spare tile, each of a tile's 4 runs has a pair of scales: of its keys, then of the
    # values.
    run = (row_and_head * (tiles + 1) + 1 + tile) * 4 + tl.arange(0, 4)
    tl.store(tile_scales + run * 2 + 1, scale)
    # The values are transposed, in panels of 128 keys.
    panel_start = (row_and_head * tiles + tile) * TILE + place // 128 * 128
    destination = out + panel_start * HEAD_DIM + column * 128 + place % 128
    tl.store(destination, (x * (1 / scale)).to(out.dtype.element_ty))


def quantise(
    qkv: Tensor,
    squares: Tensor | None,
    weight: Tensor | None,
    rope: Tensor | None,
    eps: float,
) -> Quantised:
    """Three launches: the keys' means, then queries and keys to INT8, then values to E4M3."""
    hopper_attention.require_support(qkv)
    qkv = qkv.contiguous()
    squares = contiguous_or_none(squares)
    weight = contiguous_or_none(weight)
    rope = contiguous_or_none(rope)

    rows, tokens, _, heads, head_dim = qkv.shape
    tiles = ceil_div(tokens, KEYS)
    padded_tokens = tiles * KEYS
    panels = padded_tokens // VALUE_PANEL
    qk = qkv.new_empty(2, rows, heads, padded_tokens, head_dim, dtype=torch.int8)
    v = qkv.new_empty(rows, heads, panels, head_dim, VALUE_PANEL, dtype=fp8.E4M3)
    means = qkv.new_empty(rows, heads, head_dim, dtype=torch.float32)
    scales = Scales(
        queries=qkv.new_empty(rows, heads, tokens, dtype=torch.float32),
        # `_quantise_values` shows the layout.
        tiles=qkv.new_empty(rows, heads, 8 * (tiles + 1), dtype=torch.float32),
        rows=means.new_empty(rows),
    )

    _key_means[heads, rows](
        qkv=qkv,
        squares=squares,
        weight=weight,
        rope=rope,
        means=means,
        row_scales=scales.rows,
        tokens=tokens,
        eps=eps,
        HEADS=heads,
        HEAD_DIM=head_dim,
        SAMPLES=_SAMPLED_KEYS,
        num_warps=8,
    )
    # With all 12 heads to a block, it takes 118 us against 110 at Wan-1.3B's size.
    block_heads = min(ceil_div(heads, 3), _MOST_BLOCK_HEADS)
    problem = Problem(
        qkv=nvrtc.address(qkv),
        squares=nvrtc.address(squares),
        weight=nvrtc.address(weight),
        rope=nvrtc.address(rope),
        means=nvrtc.address(means),
        out=nvrtc.address(qk),
        query_scales=nvrtc.address(scales.queries),
        tile_scales=nvrtc.address(scales.tiles),
        tokens=tokens,
        heads=heads,
        block_heads=block_heads,
        eps=eps,
    )
    nvrtc.launch(
        "quantise_attention",
        defines={
            "FP16": qkv.dtype == torch.float16,
            "HEAD_DIM": head_dim,
            "RUN": _RUN,
            "LONGEST": _LONGEST,
        },
        grid=(2 * ceil_div(heads, block_heads), padded_tokens // _RUN, rows),  # The 2 is for queries and keys.
        threads=_RUN * head_dim // _HADAMARD_CHANNELS,
        shared_bytes=0,
        arguments=(problem,),
    )
    _quantise_values[heads, tiles, rows](
        qkv=qkv,
        out=v,
        tile_scales=scales.tiles,
        row_scales=scales.rows,
        tokens=tokens,
        HEADS=heads,
        HEAD_DIM=head_dim,
        TILE=KEYS,
        num_warps=KEYS // 32,
    )
    q, k = qk
    return Quantised(q=q[:, :, :tokens].transpose(1, 2), k=k.transpose(1, 2), v=v, scales=scales)


def fused(
    qkv: Tensor,
    squares: Tensor | None,
    weight: Tensor | None,
    rope: Tensor | None,
    eps: float,
    in_fp8: bool,
) -> tuple[Tensor, Tensor]:
    q, k, v, scales = quantise(qkv, squares, weight, rope, eps)
    out_dtype = fp8.E4M3 if in_fp8 else qkv.dtype
    out, token_scales = hopper_attention.run(q, k, v, NATURAL_SCALE, out_dtype, scales)
    return out.flatten(2), token_scales


def _shapes(
    qkv: Tensor,
    squares: Tensor | None,
    weight: Tensor | None,
    rope: Tensor | None,
    eps: float,
    in_fp8: bool,
) -> tuple[Tensor, Tensor]:
    return fp8.empty_output(like=qkv[:, :, 2].flatten(2), in_fp8=in_fp8)


def _example(probe: Probe) -> tuple[Any, ...]:
    """True rotations and weights near one, since logits far from a model's would not suit 8 bits."""
    qkv, weight, _, eps = qk_norm_rope.KERNEL.example(probe)
    angle = probe.floats(probe.tokens, probe.head_dim // 2)
    rope = torch.stack((angle.cos(), angle.sin()), -1).flatten(1)
    weight = 1 + 0.2 * weight
    weight[0] *= query_gain(probe.head_dim)
    squares = qkv.float().square().sum((-2, -1))
    return qkv, squares, weight, rope, eps, probe.fp8


KERNEL = Kernel(
    name="attention_8bit",
    fused=opaque("attention_8bit", fused, shapes=_shapes),
    reference=reference,
    example=_example,
    tolerance=0.03,
)

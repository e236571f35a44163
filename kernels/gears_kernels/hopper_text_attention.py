"""`text_attention` for Hopper, whose shared memory can hold a head's keys and values for a usual prompt.

A program loads those once, and takes many tiles of queries past them. Only the rest of a longer prompt
is read again for each tile.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from gears_kernels import nvrtc, text_attention
from gears_kernels._triton import tl, triton
from gears_kernels.kernel import ceil_div, opaque
from gears_kernels.rehearsal import Launchable

_TILE_TOKENS = 128
_HELD_KEYS = (128, 32)
"""In two pieces, since a tile's sides are powers of two. Together they hold Wan's negative prompt."""
_LATER_KEYS = 64
_STAGES = 3
"""With two, Triton asks for a tile of queries only when it is done with the one before."""
_START_COST = 1
"""Loading the keys and values takes about as long as this many tiles."""


@triton.jit
def _load_keys(
    store: tl.tensor, logit_bias: tl.tensor, key: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """The keys, their values, and their biases in powers of two."""
    is_key = key < count
    k = tl.load(store + key[:, None] * 2 * WIDTH, mask=is_key[:, None], other=0.0)
    v = tl.load(store + (key[:, None] * 2 + 1) * WIDTH, mask=is_key[:, None], other=0.0)
    bias = tl.load(logit_bias + key, mask=is_key, other=float("-inf"))
    return k, v, 1.4426950408889634 * bias[None, :]


@triton.jit
def _logits(q: tl.tensor, gain: tl.tensor, k: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.dot(q, tl.trans(k), input_precision="ieee") * gain + bias


@triton.jit
def _add_values(sums: tl.tuple, weights: tl.tensor, v: tl.tensor) -> tl.tuple:
    weight_sum, value_sum = sums
    weight_sum += tl.sum(weights, 1, keep_dims=True)
    return weight_sum, tl.dot(weights.to(v.dtype), v, value_sum, input_precision="ieee")


@Launchable
def _attend_to_held_keys(
    query: tl.tensor,
    squares: tl.tensor,
    store: tl.tensor,
    logit_bias: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    token_scales: tl.tensor,
    tokens: int,
    slot_stride: int,
    capacity: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    FIRST_KEYS: tl.constexpr,
    SECOND_KEYS: tl.constexpr,
    LATER_KEYS: tl.constexpr,
) -> None:
    """The programs of one head and row take turns at its tiles of queries."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    HELD_KEYS: tl.constexpr = FIRST_KEYS + SECOND_KEYS
    head = tl.program_id(0)
    row = tl.program_id(2).to(tl.int64)
    channel = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    query += row * tokens * WIDTH
    squares += row * tokens
    out += row * tokens * WIDTH

    slot = tl.load(slots + row)
    count = tl.load(counts + slot).to(tl.int32)
    store += slot * slot_stride + channel
    logit_bias += slot * capacity
    first_key = tl.arange(0, FIRST_KEYS)
    second_key = FIRST_KEYS + tl.arange(0, SECOND_KEYS)
    first_k, first_v, first_bias = _load_keys(store, logit_bias, first_key, count, WIDTH)
    second_k, second_v, second_bias = _load_keys(store, logit_bias, second_key, count, WIDTH)
    out_scale = 1.0
    if value_scales is not None:
        out_scale = tl.load(value_scales + slot)

    # There are two loops for the sake of the first: Triton loads ahead only in an innermost loop.
    for is_long in tl.static_range(2):
        stop = tl.where((count > HELD_KEYS) == is_long, tokens, 0)
        for start in range(tl.program_id(1) * TOKENS, stop, tl.num_programs(1) * TOKENS):
            token = start + tl.arange(0, TOKENS)[:, None]
            inside = token < tokens
            place = token.to(tl.int64) * WIDTH + channel
            q = tl.load(query + place, mask=inside, other=0.0)
            # The query's norm is applied to its logits, which are in powers of two.
            gain = 1.4426950408889634 * tl.rsqrt(tl.load(squares + token, mask=inside, other=1.0) / WIDTH + eps)

            first_logits = _logits(q, gain, first_k, first_bias)
            second_logits = _logits(q, gain, second_k, second_bias)
            peak = tl.maximum(tl.max(first_logits, 1, keep_dims=True), tl.max(second_logits, 1, keep_dims=True))
            sums = (tl.zeros((TOKENS, 1), tl.float32), tl.zeros((TOKENS, HEAD_DIM), tl.float32))
            sums = _add_values(sums, tl.exp2(first_logits - peak), first_v)
            sums = _add_values(sums, tl.exp2(second_logits - peak), second_v)
            if is_long:
                for later in range(HELD_KEYS, count, LATER_KEYS):
                    k, v, bias = _load_keys(store, logit_bias, later + tl.arange(0, LATER_KEYS), count, WIDTH)
                    logits = _logits(q, gain, k, bias)
                    new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
                    fade = tl.exp2(peak - new_peak)
                    peak = new_peak
                    sums = _add_values((sums[0] * fade, sums[1] * fade), tl.exp2(logits - peak), v)

            weight_sum, value_sum = sums
            attended = value_sum * (1.0 / (weight_sum * out_scale))
            tl.store(out + place, attended.to(out.dtype.element_ty), mask=inside)
            if value_scales is not None:
                tl.store(token_scales + row * tokens + token, out_scale, mask=inside & (head == 0))


@functools.cache
def _programs_per_head(heads_in_all_rows: int, tiles: int, multiprocessors: int) -> int:
    """The number that ends soonest. A multiprocessor holds one program at a time."""

    def duration(programs: int) -> int:
        waves = ceil_div(programs * heads_in_all_rows, multiprocessors)
        return waves * (_START_COST + ceil_div(tiles, programs))

    return min(range(1, tiles + 1), key=duration)


def launch_long_rows(inputs: dict[str, object], rows: int, tokens: int, heads: int) -> None:
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    programs = _programs_per_head(rows * heads, ceil_div(tokens, _TILE_TOKENS), multiprocessors)
    first_keys, second_keys = _HELD_KEYS
    _attend_to_held_keys[heads, programs, rows](
        **inputs,
        TOKENS=_TILE_TOKENS,
        FIRST_KEYS=first_keys,
        SECOND_KEYS=second_keys,
        LATER_KEYS=_LATER_KEYS,
        num_warps=8,
        num_stages=_STAGES,
    )


def fused(
    query: Tensor,
    squares: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    value_scales: Tensor | None,
    short_rows: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    nvrtc.require_hopper(query)
    if store.shape[-1] != 128:
        raise NotImplementedError("it needs a head size of 128")
    arguments = (query, squares, store, logit_bias, counts, slots, value_scales, short_rows, eps)
    return text_attention.attend(*arguments, launch_long_rows=launch_long_rows)


KERNEL = replace(text_attention.KERNEL, fused=opaque("hopper_text_attention", fused, shapes=text_attention.shapes))

"""Cross-attention from video tokens to stored text keys, with the query's RMSNorm.

Each row reads its own slot of a store and only as many keys as that slot holds, so one CUDA graph serves prompts of
any length.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8
from gears_kernels._triton import tl
from gears_kernels.kernel import Kernel, Probe, ceil_div, opaque
from gears_kernels.rehearsal import Launchable

FOLDED_KEYS = 32
"""Keys per head in a folded projection. At head size 128 its GEMM is a quarter of the plain one."""
_TILE_TOKENS = 64


def reference(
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
    """Return the attention weights of the first `short_rows`, then the others' output and token scales.

    Those rows have short prompts, whose values are folded into the next projection. So it takes
    their weights, as [short_rows, tokens, heads * FOLDED_KEYS].

    - `query` is [rows, tokens, width], and `squares` each token's sum of them.
    - `store` is [slots, keys, 2, heads, head_dim]: keys that carry the softmax scale and the weight
      of the query's norm, and values.
    - `logit_bias` is [slots, keys], and minus infinity from `counts[slot]` on.
    - With `value_scales`, at which each slot's values fit E4M3, the output is FP8.
    """
    used_keys = None
    # Reading the longest count would stall a GPU, and cannot be captured.
    if query.is_cpu and not torch.compiler.is_compiling():
        used_keys = max(FOLDED_KEYS, int(counts[slots].max()))
    key, value = store[:, :used_keys][slots].permute(2, 0, 3, 1, 4)
    mask = logit_bias[slots, None, None, :used_keys]
    inverse_rms = (squares / query.shape[-1] + eps).rsqrt()
    q = (query * inverse_rms).to(query.dtype)
    q = q.unflatten(-1, store.shape[-2:]).transpose(1, 2)

    short = slice(None, short_rows)
    logits = q[short].float() @ key[short, :, :FOLDED_KEYS].float().mT
    logits = logits + mask[short, ..., :FOLDED_KEYS]

    long = slice(short_rows, None)
    out = q[long]
    if len(out):
        out = F.scaled_dot_product_attention(q[long], key[long], value[long], mask[long].to(q.dtype), scale=1.0)

    weights = _merge_heads(logits.softmax(-1).to(query.dtype))
    out = _merge_heads(out)
    if value_scales is None:
        out, token_scales = fp8.unscaled(out)
    else:
        out, token_scales = fp8.at_scale(out, value_scales[slots[long], None])
    return weights, out, token_scales


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


@Launchable
def _text_attention(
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
    KEYS: tl.constexpr,
    WEIGHTS_ONLY: tl.constexpr,
) -> None:
    """A program takes TOKENS queries of one head and row through their keys, KEYS at a time."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head = tl.program_id(0) % HEADS
    row = tl.program_id(1).to(tl.int64)
    token_in_row = tl.program_id(0) // HEADS * TOKENS + tl.arange(0, TOKENS)[:, None]
    inside = token_in_row < tokens
    token = row * tokens + token_in_row
    channel = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    slot = tl.load(slots + row)
    count = tl.load(counts + slot).to(tl.int32)
    store += slot * slot_stride + channel
    logit_bias += slot * capacity

    q = tl.load(query + token * WIDTH + channel, mask=inside, other=0.0)
    # The query's norm is applied to its logits, which are in powers of two.
    LOG2_E: tl.constexpr = 1.4426950408889634
    gain = LOG2_E * tl.rsqrt(tl.load(squares + token, mask=inside, other=1.0) / WIDTH + eps)

    # An online softmax: the sums so far are rescaled whenever the largest logit rises.
    peak = tl.full((TOKENS, 1), float("-inf"), tl.float32)
    weight_sum = tl.zeros((TOKENS, 1), tl.float32)
    value_sum = tl.zeros((TOKENS, HEAD_DIM), tl.float32)
    for start in range(0, KEYS if WEIGHTS_ONLY else count, KEYS):
        key = start + tl.arange(0, KEYS)
        is_key = key < count
        k = tl.load(store + key[:, None] * 2 * WIDTH, mask=is_key[:, None], other=0.0)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee") * gain
        logits += LOG2_E * tl.load(logit_bias + key, mask=is_key, other=float("-inf"))[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        weights = tl.exp2(logits - new_peak)
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        weight_sum = weight_sum * rescale + tl.sum(weights, 1, keep_dims=True)
        if WEIGHTS_ONLY:
            # The loop runs once, so the sum is complete.
            destination = out + (token * HEADS + head) * KEYS + key[None, :]
            tl.store(destination, weights * (1.0 / weight_sum), mask=inside)
        else:
            v = tl.load(store + (key[:, None] * 2 + 1) * WIDTH, mask=is_key[:, None], other=0.0)
            value_sum = tl.dot(weights.to(v.dtype), v, value_sum * rescale, input_precision="ieee")
    if not WEIGHTS_ONLY:
        if value_scales is not None:
            scale = tl.load(value_scales + slot)
            weight_sum *= scale
            tl.store(token_scales + token, scale, mask=inside & (head == 0))
        destination = out + token * WIDTH + channel
        attended = value_sum * (1.0 / weight_sum)
        tl.store(destination, attended.to(out.dtype.element_ty), mask=inside)


def _empty_outputs(
    query: Tensor,
    store: Tensor,
    short_rows: int,
    in_fp8: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = query.shape[1]
    heads = store.shape[3]
    weights = query.new_empty(short_rows, tokens, heads * FOLDED_KEYS)
    out, token_scales = fp8.empty_output(like=query[short_rows:], in_fp8=in_fp8)
    return weights, out, token_scales


def shapes(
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
    return _empty_outputs(query, store, short_rows, in_fp8=value_scales is not None)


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
    arguments = (query, squares, store, logit_bias, counts, slots, value_scales, short_rows, eps)
    return attend(*arguments, launch_long_rows=partial(_launch, weights_only=False))


def attend(
    query: Tensor,
    squares: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    value_scales: Tensor | None,
    short_rows: int,
    eps: float,
    launch_long_rows: Callable[..., None],
) -> tuple[Tensor, Tensor, Tensor]:
    """`launch_long_rows` takes a kernel's inputs by name, and the numbers of rows, tokens and heads."""
    weights, out, token_scales = _empty_outputs(query, store, short_rows, in_fp8=value_scales is not None)
    _, capacity, _, heads, head_dim = store.shape
    tokens = query.shape[1]

    def inputs(rows: slice, destination: Tensor) -> dict[str, object]:
        return {
            "query": query[rows].contiguous(),
            "squares": squares[rows].contiguous(),
            "store": store,
            "logit_bias": logit_bias,
            "counts": counts,
            "slots": slots[rows],
            "value_scales": value_scales,
            "out": destination,
            "token_scales": token_scales,
            "tokens": tokens,
            "slot_stride": store.stride(0),
            "capacity": capacity,
            "eps": eps,
            "HEADS": heads,
            "HEAD_DIM": head_dim,
        }

    if len(weights):
        _launch(inputs(slice(None, short_rows), weights), len(weights), tokens, heads, weights_only=True)
    if len(out):
        launch_long_rows(inputs(slice(short_rows, None), out), len(out), tokens, heads)
    return weights, out, token_scales


def _launch(inputs: dict[str, object], rows: int, tokens: int, heads: int, weights_only: bool) -> None:
    _text_attention[ceil_div(tokens, _TILE_TOKENS) * heads, rows](
        **inputs,
        TOKENS=_TILE_TOKENS,
        KEYS=FOLDED_KEYS,
        WEIGHTS_ONLY=weights_only,
        # A third leaves room for fewer programs: 78 us against 67, at Wan-1.3B's size.
        num_stages=2,
    )


def _example(probe: Probe) -> tuple[Any, ...]:
    """Three slots.

    The first row reads the short one, and the others take turns at the long ones.
    """
    counts = probe.integers([131, 5, 70])
    capacity = 160
    logit_bias = probe.floats(3, capacity)
    is_padding = torch.arange(capacity, device=probe.device) >= counts[:, None]
    logit_bias.masked_fill_(is_padding, -torch.inf)
    query = probe.values(probe.rows, probe.tokens, probe.width, std=3.0)
    store = probe.values(3, capacity, 2, probe.heads, probe.head_dim, std=probe.head_dim**-0.5)
    long_slots = [2 * (row % 2) for row in range(probe.rows - 1)]
    slots = probe.integers([1, *long_slots])

    value_scales = None
    if probe.fp8:
        value_scales = store[:, :, 1].float().abs().flatten(1).amax(1) / fp8.E4M3_MAX
    squares = query.float().square().sum(-1, keepdim=True)
    short_rows = 1
    eps = 1e-6
    return query, squares, store, logit_bias, counts, slots, value_scales, short_rows, eps


KERNEL = Kernel(
    name="text_attention",
    fused=opaque("text_attention", fused, shapes=shapes),
    reference=reference,
    example=_example,
)

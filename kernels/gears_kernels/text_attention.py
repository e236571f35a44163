"""Cross-attention from video tokens to stored text keys, with the query's RMSNorm.

Each row reads its own slot of a store and only as many keys as that slot holds, so one CUDA graph serves prompts of
any length.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8
from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.rehearsal import Launchable

FOLDED_KEYS = 32
"""Keys per head in a folded projection. At head size 128 its GEMM is a quarter of the plain one."""


def reference(
    query: Tensor,
    squares: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    scales: Tensor | None,
    short: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """For the first `short` rows their attention shares, [.., heads * FOLDED_KEYS]; for the others, output and sizes.

    `query` is [rows, tokens, width], and `squares` each token's sum of them. `store` is [slots, keys, 2, heads,
    head_dim]: keys that carry the softmax scale and the weight of the query's norm, and values. `logit_bias` is
    [slots, keys], and minus infinity from `counts[slot]` on. With `scales`, at which each slot's values fit E4M3, the
    output is FP8.
    """
    # Reading the longest count would stall a GPU, and cannot be captured.
    used = max(FOLDED_KEYS, int(counts[slots].max())) if query.is_cpu and not torch.compiler.is_compiling() else None
    key, value = store[:, :used][slots].permute(2, 0, 3, 1, 4)
    mask = logit_bias[slots, None, None, :used]
    q = (
        (query * (squares / query.shape[-1] + eps).rsqrt())
        .to(query.dtype)
        .unflatten(-1, store.shape[-2:])
        .transpose(1, 2)
    )

    logits = q[:short].float() @ key[:short, :, :FOLDED_KEYS].float().mT + mask[:short, ..., :FOLDED_KEYS]
    mixed = q[short:]
    if len(mixed):
        mixed = F.scaled_dot_product_attention(mixed, key[short:], value[short:], mask[short:].to(q.dtype), scale=1.0)
    shares, mixed = (x.transpose(1, 2).flatten(2) for x in (logits.softmax(-1).to(query.dtype), mixed))
    return shares, *(fp8.unscaled(mixed) if scales is None else fp8.within(mixed, scales[slots[short:], None]))


@Launchable
def _text_attention(
    query: tl.tensor,
    squares: tl.tensor,
    store: tl.tensor,
    logit_bias: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    tokens: int,
    slot_stride: int,
    capacity: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    SHARES_ONLY: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head, row = tl.program_id(0) % HEADS, tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) // HEADS * TOKENS + tl.arange(0, TOKENS)[:, None]
    inside = token < tokens
    token = row * tokens + token
    channel = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    slot = tl.load(slots + row)
    count = tl.load(counts + slot).to(tl.int32)
    store += slot * slot_stride + channel
    logit_bias += slot * capacity

    q = tl.load(query + token * WIDTH + channel, inside, 0.0)
    LOG2_E: tl.constexpr = 1.4426950408889634
    gain = LOG2_E * tl.rsqrt(tl.load(squares + token, inside, 1.0) / WIDTH + eps)

    peak = tl.full((TOKENS, 1), float("-inf"), tl.float32)
    mass = tl.zeros((TOKENS, 1), tl.float32)
    mixed = tl.zeros((TOKENS, HEAD_DIM), tl.float32)
    for start in range(0, KEYS if SHARES_ONLY else count, KEYS):
        key = start + tl.arange(0, KEYS)
        held = key < count
        k = tl.load(store + key[:, None] * 2 * WIDTH, held[:, None], 0.0)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee") * gain
        logits += LOG2_E * tl.load(logit_bias + key, held, float("-inf"))[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        shares, fade = tl.exp2(logits - new_peak), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(shares, 1, keep_dims=True)
        if SHARES_ONLY:
            tl.store(out + (token * HEADS + head) * KEYS + key[None, :], shares * (1.0 / mass), inside)
        else:
            v = tl.load(store + (key[:, None] * 2 + 1) * WIDTH, held[:, None], 0.0)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * fade, input_precision="ieee")
    if not SHARES_ONLY:
        if scales is not None:
            scale = tl.load(scales + slot)
            mass *= scale
            tl.store(sizes + token, scale, inside & (head == 0))
        tl.store(out + token * WIDTH + channel, (mixed * (1.0 / mass)).to(out.dtype.element_ty), inside)


def _outputs(query: Tensor, squares: Tensor, store: Tensor, *more: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, scales, short, _ = more
    shares = query.new_empty(short, query.shape[1], store.shape[3] * FOLDED_KEYS)
    return shares, *fp8.empty_output(query[short:], scales is not None)


def fused(
    query: Tensor,
    squares: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    scales: Tensor | None,
    short: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    shares, mixed, sizes = _outputs(query, squares, store, scales, short, eps)
    (_, capacity, _, heads, head_dim), tokens, tile = store.shape, query.shape[1], 64
    for rows, out in ((slice(short), shares), (slice(short, None), mixed)):
        if len(out):
            _text_attention[triton.cdiv(tokens, tile) * heads, len(out)](
                *(query[rows].contiguous(), squares[rows].contiguous(), store, logit_bias, counts, slots[rows]),
                *(scales, out, sizes, tokens, store.stride(0), capacity, eps),
                *(heads, head_dim, tile, FOLDED_KEYS, out is shares),
                num_stages=2,  # A third leaves room for fewer programs: 78 us against 67, at Wan-1.3B's size.
            )
    return shares, mixed, sizes


def _example(probe: Probe) -> tuple[Any, ...]:
    counts, capacity = probe.integers([131, 5, 70]), 160
    logit_bias = probe.floats(3, capacity)
    logit_bias.masked_fill_(torch.arange(capacity, device=probe.device) >= counts[:, None], -torch.inf)
    query = probe.values(probe.rows, probe.tokens, probe.width, std=3.0)
    store = probe.values(3, capacity, 2, probe.heads, probe.head_dim, std=probe.head_dim**-0.5)
    slots = probe.integers([1] + [2 * (row % 2) for row in range(probe.rows - 1)])
    scales = store[:, :, 1].float().abs().flatten(1).amax(1) / 448 if probe.fp8 else None
    return query, query.float().square().sum(-1, keepdim=True), store, logit_bias, counts, slots, scales, 1, 1e-6


KERNEL = Kernel("text_attention", opaque("text_attention", fused, _outputs), reference, _example)

"""Cross-attention from video tokens to stored text keys, from the query's RMSNorm to the output projection.

Each row reads its own slot of a store and only as many keys as that slot holds, so one CUDA graph serves prompts of
any length.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque

FOLDED_KEYS = 32
"""Keys per head in a folded projection. At head size 128 its GEMM is a quarter of the plain one."""


def reference(
    query: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    folded: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> Tensor:
    """Return the projected attention output, shaped as `query`: [rows, tokens, width].

    `store` is [slots, keys, 2, heads, head_dim]: values, and keys that carry the softmax scale and the weight of the
    query's norm. `logit_bias` is [slots, keys], and minus infinity from `counts[slot]` on. The first `len(folded)`
    rows use `folded`, [.., heads * FOLDED_KEYS, width], which is their values after the output projection.
    """
    short = len(folded)
    # Reading the longest count would stall a GPU, and cannot be captured.
    used = max(FOLDED_KEYS, int(counts[slots].max())) if query.is_cpu and not torch.compiler.is_compiling() else None
    key, value = store[:, :used][slots].permute(2, 0, 3, 1, 4)
    mask = logit_bias[slots, None, None, :used]
    q = F.rms_norm(query, query.shape[-1:], eps=eps).unflatten(-1, store.shape[-2:]).transpose(1, 2)

    logits = q[:short].float() @ key[:short, :, :FOLDED_KEYS].float().mT + mask[:short, ..., :FOLDED_KEYS]
    shares = logits.softmax(-1).to(query.dtype).transpose(1, 2).flatten(2)
    if short == len(query):
        return shares @ folded
    mixed = F.scaled_dot_product_attention(q[short:], key[short:], value[short:], mask[short:].to(q.dtype), scale=1.0)
    return torch.cat((shares @ folded, F.linear(mixed.transpose(1, 2).flatten(2), weight, bias)))


@triton.jit
def _text_attention(
    query: tl.tensor,
    lengths: tl.tensor,
    store: tl.tensor,
    logit_bias: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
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
    length = tl.load(lengths + token, inside, 1.0)
    inverse_rms = tl.rsqrt(length * length / WIDTH + eps)

    peak = tl.full((TOKENS, 1), float("-inf"), tl.float32)
    mass = tl.zeros((TOKENS, 1), tl.float32)
    mixed = tl.zeros((TOKENS, HEAD_DIM), tl.float32)
    for start in range(0, KEYS if SHARES_ONLY else count, KEYS):
        key = start + tl.arange(0, KEYS)
        held = key < count
        k = tl.load(store + key[:, None] * 2 * WIDTH, held[:, None], 0.0)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee") * inverse_rms
        logits += tl.load(logit_bias + key, held, float("-inf"))[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        shares, fade = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(shares, 1, keep_dims=True)
        if SHARES_ONLY:
            tl.store(out + (token * HEADS + head) * KEYS + key[None, :], shares * (1.0 / mass), inside)
        else:
            v = tl.load(store + (key[:, None] * 2 + 1) * WIDTH, held[:, None], 0.0)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * fade, input_precision="ieee")
    if not SHARES_ONLY:
        tl.store(out + token * WIDTH + channel, mixed * (1.0 / mass), inside)


def fused(
    query: Tensor,
    store: Tensor,
    logit_bias: Tensor,
    counts: Tensor,
    slots: Tensor,
    folded: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> Tensor:
    query = query.contiguous()
    rows, tokens, width = query.shape
    _, capacity, _, heads, head_dim = store.shape
    lengths = torch.linalg.vector_norm(query, dim=-1, dtype=torch.float32)
    tile = 64

    def attend(part: slice, shares_only: bool) -> Tensor:
        out = query.new_empty(part.stop - part.start, tokens, heads * FOLDED_KEYS if shares_only else width)
        _text_attention[triton.cdiv(tokens, tile) * heads, len(out)](
            *(query[part], lengths[part], store, logit_bias, counts, slots[part], out),
            *(tokens, store.stride(0), capacity, eps, heads, head_dim, tile, FOLDED_KEYS if shares_only else 64),
            SHARES_ONLY=shares_only,
            num_stages=2,
        )
        return out

    short, update = len(folded), torch.empty_like(query)
    if short:
        torch.bmm(attend(slice(0, short), True), folded, out=update[:short])
    if short < rows:
        torch.addmm(bias, attend(slice(short, rows), False).flatten(0, 1), weight.T, out=update[short:].flatten(0, 1))
    return update


def _example(probe: Probe) -> tuple[Any, ...]:
    counts, capacity, width = probe.integers([131, 5, 70]), 160, probe.width
    logit_bias = probe.floats(3, capacity)
    logit_bias.masked_fill_(torch.arange(capacity, device=probe.device) >= counts[:, None], -torch.inf)
    return (
        probe.values(probe.rows, probe.tokens, width, std=3.0),
        probe.values(3, capacity, 2, probe.heads, probe.head_dim, std=probe.head_dim**-0.5),
        logit_bias,
        counts,
        probe.integers([1] + [2 * (row % 2) for row in range(probe.rows - 1)]),
        probe.values(1, probe.heads * FOLDED_KEYS, width, std=0.02),
        probe.values(width, width, std=width**-0.5),
        probe.values(width, std=0.02),
        1e-6,
    )


def _shaped_as_query(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


KERNEL = Kernel("text_attention", opaque("text_attention", fused, _shaped_as_query), reference, _example)

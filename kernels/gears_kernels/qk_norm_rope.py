"""RMSNorm across all heads, then rotary positions, for queries and keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.rehearsal import Launchable


def reference(qkv: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    """Return queries and keys as [rows, tokens, 2, heads, head_dim].

    `qkv` is [rows, tokens, 3, heads, head_dim], `weight` [2, heads, head_dim], and `rope` [tokens, head_dim] holds
    the cosine and sine of each pair of channels side by side.
    """
    queries_and_keys = qkv[:, :, :2].flatten(-2)
    width = queries_and_keys.shape[-1]
    # A CPU runs this too, so it reads the values few times: `rms_norm` alone would take longer than all of it.
    lengths = torch.linalg.vector_norm(queries_and_keys, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_rms = (lengths.square() / width + eps).rsqrt()
    normed = (queries_and_keys * inverse_rms).unflatten(-1, qkv.shape[-2:]).mul_(weight)
    _as_complex(normed).mul_(_as_complex(rope)[:, None, None])
    return normed.to(qkv.dtype)


def _as_complex(values: Tensor) -> Tensor:
    """A view in which rotating a pair of channels is one product."""
    return torch.view_as_complex(values.unflatten(-1, (-1, 2)))


@triton.jit
def rotate(x: tl.tensor, rope: tl.tensor) -> tl.tensor:
    """Turn each pair of channels of `x`, [tokens, channels], by the cosine and sine at its place in `rope`."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    cos, sin = tl.split(tl.reshape(rope, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.interleave(even * cos - odd * sin, even * sin + odd * cos)


@Launchable
def _qk_norm_rope(
    qkv: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    out: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one token's query and key."""
    token = tl.program_id(1).to(tl.int64) * tokens + tl.program_id(0)
    channel = tl.arange(0, BLOCK)[None, :]
    inside = channel < WIDTH
    query = tl.load(qkv + token * 3 * WIDTH + channel, mask=inside, other=0.0)
    key = tl.load(qkv + (token * 3 + 1) * WIDTH + channel, mask=inside, other=0.0)
    rotation = tl.load(rope + tl.program_id(0) * HEAD_DIM + channel % HEAD_DIM)

    for is_key in tl.static_range(2):
        x = (key if is_key else query).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        x *= tl.load(weight + is_key * WIDTH + channel, mask=inside, other=0.0)
        tl.store(out + (token * 2 + is_key) * WIDTH + channel, rotate(x, rotation), mask=inside)


def fused(qkv: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    rows, tokens, _, heads, head_dim = qkv.shape
    out = qkv.new_empty(rows, tokens, 2, heads, head_dim)
    width = heads * head_dim
    block = triton.next_power_of_2(width)
    _qk_norm_rope[tokens, rows](
        qkv=qkv.contiguous(),
        weight=weight.contiguous(),
        rope=rope.contiguous(),
        out=out,
        tokens=tokens,
        eps=eps,
        WIDTH=width,
        HEAD_DIM=head_dim,
        BLOCK=block,
        num_warps=max(1, block // 512),
    )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    qkv = probe.values(probe.rows, probe.tokens, 3, probe.heads, probe.head_dim)
    weight = probe.floats(2, probe.heads, probe.head_dim)
    rope = probe.floats(probe.tokens, probe.head_dim)
    eps = 1e-6
    return qkv, weight, rope, eps


KERNEL = Kernel(
    name="qk_norm_rope",
    fused=opaque("qk_norm_rope", fused, shapes=reference),
    reference=reference,
    example=_example,
)

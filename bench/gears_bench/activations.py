"""Attention inputs of the kinds that break 8-bit kernels on real models."""

import torch
from torch import Tensor

from gears_kernels.attention import query_gain

KINDS = ("gaussian", "key offset", "outlier channels")


def attention_input(kind: str, rows: int, tokens: int, heads: int, head_dim: int, device: torch.device) -> Tensor:
    """Queries, keys and values in bf16, as [rows, tokens, 3, heads, head_dim], for use at `NATURAL_SCALE`."""
    generator = torch.Generator(device).manual_seed(0)
    qkv = torch.randn(rows, tokens, 3, heads, head_dim, device=device, generator=generator)
    q, k, v = qkv.unbind(2)
    if kind == "key offset":
        q *= 3
        k += 4 * torch.randn(heads, head_dim, device=device, generator=generator)
    elif kind == "outlier channels":
        k[..., [3, 40]] *= 15
        v[..., [5, 41]] *= 15
    q *= query_gain(head_dim)
    return qkv.bfloat16()

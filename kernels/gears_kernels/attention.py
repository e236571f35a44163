"""Self-attention through our kernel or an installed library. All take and return [rows, tokens, heads, head_dim]."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gears_kernels import hopper_attention
from gears_kernels.kernel import Kernel, Probe, opaque

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference(q, k, v)


def _imported(function: str, *modules: str) -> Attention:
    for module in modules:
        if importlib.util.find_spec(module.partition(".")[0]):
            return getattr(importlib.import_module(module), function)
    raise NotImplementedError("it is not installed")


# Fastest first, as measured on an H100. FlashAttention-3's module name depends on how it was built.
BACKENDS: dict[str, Callable[[], Attention]] = {
    "flash-attn-3": lambda: _imported("flash_attn_func", "flash_attn_interface", "fa3_fwd_interface"),
    "hopper": lambda: hopper_attention.attend,
    "cudnn": lambda: _cudnn,
    "flash-attn-2": lambda: _imported("flash_attn_func", "flash_attn"),
    "xformers": lambda: _imported("memory_efficient_attention", "xformers.ops"),
    "sdpa": lambda: reference,
}


def _attend(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
    return BACKENDS[backend]()(q, k, v).contiguous()


_operator = opaque("attention", _attend, lambda q, k, v, backend: q.new_empty(q.shape))


def _example(probe: Probe) -> tuple[Any, ...]:
    return probe.values(probe.rows, probe.tokens, 3, probe.heads, probe.head_dim).unbind(2)


def kernel(backend: str) -> Kernel:
    return Kernel("attention", functools.partial(_operator, backend=backend), reference, _example)

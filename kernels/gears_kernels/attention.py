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
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.kernel import Kernel, Probe, opaque

Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def query_gain(head_dim: int) -> float:
    """What queries are multiplied by, where that is free, to be attended with at `NATURAL_SCALE`."""
    return head_dim**-0.5 / NATURAL_SCALE


def reference(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference(q, k, v, scale)


def _imported(function: str, scale_name: str, *modules: str) -> Attention:
    for module in modules:
        if importlib.util.find_spec(module.partition(".")[0]):
            attend = getattr(importlib.import_module(module), function)
            return lambda q, k, v, scale: attend(q, k, v, **{scale_name: scale})
    raise NotImplementedError("it is not installed")


# Fastest first, as measured on an H100. FlashAttention-3's module name depends on how it was built.
BACKENDS: dict[str, Callable[[], Attention]] = {
    "hopper": lambda: hopper_attention.attend,
    "flash-attn-3": lambda: _imported("flash_attn_func", "softmax_scale", "flash_attn_interface", "fa3_fwd_interface"),
    "cudnn": lambda: _cudnn,
    "flash-attn-2": lambda: _imported("flash_attn_func", "softmax_scale", "flash_attn"),
    "xformers": lambda: _imported("memory_efficient_attention", "scale", "xformers.ops"),
    "sdpa": lambda: reference,
}


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    return BACKENDS[backend]()(q, k, v, scale).contiguous()


_operator = opaque("attention", _attend, lambda q, k, v, scale, backend: q.new_empty(q.shape))


def _example(probe: Probe) -> tuple[Any, ...]:
    q, k, v = probe.values(probe.rows, probe.tokens, 3, probe.heads, probe.head_dim).unbind(2)
    return q.mul_(query_gain(probe.head_dim)), k, v, NATURAL_SCALE


def kernel(backend: str) -> Kernel:
    return Kernel("attention", functools.partial(_operator, backend=backend), reference, _example)

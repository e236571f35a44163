"""Self-attention through our kernel or an installed library.

All take and return [rows, tokens, heads, head_dim].
"""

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


def _imported(modules: list[str], function: str, scale_keyword: str) -> Attention:
    """`function` from the first of `modules` that is installed."""
    for module in modules:
        package = module.partition(".")[0]
        if importlib.util.find_spec(package):
            attend = getattr(importlib.import_module(module), function)
            return lambda q, k, v, scale: attend(q, k, v, **{scale_keyword: scale})
    raise NotImplementedError("it is not installed")


def _flash_attention_3() -> Attention:
    modules = ["flash_attn_interface", "fa3_fwd_interface"]  # The name depends on how it was built.
    return _imported(modules, function="flash_attn_func", scale_keyword="softmax_scale")


def _flash_attention_2() -> Attention:
    return _imported(["flash_attn"], function="flash_attn_func", scale_keyword="softmax_scale")


def _xformers() -> Attention:
    return _imported(["xformers.ops"], function="memory_efficient_attention", scale_keyword="scale")


BACKENDS: dict[str, Callable[[], Attention]] = {
    "hopper": lambda: hopper_attention.attend,
    "flash-attn-3": _flash_attention_3,
    "cudnn": lambda: _cudnn,
    "flash-attn-2": _flash_attention_2,
    "xformers": _xformers,
    "sdpa": lambda: reference,
}
"""Fastest first, as measured on an H100.

Each is a loader, so a library is imported only when tried.
"""


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    attend = BACKENDS[backend]()
    return attend(q, k, v, scale).contiguous()


def _shapes(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    return q.new_empty(q.shape)


_operator = opaque("attention", _attend, shapes=_shapes)


def example(probe: Probe) -> tuple[Any, ...]:
    qkv = probe.values(probe.rows, probe.tokens, 3, probe.heads, probe.head_dim)
    q, k, v = qkv.unbind(2)
    q.mul_(query_gain(probe.head_dim))
    return q, k, v, NATURAL_SCALE


def kernel(backend: str) -> Kernel:
    return Kernel(
        name="attention",
        fused=functools.partial(_operator, backend=backend),
        reference=reference,
        example=example,
    )

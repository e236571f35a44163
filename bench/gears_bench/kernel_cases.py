"""Each kernel at a model's shapes, with its library peers and the work that it has to do."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from gears_bench.activations import attention_input
from gears_kernels import (
    attention,
    attention_8bit,
    fp8,
    hopper_attention,
    linear_gelu,
    norm_silu,
    qk_norm_rope,
    residual_norm,
    solver_step,
    text_attention,
)
from gears_kernels.kernel import Kernel, Probe

Call = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    name: str
    ours: Call
    peers: dict[str, Call] = field(default_factory=dict)
    flops: float = 0
    bytes: float = 0
    bits: int = 16


def attention_cases(probe: Probe) -> Iterator[Case]:
    qkv = attention_input("gaussian", probe.rows, probe.tokens, probe.heads, probe.head_dim, probe.device)
    (q, k, v), flops = qkv.unbind(2), 4 * probe.rows * probe.tokens**2 * probe.width
    shape = f"{probe.heads} x {probe.tokens} x {probe.head_dim}"

    def library(name: str, *inputs: torch.Tensor) -> Call:
        return lambda: attention.BACKENDS[name]()(*inputs)

    peers = {name: library(name, q, k, v) for name in attention.BACKENDS if name not in ("hopper", "sdpa")}
    yield Case(f"16-bit attention, {shape}", library("hopper", q, k, v), peers, flops)

    q8, k8, v8, *scales = attention_8bit.quantise(qkv, None, None, 0)
    peers = {"flash-attn-3 in FP8": library("flash-attn-3", *qkv.to(fp8.E4M3).unbind(2))}
    ours = functools.partial(hopper_attention.run, q8, k8, v8, qkv.dtype, (scales[0], scales[1]))
    yield Case(f"8-bit attention, {shape}", ours, peers, flops, bits=8)


def block_cases(probe: Probe, ffn_width: int) -> Iterator[Case]:
    tokens, size = probe.rows * probe.tokens, probe.dtype.itemsize
    activation = tokens * probe.width * size

    def against_compiled(kernel: Kernel, moved: float, example: tuple[Any, ...] | None = None) -> Case:
        arguments, compiled = example or kernel.example(probe), torch.compile(kernel.reference, dynamic=False)
        return Case(
            kernel.name, lambda: kernel.fused(*arguments), {"torch.compile": lambda: compiled(*arguments)}, bytes=moved
        )

    yield against_compiled(residual_norm.KERNEL, 4 * activation)
    yield against_compiled(residual_norm.KERNEL_FP8, 3.5 * activation)
    yield against_compiled(qk_norm_rope.KERNEL, 4 * activation)
    yield against_compiled(fp8.QUANTISE, 1.5 * activation)
    rotated = attention_8bit.KERNEL.example(probe)
    yield Case(
        "norm, RoPE and 8-bit attention inputs", lambda: attention_8bit.quantise(*rotated), bytes=4.5 * activation
    )
    pixels = probe.values(3, 12 * 480 * 832, 96)
    yield against_compiled(
        norm_silu.KERNEL,
        4 * pixels[0].nbytes,
        (pixels[0], probe.floats(96), pixels[1], probe.floats(96), pixels[2], True),
    )
    step = solver_step.KERNEL.example(probe)
    yield Case(
        "solver_step",
        lambda: solver_step.fused(*step),
        {"torch": lambda: solver_step.reference(*step)},
        bytes=tokens * 64 * (16 + 2 * size),
    )

    query, store, *rest = text = text_attention.KERNEL.example(probe)
    weight, bias = rest[-3:-1]
    keys, values = probe.values(2, probe.rows, 512, probe.heads, probe.head_dim)

    def all_512_keys() -> torch.Tensor:
        normed = F.rms_norm(query, query.shape[-1:]).unflatten(-1, store.shape[-2:])
        return F.linear(attention.reference(normed, keys, values).flatten(2), weight, bias)

    folded_share = probe.heads * text_attention.FOLDED_KEYS / probe.width
    flops = tokens * probe.width**2 * (1 + folded_share)
    yield Case(
        "text_attention", lambda: text_attention.fused(*text), {"SDPA on 512 keys": all_512_keys}, flops, 2 * activation
    )

    x, up = probe.values(tokens, probe.width), (probe.values(ffn_width, probe.width, std=0.03), probe.values(ffn_width))
    flops = 2 * tokens * probe.width * ffn_width
    yield Case(
        "linear_gelu",
        lambda: linear_gelu.fused(x, *up),
        {"cuBLAS, then GELU": lambda: linear_gelu.reference(x, *up)},
        flops,
    )
    eight = *fp8.quantise_reference(x), *fp8.Fp8Affine.of(*up)
    after = torch.compile(lambda y: fp8.quantise_reference(F.gelu(y, approximate="tanh")), dynamic=False)
    peers: dict[str, Call] = {"scaled_mm, then compiled GELU and cast": lambda: after(fp8.linear_fused(*eight))}
    yield Case("linear_gelu_fp8", lambda: fp8.linear_gelu_fused(*eight), peers, flops, bits=8)

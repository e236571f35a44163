"""Each kernel at a model's shapes, with its library peers and the work that it has to do."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from gears_bench.activations import attention_input
from gears_kernels import (
    attention,
    attention_8bit,
    conv,
    fp8,
    group_norm_silu,
    head_norm,
    hopper_attention,
    hopper_linear,
    linear,
    norm_silu,
    qk_norm_rope,
    residual_norm,
    solver_step,
    text_attention,
)
from gears_kernels.hopper_attention import NATURAL_SCALE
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

    def library(name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
        return lambda: attention.BACKENDS[name]()(q, k, v, NATURAL_SCALE)

    peers = {name: library(name, q, k, v) for name in attention.BACKENDS if name not in ("hopper", "sdpa")}
    yield Case(f"16-bit attention, {shape}", library("hopper", q, k, v), peers, flops)

    q8, k8, v8, *scales = attention_8bit.quantise(qkv, None, None, None, 0)
    peers = {"flash-attn-3 in FP8": library("flash-attn-3", *qkv.to(fp8.E4M3).unbind(2))}
    ours = functools.partial(hopper_attention.run, q8, k8, v8, NATURAL_SCALE, qkv.dtype, scales)
    yield Case(f"8-bit attention, {shape}", ours, peers, flops, bits=8)


def block_cases(probe: Probe) -> Iterator[Case]:
    tokens, size = probe.rows * probe.tokens, probe.dtype.itemsize
    activation = tokens * probe.width * size

    def against_compiled(
        kernel: Kernel, moved: float, example: tuple[Any, ...] | None = None, suffix: str = ""
    ) -> Case:
        arguments, compiled = example or kernel.example(probe), torch.compile(kernel.reference, dynamic=False)
        return Case(
            kernel.name + suffix,
            lambda: kernel.fused(*arguments),
            {"torch.compile": lambda: compiled(*arguments)},
            bytes=moved,
        )

    for bits in (16, 8):
        x, _, _, *rest = residual_norm.KERNEL.example(replace(probe, fp8=bits == 8))
        yield against_compiled(
            residual_norm.KERNEL, (1 + bits / 16) * activation, (x, None, None, *rest), f" to {bits} bits"
        )
    yield against_compiled(qk_norm_rope.KERNEL, 4 * activation)
    yield against_compiled(fp8.KERNEL, 1.5 * activation)
    rotated = attention_8bit.KERNEL.example(probe)[:-1]
    yield Case(
        "norm, RoPE and 8-bit attention inputs", lambda: attention_8bit.quantise(*rotated), bytes=4.5 * activation
    )
    pixels = probe.values(3, 12 * 480, 832, 96)
    yield against_compiled(
        norm_silu.KERNEL,
        4 * pixels[0].nbytes,
        (pixels[0], probe.floats(96), pixels[1], probe.floats(96), pixels[2], True),
    )
    frames = probe.values(3, 8, 480, 720, 128)
    grouped = frames[0], probe.floats(128), frames[1], 32, probe.floats(2, 60, 90, 2, 128), frames[2]
    yield against_compiled(group_norm_silu.KERNEL, 5 * frames[0].nbytes, grouped)
    joint = head_norm.KERNEL.example(replace(probe, heads=30, head_dim=64))
    ours, library = (functools.partial(way, *joint) for way in (hopper_linear.head_norm_fused, head_norm.fused))
    yield Case("QKV projection with head norms", ours, {"cuBLAS": library}, 2 * tokens * joint[4].numel())
    video, weight = F.silu(probe.values(8, 240, 416, 192)), probe.values(192, 3, 3, 3, 192, std=0.02)
    ours, cudnn = (functools.partial(way, video, weight, (1, 1)) for way in (conv.fused, conv.reference))
    yield Case("VAE convolution, 192 channels", ours, {"cuDNN": cudnn}, 2 * 6 * 240 * 416 * weight.numel())
    step = solver_step.KERNEL.example(probe)
    yield Case(
        "solver_step",
        lambda: solver_step.fused(*step),
        {"torch": lambda: solver_step.reference(*step)},
        bytes=tokens * 64 * (16 + 2 * size),
    )

    query, _, store, *_ = text = text_attention.KERNEL.example(probe)
    keys, values = probe.values(2, probe.rows, 512, probe.heads, probe.head_dim)

    def all_512_keys() -> torch.Tensor:
        return attention.reference(F.rms_norm(query, query.shape[-1:]).unflatten(-1, store.shape[-2:]), keys, values, 1)

    moved = activation * (1.5 + 0.5 * text_attention.FOLDED_KEYS / probe.head_dim)
    yield Case("text_attention", lambda: text_attention.fused(*text), {"SDPA on 512 keys": all_512_keys}, bytes=moved)


def linear_cases(probe: Probe, ffn_width: int, bits: int) -> Iterator[Case]:
    """The peers do the same work: cuBLAS, then whatever our epilogue does."""
    width = probe.width

    def case(name: str, depth: int, outputs: int, ours: Callable[..., Any], peer: Callable[..., Any]) -> Case:
        x = probe.values(probe.rows, probe.tokens, depth)
        layer = linear.Layer(probe.values(outputs, depth, std=depth**-0.5), probe.values(outputs))
        given = (*fp8.reference(x), *layer.in_fp8()) if bits == 8 else (x, None, *layer)
        return Case(
            f"{bits}-bit {name}",
            lambda: ours(*given),
            {"cuBLAS": lambda: peer(*given)},
            2 * x.numel() * outputs,
            bits=bits,
        )

    stream, gate = probe.values(probe.rows, probe.tokens, width), probe.floats(probe.rows, width) / 100
    add = functools.partial(hopper_linear.add_fused, stream, 0, gate)
    add_after = torch.compile(lambda out: stream.addcmul_(out, gate[:, None]), dynamic=False)

    def library_add(*given: Any) -> None:
        add_after(linear.library(*given, parts=0)[0])  # type: ignore[misc]

    parts = 3 if bits == 8 else 0
    yield case(
        "QKV projection",
        width,
        3 * width,
        functools.partial(hopper_linear.fused, parts=parts),
        functools.partial(linear.library, parts=parts),
    )
    yield case("attention output, added", width, width, add, library_add)
    yield case("feed-forward up, GELU", width, ffn_width, hopper_linear.gelu_fused, linear.gelu_library)
    yield case("feed-forward down, added", ffn_width, width, add, library_add)

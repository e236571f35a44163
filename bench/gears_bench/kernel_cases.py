"""Each kernel at a model's shapes, with its library peers and the work that it has to do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
    hopper_norm,
    hopper_text_attention,
    int8_attention,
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
    """Read and written, at the least."""
    bits: int = 16


def attention_cases(probe: Probe) -> Iterator[Case]:
    qkv = attention_input("gaussian", probe.rows, probe.tokens, probe.heads, probe.head_dim, probe.device)
    flops = 4 * probe.rows * probe.tokens**2 * probe.width
    shape = f"{probe.heads} x {probe.tokens} x {probe.head_dim}"

    libraries = [name for name in attention.BACKENDS if name not in ("hopper", "sdpa")]
    yield Case(
        name=f"16-bit attention, {shape}",
        ours=_attention_call("hopper", qkv),
        peers={name: _attention_call(name, qkv) for name in libraries},
        flops=flops,
    )

    q, k, v, scales = attention_8bit.quantise(qkv, squares=None, weight=None, rope=None, eps=0)
    yield Case(
        name=f"8-bit attention, {shape}",
        ours=partial(hopper_attention.run, q, k, v, NATURAL_SCALE, qkv.dtype, scales),
        peers={"flash-attn-3 in FP8": _attention_call("flash-attn-3", qkv.to(fp8.E4M3))},
        flops=flops,
        bits=8,
    )


def _attention_call(backend: str, qkv: Tensor) -> Call:
    q, k, v = qkv.unbind(2)

    def call() -> Tensor:
        # Loaded here, so that a library that is missing fails only its own timing.
        attend = attention.BACKENDS[backend]()
        return attend(q, k, v, NATURAL_SCALE)

    return call


def block_cases(probe: Probe) -> Iterator[Case]:
    """All but attention and the plain linear layers."""
    yield from _norm_cases(probe)
    yield from _vae_norm_cases(probe)
    yield _head_norm_case(probe)
    yield _convolution_case(probe)
    yield _solver_case(probe)
    yield _text_attention_case(probe)


def _is_hopper(probe: Probe) -> bool:
    return torch.cuda.get_device_capability(probe.device) == (9, 0)


def _activation_bytes(probe: Probe) -> int:
    """Of all tokens, in 16 bits."""
    return probe.rows * probe.tokens * probe.width * probe.dtype.itemsize


def _against_compiled(kernel: Kernel, arguments: tuple[Any, ...], bytes: float, suffix: str = "") -> Case:
    compiled = torch.compile(kernel.reference, dynamic=False)
    return Case(
        name=kernel.name + suffix,
        ours=partial(kernel.fused, *arguments),
        peers={"torch.compile": partial(compiled, *arguments)},
        bytes=bytes,
    )


def _norm_cases(probe: Probe) -> Iterator[Case]:
    activation = _activation_bytes(probe)
    for bits in (16, 8):
        example = residual_norm.KERNEL.example(replace(probe, fp8=bits == 8))
        x, _update, _gate, scale, shift, eps, quantise = example
        yield _against_compiled(
            hopper_norm.KERNEL if _is_hopper(probe) else residual_norm.KERNEL,
            arguments=(x, None, None, scale, shift, eps, quantise),
            bytes=(1 + bits / 16) * activation,
            suffix=f" to {bits} bits",
        )
    yield _against_compiled(qk_norm_rope.KERNEL, qk_norm_rope.KERNEL.example(probe), bytes=4 * activation)
    yield _against_compiled(fp8.KERNEL, fp8.KERNEL.example(probe), bytes=1.5 * activation)

    qkv, squares, weight, rope, eps, _in_fp8 = attention_8bit.KERNEL.example(probe)
    yield Case(
        name="norm, RoPE and 8-bit attention inputs",
        ours=partial(attention_8bit.quantise, qkv, squares, weight, rope, eps),
        bytes=4.5 * activation,
    )


def _vae_norm_cases(probe: Probe) -> Iterator[Case]:
    """At the full resolution of Wan's decoder, then of CogVideoX's."""
    x, residual, out = probe.values(3, 12 * 480, 832, 96)
    bias = probe.floats(96)
    gain = probe.floats(96)
    keep = True
    arguments: tuple[Any, ...] = (x, bias, residual, gain, out, keep)
    yield _against_compiled(norm_silu.KERNEL, arguments, bytes=4 * x.nbytes)

    x, residual, out = probe.values(3, 8, 480, 720, 128)
    bias = probe.floats(128)
    groups = 32
    modulation = probe.floats(2, 60, 90, 2, 128)
    arguments = (x, bias, residual, groups, modulation, out)
    yield _against_compiled(group_norm_silu.KERNEL, arguments, bytes=5 * x.nbytes)


def _head_norm_case(probe: Probe) -> Case:
    """With CogVideoX-2B's heads."""
    arguments = head_norm.KERNEL.example(replace(probe, heads=30, head_dim=64))
    weight = arguments[4]
    return Case(
        name="QKV projection with head norms",
        ours=partial(hopper_linear.head_norm_fused, *arguments),
        peers={"cuBLAS": partial(head_norm.fused, *arguments)},
        flops=2 * probe.rows * probe.tokens * weight.numel(),
    )


def _convolution_case(probe: Probe) -> Case:
    video = F.silu(probe.values(8, 240, 416, 192))
    weight = probe.values(192, 3, 3, 3, 192, std=0.02)
    output_pixels = 6 * 240 * 416
    return Case(
        name="VAE convolution, 192 channels",
        ours=partial(conv.fused, video, weight, padding=(1, 1)),
        peers={"cuDNN": partial(conv.reference, video, weight, padding=(1, 1))},
        flops=2 * output_pixels * weight.numel(),
    )


def _solver_case(probe: Probe) -> Case:
    arguments = solver_step.KERNEL.example(probe)
    elements = probe.rows * probe.tokens * 64
    state_bytes = 16  # The fp32 latent and estimate, each read and written.
    prediction_bytes = 2 * probe.dtype.itemsize
    return Case(
        name="solver_step",
        ours=partial(solver_step.fused, *arguments),
        peers={"torch": partial(solver_step.reference, *arguments)},
        bytes=elements * (state_bytes + prediction_bytes),
    )


def _text_attention_case(probe: Probe) -> Case:
    kernel = hopper_text_attention.KERNEL if _is_hopper(probe) else text_attention.KERNEL
    arguments = kernel.example(probe)
    query = arguments[0]
    keys, values = probe.values(2, probe.rows, 512, probe.heads, probe.head_dim)

    def all_512_keys() -> Tensor:
        normed = F.rms_norm(query, query.shape[-1:])
        q = normed.unflatten(-1, (probe.heads, probe.head_dim))
        return attention.reference(q, keys, values, scale=1)

    # Both rows read their queries. One writes its output, and the other only its attention weights.
    activations_moved = 1.5 + 0.5 * text_attention.FOLDED_KEYS / probe.head_dim
    return Case(
        name="text_attention",
        ours=partial(kernel.fused, *arguments),
        peers={"SDPA on 512 keys": all_512_keys},
        bytes=_activation_bytes(probe) * activations_moved,
    )


def linear_cases(probe: Probe, ffn_width: int, bits: int) -> Iterator[Case]:
    """The peers do the same work: cuBLAS, then whatever our epilogue does."""
    width = probe.width

    def case(name: str, depth: int, outputs: int, ours: Callable[..., Any], peer: Callable[..., Any]) -> Case:
        x = probe.values(probe.rows, probe.tokens, depth)
        weight = probe.values(outputs, depth, std=depth**-0.5)
        layer = linear.Layer(weight, bias=probe.values(outputs))
        token_scales = None
        if bits == 8:
            x, token_scales = fp8.reference(x)
            layer = layer.in_fp8()
        return Case(
            name=f"{bits}-bit {name}",
            ours=partial(ours, x, token_scales, *layer),
            peers={"cuBLAS": partial(peer, x, token_scales, *layer)},
            flops=2 * x.numel() * outputs,
            bits=bits,
        )

    stream = probe.values(probe.rows, probe.tokens, width)
    gate = probe.floats(probe.rows, width) / 100
    first_row = 0
    our_add = partial(hopper_linear.add_fused, stream, first_row, gate)
    add_to_stream = torch.compile(lambda out: stream.addcmul_(out, gate[:, None]), dynamic=False)

    def library_add(*arguments: Any) -> None:
        out, _ = linear.library(*arguments, parts=0)  # type: ignore[misc]
        add_to_stream(out)

    parts = 3 if bits == 8 else 0  # 8-bit attention takes its sums of squares from the projection.
    yield case(
        "QKV projection",
        depth=width,
        outputs=3 * width,
        ours=partial(hopper_linear.fused, parts=parts),
        peer=partial(linear.library, parts=parts),
    )
    yield case("attention output, added", depth=width, outputs=width, ours=our_add, peer=library_add)
    yield case(
        "feed-forward up, GELU",
        depth=width,
        outputs=ffn_width,
        ours=hopper_linear.gelu_fused,
        peer=linear.gelu_library,
    )
    yield case("feed-forward down, added", depth=ffn_width, outputs=width, ours=our_add, peer=library_add)


def int8_cases(probe: Probe, ffn_width: int) -> Iterator[Case]:
    """Their times include quantising the inputs. The peers are the libraries in 16 bits."""
    qkv = attention_input("gaussian", probe.rows, probe.tokens, probe.heads, probe.head_dim, probe.device)
    yield Case(
        name="INT8 attention",
        ours=partial(int8_attention.fused, *qkv.unbind(2)),
        peers={name: _attention_call(name, qkv) for name in attention.BACKENDS if name != "hopper"},
        flops=4 * probe.rows * probe.tokens**2 * probe.width,
        bits=8,
    )

    shapes = {"QKV projection": (probe.width, 3 * probe.width), "feed-forward down": (ffn_width, probe.width)}
    for name, (depth, outputs) in shapes.items():
        x = probe.values(probe.rows, probe.tokens, depth)
        layer = linear.Layer(probe.values(outputs, depth, std=depth**-0.5), bias=probe.values(outputs))
        yield Case(
            name=f"INT8 {name}",
            ours=partial(linear.library, x, None, *layer.in_int8(), parts=0),
            peers={"cuBLAS": partial(linear.library, x, None, *layer, parts=0)},
            flops=2 * x.numel() * outputs,
            bits=8,
        )

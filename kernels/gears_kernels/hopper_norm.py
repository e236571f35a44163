"""Launches `csrc/norm_fp8.cu`, for the calls of `residual_norm` that give FP8 and have no update to add.

Triton pads a token to a power of two, and has too few in flight. At widths of 1,536, 3,072 and 5,120,
this kernel takes 79%, 60% and 64% of its time.
"""

from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from gears_kernels import fp8, nvrtc, residual_norm
from gears_kernels.kernel import Kernel, Probe, ceil_div, opaque

_WARPS = 4
"""One for each of a multiprocessor's schedulers."""
_REGISTERS_PER_LANE = 512
"""Those of one scheduler, which its warps share."""
_SPARE_REGISTERS = 32
"""What a thread needs besides its share of a token."""
_WIDEST = 5120


class Problem(nvrtc.Parameters):
    """`Problem` of `csrc/norm_fp8.cu`."""

    __slots__ = ()
    _fields_ = (
        ("x", c_void_p),
        ("scale", c_void_p),
        ("shift", c_void_p),
        ("out", c_void_p),
        ("token_sizes", c_void_p),
        ("scale_stride", c_int64),
        ("shift_stride", c_int64),
        ("tokens", c_int),
        ("eps", c_float),
    )


def defines(width: int, dtype: torch.dtype) -> dict[str, int]:
    registers = width // 32 + _SPARE_REGISTERS
    return {
        "FP16": dtype == torch.float16,
        "WIDTH": width,
        "WARPS": _WARPS,
        "RESIDENT": _REGISTERS_PER_LANE // registers,
    }


def fused(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    quantise: bool,
) -> tuple[Tensor, Tensor]:
    nvrtc.require_hopper(x)
    rows, tokens, width = x.shape
    if width % 128 or width > _WIDEST:
        raise NotImplementedError(f"it needs a width in multiples of 128, up to {_WIDEST}")
    if update is not None or not quantise:
        return residual_norm.fused(x, update, gate, scale, shift, eps, quantise)

    x = nvrtc.aligned(x.contiguous())
    scale = nvrtc.aligned(scale).expand(rows, width)
    shift = nvrtc.aligned(shift).expand(rows, width)
    out, token_scales = fp8.empty_quantised(x)
    problem = Problem(
        x=nvrtc.address(x),
        scale=nvrtc.address(scale),
        shift=nvrtc.address(shift),
        out=nvrtc.address(out),
        token_sizes=nvrtc.address(token_scales),
        scale_stride=scale.stride(0),
        shift_stride=shift.stride(0),
        tokens=tokens,
        eps=eps,
    )
    nvrtc.launch(
        "norm_fp8",
        defines=defines(width, x.dtype),
        grid=(ceil_div(tokens, _WARPS), rows, 1),
        threads=32 * _WARPS,
        shared_bytes=0,
        arguments=(problem,),
    )
    return out, token_scales


def _example(probe: Probe) -> tuple[Any, ...]:
    """In FP8 it has no update, as when the linear layers add their own outputs."""
    x, update, gate, *others = residual_norm.KERNEL.example(probe)
    if probe.fp8:
        update = gate = None
    return x, update, gate, *others


KERNEL = Kernel(
    name="residual_norm",
    fused=opaque("hopper_residual_norm", fused, shapes=residual_norm.shapes, mutates="x"),
    reference=residual_norm.reference,
    example=_example,
)

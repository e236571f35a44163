"""Puts the INT8 kernels in place of those that `selection` chose, after their self-test."""

from collections.abc import Collection
from dataclasses import replace

from gears_kernels import head_norm, int8_attention, linear
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.ops import ATTENTION, LINEARS, Ops
from gears_kernels.verification import compile_together, verify

_LINEAR_KERNELS = (linear.KERNEL, linear.GELU, head_norm.KERNEL)
"""They take INT8 weights as well as 16-bit ones. Those from `csrc/` do not."""


def compile_int8(probe: Probe, unused: Collection[str]) -> None:
    """Side by side, which only saves time."""
    kernels = [int8_attention.KERNEL, *_linear_kernels(unused)]
    compile_together([(kernel, replace(probe, int8=True)) for kernel in kernels])


def with_int8(ops: Ops, part: str, probe: Probe, unused: Collection[str] = ()) -> Ops:
    """`ops`, with INT8 as the 8 bits of `part`. It raises if a kernel fails. A CPU gets the references."""
    with_part = replace(ops, eight_bit=ops.eight_bit | {part})
    if part == ATTENTION:
        return _with_int8_attention(with_part, probe)
    return _with_int8_linears(with_part, probe, unused)


def _with_int8_attention(ops: Ops, probe: Probe) -> Ops:
    attend = int8_attention.KERNEL.reference
    if probe.device.type == "cuda":
        verify(int8_attention.KERNEL, probe)
        attend = int8_attention.KERNEL.fused
    return replace(ops, int8_attention=attend, chosen={**ops.chosen, f"{ATTENTION}_8bit": "int8"})


def _with_int8_linears(ops: Ops, probe: Probe, unused: Collection[str]) -> Ops:
    chosen = {**ops.chosen, f"{LINEARS}_8bit": "int8"}
    chosen.pop("add_linear", None)
    chosen.pop("quantise", None)
    functions = {}
    if probe.device.type == "cuda":
        for kernel in _linear_kernels(unused):
            verify(kernel, probe)  # For the blocks that stay in 16 bits.
            verify(kernel, replace(probe, int8=True))
            functions[kernel.name] = kernel.fused
            chosen[kernel.name] = "portable"
    return replace(ops, **functions, add_linear=None, int8_linears=True, chosen=chosen)  # type: ignore[arg-type]


def _linear_kernels(unused: Collection[str]) -> list[Kernel]:
    return [kernel for kernel in _LINEAR_KERNELS if kernel.name not in unused]

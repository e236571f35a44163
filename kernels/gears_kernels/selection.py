"""Chooses an implementation of each operation.

A kernel is used only after it passes its self-test.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from gears_kernels import (
    attention,
    attention_8bit,
    conv,
    fp8,
    group_norm_silu,
    head_norm,
    hopper_linear,
    hopper_norm,
    hopper_text_attention,
    linear,
    norm_silu,
    qk_norm_rope,
    residual_norm,
    solver_step,
    text_attention,
    winograd,
)
from gears_kernels._triton import INSTALLED
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.ops import ATTENTION, LINEARS, Ops
from gears_kernels.verification import KernelError, compile_together, first_line, launch, verify

PORTABLE = [
    residual_norm.KERNEL,
    qk_norm_rope.KERNEL,
    text_attention.KERNEL,
    linear.KERNEL,
    solver_step.KERNEL,
    norm_silu.KERNEL,
    head_norm.KERNEL,
    group_norm_silu.KERNEL,
    linear.GELU,
    winograd.KERNEL,
]
"""Triton and library kernels, for any CUDA GPU."""
HOPPER = [
    hopper_linear.KERNEL,
    hopper_linear.GELU,
    hopper_linear.ADD,
    hopper_linear.HEAD_NORM,
    hopper_norm.KERNEL,
    hopper_text_attention.KERNEL,
    conv.KERNEL,
]
"""Kernels for Hopper, most of them from `csrc/`. They are preferred where they run."""
_FP8_OPERATIONS = (
    "residual_norm",
    "linear",
    "linear_gelu",
    "linear_head_norm",
    "add_linear",
    "text_attention",
    "attention_8bit",
)
"""Those that take or give FP8 tokens when the linear layers run in 8 bits."""
_FIRST_WITH_FP8 = (8, 9)
"""The compute capability from which tensor cores multiply in FP8."""


def select(
    probe: Probe,
    attention_backend: str = "auto",
    fuse: bool = True,
    eight_bit: bool = False,
    unused: Collection[str] = (),
    compare: bool = True,
) -> Ops:
    """The fastest operations that pass on `probe`'s device. A named attention back end that fails is an error.

    A GPU without an 8-bit kernel stays in 16 bits there. A CPU imitates the 8-bit arithmetic, which is slow.
    Operations that are `unused` keep their references, which saves compiling and testing them.
    Without `compare` a kernel passes if it launches, which is for a choice that has passed before.
    """
    on_gpu = probe.device.type == "cuda"
    choice = _Choice(probe, unused, compare)
    backends = _attention_backends(attention_backend, on_gpu)

    if on_gpu and fuse:
        if eight_bit:
            choice.allow_fp8_if_safe()
        choice.adopt_fused_kernels(likely_attention=attention.kernel(backends[0]))

    in_8_bits: frozenset[str] = frozenset()
    if choice.tries_fp8:
        in_8_bits = choice.adopt_8_bit_kernels()
    elif eight_bit and not on_gpu:
        in_8_bits = frozenset({ATTENTION, LINEARS})

    backend = choice.adopt_attention(backends)
    return Ops(
        **choice.functions,
        eight_bit=in_8_bits,
        chosen={"attention": backend, **choice.chosen},
        rejected=choice.rejected,
    )


def _attention_backends(wanted: str, on_gpu: bool) -> list[str]:
    """The back ends to try, fastest first."""
    if wanted != "auto":
        return [wanted]
    return list(attention.BACKENDS) if on_gpu else ["sdpa"]


class _Choice:
    """A selection under way.

    Each operation starts as its torch reference, until a kernel that passes replaces it.
    """

    def __init__(self, probe: Probe, unused: Collection[str], compare: bool) -> None:
        self._compare = compare
        self._test = verify if compare else launch
        self._probe = probe
        self._unused = unused
        self.tries_fp8 = False
        self.functions: dict[str, Any] = {"add_linear": None}
        for kernel in (*PORTABLE, fp8.KERNEL, attention_8bit.KERNEL, conv.KERNEL):
            self.functions[kernel.name] = kernel.reference
        self.chosen = {kernel.name: "torch" for kernel in PORTABLE if kernel.name not in unused}
        self.rejected: dict[str, str] = {}

    def allow_fp8_if_safe(self) -> None:
        """From here on, kernels have to pass in FP8 too, if the GPU has it."""
        capability = torch.cuda.get_device_capability(self._probe.device)
        if capability < _FIRST_WITH_FP8:
            return
        hazard = linear.fp8_hazard(capability)
        if hazard:
            self.rejected["FP8 linears"] = hazard
        else:
            self.tries_fp8 = True

    def adopt_fused_kernels(self, likely_attention: Kernel) -> None:
        """Give each operation the first of its kernels that passes."""
        candidates = [("hopper", kernel) for kernel in HOPPER if kernel.name not in self._unused]
        candidates += [("portable", kernel) for kernel in PORTABLE if kernel.name not in self._unused]
        if not candidates:
            return

        # Those that are tested later compile now too, beside the others.
        to_compile = [likely_attention] + [kernel for _, kernel in candidates]
        if self.tries_fp8:
            to_compile += [attention_8bit.KERNEL, fp8.KERNEL]
        cases = [(kernel, probe) for kernel in to_compile for probe in self._probes(kernel)]
        compile_together(cases, with_references=self._compare)

        for label, kernel in candidates:
            has_kernel = self.chosen.get(kernel.name, "torch") != "torch"
            if not has_kernel:
                self._adopt(kernel, label)

    def adopt_8_bit_kernels(self) -> frozenset[str]:
        """Return which of `attention` and `linears` can run in 8 bits."""
        usable = set()
        if self._adopt(attention_8bit.KERNEL, "hopper"):
            usable.add(ATTENTION)
        if self._adopt(fp8.KERNEL, "portable"):
            # The references only imitate FP8, and slowly.
            needs_reference = any(self.chosen.get(name) == "torch" for name in _FP8_OPERATIONS)
            if not needs_reference:
                usable.add(LINEARS)
        return frozenset(usable)

    def adopt_attention(self, backends: list[str]) -> str:
        """Return the first of `backends` that passes. If the last fails too, that is an error."""
        for backend in backends:
            kernel = attention.kernel(backend)
            try:
                self._test(kernel, self._probe)
            except Exception as error:  # A library built for another torch can raise anything on import.
                if backend == backends[-1]:
                    reason = first_line(error)
                    raise KernelError(f"attention back end {backend} cannot be used: {reason}") from error
                self._reject(backend, error)
            else:
                break
        self.functions["attention"] = kernel.fused
        return backend

    def _adopt(self, kernel: Kernel, label: str) -> bool:
        """Use `kernel` if it passes, and say whether it did."""
        try:
            if not INSTALLED:
                raise KernelError("Triton is not installed")
            for probe in self._probes(kernel):
                self._test(kernel, probe)
        except Exception as error:  # Also a missing C compiler, or a GPU that Triton cannot target.
            self._reject(f"{label} {kernel.name}", error)
            return False
        self.functions[kernel.name] = kernel.fused
        self.chosen[kernel.name] = label
        return True

    def _reject(self, name: str, error: Exception) -> None:
        # NotImplementedError says that it is not meant for this GPU or these shapes, which is
        # no fault.
        if not isinstance(error, NotImplementedError):
            self.rejected[name] = first_line(error)

    def _probes(self, kernel: Kernel) -> list[Probe]:
        """One for each arithmetic in which `kernel` would run."""
        probes = [replace(self._probe, fp8=False)]
        if self.tries_fp8 and kernel.name in _FP8_OPERATIONS:
            probes.append(replace(self._probe, fp8=True))
        return probes

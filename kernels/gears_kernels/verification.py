"""A kernel's self-test: its values against those of its torch reference in fp32."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gears_kernels import fp8
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.recorder import Recorder
from gears_kernels.rehearsal import rehearsal

# Relative error. Rounding to bf16 alone gives about 0.002, and a wrong index or mask 0.1 or more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.002, torch.bfloat16: 0.012}


class KernelError(RuntimeError):
    """A kernel is missing or gives wrong values."""


def first_line(error: Exception) -> str:
    """Why a kernel failed, briefly. A compiler's error runs to many lines."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def verify(kernel: Kernel, probe: Probe) -> None:
    """Compare `kernel` with its reference: called directly and, on CUDA, replayed on new inputs."""
    # A copy of a probe starts its random numbers afresh.
    arguments = kernel.example(replace(probe))

    def call() -> Any:
        return kernel.fused(*arguments)

    _compare(kernel, probe, arguments, call, how="when called")
    if probe.device.type != "cuda":
        return

    replay = Recorder().capture(call)
    fresh_arguments = kernel.example(replace(probe, seed=probe.seed + 1))
    for argument, fresh in zip(_tensors(arguments), _tensors(fresh_arguments), strict=True):
        argument.copy_(fresh)
    _compare(kernel, probe, arguments, replay, how="when replayed")


def launch(kernel: Kernel, probe: Probe) -> None:
    """Raise if `kernel` cannot be built or does not suit the GPU. Its values are not looked at."""
    kernel.fused(*kernel.example(replace(probe)))


def compile_together(candidates: list[tuple[Kernel, Probe]], with_references: bool = True) -> None:
    """Compile, side by side, the first kernel of each operation that suits the GPU.

    This only saves time, so faults are left for `verify` to report.
    """
    started = {}
    with contextlib.suppress(Exception), rehearsal():
        for kernel, probe in candidates:
            variant = (kernel.name, probe.fp8)
            if variant in started:
                continue
            with contextlib.suppress(Exception):
                arguments = kernel.example(probe)
                kernel.fused(*arguments)
                started[variant] = (kernel.reference, arguments)
        # Meanwhile, torch loads the libraries and kernels that the references need.
        if with_references:
            for reference, arguments in started.values():
                reference(*_copy_as_fp32(arguments))


def _compare(
    kernel: Kernel,
    probe: Probe,
    arguments: tuple[Any, ...],
    call: Callable[[], Any],
    how: str,
) -> None:
    """Raise unless `call`, which runs the kernel on `arguments`, does what the reference does."""
    # Some kernels work in place, so the arguments are copied before the call and compared after it.
    fp32_arguments = _copy_as_fp32(arguments)
    found_outputs = _tensors(call())
    wanted_outputs = _tensors(kernel.reference(*fp32_arguments))
    pairs = list(zip(found_outputs, wanted_outputs, strict=True))
    pairs += zip(_tensors(arguments), _tensors(fp32_arguments), strict=True)

    for found, wanted in pairs:
        if not found.is_floating_point():
            continue
        error = relative_error(found, wanted)
        if not error <= _tolerance(kernel, probe, found.dtype):  # Written so that a NaN fails.
            raise KernelError(f"{kernel.name} is off by {error:.2g} {how}")


def _tolerance(kernel: Kernel, probe: Probe, output_dtype: torch.dtype) -> float:
    if output_dtype == fp8.E4M3:
        return fp8.TOLERANCE
    tolerance = kernel.tolerance or _TOLERANCE[probe.dtype]
    # In INT8, a few values round the other way.
    return max(tolerance, _TOLERANCE[torch.float16]) if probe.int8 else tolerance


def _copy_as_fp32(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """`arguments`, with an fp32 copy in place of each floating-point tensor."""
    copies = []
    for argument in arguments:
        is_float = isinstance(argument, Tensor) and argument.is_floating_point()
        copies.append(argument.to(torch.float32, copy=True) if is_float else argument)
    return tuple(copies)


def _tensors(value: Any) -> list[Tensor]:
    """The tensors in a tuple, or in a single value."""
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if isinstance(part, Tensor)]

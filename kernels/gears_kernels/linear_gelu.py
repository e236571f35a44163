"""A linear layer with tanh GELU in the GEMM's epilogue."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels.kernel import Kernel, Probe, opaque


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # On CUDA this is cuBLASLt's tanh GELU. On a CPU it would be the erf form, which is another function.
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


def _example(probe: Probe) -> tuple[Any, ...]:
    weight = probe.values(2 * probe.width, probe.width, std=probe.width**-0.5)
    return probe.values(probe.rows, probe.tokens, probe.width), weight, probe.values(len(weight))


KERNEL = Kernel("linear_gelu", opaque("linear_gelu", fused, reference), reference, _example)

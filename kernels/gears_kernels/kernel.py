"""What every fused operation provides: a kernel, its reference and inputs on which to compare them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Probe:
    """Seeded random inputs in a model's own layout, for comparing a kernel with its reference."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    head_dim: int
    tokens: int = 333
    rows: int = 2
    seed: int = 0
    fp8: bool = False
    """Whether operations that can work in FP8 are to."""
    int8: bool = False
    """Whether linear layers are to have INT8 weights."""

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.seed)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def floats(self, *shape: int) -> Tensor:
        """Standard normal values in fp32."""
        return torch.randn(shape, device=self.device, generator=self._generator)

    def values(self, *shape: int, std: float = 1.0) -> Tensor:
        """Normal values in the model's dtype."""
        return (self.floats(*shape) * std).to(self.dtype)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)


@dataclass(frozen=True)
class Kernel:
    name: str
    """The field of `Ops` that it can fill."""
    fused: Callable[..., Any]
    """The fast version.

    It raises NotImplementedError on a GPU or a shape that it is not meant for.
    """
    reference: Callable[..., Any]
    """The same in plain torch, with the same arguments."""
    example: Callable[[Probe], tuple[Any, ...]]
    """Makes arguments for both."""
    tolerance: float | None = None
    """Relative error allowed against the reference, if not that of the probe's dtype."""


def opaque(
    name: str, fused: Callable[..., Any], shapes: Callable[..., Any], mutates: str | None = None
) -> Callable[..., Any]:
    """Make `fused` an operator that torch.compile calls as it is.

    The compiler learns the outputs' shapes from `shapes`, which takes the same arguments.
    `mutates` names the argument that `fused` changes in place.
    """
    mutated = [mutates] if mutates else []
    definition = torch.library.custom_op(f"gears::{name}", fused, mutates_args=mutated)
    definition.register_fake(shapes)
    operator = getattr(torch.ops.gears, name).default

    def call(*arguments: Any, **keywords: Any) -> Any:
        # The operator costs more than many a launch, and its first call imports the compiler.
        function = operator if torch.compiler.is_compiling() else fused
        return function(*arguments, **keywords)

    return call


def ceil_div(total: int, piece: int) -> int:
    """How many pieces it takes to cover `total`."""
    return (total + piece - 1) // piece


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()

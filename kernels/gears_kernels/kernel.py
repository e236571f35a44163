"""What every fused operation provides: a kernel, its reference and inputs on which to compare them."""

from collections.abc import Callable
from dataclasses import dataclass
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "_generator", torch.Generator(self.device).manual_seed(self.seed))

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.__dict__["_generator"])

    def values(self, *shape: int, std: float = 1.0) -> Tensor:
        return (self.floats(*shape) * std).to(self.dtype)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)


@dataclass(frozen=True)
class Kernel:
    name: str
    fused: Callable[..., Any]
    reference: Callable[..., Any]
    example: Callable[[Probe], tuple[Any, ...]]
    tolerance: float | None = None
    """Relative error allowed against the reference, if not that of the probe's dtype."""


def opaque(
    name: str, fused: Callable[..., Any], shapes: Callable[..., Any], mutates: str | None = None
) -> Callable[..., Any]:
    """Make `fused` an operator that torch.compile calls as it is. It learns the outputs' shapes from `shapes`."""
    operator = torch.library.custom_op(f"gears::{name}", fused, mutates_args=[mutates] if mutates else [])
    operator.register_fake(shapes)
    return getattr(torch.ops.gears, name).default

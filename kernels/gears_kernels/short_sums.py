"""Many sums of a few values each, which take torch more than twice as long."""

from __future__ import annotations

from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.fp8 import whole_tokens
from gears_kernels.kernel import ceil_div
from gears_kernels.rehearsal import Launchable

_SUMS_PER_PROGRAM = 64


@Launchable
def _short_sums(
    x: tl.tensor,
    out: tl.tensor,
    count: int,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    index, offset, inside = whole_tokens(count, LENGTH, BLOCK, SUMS)
    terms = tl.load(x + offset, mask=inside, other=0.0)
    tl.store(out + index, tl.sum(terms, 1, keep_dims=True), mask=index < count)


def short_sums(x: Tensor) -> Tensor:
    """`x.sum(-1)`, for fp32."""
    out = x.new_empty(x.shape[:-1])
    if out.numel():
        _short_sums[(ceil_div(out.numel(), _SUMS_PER_PROGRAM),)](
            x=x.contiguous(),
            out=out,
            count=out.numel(),
            LENGTH=x.shape[-1],
            BLOCK=triton.next_power_of_2(x.shape[-1]),
            SUMS=_SUMS_PER_PROGRAM,
        )
    return out

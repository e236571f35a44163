"""The operations that a model calls, whichever implementation was chosen for each."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

# The two parts of a block that can be put in 8 bits, as `Ops.eight_bit` and the run record name them.
ATTENTION = "attention"
LINEARS = "linears"


@dataclass(frozen=True)
class Ops:
    """What `selection.select` chose.

    The torch reference of each operation documents its arguments.
    """

    attention: Callable[..., Tensor]
    attention_8bit: Callable[..., tuple[Tensor, Tensor]]
    residual_norm: Callable[..., tuple[Tensor, Tensor]]
    qk_norm_rope: Callable[..., Tensor]
    text_attention: Callable[..., tuple[Tensor, Tensor, Tensor]]
    quantise: Callable[..., tuple[Tensor, Tensor]]
    linear: Callable[..., tuple[Tensor, Tensor]]
    linear_gelu: Callable[..., tuple[Tensor, Tensor]]
    linear_head_norm: Callable[..., Tensor]
    add_linear: Callable[..., None] | None
    """Only where it is one kernel. Elsewhere the next norm does the adding."""
    solver_step: Callable[..., Tensor]
    norm_silu: Callable[..., Tensor]
    winograd_norm_silu: Callable[..., None]
    group_norm_silu: Callable[..., Tensor]
    conv: Callable[..., Tensor]
    eight_bit: frozenset[str]
    """Which of `attention` and `linears` may run in 8 bits."""
    chosen: dict[str, str]
    """Operation to implementation, for the run record."""
    rejected: dict[str, str]
    """Kernels that should work here but failed their self-test or are unsafe to try, and why."""
    int8_attention: Callable[..., Tensor] | None = None
    """If there is one, it serves as the 8-bit attention in place of `attention_8bit`."""
    int8_linears: bool = False
    """Whether linear layers in 8 bits have INT8 weights, and not FP8 ones."""
    int8_timings: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each part that was timed in INT8: both times, and whether INT8 was kept."""

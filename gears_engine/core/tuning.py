"""How the engine runs a search. What the search does is in `Settings`."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from numbers import Integral

from gears_engine.core.arguments import require
from gears_engine.core.errors import InputError


@dataclass(frozen=True)
class Tuning:
    """One switch per optimisation. They change speed and rounding, never the method."""

    attention: str = "auto"
    """hopper, flash-attn-3, cudnn, flash-attn-2, xformers or sdpa (auto: the first that works)."""
    max_batch: int | None = None
    """Candidates per step. By default as many as fill the GPU, and one on a CPU."""
    fused_kernels: bool = True
    """Use the engine's own kernels in place of torch's operations."""
    compile: bool | None = None
    """torch.compile the blocks.

    By default only if some operation has no kernel, because otherwise there is nothing to fuse.
    """
    graphs: bool = True
    """Replay steps as CUDA graphs."""
    fold_padding: bool = True
    """Attend to a prompt's padding as one key."""
    fold_values: bool = True
    """Fold the text attention's output projection into its values."""
    share_first_block: bool = True
    """Share the first block between the guidance branches, until their prompts set them apart."""
    self_check: bool = True
    """Compare the engine with diffusers on first use of a checkpoint on a device."""
    int8: bool | None = None
    """Whether `fast` and `turbo` use the INT8 kernels.

    By default they do where those are timed to be faster, on GPUs other than Hopper.
    """

    def __post_init__(self) -> None:
        require("attention", self.attention, str, "text")
        require("max_batch", self.max_batch, Integral | None, "a whole number")
        require("compile", self.compile, bool | None, "True or False")
        require("int8", self.int8, bool | None, "True or False")
        for switch in fields(self):
            if isinstance(switch.default, bool):
                require(switch.name, getattr(self, switch.name), bool, "True or False")
        if self.max_batch is not None and self.max_batch < 1:
            raise InputError(f"max_batch must be at least 1, not {self.max_batch}")

    def plain(self) -> Tuning:
        """A copy that runs torch's own operations, and rearranges none of them."""
        return replace(
            self,
            attention="sdpa",
            fused_kernels=False,
            compile=False,
            fold_padding=False,
            fold_values=False,
            share_first_block=False,
        )

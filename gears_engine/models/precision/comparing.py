"""An arithmetic that computes in 16 bits, and notes how far 8 bits would have been off."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from gears_engine.models.arithmetic import QKV_PARTS, Arithmetic, Projection, Prompts, Stream, Tokens
from gears_kernels.error_measures import length_ratio
from gears_kernels.linear import Layer
from gears_kernels.ops import ATTENTION, LINEARS

_NOT_FINITE = 1e9
"""Stands for an error that is NaN or infinite. It is over any budget, and JSON can hold it."""


@dataclass(frozen=True)
class ComparingArithmetic(Arithmetic):
    """Every result that it returns is the 16-bit one, so an error does not carry into later layers.

    It never adds a layer's output to the stream itself, because the output must be seen alone.
    """

    worst_errors: dict[str, Tensor] = field(default_factory=dict)
    """By part. They stay on the device, since waiting to read one would leave it idle."""

    def linear(self, tokens: Tokens, layer: Layer, norm_parts: int = 0) -> Projection:
        def output(arithmetic: Arithmetic) -> Tensor:
            return arithmetic.linear(tokens, arithmetic.prepare(layer)).values

        projected = super().linear(tokens, layer, norm_parts)
        self._note_error(LINEARS, output, wanted=projected.values)
        return projected

    def add_linear(self, x: Tensor, gate: Tensor, tokens: Tokens, layer: Layer) -> Stream:
        return Stream(x, update=self.linear(tokens, layer).values, gate=gate)

    def add_feed_forward(self, x: Tensor, gate: Tensor, tokens: Tokens, up: Layer, down: Layer) -> Stream:
        def output(arithmetic: Arithmetic) -> Tensor:
            hidden = arithmetic.linear_gelu(tokens, arithmetic.prepare(up))
            return arithmetic.linear(hidden, arithmetic.prepare(down)).values

        return Stream(x, update=self._compare(LINEARS, output), gate=gate)

    def attend(self, tokens: Tokens, qkv: Layer, norm_weight: Tensor, rope: Tensor, eps: float) -> Tokens:
        projected = self.linear(tokens, qkv, norm_parts=QKV_PARTS)

        def output(arithmetic: Arithmetic) -> Tensor:
            return arithmetic.attend_projected(projected, norm_weight, rope, eps).unquantised()

        return Tokens(self._compare(ATTENTION, output))

    def linear_head_norm(self, video: Tokens, text: Tokens, qkv: Layer, norm: Tensor, eps: float) -> Tensor:
        # These two calls only note the projection's error.
        self.linear(video, qkv)
        self.linear(text, qkv)
        return super().linear_head_norm(video, text, qkv, norm, eps)

    def attend_normed(self, qkv: Tensor) -> Tokens:
        def output(arithmetic: Arithmetic) -> Tensor:
            return arithmetic.attend_normed(qkv).unquantised()

        return Tokens(self._compare(ATTENTION, output))

    def add_text(
        self, x: Tensor, query: Projection, prompts: Prompts, folded_values: Tensor, out: Layer, eps: float
    ) -> Stream:
        def output(arithmetic: Arithmetic) -> Tensor:
            # Folded values are never in 8 bits, so every row goes through the output layer here.
            _, attended = arithmetic.attend_to_text(query, prompts, folded_rows=0, eps=eps)
            return arithmetic.linear(attended, arithmetic.prepare(out)).values

        return Stream(x, update=self._compare(LINEARS, output))

    def _compare(self, part: str, output: Callable[[Arithmetic], Tensor]) -> Tensor:
        """Compute `output` in both precisions, and return the 16-bit one."""
        wanted = output(Arithmetic(self.ops))
        self._note_error(part, output, wanted)
        return wanted

    def _note_error(self, part: str, output: Callable[[Arithmetic], Tensor], wanted: Tensor) -> None:
        if part not in self.ops.eight_bit:
            return
        in_8_bits = Arithmetic(self.ops, linears_8bit=LINEARS in self.ops.eight_bit, attention_8bit=True)
        found = output(in_8_bits)
        error = length_ratio(found - wanted, wanted).nan_to_num(nan=_NOT_FINITE, posinf=_NOT_FINITE)
        worst_so_far = self.worst_errors.get(part, error)
        self.worst_errors[part] = error.maximum(worst_so_far)

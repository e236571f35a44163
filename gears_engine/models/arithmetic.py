"""The heavy operations of a transformer block, in 16 or 8 bits.

A family writes its forward pass once against `Arithmetic`, which calls the kernels that suit the
block's precision and the device. Activations are [rows, tokens, width]. A row is one guidance
branch of one candidate.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_kernels.fp8 import E4M3
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.linear import Layer, product
from gears_kernels.ops import Ops

QKV_PARTS = 3
"""A joint projection's output holds queries, keys and values, side by side."""
_VALUES = 2


def layer_of(*modules: Any) -> Layer:
    """The weights of some linear modules, as one layer whose output is theirs side by side."""
    weights = [module.weight.data for module in modules]
    biases = [module.bias.data for module in modules]
    if len(modules) == 1:
        return Layer(weights[0], biases[0])

    joined = torch.cat(weights)
    parts = joined.split([len(weight) for weight in weights])
    for module, part in zip(modules, parts, strict=True):
        module.weight.data = part  # Frees the original: a second copy of Wan-14B's would take 10 GB.
    return Layer(joined, torch.cat(biases))


def apply_layer(layer: Layer, x: Tensor) -> Tensor:
    """Run a 16-bit layer through plain torch. This is for layers too small to gain from a kernel."""
    return product(x, None, layer.weight, layer.bias, None)


def for_each_branch(tensor: Tensor, branches: int) -> Tensor:
    """From one row for each candidate to the rows of a pass: by guidance branch, then by candidate."""
    return torch.cat([tensor] * branches)


class Tokens(NamedTuple):
    """Activations on their way into a linear layer, in 16 bits or FP8."""

    values: Tensor
    """[rows, tokens, width]"""
    scales: Tensor | None = None
    """Only in FP8. [1 or 2, rows, tokens]: each token's scale and, from some kernels, its length."""

    @classmethod
    def from_kernel(cls, values: Tensor, scales: Tensor) -> "Tokens":
        """A kernel cannot return None, so in 16 bits its scales are an empty tensor."""
        is_fp8 = values.element_size() == 1
        return cls(values, scales if is_fp8 else None)

    def split(self, counts: list[int]) -> list["Tokens"]:
        """Cut the sequence into consecutive parts with these numbers of tokens."""
        if self.scales is None:
            return [Tokens(values) for values in self.values.split(counts, 1)]
        scale_parts = [part.contiguous() for part in self.scales.split(counts, 2)]
        value_parts = self.values.split(counts, 1)
        return [Tokens(values, scales) for values, scales in zip(value_parts, scale_parts, strict=True)]

    def unquantised(self) -> Tensor:
        if self.scales is None:
            return self.values
        return self.values.float() * self.scales[0, ..., None]


class Projection(NamedTuple):
    """A linear layer's output."""

    values: Tensor
    """[rows, tokens, outputs]"""
    squares: Tensor
    """[rows, tokens, parts]: the sum of squares of each equal part of a token, for a later RMSNorm."""


class Prompts(NamedTuple):
    """What one block's cross-attention reads: a store with an entry for each prompt."""

    keys_values: Tensor
    """[entries, keys, key or value, heads, head_dim]"""
    logit_bias: Tensor
    """[entries, keys]: minus infinity past the end of the prompt."""
    key_counts: Tensor
    """[entries]"""
    value_scales: Tensor
    """[entries]: the scale at which the values fit FP8."""
    entry_of_row: Tensor
    """[rows]: the entry that each row attends to."""


class Stream(NamedTuple):
    """The residual stream, whose value is `x + gate * update`.

    The addition is put off so that the next norm can do it, in the same pass over memory.
    """

    x: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None
    """[rows, width]"""

    def add_up(self) -> Tensor:
        """Add the update to `x` now, for a reader other than a norm. This uses the stream up."""
        if self.update is None:
            return self.x
        if self.gate is None:
            return self.x.add_(self.update)
        return self.x.addcmul_(self.update, self.gate[:, None])


@dataclass(frozen=True)
class Arithmetic:
    """How one block computes. Methods named `add_...` add their result to the residual stream `x`."""

    ops: Ops
    linears_8bit: bool = False
    attention_8bit: bool = False

    @property
    def fp8_linears(self) -> bool:
        """If so, each kernel hands the next layer its tokens in FP8. An INT8 layer takes them in 16 bits."""
        return self.linears_8bit and not self.ops.int8_linears

    def prepare(self, layer: Layer) -> Layer:
        """The layer's weights in the form that this arithmetic takes."""
        if not self.linears_8bit:
            return layer
        return layer.in_fp8() if self.fp8_linears else layer.in_int8()

    def norm(self, stream: Stream, scale: Tensor, shift: Tensor, eps: float) -> Tokens:
        """LayerNorm, then `scale` and `shift`. It also adds the stream's update to `stream.x`."""
        values, scales = self.ops.residual_norm(
            stream.x, stream.update, stream.gate, scale, shift, eps, self.fp8_linears
        )
        return Tokens.from_kernel(values, scales)

    # Linear layers

    def linear(self, tokens: Tokens, layer: Layer, norm_parts: int = 0) -> Projection:
        """With `norm_parts`, it also sums the squares of that many equal parts of each output token."""
        tokens = self._quantised_for(layer, tokens)
        values, squares = self.ops.linear(tokens.values, tokens.scales, *layer, norm_parts)
        return Projection(values, squares)

    def linear_gelu(self, tokens: Tokens, layer: Layer) -> Tokens:
        tokens = self._quantised_for(layer, tokens)
        values, scales = self.ops.linear_gelu(tokens.values, tokens.scales, *layer)
        return Tokens.from_kernel(values, scales)

    def add_linear(self, x: Tensor, gate: Tensor, tokens: Tokens, layer: Layer) -> Stream:
        if self.ops.add_linear is None:  # No kernel adds as it multiplies, so the next norm will.
            return Stream(x, update=self.linear(tokens, layer).values, gate=gate)
        tokens = self._quantised_for(layer, tokens)
        first_row = 0
        self.ops.add_linear(x, first_row, gate, tokens.values, tokens.scales, *layer)
        return Stream(x)

    def add_by_rows(self, x: Tensor, groups: list[tuple[Tokens, Layer]]) -> Stream:
        """`add_linear` without a gate, where consecutive groups of rows each have their own layer."""
        groups = [(tokens, layer) for tokens, layer in groups if len(tokens.values) > 0]
        if self.ops.add_linear is None:
            updates = [self.linear(tokens, layer).values for tokens, layer in groups]
            return Stream(x, update=torch.cat(updates))

        first_row = 0
        no_gate = None
        for tokens, layer in groups:
            self.ops.add_linear(x, first_row, no_gate, tokens.values, tokens.scales, *layer)
            first_row += len(tokens.values)
        return Stream(x)

    def add_feed_forward(self, x: Tensor, gate: Tensor, tokens: Tokens, up: Layer, down: Layer) -> Stream:
        hidden = self.linear_gelu(tokens, up)
        return self.add_linear(x, gate, hidden, down)

    def _quantised_for(self, layer: Layer, tokens: Tokens) -> Tokens:
        """An FP8 layer needs FP8 tokens. Most come so from the kernel before."""
        layer_is_fp8 = layer.weight.dtype == E4M3
        if layer_is_fp8 and tokens.scales is None:
            values, scales = self.ops.quantise(tokens.values)
            return Tokens(values, scales)
        return tokens

    # Self-attention with an RMSNorm across all heads and rotary positions, as in Wan

    def attend(self, tokens: Tokens, qkv: Layer, norm_weight: Tensor, rope: Tensor, eps: float) -> Tokens:
        """From the projection on. `norm_weight` is [query or key, heads, head_dim], with `query_gain`."""
        # Only `attention_8bit` takes the sums of squares from the projection.
        projected = self.linear(tokens, qkv, norm_parts=QKV_PARTS if self._uses_attention_8bit else 0)
        return self.attend_projected(projected, norm_weight, rope, eps)

    def attend_projected(self, projected: Projection, norm_weight: Tensor, rope: Tensor, eps: float) -> Tokens:
        _, heads, head_dim = norm_weight.shape
        qkv = projected.values.unflatten(-1, (QKV_PARTS, heads, head_dim))
        if self._uses_attention_8bit:
            values, scales = self.ops.attention_8bit(qkv, projected.squares, norm_weight, rope, eps, self.fp8_linears)
            return Tokens.from_kernel(values, scales)

        query, key = self.ops.qk_norm_rope(qkv, norm_weight, rope, eps).unbind(2)
        return self._attend(query, key, qkv[:, :, _VALUES])

    @property
    def _uses_attention_8bit(self) -> bool:
        """That operation does the norms and rotations too, which `int8_attention` leaves to others."""
        return self.attention_8bit and self.ops.int8_attention is None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tokens:
        if self.attention_8bit and self.ops.int8_attention is not None:
            attended = self.ops.int8_attention(query, key, value)
        else:
            attended = self.ops.attention(query, key, value, NATURAL_SCALE)
        return Tokens(attended.flatten(2))

    # Joint attention of video and text with a LayerNorm of each head, as in CogVideoX

    def linear_head_norm(self, video: Tokens, text: Tokens, qkv: Layer, norm: Tensor, eps: float) -> Tensor:
        """Project both into one sequence, [rows, tokens, 3, heads, head_dim], and norm queries and keys."""
        return self.ops.linear_head_norm(video.values, video.scales, text.values, text.scales, *qkv, norm, eps)

    def attend_normed(self, qkv: Tensor) -> Tokens:
        """Self-attention of the output of `linear_head_norm`, whose queries include `query_gain`."""
        if self._uses_attention_8bit:
            # With no squares, norm weight or rope, the kernel takes queries and keys as they are.
            values, scales = self.ops.attention_8bit(qkv, None, None, None, 0.0, self.fp8_linears)
            return Tokens.from_kernel(values, scales)

        query, key, value = qkv.unbind(2)
        return self._attend(query, key, value)

    # Cross-attention to the prompt

    def add_text(
        self, x: Tensor, query: Projection, prompts: Prompts, folded_values: Tensor, out: Layer, eps: float
    ) -> Stream:
        """Cross-attention and its output layer, `out`.

        The first rows may have short prompts, whose values were multiplied by `out` beforehand. Each
        such row has a matrix in `folded_values` that takes its attention weights straight to the result.
        """
        weights, attended = self.attend_to_text(query, prompts, folded_rows=len(folded_values), eps=eps)
        folded_layer = Layer(folded_values, bias=None)
        return self.add_by_rows(x, [(weights, folded_layer), (attended, out)])

    def attend_to_text(
        self, query: Projection, prompts: Prompts, folded_rows: int, eps: float
    ) -> tuple[Tokens, Tokens]:
        """The attention weights of the first `folded_rows` rows, and the attention's output for the rest."""
        weights, attended, attended_scales = self.ops.text_attention(
            query.values,
            query.squares,
            prompts.keys_values,
            prompts.logit_bias,
            prompts.key_counts,
            prompts.entry_of_row,
            prompts.value_scales if self.fp8_linears else None,
            folded_rows,
            eps,
        )
        return Tokens(weights), Tokens.from_kernel(attended, attended_scales)

"""The heavy operations of a transformer block, in 16 or 8 bits. A forward pass is written once against these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels.fp8 import Fp8Affine
from gears_kernels.selection import Ops


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


def affine(*layers: Any) -> Affine:
    """The weights of some modules, as one layer whose output is theirs side by side."""
    parts = [[getattr(layer, name).data for layer in layers] for name in Affine._fields]
    return Affine(*(torch.cat(part) if len(part) > 1 else part[0] for part in parts))


Linear = Affine | Fp8Affine
Tokens = Any
"""A tensor or, for an FP8 layer, its quantised values and their sizes."""


@dataclass(frozen=True)
class Arithmetic:
    ops: Ops
    fp8_linears: bool = False
    attention_8bit: bool = False

    def prepare(self, layer: Linear) -> Linear:
        return Fp8Affine.of(*layer) if self.fp8_linears and isinstance(layer, Affine) else layer

    def norm(
        self, x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, eps: float
    ) -> tuple[Tensor, Tokens]:
        """`residual_norm`, with the normed tokens in the form that this block's linear layers take."""
        if not self.fp8_linears:
            return self.ops.residual_norm(x, update, gate, scale, shift, eps)
        x, values, sizes = self.ops.residual_norm_fp8(x, update, gate, scale, shift, eps)
        return x, (values, sizes)

    def linear(self, tokens: Tokens, layer: Linear) -> Tensor:
        if isinstance(layer, Affine):
            return F.linear(tokens, *layer)
        return self.ops.linear_fp8(*self._quantised(tokens), *layer)

    def feed_forward(self, tokens: Tokens, up: Linear, down: Linear) -> Tensor:
        if isinstance(up, Affine) and isinstance(down, Affine):
            return F.linear(self.ops.linear_gelu(tokens, *up), *down)
        return self.ops.linear_fp8(*self.ops.linear_gelu_fp8(*self._quantised(tokens), *up), *down)

    def attend(self, qkv: Tensor, norm_weight: Tensor, rope: Tensor, eps: float) -> Tensor:
        """Self-attention of [rows, tokens, 3, heads, head_dim], after the queries' and keys' norm and rotation."""
        if self.attention_8bit:
            return self.ops.attention_8bit(qkv, norm_weight, rope, eps)
        return self.ops.attention(*self.ops.qk_norm_rope(qkv, norm_weight, rope, eps).unbind(2), qkv[:, :, 2])

    def _quantised(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return self.ops.quantise(tokens) if isinstance(tokens, Tensor) else tokens

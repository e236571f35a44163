"""Linear layers in 16 bits or FP8 through the libraries, or in INT8. `hopper_linear` has kernels for the same calls.

Each takes tokens, [rows, tokens, depth], then their token scales if they are FP8 (see `fp8`) or else
None, then the fields of a `Layer`. An INT8 layer takes and gives 16-bit tokens.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8, int8, int8_linear
from gears_kernels.kernel import Kernel, Probe, opaque


class Layer(NamedTuple):
    weight: Tensor
    """[outputs, depth] or, in 16 bits and to give every row its own, [rows, outputs, depth]."""
    bias: Tensor | None
    scale: Tensor | None = None
    """In 8 bits, per output."""
    reach: Tensor | None = None
    """In FP8, the longest weight row and the largest bias.

    `length * reach[0] + reach[1]` bounds the outputs of a token of that length.
    """

    def in_fp8(self) -> Layer:
        """This layer with FP8 weights. One without a bias stays as it is."""
        if self.scale is not None or self.bias is None:
            return self
        values, (scale, lengths) = fp8.reference(self.weight)
        return Layer(
            weight=values,
            bias=self.bias,
            scale=scale.clone(),  # A view would keep the lengths alive.
            reach=torch.stack((lengths.max(), self.bias.float().abs().max())),
        )

    def in_int8(self) -> Layer:
        """This layer with rotated INT8 weights. One without a bias stays as it is."""
        if self.scale is not None or self.bias is None:
            return self
        values, scale = int8.reference(self.weight)
        return Layer(weight=values, bias=self.bias, scale=scale)

    def unquantised(self, dtype: torch.dtype) -> Tensor:
        if self.scale is None:
            return self.weight
        weight = self.weight.float() * self.scale[:, None]
        if self.weight.dtype == torch.int8:
            weight = int8.rotated(weight)  # A second rotation undoes the first.
        return weight.to(dtype)


def product(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
) -> Tensor:
    """The layer in plain torch. In 8 bits it is computed in fp32, which any device can do."""
    if scale is None or bias is None:
        rows_share_weights = weight.ndim == 2
        return F.linear(x, weight, bias) if rows_share_weights else x @ weight.mT
    if token_scales is None:
        return int8_linear.reference(x, weight, bias, scale)
    out = F.linear(x.float(), weight.float()) * token_scales[0, ..., None] * scale + bias
    return out.to(bias.dtype)


def fp8_hazard(capability: tuple[int, int]) -> str | None:
    """Why `library_product` must not be tried in FP8 on such a GPU.

    A self-test cannot tell, since it would hang.
    """
    if capability == (8, 9) and torch.__version__ < "2.12":
        # https://github.com/pytorch/pytorch/issues/177651
        return (
            f"on sm_89, the FP8 product of torch {torch.__version__} ignores the CUDA stream and can stall the GPU; "
            "torch 2.12 mends that"
        )
    return None


def library_product(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
) -> Tensor:
    if scale is None or bias is None:
        return product(x, token_scales, weight, bias, scale)
    if token_scales is None:
        return int8_linear.fused(x, weight, bias, scale)
    out = torch._scaled_mm(
        x.flatten(0, 1),
        weight.T,
        scale_a=token_scales[0].view(-1, 1),
        scale_b=scale[None],
        bias=bias,
        out_dtype=bias.dtype,
        use_fast_accum=True,
    )
    return out.unflatten(0, x.shape[:2])


def _with_squares(out: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    if not parts:
        return fp8.unscaled(out)
    pieces = out.unflatten(-1, (parts, -1))
    lengths = torch.linalg.vector_norm(pieces, dim=-1, dtype=torch.float32)
    return out, lengths.square()


def reference(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
    parts: int,
) -> tuple[Tensor, Tensor]:
    """The output, and per token the sum of squares of each of `parts` equal pieces of it, for a later RMSNorm."""
    return _with_squares(product(x, token_scales, weight, bias, scale), parts)


def library(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
    parts: int,
) -> tuple[Tensor, Tensor]:
    return _with_squares(library_product(x, token_scales, weight, bias, scale), parts)


def gelu_reference(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output's tanh GELU and its token scales. It is FP8 if the tokens were."""
    out = product(x, token_scales, weight, bias, scale)
    if token_scales is None:
        return fp8.unscaled(F.gelu(out, approximate="tanh"))
    return fp8.reference(out, gelu=True)


def gelu_library(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if token_scales is not None:
        return fp8.fused(library_product(x, token_scales, weight, bias, scale), gelu=True)
    if scale is not None:
        return fp8.unscaled(int8_linear.fused(x, weight, bias, scale, gelu=True))
    # On CUDA this is cuBLASLt's tanh GELU. On a CPU it would be the erf form, which is another
    # function.
    out = torch._addmm_activation(bias, x.flatten(0, 1), weight.T, use_gelu=True)
    return fp8.unscaled(out.unflatten(0, x.shape[:2]))


def example_tokens(probe: Probe) -> tuple[Tensor, Tensor | None]:
    (x,) = fp8.example(probe)
    if probe.fp8:
        return fp8.reference(x)
    return x, None


def example(probe: Probe) -> tuple[Any, ...]:
    """Tokens, and a layer in the shape of a QKV projection."""
    weight = probe.values(3 * probe.width, probe.width, std=probe.width**-0.5)
    x, token_scales = example_tokens(probe)
    layer = Layer(weight, bias=probe.values(len(weight)))
    if probe.fp8:
        layer = layer.in_fp8()
    if probe.int8:
        layer = layer.in_int8()
    return x, token_scales, *layer


def example_with_parts(probe: Probe) -> tuple[Any, ...]:
    parts = 3
    return *example(probe), parts


KERNEL = Kernel(
    name="linear",
    fused=opaque("linear", library, shapes=reference),
    reference=reference,
    example=example_with_parts,
)
GELU = Kernel(
    name="linear_gelu",
    fused=opaque("linear_gelu", gelu_library, shapes=gelu_reference),
    reference=gelu_reference,
    example=example,
)

"""Wan's residual blocks with half the multiplications, by Winograd's method along time.

`gears_kernels.winograd` explains the method. It amplifies rounding errors a few times, so the
convolutions run in fp16, which rounds eight times as finely as bf16. Their inputs are normalised,
which bounds their outputs, and the weights are scaled so that fp16 holds that bound.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.decoding import DecodeState, PendingSum, PointwiseConv
from gears_engine.models.wan.vae_layers import gain_of
from gears_kernels import winograd
from gears_kernels.conv import CHANNEL_MULTIPLE
from gears_kernels.ops import Ops
from gears_kernels.winograd import GROUP, HISTORY, PRODUCTS

_LEAST_CHANNELS = 192
"""With fewer, the products saved are not worth the larger activations."""
_LARGEST_PRODUCT = 2**15
_PADDING = (1, 1)


def suits(blocks: Sequence[Any], ops: Ops) -> bool:
    """Whether the method pays for these residual blocks. Without its kernel, the mixing costs too much."""
    has_kernel = ops.chosen.get(winograd.KERNEL.name, "torch") != "torch"
    widths = {width for block in blocks for width in (block.conv1.in_channels, block.conv1.out_channels)}
    return has_kernel and all(width >= _LEAST_CHANNELS and width % CHANNEL_MULTIPLE == 0 for width in widths)


class _Sum(NamedTuple):
    """`scale * x + bias + residual`, not yet added up. `x` is frames, or a convolution's products."""

    x: Tensor
    bias: Tensor | None
    residual: Tensor | None
    scale: float = 1.0

    @property
    def is_products(self) -> bool:
        return self.x.ndim == 5

    def new_total(self, dtype: torch.dtype) -> Tensor:
        """A place for the sum: `x` itself, if that is frames."""
        if not self.is_products:
            return self.x
        _, groups, *frame_shape = self.x.shape
        return self.x.new_empty(GROUP * groups, *frame_shape, dtype=dtype)


class _NormConv:
    """A norm, SiLU and causal convolution, in two steps, so that the input can be freed between them."""

    def __init__(self, norm: Any, conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._dtype = dtype
        self._ops = ops
        self._gain = gain_of(norm)
        self._no_bias = torch.zeros_like(self._gain)

        spare_outputs = -conv.out_channels % CHANNEL_MULTIPLE
        self._bias = F.pad(conv.bias.data.float(), (0, spare_outputs))
        taps = conv.weight.data.float().permute(2, 0, 3, 4, 1)  # [frames, outputs, height, width, inputs]
        weight = winograd.mix(winograd.TAP_MIXING, taps)
        self._scale = _scale_for(weight, self._gain)
        product_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        weight = weight.div_(self._scale).to(product_dtype)
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare_outputs))
        self._weight = weight.unsqueeze(2).contiguous()  # [products, outputs, 1 frame, height, width, inputs]

    def activate(self, source: _Sum, state: DecodeState, total: Tensor | None = None) -> Tensor:
        """The convolution's input: mixtures or, for the video's first frame, that frame. `total` gets the sum."""
        frame_shape = source.x.shape[-3:]
        if state.is_first_chunk:
            history = self._weight.new_zeros(HISTORY, *frame_shape)
            bias = self._no_bias if source.bias is None else source.bias
            keep_sum = total is not None
            out = self._ops.norm_silu(source.x, bias, source.residual, self._gain, history[-1:], keep_sum)
        else:
            history = state.history.pop(self).to(source.x.device)
            groups = source.x.shape[1] if source.is_products else len(source.x) // GROUP
            out = self._weight.new_empty(PRODUCTS, groups, *frame_shape)
            if source.bias is None:
                total = None  # It is there already.
            self._ops.winograd_norm_silu(
                source.x, source.scale, source.bias, source.residual, total, self._gain, history, out
            )
        state.history[self] = state.on_host(self, history) if state.history_on_host else history
        return out

    def convolve(self, activated: Tensor, state: DecodeState, residual: Tensor | None = None) -> _Sum:
        if state.is_first_chunk:
            # All earlier frames are zeros, so only the last tap counts.
            frame = self._ops.conv(activated, self._weight[-1], _PADDING)
            return _Sum(frame.float().mul_(self._scale).to(self._dtype), self._bias, residual)
        products = self._ops.conv(activated.flatten(0, 1), self._weight, _PADDING)
        return _Sum(products.unflatten(0, (PRODUCTS, -1)), self._bias, residual, self._scale)


def _scale_for(weight: Tensor, gain: Tensor) -> float:
    """A power of two to divide the mixed weights by, after which no input can overflow a product."""
    # An activation is no longer than the largest gain, since it is a unit vector before it.
    longest_mixture = gain.abs().max() * max(sum(map(abs, row)) for row in winograd.FRAME_MIXING)
    reach = weight.norm(dim=-1).sum((-2, -1)).max()
    _, exponent = math.frexp(float(longest_mixture * reach) / _LARGEST_PRODUCT)
    return 2.0**exponent


class _Block(NamedTuple):
    first: _NormConv
    second: _NormConv
    shortcut: PointwiseConv | None


class WinogradBlocks:
    """Consecutive residual blocks, and then the norm and convolution of `ending`.

    The video's first frame has to come alone. Each later chunk but the last has to be whole groups.
    """

    def __init__(self, blocks: Sequence[Any], ending: tuple[Any, Any] | None, dtype: torch.dtype, ops: Ops) -> None:
        self._dtype = dtype
        self._ops = ops
        self._blocks = [
            _Block(
                first=_NormConv(block.norm1, block.conv1, dtype, ops),
                second=_NormConv(block.norm2, block.conv2, dtype, ops),
                shortcut=PointwiseConv.of_shortcut(block, dtype),
            )
            for block in blocks
        ]
        self._ending = None if ending is None else _NormConv(*ending, dtype, ops)
        last_conv = blocks[-1].conv2 if ending is None else ending[1]
        self._outputs = last_conv.out_channels

    def __call__(self, source: PendingSum, state: DecodeState) -> PendingSum:
        frames = len(source.x)
        missing_frames = 0 if state.is_first_chunk else -frames % GROUP
        if missing_frames:
            source = PendingSum(F.pad(source.add_up(self._ops), (0, 0, 0, 0, 0, 0, 0, missing_frames)))

        hidden: Any = _Sum(source.x, source.bias, source.residual)
        for block in self._blocks:
            residual = hidden.new_total(self._dtype)
            hidden = block.first.activate(hidden, state, total=residual)
            if block.shortcut is not None:
                residual = block.shortcut(residual)
            hidden = block.first.convolve(hidden, state)
            hidden = block.second.activate(hidden, state)
            hidden = block.second.convolve(hidden, state, residual)
        del residual
        if self._ending is not None:
            hidden = self._ending.activate(hidden, state)
            hidden = self._ending.convolve(hidden, state)
        return PendingSum(self._add_up(hidden)[:frames, ..., : self._outputs])

    def _add_up(self, hidden: _Sum) -> Tensor:
        if not hidden.is_products:
            return PendingSum(hidden.x, hidden.bias, hidden.residual).add_up(self._ops)
        total = hidden.new_total(self._dtype)
        self._ops.winograd_norm_silu(hidden.x, hidden.scale, hidden.bias, hidden.residual, total)
        return total

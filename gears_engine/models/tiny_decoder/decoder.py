"""The tiny decoder, arranged for speed. Activations are channels-last, and no layer copies one.

Joining a frame to the one before is a convolution with two taps in time. The 1x1 layers that grow
frames, and the doubling of height and width, are folded into the convolution that follows them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.decoding import DirectDoublingConv, doubling_weight
from gears_engine.models.tiny_decoder.network import (
    COLOURS,
    FRAME_GROWTH,
    SURPLUS_FRAMES,
    GrowFrames,
    MemoryBlock,
    SoftClamp,
    TinyNetwork,
)
from gears_kernels.conv import CHANNEL_MULTIPLE
from gears_kernels.ops import Ops

_PADDING = (1, 1)
_CHUNK_FRAMES = 10
"""Latent frames at a time. That takes less memory than the full decoder, and fewer would leave a GPU waiting."""


def _kernel(weight: Tensor, dtype: torch.dtype, frames: int = 1) -> Tensor:
    """A 2D weight as `ops.conv` takes it. Its inputs are those of `frames` frames, the latest first."""
    by_frame = weight.unflatten(1, (frames, -1)).flip(1)
    return by_frame.movedim(2, -1).to(dtype).contiguous()


class _Conv:
    """A convolution with its bias and a ReLU."""

    def __init__(self, conv: Any, dtype: torch.dtype, ops: Ops, frames: int = 1) -> None:
        self._weight = _kernel(conv.weight.data, dtype, frames)
        self._bias = conv.bias.data.to(dtype)
        self._ops = ops

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._ops.conv(x, self._weight, _PADDING, bias=self._bias, residual=residual, relu=True, out=out)


class _MemoryBlock:
    """Its input and output have a spare frame in front, for the frame before the chunk."""

    def __init__(self, block: MemoryBlock, dtype: torch.dtype, ops: Ops) -> None:
        self._first = _Conv(block.conv[0], dtype, ops, frames=2)
        self._second = _Conv(block.conv[2], dtype, ops)
        self._third = _Conv(block.conv[4], dtype, ops)

    def __call__(self, x: Tensor, history: dict[object, Tensor], is_last_chunk: bool) -> Tensor:
        if self in history:
            x[0] = history.pop(self)
        else:
            x[0].zero_()
        if not is_last_chunk:
            history[self] = x[-1].clone()
        change = self._second(self._first(x))
        out = torch.empty_like(x)
        self._third(change, residual=x[1:], out=out[1:])
        return out


def _grown_weights(grow: GrowFrames, conv: Any) -> Tensor:
    """Growing frames and then convolving, as [frames grown, outputs, inputs, 3, 3]. Neither has a bias."""
    growing = grow.conv.weight.data.flatten(1).unflatten(0, (-1, conv.in_channels))
    return torch.einsum("omij,gmc->gocij", conv.weight.data, growing)


class _Upsample:
    def __init__(self, grow: GrowFrames, conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._convs = [DirectDoublingConv(weight, None, dtype, ops) for weight in _grown_weights(grow, conv)]
        self._outputs = conv.out_channels

    def __call__(self, x: Tensor) -> Tensor:
        """The output has a spare frame in front."""
        frames, height, width, _ = x.shape
        growth = len(self._convs)
        out = x.new_empty(1 + growth * frames, 2 * height, 2 * width, self._outputs)
        for index, conv in enumerate(self._convs):
            conv(x, out[1 + index :: growth])
        return out


class _Ending:
    """The last upsampling, its ReLU, and the convolution that makes colours.

    The upsampled pixels are never put in order. They stay in the windows of `DoublingConv`, where window
    (y, x) holds the rows 2y and 2y - 1 and the columns 2x and 2x - 1. So the 4x4 pixels that a 2x2
    block of outputs sees are 2x2 windows, and one convolution makes the block in both of its frames.
    """

    def __init__(self, grow: GrowFrames, conv: Any, last_conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._ops = ops
        doublings = torch.stack([doubling_weight(weight) for weight in _grown_weights(grow, conv)])
        self._growth = len(doublings)
        self._doubling = doublings.flatten(0, 3).to(dtype).contiguous()

        # Along one axis: output position p reads, by tap i, position a of window w.
        reads = last_conv.weight.new_zeros(2, 3, 2, 2)
        for position in range(2):
            for tap in range(3):
                pixel = position + tap - 1
                reads[position, tap, (pixel + 1) // 2, pixel % 2] = 1
        same_frame = torch.eye(self._growth).to(reads)
        # Frames g and h, output o and input c. The other axis has q, j, v and b.
        weight = torch.einsum("gh,piwa,qjvb,ocij->gpqowvhabc", same_frame, reads, reads, last_conv.weight.data)
        # Colours in 0 .. 1 become -1 .. 1.
        weight = 2 * weight.flatten(6).flatten(0, 3)
        bias = (2 * last_conv.bias.data - 1).repeat(4 * self._growth)

        self._outputs = len(weight)
        spare_outputs = -self._outputs % CHANNEL_MULTIPLE if weight.is_cuda else 0
        self._weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare_outputs)).unsqueeze(1).to(dtype).contiguous()
        self._bias = F.pad(bias, (0, spare_outputs)).to(dtype)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        windows = self._ops.conv(x, self._doubling, _PADDING, relu=True)
        # The outermost windows reach one pixel past the frame, where the next convolution expects zeros.
        by_position = windows.unflatten(-1, (self._growth, 2, 2, -1))
        by_position[:, 0, :, :, 1].zero_()
        by_position[:, -1, :, :, 0].zero_()
        by_position[:, :, 0, :, :, 1].zero_()
        by_position[:, :, -1, :, :, 0].zero_()

        no_padding = (0, 0)
        blocks = self._ops.conv(windows, self._weight, no_padding, bias=self._bias)[..., : self._outputs]
        patch_size = out.shape[1] // (2 * x.shape[1])
        blocks = blocks.unflatten(-1, (self._growth, 2, 2, COLOURS, patch_size, patch_size))
        # To frame, grown frame, then y, its position and its row in the patch, the same for x, and colour.
        in_order = blocks.permute(0, 3, 1, 4, 7, 2, 5, 8, 6)
        out.view(in_order.shape).copy_(in_order)


class TinyDecoder:
    def __init__(self, network: TinyNetwork, dtype: torch.dtype, ops: Ops) -> None:
        """It works on the device where `network` is."""
        self.shape = network.shape
        self._dtype = dtype
        self._clamp = SoftClamp()
        layers = list(network.decoder)
        self._conv_in = _Conv(layers[1], dtype, ops)

        self._blocks: list[list[_MemoryBlock]] = [[]]
        self._upsamples: list[_Upsample] = []
        for index, layer in enumerate(layers):
            if isinstance(layer, MemoryBlock):
                self._blocks[-1].append(_MemoryBlock(layer, dtype, ops))
            elif isinstance(layer, GrowFrames) and len(self._blocks) < len(FRAME_GROWTH):
                self._upsamples.append(_Upsample(layer, layers[index + 1], dtype, ops))
                self._blocks.append([])
            elif isinstance(layer, GrowFrames):
                self._ending = _Ending(layer, layers[index + 1], layers[-1], dtype, ops)

    def __call__(self, latent: Tensor) -> Tensor:
        """From the sampler's latent, [frames, height, width, channels], to fp32 frames, nominally in -1 .. 1."""
        frames, height, width, _ = latent.shape
        pixel_stride = 8 * self.shape.patch_size
        video = latent.new_empty(4 * frames, pixel_stride * height, pixel_stride * width, COLOURS)

        history: dict[object, Tensor] = {}
        for start in range(0, frames, _CHUNK_FRAMES):
            stop = start + _CHUNK_FRAMES
            hidden = self._stages(latent[start:stop], history, is_last_chunk=stop >= frames)
            self._ending(hidden, out=video[4 * start : 4 * stop])
        return video[SURPLUS_FRAMES:]

    def _stages(self, latent: Tensor, history: dict[object, Tensor], is_last_chunk: bool) -> Tensor:
        frames, height, width, _ = latent.shape
        hidden = latent.new_empty(1 + frames, height, width, self.shape.widths[0], dtype=self._dtype)
        self._conv_in(self._clamp(latent).to(self._dtype), out=hidden[1:])
        for stage, blocks in enumerate(self._blocks):
            if stage:
                hidden = self._upsamples[stage - 1](hidden[1:])
            for block in blocks:
                hidden = block(hidden, history, is_last_chunk)
        return hidden[1:]

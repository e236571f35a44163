"""The layers that the VAE decoders share. A video is decoded in chunks of consecutive frames.

Activations are channels-last: [frames, height, width, channels]. To save passes over memory, a
convolution leaves its bias and residual for the next norm to add, and that norm writes straight into
the next convolution's input.

Activations take gigabytes here, and a local name keeps one alive. So the layers reuse a name for
values that follow each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.backbone import DecodeMode
from gears_engine.weights.pinning import pinned_bytes
from gears_kernels.ops import Ops

_HISTORY = 2
"""How many earlier frames a causal convolution sees."""


@dataclass
class DecodeState:
    """What the layers need to know beside their input, during one video's decode."""

    latent_chunk: Tensor
    """The part of the latent that is being decoded."""
    is_first_chunk: bool = True
    history: dict[object, Tensor] = field(default_factory=dict)
    """Each convolution's last input frames, which the next chunk goes on from."""
    history_on_host: bool = False
    host_buffers: dict[object, Tensor] = field(default_factory=dict)

    @classmethod
    def at_start(cls, latent_chunk: Tensor, decode_mode: DecodeMode) -> DecodeState:
        return cls(latent_chunk, history_on_host=decode_mode >= DecodeMode.HISTORY_ON_HOST)

    def on_host(self, layer: object, frames: Tensor) -> Tensor:
        """A copy of a layer's history, in a buffer that all chunks use. Fresh pages for each would take minutes."""
        if layer not in self.host_buffers:
            pinned = pinned_bytes(frames.nbytes, frames.device)
            flat = torch.empty(frames.nbytes, dtype=torch.uint8) if pinned is None else pinned
            self.host_buffers[layer] = flat.view(frames.dtype).view(frames.shape)
        return self.host_buffers[layer].copy_(frames)


class PendingSum(NamedTuple):
    """`x + bias + residual`, not yet added up. This is what passes from layer to layer."""

    x: Tensor
    bias: Tensor | None = None
    """None if `x` is the whole sum."""
    residual: Tensor | None = None

    def add_up(self, ops: Ops) -> Tensor:
        """The sum, written over `x`, for a layer that does not start with a norm."""
        if self.bias is None:
            return self.x
        gain = None  # Without one, the kernel only adds.
        keep_sum = False
        return ops.norm_silu(self.x, self.bias, self.residual, gain, self.x, keep_sum)

    def as_output(self) -> Tensor:
        """The last convolution's sum, in fp32."""
        return self.x.float() if self.bias is None else self.x + self.bias


DecoderLayer = Callable[[PendingSum, DecodeState], PendingSum]


@dataclass(frozen=True)
class PointwiseConv:
    """A 1x1 convolution, which on channels-last activations is a linear layer."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, conv: Any, dtype: torch.dtype) -> PointwiseConv:
        return cls(conv.weight.data.flatten(1).to(dtype), conv.bias.data.to(dtype))

    @classmethod
    def of_shortcut(cls, block: Any, dtype: torch.dtype) -> PointwiseConv | None:
        # Where a residual block keeps the number of channels, its shortcut is missing or is an identity.
        shortcut = getattr(block, "conv_shortcut", None)
        return cls.of(shortcut, dtype) if hasattr(shortcut, "weight") else None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class ConvInput(NamedTuple):
    """A buffer for the input of a `CausalConv`."""

    padded: Tensor
    """[history + frames, height, margin + width + margin, channels]"""
    frames: Tensor
    """The view of it that the caller fills."""


class CausalConv:
    """A 3D convolution that sees only the current frame and earlier ones. It does not add its `bias`.

    Before the video's start the frames are zeros or, with `repeats_first`, copies of the first.

    No GPU kernel is fast for 96 input channels or for 3 outputs. But in memory, two neighbouring pixels
    are one pixel with twice the channels. Such a layer therefore reads pairs, and makes several
    `pixels` at once. That multiplies some zeros, and is still much faster.
    """

    def __init__(
        self, conv: Any, dtype: torch.dtype, ops: Ops, pixels: int | None = None, repeats_first: bool = False
    ) -> None:
        weight = conv.weight.data  # [outputs, inputs, frames, height, width]
        self.bias = conv.bias.data.float()
        self._ops = ops
        self._repeats_first = repeats_first

        kernel_height, kernel_width = weight.shape[3:]
        pixels = pixels or _pixels_at_once(weight)
        if pixels == 1:
            self._padding = (kernel_height // 2, kernel_width // 2)
            self._margin = 0
            self._stride = 1
        else:
            # A pixel of padding is half a pair, which the kernel cannot add. The input gets a margin instead.
            self._padding = (kernel_height // 2, 0)
            self._margin = 1
            self._stride = pixels // 2
            weight = _weight_for_pairs(weight, pixels)
        self._weight = weight.movedim(1, -1).to(dtype).contiguous()

    def __call__(self, x: Tensor, state: DecodeState) -> Tensor:
        """Convolve a copy of `x`. A norm avoids the copy by writing into `new_input` itself."""
        buffer = self.new_input(like=x)
        buffer.frames.copy_(x)
        return self.convolve(buffer, state)

    def new_input(self, like: Tensor) -> ConvInput:
        frames, height, width, channels = like.shape
        margin = self._margin
        padded = self._weight.new_empty(_HISTORY + frames, height, width + 2 * margin, channels)
        return ConvInput(padded, frames=padded[_HISTORY:, :, margin : margin + width])

    def convolve(self, buffer: ConvInput, state: DecodeState) -> Tensor:
        padded = buffer.padded
        frames, height, width, _ = buffer.frames.shape
        if self._margin:
            padded[_HISTORY:, :, :: width + 1].zero_()  # The first and the last column.
        self._exchange_history(padded, state)

        channels_read = self._weight.shape[-1]  # Those of a pixel, or of a pair.
        source = padded.view(len(padded), height, -1, channels_read)
        out = self._ops.conv(source, self._weight, self._padding, self._stride)
        return out.view(frames, height, width, -1)

    def _exchange_history(self, padded: Tensor, state: DecodeState) -> None:
        """Put the last chunk's final frames before this chunk's, and keep this one's for the next."""
        if self in state.history:
            padded[:_HISTORY] = state.history.pop(self)
        elif self._repeats_first:
            padded[:_HISTORY] = padded[_HISTORY]
        else:
            padded[:_HISTORY].zero_()
        last_frames = padded[-_HISTORY:]
        state.history[self] = state.on_host(self, last_frames) if state.history_on_host else last_frames.clone()


def _pixels_at_once(weight: Tensor) -> int:
    """How many neighbouring output pixels a convolution makes together. See `CausalConv`."""
    outputs, inputs, _, _, kernel_width = weight.shape
    if not weight.is_cuda or kernel_width == 1 or inputs < 96:
        return 1
    if outputs < 16:
        return 8
    if inputs == 96:
        return 2
    return 1


def _weight_for_pairs(weight: Tensor, pixels: int) -> Tensor:
    """The same convolution as [pixels * outputs, 2 * inputs, frames, height, pairs]."""
    # Each output pixel gets a copy of the kernel, moved along a window that is wide enough for all.
    widened = torch.cat([F.pad(weight, (offset, pixels - 1 - offset)) for offset in range(pixels)])
    in_pairs = widened.unflatten(4, (-1, 2))
    # A pair's channels are those of its left pixel, then those of its right.
    return in_pairs.movedim(5, 1).flatten(1, 2)


class ResidualBlock:
    """Twice a norm and a convolution, added to the block's input."""

    def __init__(self, block: Any, norm_conv: Callable[..., Any], dtype: torch.dtype, ops: Ops) -> None:
        """`norm_conv` is the family's layer. Given `keep_sum`, it leaves its input added up in `source.x`."""
        self._first = norm_conv(block.norm1, block.conv1, dtype, ops)
        self._second = norm_conv(block.norm2, block.conv2, dtype, ops)
        self._shortcut = PointwiseConv.of_shortcut(block, dtype)

    def __call__(self, source: PendingSum, state: DecodeState) -> PendingSum:
        change = self._first(source, state, keep_sum=True)
        change = self._second(change, state)
        residual = source.x if self._shortcut is None else self._shortcut(source.x)
        return PendingSum(change.x, change.bias, residual)


def doubling_weight(weight: Tensor) -> Tensor:
    """A 3x3 kernel on a doubled image, as a 2x2 kernel on the source for each position of an output pixel.

    From [outputs, inputs, 3, 3] to [row position, column position, outputs, 1 frame, 2, 2, inputs].
    """
    # Along one axis, which of the kernel's three taps fall on each of two source pixels.
    at_even_position = [[1, 0, 0], [0, 1, 1]]
    at_odd_position = [[1, 1, 0], [0, 0, 1]]
    taps = torch.tensor([at_even_position, at_odd_position]).to(weight)
    # Position (a, b), source pixel (y, x), tap (i, j), output o and input c.
    return torch.einsum("ayi,bxj,ocij->aboyxc", taps, taps, weight).unsqueeze(3)


class DoublingConv:
    """Doubles height and width by repeating pixels, then convolves each frame with a 3x3 kernel.

    A 3x3 window on a doubled image covers only 2x2 source pixels. So each of the four positions that a
    pixel doubles into gets a 2x2 kernel. That is 4/9 of the work, and never builds the doubled input.
    """

    def __init__(self, conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._bias = conv.bias.data.float()
        self._ops = ops
        self._weight = doubling_weight(conv.weight.data).flatten(0, 2).to(dtype).contiguous()

    def __call__(self, x: Tensor, copies: int = 1) -> PendingSum:
        """The output has `copies` of each frame."""
        frames, height, width, _ = x.shape
        channels = len(self._bias)
        padding = (1, 1)
        windows = self._ops.conv(x, self._weight, padding)  # [frames, height + 1, width + 1, 4 * channels]

        # Output pixel (2y + a, 2x + b) is position (a, b) of window (y + a, x + b).
        frame_stride, row_stride, column_stride, _ = windows.stride()
        a_stride = row_stride + 2 * channels
        b_stride = column_stride + channels
        doubled = windows.as_strided(
            size=(frames, copies, height, 2, width, 2, channels),
            stride=(frame_stride, 0, row_stride, a_stride, column_stride, b_stride, 1),
        )
        out = fast_contiguous(doubled).view(-1, 2 * height, 2 * width, channels)
        return PendingSum(out, self._bias)


class DirectDoublingConv:
    """`DoublingConv` as one convolution for each position, which writes straight to its pixels.

    That spares a pass over the output, and can add a residual on the way.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, ops: Ops) -> None:
        self._weights = doubling_weight(weight).to(dtype).contiguous()
        self._bias = None if bias is None else bias.to(dtype)
        self._ops = ops

    def __call__(self, x: Tensor, out: Tensor, residuals: Sequence[Tensor] | None = None) -> None:
        """`residuals` are of the source's size, one for each of the four positions, row by row."""
        padding = (1, 1)
        for position, (row, column) in enumerate(itertools.product(range(2), repeat=2)):
            self._ops.conv(
                x,
                self._weights[row, column],
                padding,
                bias=self._bias,
                residual=None if residuals is None else residuals[position],
                out=out[:, row::2, column::2],
                origin=(row, column),
            )


def fast_contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, 16 bytes at a time where it can. Torch's strided copy goes element by element."""
    widest_type = torch.complex128
    pixel_bytes = x.shape[-1] * x.element_size()
    if pixel_bytes % widest_type.itemsize != 0:
        return x.contiguous()
    return x.view(widest_type).contiguous().view(x.dtype)


def decode_chunks(
    chunks: Sequence[Tensor], conv_in: CausalConv, layers: Sequence[DecoderLayer], decode_mode: DecodeMode
) -> Tensor:
    """fp32 frames from a latent's consecutive chunks."""
    state = DecodeState.at_start(chunks[0], decode_mode)
    decoded = []
    for chunk in chunks:
        state.latent_chunk = chunk
        decoded.append(_decode_chunk(conv_in, layers, state))
        state.is_first_chunk = False
    return torch.cat(decoded)


def _decode_chunk(conv_in: CausalConv, layers: Sequence[DecoderLayer], state: DecodeState) -> Tensor:
    hidden = PendingSum(conv_in(state.latent_chunk, state), conv_in.bias)
    for layer in layers:
        hidden = layer(hidden, state)
    return hidden.as_output()

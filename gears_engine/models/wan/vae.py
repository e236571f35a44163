"""The Wan VAE's decoder, channels last, a few latent frames at a time.

Activations are [frames, height, width, channels]. Convolutions leave their bias and residual to the norm that follows,
which writes straight into the next convolution's input, behind the two frames that it remembers.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels.selection import Ops

log = logging.getLogger(__name__)

_CHUNK_PIXELS = 5_000_000
"""Output pixels decoded at once: three latent frames at 832x480, in about 5 GiB."""
_HISTORY = 2

Memory = dict[object, Tensor]
"""Per causal layer, the last input frames of the chunk before."""


class Sum(NamedTuple):
    """`x + bias + residual`, not yet added up."""

    x: Tensor
    bias: Tensor
    residual: Tensor | None = None

    def write(self, out: Tensor, ops: Ops) -> Tensor:
        return ops.norm_silu(*self, None, out, False)


def _pixels_at_once(weight: Tensor) -> int:
    if not weight.is_cuda or weight.shape[4] == 1 or weight.shape[1] != 96:
        return 1
    return 8 if len(weight) < 16 else 2


def _conv3d(x: Tensor, weight: Tensor, stride: tuple[int, ...], padding: tuple[int, ...]) -> Tensor:
    # For one small video, torch would choose its slowest CPU kernel.
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.mkldnn_convolution(x, weight, None, padding, stride, (1, 1, 1), 1)
    return F.conv3d(x, weight, None, stride, padding)


class CausalConv:
    """cuDNN has no fast kernel for 96 channels, but a pair of such pixels is one pixel of 192 in memory.

    Making several `pixels` at once from such pairs multiplies some zeros, and is still much faster.
    """

    def __init__(self, conv: Any, dtype: torch.dtype, pixels: int | None = None) -> None:
        weight = conv.weight.data
        self.bias = conv.bias.data.float()
        self._pixels = pixels = pixels or _pixels_at_once(weight)
        self._padding = (0, weight.shape[3] // 2, weight.shape[4] // 2 if pixels == 1 else 0)
        if pixels > 1:
            shifted = torch.cat([F.pad(weight, (i, pixels - 1 - i)) for i in range(pixels)])
            weight = shifted.unflatten(4, (-1, 2)).movedim(5, 1).flatten(1, 2)
        self._weight = weight.to(dtype, memory_format=torch.channels_last_3d)

    def __call__(self, like: Tensor, write: Callable[[Tensor], Any], memory: Memory) -> Tensor:
        """Convolve, without bias, the frames that `write` puts into a tensor shaped as `like`."""
        frames, height, width, channels = like.shape
        margin = int(self._pixels > 1)  # One pixel of padding, which is half of a pair and so cannot be cuDNN's.
        padded = like.new_empty(_HISTORY + frames, height, width + 2 * margin, channels)
        write(padded[_HISTORY:, :, margin : margin + width])
        if margin:
            padded[_HISTORY:, :, :: width + 1].zero_()
        if self in memory:
            padded[:_HISTORY] = memory[self]
        else:
            padded[:_HISTORY].zero_()
        memory[self] = padded[-_HISTORY:].clone()
        source = padded.view(1, len(padded), height, -1, self._weight.shape[1]).movedim(-1, 1)
        out = _conv3d(source, self._weight, (1, 1, max(1, self._pixels // 2)), self._padding)
        return out.movedim(1, -1).contiguous().view(frames, height, width, -1)


def _gain(norm: Any) -> Tensor:
    return norm.gamma.data.flatten().float() * norm.scale


def _gathered(x: Tensor) -> Tensor:
    """`x.contiguous()`, moving 16 bytes at a time where it can: torch's strided copy goes element by element."""
    whole = x.shape[-1] * x.element_size() % 16 == 0
    return x.view(torch.complex128).contiguous().view(x.dtype) if whole else x.contiguous()


def _pointwise(conv: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return conv.weight.data.flatten(1).to(dtype), conv.bias.data.to(dtype)


class NormConv:
    def __init__(self, norm: Any, conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._gain, self._conv, self._ops = _gain(norm), CausalConv(conv, dtype), ops

    def __call__(self, source: Sum, memory: Memory, keep: bool = False) -> Sum:
        """With `keep`, `source.x` holds the source's total afterwards."""
        out = self._conv(source.x, lambda into: self._ops.norm_silu(*source, self._gain, into, keep), memory)
        return Sum(out, self._conv.bias)


class Residual:
    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._first = NormConv(block.norm1, block.conv1, dtype, ops)
        self._second = NormConv(block.norm2, block.conv2, dtype, ops)
        self._shortcut = _pointwise(block.conv_shortcut, dtype) if block.in_dim != block.out_dim else None

    def __call__(self, source: Sum, memory: Memory) -> Sum:
        change = self._second(self._first(source, memory, keep=True), memory)
        return change._replace(residual=F.linear(source.x, *self._shortcut) if self._shortcut else source.x)


class FrameAttention:
    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._ops = ops
        self._gain, self._qkv = _gain(block.norm), _pointwise(block.to_qkv, dtype)
        self._weight, self._bias = _pointwise(block.proj, dtype)[0], block.proj.bias.data.float()

    def __call__(self, source: Sum, memory: Memory) -> Sum:
        x = source.write(source.x, self._ops)
        normed = (F.normalize(x.float(), dim=-1) * self._gain).to(x.dtype)
        q, k, v = F.linear(normed, *self._qkv).flatten(1, 2)[:, None].chunk(3, -1)
        attended = F.scaled_dot_product_attention(q, k, v)
        return Sum(F.linear(attended, self._weight).view(x.shape), self._bias, x)


class Upsample:
    """Doubles time, if it has a time convolution, then height and width."""

    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._ops = ops
        self._time = CausalConv(block.time_conv, dtype) if block.mode == "upsample3d" else None
        conv = block.resample[1]
        self._bias = conv.bias.data.float()
        # A 3x3 window on a doubled image covers only 2x2 source pixels. One 2x2 convolution for each of the four
        # positions does 4/9 of the work, and never builds the doubled input.
        merge = torch.tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]).to(conv.weight.data)
        weight = torch.einsum("ayi,bxj,ocij->abocyx", merge, merge, conv.weight.data).flatten(0, 2)
        self._weight = weight.to(dtype, memory_format=torch.channels_last)

    def __call__(self, source: Sum, memory: Memory) -> Sum:
        x = source.write(source.x, self._ops)
        if self._time:
            x = self._double_time(self._time, x, memory)
        frames, height, width, _ = x.shape
        out = F.conv2d(x.movedim(-1, 1), self._weight, padding=1).movedim(1, -1).contiguous()
        # Output pixel (2y + a, 2x + b) is position (a, b) of window (y + a, x + b).
        channels, (frame, row, column, _) = len(self._bias), out.stride()
        doubled = out.as_strided(
            (frames, height, 2, width, 2, channels), (frame, row, row + 2 * channels, column, column + channels, 1)
        )
        return Sum(_gathered(doubled).view(frames, 2 * height, 2 * width, channels), self._bias)

    def _double_time(self, conv: CausalConv, x: Tensor, memory: Memory) -> Tensor:
        """The video's first frame stays single, and the convolution never sees it."""
        first, rest = x.tensor_split([0 if self in memory else 1])
        memory[self] = x.new_empty(0)
        if not len(rest):
            return first
        pairs = conv(rest, lambda into: into.copy_(rest), memory)
        Sum(pairs, conv.bias).write(pairs, self._ops)
        return torch.cat((first, _gathered(pairs.unflatten(-1, (2, -1)).movedim(-2, 1)).flatten(0, 1)))


class Decoder:
    def __init__(self, vae: Any, dtype: torch.dtype, ops: Ops) -> None:
        decoder, middle = vae.decoder, vae.decoder.mid_block
        weight, bias = _pointwise(vae.post_quant_conv, torch.float32)
        mean, std = (weight.new_tensor(values) for values in (vae.config.latents_mean, vae.config.latents_std))
        self._latent_in, self._dtype = (weight * std, bias + weight @ mean), dtype
        self._conv_in = CausalConv(decoder.conv_in, dtype)
        self._layers: list[Callable[[Sum, Memory], Sum]] = [
            Residual(middle.resnets[0], dtype, ops),
            FrameAttention(middle.attentions[0], dtype, ops),
            Residual(middle.resnets[1], dtype, ops),
        ]
        for block in decoder.up_blocks:
            self._layers += [Residual(resnet, dtype, ops) for resnet in block.resnets]
            self._layers += [Upsample(upsampler, dtype, ops) for upsampler in block.upsamplers or ()]
        self._layers.append(NormConv(decoder.norm_out, decoder.conv_out, dtype, ops))
        self._growth = 4 ** (len(decoder.up_blocks) - 1) * 2 ** sum(vae.config.temperal_downsample)
        self._chunk_pixels = _CHUNK_PIXELS

    def __call__(self, latent: Tensor) -> Tensor:
        """Decode a normalised latent, [frames, height, width, channels], to fp32 frames that are not yet clamped."""
        latent = F.linear(latent, *self._latent_in).to(self._dtype)
        per_chunk = max(1, self._chunk_pixels // (latent.shape[1] * latent.shape[2] * self._growth))
        try:
            return self._decode(latent, per_chunk)
        except torch.OutOfMemoryError:
            if per_chunk == 1:
                raise
        # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
        log.warning("The decoder ran out of memory, and now takes one latent frame at a time")
        self._chunk_pixels = 1
        return self._decode(latent, 1)

    def _decode(self, latent: Tensor, per_chunk: int) -> Tensor:
        memory: Memory = {}
        return torch.cat([self._decode_chunk(chunk, memory) for chunk in latent.split(per_chunk)])

    def _decode_chunk(self, latent: Tensor, memory: Memory) -> Tensor:
        flow = Sum(self._conv_in(latent, lambda into: into.copy_(latent), memory), self._conv_in.bias)
        for layer in self._layers:
            flow = layer(flow, memory)
        return flow.x + flow.bias

"""The Wan VAEs' encoder, for the clips that condition a video: a few frames, and then only zeros.

A layer sees just a few earlier frames, so its outputs repeat soon after its inputs do. Each layer
therefore works only up to there. For 81 frames, the widest and tallest layers work on 12.
"""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gears_engine.weights.offload import HostWeights

_HISTORY = 2
"""How many earlier frames a causal convolution sees."""


@dataclass
class _Clip:
    frames: list[Tensor]
    """Each is [1, channels, 1, height, width]. The last repeats to the clip's end."""
    length: int

    def frame(self, index: int) -> Tensor:
        return self.frames[min(index, len(self.frames) - 1)]

    def apply(self, layer: Callable[[Tensor], Tensor], reach: int = 0) -> None:
        """Replace the frames in order, which frees each. `layer` remembers `reach` earlier ones."""
        count = min(len(self.frames) + reach, self.length)
        self.frames = [self.frame(index) for index in range(count)]
        for index in range(count):
            self.frames[index] = layer(self.frames[index])

    def strided(self, layer: Callable[[Tensor], Tensor], window: int, stride: int) -> "_Clip":
        """`layer` on the `window` frames that end at every `stride`th frame. The first window is one frame."""
        length = 1 + (self.length - 1) // stride
        first_repeated = (len(self.frames) + window) // stride
        frames = []
        for index in range(min(first_repeated + 1, length)):
            end = stride * index + 1
            frames.append(layer(torch.cat([self.frame(at) for at in range(max(0, end - window), end)], dim=2)))
        return _Clip(frames, length)


class _CausalConv:
    """Takes a clip's frames one by one."""

    def __init__(self, conv: Any) -> None:
        self._conv = conv
        self._window: deque[Tensor] = deque(maxlen=_HISTORY + 1)

    def __call__(self, frame: Tensor) -> Tensor:
        self._window.append(frame)
        weight = self._conv.weight[:, :, -len(self._window) :]  # The other taps would meet zeros.
        return F.conv3d(torch.cat(list(self._window), dim=2), weight, self._conv.bias, padding=(0, 1, 1))


def _residual_block(block: Any, clip: _Clip) -> None:
    first = _CausalConv(block.conv1)
    second = _CausalConv(block.conv2)

    def layer(frame: Tensor) -> Tensor:
        change = first(F.silu(block.norm1(frame)))
        change = second(F.silu(block.norm2(change)))
        return change.add_(block.conv_shortcut(frame))

    clip.apply(layer, reach=2 * _HISTORY)


def _downsample(block: Any, clip: _Clip) -> _Clip:
    clip.apply(lambda frame: block.resample(frame.squeeze(2)).unsqueeze(2))
    if block.mode != "downsample3d":
        return clip

    def merge(window: Tensor) -> Tensor:
        is_first_frame = window.shape[2] == 1
        return window if is_first_frame else block.time_conv(window)

    return clip.strided(merge, window=_HISTORY + 1, stride=2)


def _stage_with_shortcut(stage: Any, clip: _Clip) -> _Clip:
    stride = stage.avg_shortcut.factor_t
    shortcut = clip.strided(stage.avg_shortcut, window=stride, stride=stride)
    for block in stage.resnets:
        _residual_block(block, clip)
    if stage.downsampler is not None:
        clip = _downsample(stage.downsampler, clip)
    count = max(len(clip.frames), len(shortcut.frames))
    return _Clip([clip.frame(index) + shortcut.frame(index) for index in range(count)], clip.length)


def _any_layer(layer: Any, clip: _Clip) -> _Clip:
    if hasattr(layer, "avg_shortcut"):
        return _stage_with_shortcut(layer, clip)
    if hasattr(layer, "resample"):
        return _downsample(layer, clip)
    if hasattr(layer, "conv1"):
        _residual_block(layer, clip)
    else:
        clip.apply(layer)  # Attention, which stays within a frame.
    return clip


class _Network(nn.Module):
    """The encoding half of diffusers' VAE."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(vae.encoder)
        self.quant_conv = copy.deepcopy(vae.quant_conv)

    def forward(self, frames: list[Tensor], length: int) -> Tensor:
        """[frames, height, width, channels]: the means, and then the variances' logarithms."""
        encoder = self.encoder
        before, after = encoder.mid_block.resnets
        clip = _Clip(frames, length)
        clip.apply(_CausalConv(encoder.conv_in), reach=_HISTORY)
        for layer in (*encoder.down_blocks, before, *encoder.mid_block.attentions, after):
            clip = _any_layer(layer, clip)
        clip.apply(lambda frame: F.silu(encoder.norm_out(frame)))
        clip.apply(_CausalConv(encoder.conv_out), reach=_HISTORY)
        clip.apply(self.quant_conv)
        latent = torch.cat([clip.frame(index) for index in range(clip.length)], dim=2)
        return latent[0].movedim(0, -1)


class Encoder:
    """It works in fp32, as Wan's own code does. Between calls, its weights stay on the host."""

    def __init__(self, vae: Any) -> None:
        self._network = _Network(vae).to("cpu", torch.float32).requires_grad_(False)
        self._patch_size = vae.config.patch_size or 1
        self._mean = vae.config.latents_mean
        self._std = vae.config.latents_std

    def __call__(self, pixels: Tensor, frames: int | None = None) -> Tensor:
        """The normalised mode, [latent frames, height, width, channels], on the device of `pixels`.

        They are fp32 [given frames, height, width, 3] in -1 .. 1, and are followed by zeros up to `frames`.
        """
        length = frames or len(pixels)
        size = self._patch_size
        by_place = pixels.unflatten(2, (-1, size)).unflatten(1, (-1, size))
        # A patch's channels go by colour, then column, then row.
        patches = by_place.permute(0, 5, 4, 2, 1, 3).flatten(1, 3).contiguous()
        given = [frame[None, :, None] for frame in patches]
        if length > len(given):
            given.append(torch.zeros_like(given[0]))

        on_host = dict(self._network.named_parameters())
        on_device = HostWeights(list(on_host.values()), pixels.device).fetch()
        weights = dict(zip(on_host, on_device, strict=True))
        moments = torch.func.functional_call(self._network, weights, (given, length))
        mode = moments[..., : len(self._mean)]
        return ((mode - mode.new_tensor(self._mean)) / mode.new_tensor(self._std)).contiguous()

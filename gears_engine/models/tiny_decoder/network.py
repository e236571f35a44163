"""The tiny decoder as plain torch layers, named as in taehv's files. This is the form that is trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COLOURS = 3
BLOCKS_PER_STAGE = 3
FRAME_GROWTH = (1, 2, 2)
"""How many frames each stage makes of one. Every stage also doubles height and width."""
SURPLUS_FRAMES = 3
"""The first latent frame stands for a single frame, so three of the four that it gives are dropped."""


@dataclass(frozen=True)
class TinyShape:
    """What differs between tiny decoders. The defaults are those of `taew2_1`."""

    latent_channels: int = 16
    widths: Sequence[int] = (256, 128, 64, 64)
    """The channels of the three stages, and those before the last convolution."""
    patch_size: int = 1
    """The last convolution makes a square of this many pixels a side."""

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> TinyShape:
        """The shape of the decoder that a file holds."""
        widths = tuple(len(tensors[f"decoder.{index}.weight"]) for index in (1, 8, 14, 20))
        pixels_per_patch = len(tensors["decoder.22.weight"]) // COLOURS
        return cls(
            latent_channels=tensors["decoder.1.weight"].shape[1],
            widths=widths,
            patch_size=round(pixels_per_patch**0.5),
        )


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=bias)


class SoftClamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 3 * torch.tanh(x / 3)


class MemoryBlock(nn.Module):
    """A residual block that sees each frame beside the one before it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(
            _conv(2 * channels, channels),
            nn.ReLU(),
            _conv(channels, channels),
            nn.ReLU(),
            _conv(channels, channels),
        )

    def forward(self, x: Tensor, videos: int) -> Tensor:
        by_video = x.unflatten(0, (videos, -1))
        before_start = torch.zeros_like(by_video[:, :1])
        previous = torch.cat((before_start, by_video[:, :-1]), dim=1).flatten(0, 1)
        return F.relu(x + self.conv(torch.cat((x, previous), dim=1)))


class GrowFrames(nn.Module):
    """A 1x1 convolution whose groups of output channels become consecutive frames."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, growth * channels, kernel_size=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).reshape(-1, *x.shape[1:])


class TinyNetwork(nn.Module):
    """Its `state_dict()`, saved with safetensors, is a tiny decoder's file."""

    def __init__(self, shape: TinyShape) -> None:
        super().__init__()
        self.shape = shape
        widths = shape.widths
        layers: list[nn.Module] = [SoftClamp(), _conv(shape.latent_channels, widths[0]), nn.ReLU()]
        for stage, growth in enumerate(FRAME_GROWTH):
            layers += [MemoryBlock(widths[stage]) for _ in range(BLOCKS_PER_STAGE)]
            layers.append(nn.Upsample(scale_factor=2))
            layers.append(GrowFrames(widths[stage], growth))
            layers.append(_conv(widths[stage], widths[stage + 1], bias=False))
        layers += [nn.ReLU(), _conv(widths[-1], COLOURS * shape.patch_size**2)]
        self.decoder = nn.Sequential(*layers)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> TinyNetwork:
        """The network of a file, in fp32. The published files also hold an encoder, which is left out."""
        with torch.device("meta"):
            network = cls(TinyShape.of(tensors))
        state = {name: tensors[name].float() for name in network.state_dict()}
        for index, layer in enumerate(network.decoder):
            if isinstance(layer, GrowFrames):
                # A file that was trained to make more frames is read by its last rows.
                name = f"decoder.{index}.conv.weight"
                state[name] = state[name][-layer.conv.out_channels :]
        network.load_state_dict(state, assign=True)
        return network

    def forward(self, latents: Tensor) -> Tensor:
        """From the sampler's own latents, [videos, frames, channels, height, width], to frames.

        They are [videos, 4 * frames - 3, 3, height, width], nominally in 0 .. 1 and not yet clamped.
        """
        videos = len(latents)
        x = latents.flatten(0, 1)
        for layer in self.decoder:
            x = layer(x, videos) if isinstance(layer, MemoryBlock) else layer(x)
        x = F.pixel_shuffle(x, self.shape.patch_size)
        return x.unflatten(0, (videos, -1))[:, SURPLUS_FRAMES:]

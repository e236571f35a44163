"""The latents and captions that the transformers and the tiny decoder learn from."""

from dataclasses import dataclass

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from training.vae import encode_random

IMAGE_SHARE = 0.25
"""Of the clips whose first frame is given to the model."""


@dataclass
class Batch:
    clean: Tensor
    """Normalised latents, as [clips, channels, frames, height, width]."""
    text: Tensor
    is_generated: Tensor
    """1 on the latent frames that the model makes, and 0 on a given first frame: [clips, 1, frames, 1, 1]."""

    def noised(self, level: Tensor, noise: Tensor) -> Tensor:
        """A given first frame stays clean."""
        return self.clean.lerp(noise, self._level_of_each_frame(level))

    def timesteps(self, level: Tensor) -> Tensor:
        """One for each token, as Wan2.2's 5B takes them."""
        _, _, _, height, width = self.clean.shape
        tokens_per_frame = height * width // 4
        per_frame = 1000 * self._level_of_each_frame(level).flatten(1)
        return per_frame[:, :, None].expand(-1, -1, tokens_per_frame).flatten(1)

    def error(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The mean squared error, in which a given first frame counts as right."""
        return ((prediction.float() - target) * self.is_generated).square().mean()

    def _level_of_each_frame(self, level: Tensor) -> Tensor:
        return level.view(-1, 1, 1, 1, 1) * self.is_generated


def statistics_of(vae: AutoencoderKLWan) -> tuple[Tensor, Tensor]:
    """The mean and spread by which latents are normalised."""
    mean = torch.tensor(vae.config.latents_mean, device=vae.device)
    std = torch.tensor(vae.config.latents_std, device=vae.device)
    return mean.view(-1, 1, 1, 1), std.view(-1, 1, 1, 1)


def normalised_latents(vae: AutoencoderKLWan, count: int, halved: bool) -> tuple[Tensor, Tensor]:
    """Latents and labels of about `count` new clips."""
    latents, labels = encode_random(vae, count, halved)
    mean, std = statistics_of(vae)
    return (latents - mean) / std, labels


class Examples:
    """Encoded clips of one size. Each gets a new draw from `caption_table` whenever it is seen."""

    def __init__(self, vae: AutoencoderKLWan, captions: Tensor, count: int, halved: bool) -> None:
        self._latents, self._labels = normalised_latents(vae, count, halved)
        self._captions = captions

    def draw(self, count: int) -> Batch:
        device = self._latents.device
        rows = torch.randint(len(self._latents), (count,), device=device)
        variant = torch.randint_like(rows, self._captions.shape[-3])
        colour, shape, direction, speed, jitter, blur = self._labels[rows].unbind(1)
        text = self._captions[colour, shape, direction, speed, jitter, blur, variant]

        # The VAE is causal, so a clip's first latent frame is the latent of its first picture alone.
        has_image = torch.rand(count, 1, device=device) < IMAGE_SHARE
        is_first = torch.arange(self._latents.shape[2], device=device) == 0
        is_generated = ~(has_image & is_first)
        return Batch(self._latents[rows], text, is_generated.float().view(count, 1, -1, 1, 1))


@dataclass
class BothSizes:
    full: Examples
    half: Examples

    @classmethod
    def encode(cls, vae: AutoencoderKLWan, captions: Tensor, count: int) -> "BothSizes":
        return cls(Examples(vae, captions, count, halved=False), Examples(vae, captions, count, halved=True))

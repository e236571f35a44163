"""Stage four: a tiny decoder that imitates the VAE's, for ranking candidates."""

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from gears_engine.mini.shapes import BACKGROUND
from gears_engine.models.tiny_decoder.network import MemoryBlock, TinyNetwork, TinyShape
from training.examples import normalised_latents, statistics_of
from training.fit import Budget, fit, mixed_precision
from training.vae import CHANNELS, decode, picture_loss, whole_clips

WIDTHS = (64, 32, 16, 16)
LATENT_NOISE = 0.05
"""Sampled latents are never quite those of a real clip."""
_CLIPS_AT_ONCE = 128


@torch.no_grad()
def new_tiny_decoder() -> TinyNetwork:
    """It starts as a shallow network that keeps the signal's scale and draws the background."""
    network = TinyNetwork(TinyShape(latent_channels=CHANNELS, widths=WIDTHS))
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        nn.init.orthogonal_(convolution.weight)
    for block in network.modules():
        if isinstance(block, MemoryBlock):
            nn.init.zeros_(block.get_parameter("conv.4.weight"))
    last = convolutions[-1]
    assert last.bias is not None
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, BACKGROUND)
    return network


def tiny_decode(network: TinyNetwork, latents: Tensor) -> Tensor:
    """From normalised latents to pixels, both in the VAE's layout, and the pixels in its range."""
    frames = network(latents.transpose(1, 2)).float()
    return 2 * frames.transpose(1, 2) - 1


@torch.no_grad()
def _decoded(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    mean, std = statistics_of(vae)
    with whole_clips(vae), mixed_precision(vae.device):
        parts = [decode(vae, part * std + mean).half() for part in latents.split(_CLIPS_AT_ONCE)]
    return torch.cat(parts).clamp(-1, 1)


def train_tiny_decoder(vae: AutoencoderKLWan, clips: int, budget: Budget) -> TinyNetwork:
    latents, _ = normalised_latents(vae, clips, halved=False)
    latents += LATENT_NOISE * torch.randn_like(latents)
    targets = _decoded(vae, latents)
    network = new_tiny_decoder().to(vae.device)

    def loss() -> Tensor:
        rows = torch.randint(len(latents), (budget.batch,), device=vae.device)
        with mixed_precision(vae.device):
            pixels = tiny_decode(network, latents[rows])
        return picture_loss(pixels, targets[rows].float())

    fit(network, loss, budget, matrix_rate=0.005, vector_rate=0.001)
    return network

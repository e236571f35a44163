"""Stage one: a small Wan VAE."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, WanRMS_norm
from torch import Tensor, nn

from gears_engine.mini.shapes import BACKGROUND
from training.clips import Clips, at_half_size
from training.fit import Budget, fit, mixed_precision

CHANNELS = 16
DARK = 2 * BACKGROUND - 1
# Relative to the latents' spread. It stands in for a KL term, and teaches the decoder to forgive the transformer.
LATENT_NOISE = 0.2
MEASURED_BATCHES = 32


def new_vae() -> AutoencoderKLWan:
    return AutoencoderKLWan(base_dim=16, z_dim=CHANNELS, num_res_blocks=1)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)


def _norm(module: WanRMS_norm, x: Tensor) -> Tensor:
    # The stock norm widens to fp32, which multiplies the memory traffic of a step.
    with torch.autocast(x.device.type, enabled=False):
        x = _channels_last(x)
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min(1e-6)
        return x * length.reciprocal() * (module.scale * module.gamma).to(x.dtype)


def _resample(module: WanResample, x: Tensor) -> Tensor:
    # Without its cache the stock module resamples space only. The first frame is never resampled in time.
    if module.mode == "upsample3d":
        # The convolution doubles the channels, whose two halves become two frames in a row.
        halves = module.time_conv(x[:, :, 1:]).chunk(2, dim=1)
        later_frames = torch.stack(halves, dim=3).flatten(2, 3)
        x = torch.cat([x[:, :, :1], later_frames], dim=2)
    x = WanResample.forward(module, _channels_last(x))
    if module.mode == "downsample3d":
        x = torch.cat([x[:, :, :1], module.time_conv(x)], 2)
    return _channels_last(x)


@contextmanager
def whole_clips(vae: AutoencoderKLWan) -> Iterator[None]:
    """Let `encode` and `decode` below take all frames at once, where diffusers loops over them with a cache."""
    forwards = {WanRMS_norm: _norm, WanResample: _resample}
    modules = [module for module in vae.modules() if type(module) in forwards]
    for module in modules:
        module.forward = partial(forwards[type(module)], module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def encode(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(pixels))[:, :CHANNELS].float()


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    return vae.decoder(vae.post_quant_conv(latents)).float()


@torch.no_grad()
def initialise(vae: AutoencoderKLWan) -> None:
    """Start as a shallow network that keeps the signal's scale and draws the background."""
    for name, module in vae.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            silent = name.endswith(("conv2", "proj", "decoder.conv_out"))
            nn.init.orthogonal_(module.weight, 0 if silent else 1)
    vae.encoder.conv_in.bias -= DARK * vae.encoder.conv_in.weight.sum((1, 2, 3, 4))
    vae.decoder.conv_out.bias.fill_(DARK)
    # The log-variance is not trained: sampling the posterior returns its mean.
    vae.quant_conv.weight[CHANNELS:] = 0
    vae.quant_conv.bias[CHANNELS:] = -30


def _edge_energy(pixels: Tensor) -> Tensor:
    """Per frame."""
    vertical = pixels.diff(dim=3).square().mean((1, 3, 4))
    horizontal = pixels.diff(dim=4).square().mean((1, 3, 4))
    return vertical + horizontal


def _smooth_root(x: Tensor) -> Tensor:
    """A square root whose gradient is finite at 0."""
    return (x + 1e-4).sqrt()


def reconstruction_loss(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    with mixed_precision(pixels.device):
        latents = encode(vae, pixels)
        noise = LATENT_NOISE * latents.std((0, 2, 3, 4), keepdim=True) * torch.randn_like(latents)
        restored = decode(vae, latents + noise)
    return picture_loss(restored, pixels)


def picture_loss(restored: Tensor, pixels: Tensor) -> Tensor:
    error = restored - pixels
    # Nine pixels in ten are background, so a plain L1 loss is content with an empty frame.
    is_shape = (pixels.amax(1) > DARK + 0.2).float()
    near_shape = nn.functional.max_pool2d(is_shape, kernel_size=5, stride=1, padding=2)
    weight = 1 + 4 * near_shape[:, None]
    pixel_loss = error.square() + 0.2 * _smooth_root(error.square())
    value_loss = (weight * pixel_loss).mean()
    # Pixel losses blur an edge whose place is uncertain. This one asks for the right sharpness wherever it lies.
    sharpness_error = _smooth_root(_edge_energy(restored)) - _smooth_root(_edge_energy(pixels))
    sharpness_loss = sharpness_error.square().mean()
    edge_loss = _edge_energy(error).mean()
    return value_loss + 10 * edge_loss + 60 * sharpness_loss


@torch.no_grad()
def encode_random(vae: AutoencoderKLWan, count: int, halved: bool = False) -> tuple[Tensor, Tensor]:
    """Raw latents and labels of about `count` new clips."""
    batch = 128 if vae.device.type == "cuda" else 4
    latents = []
    labels = []
    for _ in range(math.ceil(count / batch)):
        clips = Clips.random(batch, vae.device)
        pixels = at_half_size(clips.draw()) if halved else clips.draw()
        with whole_clips(vae), mixed_precision(vae.device):
            latents.append(encode(vae, pixels).contiguous())
        labels.append(clips.labels())
    return torch.cat(latents), torch.cat(labels)


def measure_latents(vae: AutoencoderKLWan, count: int) -> None:
    """Record each channel's mean, and its spread where the shape is.

    Real video has content everywhere. Here a spread taken over the empty background too would scale the shape
    up until every choice was made in the first few sampling steps.
    """
    latents, _ = encode_random(vae, count)
    cells = latents.transpose(0, 1).flatten(3).flatten(1, 2)  # [channels, all clips' frames, positions]
    mean = cells.mean((1, 2))
    power = (cells - mean[:, None, None]).square()
    strongest_position = power.sum(0, keepdim=True).argmax(2, keepdim=True)
    std = power.take_along_dim(strongest_position, dim=2).mean((1, 2)).sqrt()
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())


def train_vae(vae: AutoencoderKLWan, budget: Budget) -> None:
    device = vae.device

    def loss() -> Tensor:
        full_size = Clips.random(budget.batch, device).draw()
        half_size = at_half_size(Clips.random(budget.batch, device).draw())
        return reconstruction_loss(vae, full_size) + 0.5 * reconstruction_loss(vae, half_size)

    with whole_clips(vae):
        fit(vae, loss, budget, matrix_rate=0.002, vector_rate=0.001)
    measure_latents(vae, MEASURED_BATCHES * budget.batch)

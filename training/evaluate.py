"""Samples a saved model through the stock diffusers pipeline, and reports what it draws."""

from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from gears_engine.mini import PROMPTS, MiniReward
from gears_engine.mini.measures import Measures
from gears_engine.mini.vocabulary import SUBJECT, WORDS, named
from gears_engine.models.tiny_decoder import files as tiny_files
from gears_engine.models.tiny_decoder.network import TinyNetwork
from gears_kernels.error_measures import psnr
from training.clips import FRAMES, SIZE, Clips, at_half_size, to_frames
from training.distil import GUIDANCE
from training.examples import normalised_latents, statistics_of
from training.spectrum import fit_power_law
from training.tiny_decoder import tiny_decode

FPS = 8
FEW_STEP_FOLDER = "transformer_4step"
SUFFIXES = ("", ", fast, smoothly, sharp")
SHOWN = 12


def summary(videos: Tensor, prompts: list[str]) -> str:
    """How often each part of the subject is right, and the mean and spread of each score."""
    hits = []
    scores = []
    for video, prompt in zip(videos, prompts, strict=True):
        seen = _seen_subject(video)
        asked = named(prompt)
        hits.append([seen[attribute] == asked[attribute] for attribute in SUBJECT])
        scores.append(MiniReward().score(video, prompt, FPS))

    accuracies = torch.tensor(hits).float().mean(0)
    spreads, means = torch.std_mean(torch.stack(scores), dim=0)
    parts = [f"{attribute} {accuracy:.0%}" for attribute, accuracy in zip(SUBJECT, accuracies, strict=True)]
    for name, mean, spread in zip(("VQ", "MQ", "TA"), means, spreads, strict=True):
        parts.append(f"{name} {mean:.2f} ± {spread:.2f}")
    return "  ".join(parts)


def _seen_subject(video: Tensor) -> dict[str, str]:
    measures = Measures(video)
    likeness = {"colour": measures.colour(), "shape": measures.shape(), "direction": measures.direction()}
    return {attribute: list(WORDS[attribute])[likeness[attribute].argmax()] for attribute in SUBJECT}


def save_sheet(columns: list[Tensor], path: Path) -> None:
    """One video per row of each column, as its first, middle and last frame."""
    strips = []
    for videos in columns:
        zoom = SIZE // videos.shape[2]
        three_frames = videos[:SHOWN, :: FRAMES // 2].repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
        strips.append(three_frames.transpose(1, 2).flatten(2, 3))  # Side by side.
    grid = torch.stack(strips, dim=2)  # [rows, height, columns, width, 3]
    framed = torch.nn.functional.pad(grid, (0, 0, 0, 4, 0, 0, 0, 2), value=128)
    sheet = framed.flatten(2, 3).flatten(0, 1)
    Image.fromarray(sheet.cpu().numpy()).save(path)


@torch.no_grad()
def evaluate(folder: Path, sheet: Path, samples: int, steps: int, device: torch.device) -> None:
    pipeline = WanPipeline.from_pretrained(folder, dtype=torch.float32).to(device)
    pipeline.set_progress_bar_config(disable=True)
    clips = Clips.random(samples, device).draw().contiguous()
    columns = _evaluate_vae(pipeline, clips) + _evaluate_vae(pipeline, at_half_size(clips))
    columns += _evaluate_latents(pipeline, folder, samples)

    for size in (SIZE, SIZE // 2):
        columns += _evaluate_samples(pipeline, samples, size=size, steps=steps, guidance=GUIDANCE)

    pipeline.transformer = WanTransformer3DModel.from_pretrained(folder / FEW_STEP_FOLDER, dtype=torch.float32)
    pipeline.transformer.to(device)
    pipeline.scheduler = _OnFourLevels(shift=5)
    columns += _evaluate_samples(pipeline, samples, size=SIZE, steps=4, guidance=1)
    save_sheet(columns, sheet)
    print(f"  {sheet}: a column for each line above, and before a VAE's the clips themselves")


class _OnFourLevels(FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, steps: int, device: torch.device) -> None:
        """Left alone, diffusers spaces the levels so that the last is almost 0."""
        super().set_timesteps(sigmas=[1, 0.75, 0.5, 0.25], device=device)


def _evaluate_samples(pipeline: WanPipeline, samples: int, size: int, steps: int, guidance: float) -> list[Tensor]:
    # A stride coprime to 36 puts every colour, shape and direction among the first few prompts.
    prompts = [PROMPTS[17 * index % len(PROMPTS)] for index in range(samples)]
    videos = pipeline(
        [prompt + suffix for suffix in SUFFIXES for prompt in prompts],
        height=size,
        width=size,
        num_frames=FRAMES,
        num_inference_steps=steps,
        guidance_scale=guidance,
        output_type="pt",
    ).frames
    groups = to_frames(2 * videos.transpose(1, 2) - 1).split(samples)
    for suffix, group in zip(SUFFIXES, groups, strict=True):
        print(f"  {size} pixels, {steps:2} steps  {'prompt' + suffix:30}{summary(group, prompts)}", flush=True)
    return list(groups)


def _evaluate_vae(pipeline: WanPipeline, pixels: Tensor) -> list[Tensor]:
    """Returns the frames of the clips, and those of their reconstructions."""
    restored = pipeline.vae(pixels).sample
    columns = [to_frames(pixels), to_frames(restored)]
    sharpness = [[float(Measures(video).sharpness()) for video in column] for column in columns]
    correlation = torch.tensor(sharpness).corrcoef()[0, 1]
    size = pixels.shape[-1]
    decibels = psnr(restored, pixels, value_range=2)
    print(f"  VAE at {size}: PSNR {decibels:.1f} dB, sharpness in and out correlate at {correlation:.2f}")
    return columns


def _evaluate_latents(pipeline: WanPipeline, folder: Path, samples: int) -> list[Tensor]:
    """Reports their spectrum, and how near the tiny decoder comes to the VAE's. Returns its frames."""
    latents, _ = normalised_latents(pipeline.vae, samples, halved=False)
    mean, std = statistics_of(pipeline.vae)
    network = TinyNetwork.from_tensors(load_file(folder / tiny_files.OWN_FILE)).to(latents.device)
    preview = tiny_decode(network, latents).clamp(-1, 1)
    decibels = psnr(preview, pipeline.vae.decode(latents * std + mean).sample, value_range=2)
    scale, exponent = fit_power_law(latents)
    print(f"  Tiny decoder: PSNR {decibels:.1f} dB. The latents' power is {scale:.4g} * frequency ** -{exponent:.4g}")
    return [to_frames(preview[:samples])]

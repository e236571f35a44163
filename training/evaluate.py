"""Samples a saved model through the stock diffusers pipeline, and reports what it draws."""

from pathlib import Path

import torch
from diffusers import WanPipeline
from PIL import Image
from torch import Tensor

from gears_engine.mini import PROMPTS, MiniReward
from gears_engine.mini.measures import Measures
from gears_engine.mini.vocabulary import SUBJECT, WORDS, named
from training.clips import FRAMES, SIZE, Clips, to_frames

FPS = 8
GUIDANCES = (1.5, 3.0, 5.0)
SUFFIXES = ("", ", fast, smoothly, sharp")
SHOWN = 12


def summary(videos: Tensor, prompts: list[str]) -> str:
    hits, scores = [], []
    for video, prompt in zip(videos, prompts, strict=True):
        seen, asked = Measures(video), named(prompt)
        hits.append([list(WORDS[name])[getattr(seen, name)().argmax()] == asked[name] for name in SUBJECT])
        scores.append(MiniReward().score(video, prompt, FPS))
    accuracy = zip(SUBJECT, torch.tensor(hits).float().mean(0), strict=True)
    spread = zip(("VQ", "MQ", "TA"), *torch.std_mean(torch.stack(scores), 0), strict=True)
    return "  ".join([*(f"{n} {a:.0%}" for n, a in accuracy), *(f"{n} {m:.2f} ± {s:.2f}" for n, s, m in spread)])


def save_sheet(columns: list[Tensor], path: Path) -> None:
    """One video per row of each column, as its first, middle and last frame."""
    strips = [column[:SHOWN, :: FRAMES // 2].transpose(1, 2).flatten(2, 3) for column in columns]
    framed = torch.nn.functional.pad(torch.stack(strips, 2), (0, 0, 0, 4, 0, 0, 0, 2), value=128)
    Image.fromarray(framed.flatten(2, 3).flatten(0, 1).cpu().numpy()).save(path)


@torch.no_grad()
def evaluate(folder: Path, sheet: Path, samples: int, steps: int, device: torch.device) -> None:
    pipeline = WanPipeline.from_pretrained(folder, dtype=torch.float32).to(device)
    pipeline.set_progress_bar_config(disable=True)
    pixels = Clips.random(samples, device).draw().contiguous()
    restored = pipeline.vae(pixels).sample
    columns = [to_frames(pixels), to_frames(restored)]
    psnr = -10 * ((restored - pixels) / 2).square().mean().log10()
    sharpness = torch.tensor([[float(Measures(video).sharpness()) for video in column] for column in columns])
    print(f"  VAE: PSNR {psnr:.1f} dB, correlation of sharpness in and out {sharpness.corrcoef()[0, 1]:.2f}")
    # A stride coprime to 36 puts every colour, shape and direction among the first few prompts.
    prompts = [PROMPTS[17 * index % len(PROMPTS)] for index in range(samples)]
    for guidance in GUIDANCES:
        texts = [prompt + suffix for suffix in SUFFIXES for prompt in prompts]
        settings = {"height": SIZE, "width": SIZE, "num_frames": FRAMES, "num_inference_steps": steps}
        videos = pipeline(texts, guidance_scale=guidance, output_type="pt", **settings).frames
        for suffix, group in zip(SUFFIXES, to_frames(2 * videos.transpose(1, 2) - 1).split(samples), strict=True):
            print(f"  guidance {guidance}  {'prompt' + suffix:30}{summary(group, prompts)}", flush=True)
            columns.append(group)
    save_sheet(columns, sheet)
    print(f"  {sheet}: clips, their reconstructions, then one column per line above")

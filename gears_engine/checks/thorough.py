"""The comparisons of `gears verify`, at the full size of the video.

The engine goes first and leaves its outputs on the host, so that the fp32 references have the whole GPU afterwards.
"""

import asyncio
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gears_engine.checks import reward
from gears_engine.checks.comparison import Finding, Outputs
from gears_engine.checks.probe import Probe, picture_for
from gears_engine.checks.reference import expected_by_stock, video_parts
from gears_engine.core.items import Item
from gears_engine.core.settings import Settings
from gears_engine.core.types import Reward
from gears_engine.models.backbone import Backbone
from gears_engine.models.model_files import ModelFiles
from gears_engine.models.spec import ModelSpec
from gears_engine.models.stock import Stock, from_stock, to_stock
from gears_engine.models.videoalign import VideoAlignFiles
from gears_engine.runtime.decoder import to_bytes
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.search import Context, Latent
from gears_engine.weights.checkpoint import read_tokenizer

PROMPT = "a red circle moving right, like the sun over a café terrace"
"""It has words that `mini` knows, and a letter outside ASCII."""
ROLLOUT_STEPS = 3
"""The fewest that take a second-order step. The last of them is the second expert's, if there are two."""


@dataclass(frozen=True)
class Observed:
    """What the engine made, and from what."""

    settings: Settings
    device: torch.device
    dtype: torch.dtype
    probe: Probe
    outputs: Outputs
    clips: list[tuple[Tensor, str]]


def observe(spec: ModelSpec, executor: DeviceExecutor, scorer: Reward | None, settings: Settings) -> Observed:
    """The rollout takes the path of a search, with its batching, graphs and solver kernel.

    `scorer` is the reward, if it is one that can be judged.
    """
    settings = _for_comparison(settings)
    backbone = executor.backbone
    geometry = settings.geometry
    tokens, values = backbone.latent_shape(geometry)
    noise = torch.randn(tokens * values, generator=torch.Generator().manual_seed(0))

    no_earlier_estimate = torch.zeros_like(noise)
    start_on_host = torch.stack([noise, no_earlier_estimate])
    start = executor.worker.call(lambda: start_on_host.to(backbone.device)).result()
    picture = picture_for(spec, geometry)
    ctx = Context(executor, Item(PROMPT, seed=0, image=picture), settings)
    end = asyncio.run(ctx.rollout(Latent("verify", PROMPT, step=0, state=start), "ode"))

    def on_device() -> Observed:
        clean = end.state[0].cpu()
        prompt, negative_prompt = (_text_rows(backbone, text) for text in _prompts(settings))
        probe = Probe(spec, geometry, noisy=noise, clean=clean, texts=(prompt, negative_prompt), picture=picture)
        outputs = {part: values.cpu() for part, values in probe.by_engine(backbone).items()}
        clips = _varied(to_bytes(outputs["decode"]))
        if scorer is not None:
            scores = [scorer.score(clip.to(backbone.device), text, spec.fps) for clip, text in clips]
            outputs[reward.PART] = torch.stack([torch.as_tensor(score) for score in scores]).cpu()
        outputs["text encoder"] = torch.cat(probe.texts)
        outputs["rollout"] = clean
        return Observed(
            settings=settings,
            device=backbone.device,
            dtype=backbone.dtype,
            probe=probe,
            outputs=outputs,
            clips=clips,
        )

    return executor.worker.call(on_device).result()


def judge_text_encoder(files: ModelFiles, seen: Observed) -> list[Finding]:
    def compute(stock: Stock) -> Outputs:
        padded = [stock.embed(prompt)[0] for prompt in _prompts(seen.settings)]
        without_zero_rows = [rows[rows.any(dim=1)] for rows in padded]
        return {"text encoder": torch.cat(without_zero_rows).float().cpu()}

    tokenizer = read_tokenizer(files.spec, files.folder)
    expected = expected_by_stock(
        files,
        parts=("text_encoder", "vae"),
        compute=compute,
        device=seen.device,
        engine_dtype=seen.dtype,
        tokenizer=tokenizer,
    )
    return expected.judge(seen.outputs)


def judge_video_model(files: ModelFiles, seen: Observed) -> list[Finding]:
    """diffusers gets the engine's encoded prompts, so that the text encoder's rounding hides nothing here."""

    def compute(stock: Stock) -> Outputs:
        probe = seen.probe
        positive, negative = (stock.padded(rows.to(seen.device, stock.vae.dtype)) for rows in probe.texts)
        noise = to_stock(probe.noisy.to(seen.device), probe.grid)
        image = probe.picture.pil() if probe.picture else None
        latent = stock.roll_out(noise, positive, negative, seen.settings, image)
        outputs = probe.by_stock(stock)
        outputs["rollout"] = from_stock(latent)
        return {part: values.float().cpu() for part, values in outputs.items()}

    expected = expected_by_stock(
        files,
        parts=video_parts(files.spec),
        compute=compute,
        device=seen.device,
        engine_dtype=seen.dtype,
    )
    return expected.judge(seen.outputs)


def judge_reward(files: VideoAlignFiles, seen: Observed, fps: float) -> list[Finding]:
    return [reward.judge_scores(files, seen.clips, seen.outputs[reward.PART], fps, seen.device)]


def _for_comparison(settings: Settings) -> Settings:
    """A few steps, which skip no work and draw no noise. A model with trained timesteps takes all of those."""
    return replace(
        settings,
        steps=settings.steps if settings.timesteps else ROLLOUT_STEPS,
        sampler="euler" if settings.is_few_step else None,
        budget=None,
        skip_steps=0,
        reuse_guidance=0,
        progressive=False,
        tiny_decoder=False,
    )


def _prompts(settings: Settings) -> tuple[str, str]:
    return PROMPT, settings.negative_prompt or ""


def _text_rows(backbone: Backbone, prompt: str) -> Tensor:
    return backbone.text_rows(backbone.tokenize(prompt)).cpu()


def _varied(video: Tensor) -> list[tuple[Tensor, str]]:
    """Six clips from one. Three scores alone would be too few to tell rounding from a fault."""
    clips = [video, video.flip(0), video.flip(1), video.flip(2), video.flip(3), 255 - video]
    words = PROMPT.split()
    return [(clip, " ".join(words[number:])) for number, clip in enumerate(clips)]

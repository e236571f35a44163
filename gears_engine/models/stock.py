"""How diffusers' own pipeline for a family calls its modules. The engine is checked and timed against it.

Latents here are [rows, channels, frames, height, width].
"""

import functools
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from gears_engine.core.settings import Settings
from gears_engine.core.types import Geometry
from gears_engine.models.spec import ModelSpec
from gears_engine.weights.checkpoint import Modules


class Extras(NamedTuple):
    """What a pass depends on in some models only."""

    expert: int = 0
    next_timestep: float = 0
    image: Tensor | None = None
    """From `Stock.encode_image`."""


NO_EXTRAS = Extras()


def to_stock(flat: Tensor, grid: tuple[int, int, int]) -> Tensor:
    """One of the engine's latents, which are flattened 2x2 patches, in diffusers' order."""
    frames, rows, columns = grid
    patches = flat.view(frames, rows, columns, 2, 2, -1)
    return patches.permute(5, 0, 1, 3, 2, 4).reshape(1, -1, frames, 2 * rows, 2 * columns)


def from_stock(latent: Tensor) -> Tensor:
    _, channels, frames, height, width = latent.shape
    patches = latent.reshape(channels, frames, height // 2, 2, width // 2, 2)
    return patches.permute(1, 2, 4, 3, 5, 0).flatten()


class Stock:
    """The self-check needs `predict` and `decode`. `gears verify` also needs `embed` and `roll_out`."""

    pads_text_with_zeros: bool
    """Otherwise the padding goes through the text encoder, and every prompt has the full number of rows."""
    takes_frames_first = False
    """Whether the transformer itself takes frames before channels."""
    vae_in_16_bits = False
    """Whether the pipeline, as its makers show it, runs the VAE in the transformer's type and not in fp32."""

    def __init__(self, spec: ModelSpec, modules: Modules) -> None:
        self.transformer = modules.transformer
        self.vae = modules.vae
        self._spec = spec
        self._modules = modules

    @functools.cached_property
    def pipeline(self) -> Any:
        return self._new_pipeline(self._spec.family.pipeline)

    def _new_pipeline(self, class_name: str, **more_arguments: Any) -> Any:
        import diffusers  # It takes seconds, which start-up spends while the weights load.

        pipeline = getattr(diffusers, class_name)(
            tokenizer=self._modules.tokenizer,
            text_encoder=self._modules.text_encoder,
            transformer=self._modules.transformer,
            vae=self._modules.vae,
            scheduler=None,
            **more_arguments,
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def embed(self, prompt: str) -> Tensor:
        """[1, text tokens, width]"""
        embedded, _ = self.pipeline.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            max_sequence_length=self._spec.text_tokens,
            device=self.vae.device,
        )
        return embedded

    def padded(self, rows: Tensor) -> Tensor:
        """The text encoder's rows for one prompt, as `embed` gives them."""
        missing_rows = self._spec.text_tokens - len(rows)
        return torch.nn.functional.pad(rows, (0, 0, 0, missing_rows))[None]

    def encode_image(self, image: Image, geometry: Geometry) -> Tensor:
        """For a model that takes one. `image` has the video's size."""
        raise NotImplementedError

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        raise NotImplementedError

    def decode(self, latent: Tensor) -> Tensor:
        """[1, 3, frames, height, width]"""
        raise NotImplementedError

    def roll_out(
        self, noise: Tensor, positive: Tensor, negative: Tensor, settings: Settings, image: Image | None = None
    ) -> Tensor:
        """The whole pipeline, with diffusers' solver for the model's ODE."""
        raise NotImplementedError


def run_pipeline(
    pipeline: Any, noise: Tensor, positive: Tensor, negative: Tensor | None, settings: Settings, **more_arguments: Any
) -> Tensor:
    """The clean latent. The pipeline must have been given its scheduler."""
    width, height = settings.size
    output = pipeline(
        prompt_embeds=positive,
        negative_prompt_embeds=negative,
        latents=noise,
        width=width,
        height=height,
        num_frames=settings.frames,
        num_inference_steps=settings.steps,
        guidance_scale=settings.guidance,
        output_type="latent",
        **more_arguments,
    )
    return output.frames

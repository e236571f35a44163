"""How diffusers' pipelines for Wan, VACE and AnyFlow call their modules."""

import functools
from typing import Any

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor

from gears_engine.core.settings import Settings
from gears_engine.core.types import Geometry
from gears_engine.models.stock import NO_EXTRAS, Extras, Stock, run_pipeline


class WanStock(Stock):
    pads_text_with_zeros = True

    @functools.cached_property
    def pipeline(self) -> Any:
        if self._spec.takes_image == "required":
            return self._image_pipeline
        return self._wan_pipeline("WanPipeline")

    @functools.cached_property
    def _image_pipeline(self) -> Any:
        return self._wan_pipeline("WanImageToVideoPipeline")

    def _wan_pipeline(self, class_name: str) -> Any:
        return self._new_pipeline(
            class_name,
            transformer_2=self._modules.transformer_2,
            boundary_ratio=self._spec.defaults.boundary,
            expand_timesteps=self._spec.keeps_first_frame_clean,
        )

    def encode_image(self, image: Image, geometry: Geometry) -> Tensor:
        pipeline = self._image_pipeline
        pixels = pipeline.video_processor.preprocess(image, height=geometry.height, width=geometry.width)
        prepared = pipeline.prepare_latents(
            pixels.to(self.vae.device),
            batch_size=1,
            num_channels_latents=self._spec.latent_channels,
            height=geometry.height,
            width=geometry.width,
            num_frames=geometry.frames,
            dtype=torch.float32,
            device=self.vae.device,
            generator=torch.Generator(),  # For the noise that it also makes, which is not wanted.
        )
        return prepared[1]

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        transformer = self._modules.transformer_2 if extras.expert else self.transformer
        if extras.image is None:
            return transformer(x, timesteps, text).sample

        image = extras.image.to(x.dtype).expand(len(x), -1, -1, -1, -1)
        if not self._spec.keeps_first_frame_clean:
            return transformer(torch.cat((x, image), dim=1), timesteps, text).sample
        frames, height, width = x.shape[2:]
        by_token = timesteps[:, None, None].repeat(1, frames, height * width // 4)
        by_token[:, 0] = 0
        return transformer(torch.cat((image, x[:, :, 1:]), dim=2), by_token.flatten(1), text).sample

    def decode(self, latent: Tensor) -> Tensor:
        mean, std = self._latent_statistics
        unnormalised = latent * std + mean
        return self.vae.decode(unnormalised.to(self.vae.dtype)).sample

    @functools.cached_property
    def _latent_statistics(self) -> Tensor:
        statistics = [self.vae.config.latents_mean, self.vae.config.latents_std]
        return torch.tensor(statistics, device=self.vae.device).view(2, -1, 1, 1, 1)

    def roll_out(
        self, noise: Tensor, positive: Tensor, negative: Tensor, settings: Settings, image: Image | None = None
    ) -> Tensor:
        pipeline = self.pipeline if image is None else self._image_pipeline
        pipeline.scheduler = _euler(settings) if settings.is_few_step else _multistep(settings)
        more_arguments: dict[str, Any] = {}
        if image is not None:
            more_arguments["image"] = image
        if settings.guidance_2 is not None:
            more_arguments["guidance_scale_2"] = settings.guidance_2
        return run_pipeline(pipeline, noise, positive, negative, settings, **more_arguments)


class AnyFlowStock(WanStock):
    @functools.cached_property
    def pipeline(self) -> Any:
        return self._new_pipeline(self._spec.family.pipeline)

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        """Its transformer takes frames before channels, and both timesteps for each frame."""
        by_frame = timesteps[:, None].expand(-1, x.shape[2]).float()
        next_by_frame = torch.full_like(by_frame, extras.next_timestep)
        return self.transformer(x.transpose(1, 2), by_frame, next_by_frame, text).sample.transpose(1, 2)

    def roll_out(
        self, noise: Tensor, positive: Tensor, negative: Tensor, settings: Settings, image: Image | None = None
    ) -> Tensor:
        self.pipeline.scheduler = diffusers.FlowMapEulerDiscreteScheduler(shift=1)
        sigmas = _levels(settings)[:-1].tolist()
        # It would run a negative prompt that it is given even without guidance, and return two videos.
        used_negative = negative if settings.guidance > 1 else None
        return run_pipeline(self.pipeline, noise, positive, used_negative, settings, sigmas=sigmas)


class VaceStock(WanStock):
    _control: Tensor | None = None

    @functools.cached_property
    def pipeline(self) -> Any:
        return self._new_pipeline(self._spec.family.pipeline)

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        if self._control is None or self._control.shape[2:] != x.shape[2:]:
            self._control = self._blank_control(x.shape[2:]).to(x.dtype)
        control = self._control.expand(len(x), -1, -1, -1, -1)
        return self.transformer(x, timesteps, text, control_hidden_states=control).sample

    def _blank_control(self, latent_size: torch.Size) -> Tensor:
        """What the pipeline makes when it is given no video: grey frames, all of them to be generated."""
        latent_frames, latent_height, latent_width = latent_size
        frames = (latent_frames - 1) * self.pipeline.vae_scale_factor_temporal + 1
        height = latent_height * self.pipeline.vae_scale_factor_spatial
        width = latent_width * self.pipeline.vae_scale_factor_spatial
        video = torch.zeros(1, 3, frames, height, width, device=self.vae.device)
        mask = torch.ones_like(video)
        no_references: list[list[Tensor]] = [[]]
        latents = self.pipeline.prepare_video_latents(video, mask, no_references, device=self.vae.device)
        masks = self.pipeline.prepare_masks(mask, no_references)
        return torch.cat((latents, masks), dim=1)


def _levels(settings: Settings) -> Tensor:
    """From pure noise down to 0. This repeats the engine's schedule on purpose, since that is being checked."""
    if settings.timesteps:
        return torch.tensor([*settings.timesteps, 0], dtype=torch.float64) / 1000
    even = torch.linspace(1, 0, settings.steps + 1, dtype=torch.float64)
    return settings.shift * even / (1 + (settings.shift - 1) * even)


def _multistep(settings: Settings) -> Any:
    class OnWansGrid(diffusers.DPMSolverMultistepScheduler):
        """diffusers scales Wan's noise levels by 0.999. The engine follows Wan's own code, which does not."""

        def set_timesteps(self, steps: int, device: torch.device) -> None:
            super().set_timesteps(steps, device=device)
            levels = _levels(settings)
            self.sigmas = levels.float()
            self.timesteps = (1000 * levels[:-1]).long().to(device)

    return OnWansGrid(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=settings.shift)


def _euler(settings: Settings) -> Any:
    class OnTrainedLevels(diffusers.FlowMatchEulerDiscreteScheduler):
        """Left to itself it would shift twice, and end its four steps at 24 and not at 625."""

        def set_timesteps(self, steps: int, device: torch.device) -> None:
            super().set_timesteps(device=device, sigmas=_levels(settings)[:-1].tolist())

    return OnTrainedLevels(shift=1)

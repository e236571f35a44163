"""How each family's diffusers pipeline calls its modules. Latents are [rows, channels, frames, height, width]."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from diffusers import WanPipeline, WanVACEPipeline
from diffusers.models.transformers import transformer_wan
from torch import Tensor

from gears_engine.models.catalog import TEXT_TOKENS
from gears_engine.models.checkpoint import Modules

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of [rows, tokens, heads, head_dim] tensors."""


class Stock:
    pipeline_class: Any
    text_tokens: int

    def __init__(self, modules: Modules, transformer: Any, vae: Any) -> None:
        self.transformer, self.vae, self.device = transformer, vae, modules.vae.device
        self.pipeline = self.pipeline_class(**vars(modules), scheduler=None)

    def embed(self, prompt: str) -> Tensor:
        options = {"max_sequence_length": self.text_tokens, "device": self.device}
        return self.pipeline.encode_prompt(prompt, None, False, **options)[0]

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, latent: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def attending_with(attend: Attend) -> Any:
        """A context in which the transformer's attention is `attend`."""
        raise NotImplementedError


class Wan(Stock):
    pipeline_class, text_tokens = WanPipeline, TEXT_TOKENS

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        return self.transformer(x, timesteps, text).sample

    def decode(self, latent: Tensor) -> Tensor:
        config = self.vae.config
        mean, std = (
            latent.new_tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std)
        )
        return self.vae.decode((latent * std + mean).to(self.vae.dtype)).sample

    @staticmethod
    def attending_with(attend: Attend) -> Any:
        return mock.patch.object(transformer_wan, "dispatch_attention_fn", lambda q, k, v, **_: attend(q, k, v))


class Vace(Wan):
    pipeline_class = WanVACEPipeline
    _control: Tensor | None = None

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        if self._control is None or self._control.shape[2:] != x.shape[2:]:
            self._control = self._blank_control(*x.shape[2:]).to(x.dtype)
        control = self._control.expand(len(x), -1, -1, -1, -1)
        return self.transformer(x, timesteps, text, control_hidden_states=control).sample

    def _blank_control(self, frames: int, height: int, width: int) -> Tensor:
        time, space = self.pipeline.vae_scale_factor_temporal, self.pipeline.vae_scale_factor_spatial
        video = torch.zeros(1, 3, (frames - 1) * time + 1, height * space, width * space, device=self.device)
        latents = self.pipeline.prepare_video_latents(video, video + 1, [[]], device=self.device)
        return torch.cat((latents, self.pipeline.prepare_masks(video + 1, [[]])), 1)


STOCK: dict[str, type[Stock]] = {"wan": Wan, "vace": Vace}

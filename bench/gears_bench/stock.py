"""How each family's diffusers pipeline calls its modules. Latents are [rows, channels, frames, height, width]."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import CogVideoXPipeline, WanPipeline, WanVACEPipeline
from diffusers.models import attention_processor
from diffusers.models.transformers import transformer_wan
from torch import Tensor

from gears_engine.models.catalog import ModelSpec
from gears_engine.models.checkpoint import PARTS, Modules

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of [rows, tokens, heads, head_dim] tensors."""


class Stock:
    pipeline_class: Any
    vae_in_16_bits = False

    def __init__(self, spec: ModelSpec, modules: Modules, transformer: Any, vae: Any) -> None:
        self.transformer, self.vae, self.device = transformer, vae, modules.vae.device
        self.text_tokens = spec.text_tokens
        self.pipeline = self.pipeline_class(
            **{part: getattr(modules, part) for part in ("tokenizer", *PARTS)}, scheduler=None
        )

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
    pipeline_class = WanPipeline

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


class CogVideoX(Stock):
    pipeline_class, vae_in_16_bits = CogVideoXPipeline, True

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        return self.transformer(x.transpose(1, 2), text, timesteps).sample.transpose(1, 2)

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae.decode((latent / self.vae.config.scaling_factor).to(self.vae.dtype)).sample

    @staticmethod
    def attending_with(attend: Attend) -> Any:
        def heads_first(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
            return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

        functional = SimpleNamespace(**{**vars(F), "scaled_dot_product_attention": heads_first})
        return mock.patch.object(attention_processor, "F", functional)


STOCK: dict[str, type[Stock]] = {"wan": Wan, "vace": Vace, "cogvideox": CogVideoX}

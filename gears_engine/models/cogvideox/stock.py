"""How diffusers' pipeline for CogVideoX calls its modules."""

import diffusers
from PIL.Image import Image
from torch import Tensor

from gears_engine.core.settings import Settings
from gears_engine.models.cogvideox.schedule import SCHEDULER_CONFIG
from gears_engine.models.stock import NO_EXTRAS, Extras, Stock, run_pipeline


class CogVideoXStock(Stock):
    pads_text_with_zeros = False
    takes_frames_first = True
    vae_in_16_bits = True

    def predict(self, x: Tensor, timesteps: Tensor, text: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        prediction = self.transformer(x.transpose(1, 2), text, timesteps).sample
        return prediction.transpose(1, 2)

    def decode(self, latent: Tensor) -> Tensor:
        unscaled = latent / self.vae.config.scaling_factor
        return self.vae.decode(unscaled.to(self.vae.dtype)).sample

    def roll_out(
        self, noise: Tensor, positive: Tensor, negative: Tensor, settings: Settings, image: Image | None = None
    ) -> Tensor:
        scheduler = diffusers.CogVideoXDDIMScheduler(clip_sample=False, timestep_spacing="trailing", **SCHEDULER_CONFIG)
        self.pipeline.scheduler = scheduler
        start = noise.transpose(1, 2).to(positive.dtype)
        end = run_pipeline(self.pipeline, start, positive, negative, settings)
        return end.transpose(1, 2)

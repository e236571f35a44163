"""An engine's first draft of an item, made again by a stock diffusers pipeline from the same noise."""

import asyncio
import math
from unittest import mock

import torch

from gears_engine.search import Context
from gears_kernels.solver_step import keyed_noise
from tests.support.wan import flow_scheduler


def multistep_on_wans_grid(shift, algorithm="sde-dpmsolver++"):
    """The stock solver on Wan's own noise levels, which diffusers scales by 0.999."""
    scheduler = flow_scheduler(algorithm)
    set_timesteps = scheduler.set_timesteps

    def set_wan_timesteps(steps, device):
        set_timesteps(steps, device=device)
        even = torch.linspace(1, 0, steps + 1, dtype=torch.float64)
        levels = shift * even / (1 + (shift - 1) * even)
        scheduler.timesteps = (1000 * levels[:-1]).long()
        scheduler.sigmas = levels.float()

    scheduler.set_timesteps = set_wan_timesteps
    return scheduler


class StockRun:
    def __init__(self, engine, item):
        self.context = Context(engine.executor, item, engine.settings)
        self._settings = engine.settings
        self._grid = engine.spec.grid(engine.settings.geometry)
        self._channels = engine.spec.latent_channels

    def as_stock(self, flat):
        frames, rows, columns = self._grid
        patches = flat.cpu().view(frames, rows, columns, 2, 2, self._channels)
        return patches.permute(5, 0, 1, 3, 2, 4).reshape(1, self._channels, frames, 2 * rows, 2 * columns)

    def by_engine(self, sampler="sde"):
        clean = asyncio.run(self.context.rollout(self.context.noise("c0"), sampler))
        return self.as_stock(clean.state[0])

    def by_stock(self, pipeline, output_type, **arguments):
        settings = self._settings
        draws = (self._noise("steps", step) for step in range(settings.steps))
        scheduler_module = pipeline.scheduler.__module__
        pipeline.set_progress_bar_config(disable=True)
        with mock.patch(f"{scheduler_module}.randn_tensor", lambda *_, **__: next(draws), create=True):
            return pipeline(
                prompt=self.context.prompt,
                negative_prompt=settings.negative_prompt,
                width=settings.size[0],
                height=settings.size[1],
                num_frames=settings.frames,
                num_inference_steps=settings.steps,
                latents=self._noise("noise"),
                output_type=output_type,
                **arguments,
            ).frames

    def _noise(self, purpose, step=0):
        key = self.context._key("c0", purpose)
        size = 4 * self._channels * math.prod(self._grid)
        return self.as_stock(keyed_noise(torch.tensor([key]), torch.tensor([step]), size)[0])

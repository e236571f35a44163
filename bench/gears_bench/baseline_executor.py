"""Runs the engine's searches on diffusers' modules, one request after another.

Like the engine, it keeps encoded prompts and carried scores. It takes the solver step in a few
torch operations.
"""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_bench.workload import Workload
from gears_engine import Item, Settings
from gears_engine.core.pictures import Picture
from gears_engine.core.types import Case, Diagnosis, Frames, Geometry
from gears_engine.core.work import BatchKey, Decoded, Evaluation, GuidedStep, Rollout
from gears_engine.models.stock import Extras
from gears_engine.runtime.decoder import to_bytes
from gears_engine.runtime.graphs import Graphs
from gears_engine.sampling.enlarge import enlarge
from gears_engine.search import Context, Sample, method_named
from gears_engine.search.planning import IdleExecutor

WARM_UP_CALLS = 3
"""A compiled decoder compiles again on its second call."""

_GRAPHED_VALUES = 2**18
"""Up to these 4,096 tokens, a tuned pass or decode waits on the host unless it is a CUDA graph."""

_State = tuple[Tensor, Tensor]
"""The latent, and the solver's last estimate of the clean one."""


class _Replay(NamedTuple):
    inputs: list[Tensor]
    """Where the graph reads its arguments."""
    run: Callable[[], Tensor]


class Baseline(IdleExecutor):
    """An executor that does each request at once. `stages` holds the seconds spent on each stage."""

    def __init__(
        self,
        workload: Workload,
        transformer: Any,
        vae: Any,
        tuned: bool,
        attention: str = "sdpa",
        tiny_decoder: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.attention = attention
        self.stages: defaultdict[str, float] = defaultdict(float)
        self._workload = workload
        self._device = workload.device
        self._tuned = tuned
        self._tiny_decoder = tiny_decoder

        modules = replace(workload.modules, transformer=transformer, vae=vae)
        stock_class = workload.spec.family.stock_class()
        self._model = stock_class(workload.spec, modules)
        self.embed = functools.lru_cache(16)(self._model.embed)
        self.encode_image = functools.lru_cache(4)(self._encode_picture)
        self._graphs = Graphs(enabled=self._device.type == "cuda")
        self._replays: dict[object, _Replay] = {}

    def search(self, item: Item, settings: Settings) -> Sample:
        ctx = Context(self, item, settings)
        method = method_named(settings.method)
        return asyncio.run(ctx.run(method))

    async def rollout(self, rollout: Rollout) -> _State:
        geometry = rollout.batch_key.geometry
        x, previous = rollout.state or torch.zeros(2, device=self._device)
        if rollout.growth:
            x = enlarge(x, self.noise(rollout.growth.key, geometry), rollout.growth)
            previous = torch.zeros_like(x)
        for noising in rollout.noisings:
            x = noising.keep * x + noising.std * self.noise(noising.key, geometry)

        prompts = rollout.conditioning.branch_texts(rollout.batch_key.branches)
        picture = rollout.conditioning.image
        with self._stage("text"):
            texts = [self.embed(prompt) for prompt in prompts]
            image = None if picture is None else self.encode_image(picture, geometry)
        with self._stage("denoise"):
            x, previous = self._denoise(x, previous, rollout.steps, texts, image)
            if image is not None and self._workload.spec.keeps_first_frame_clean:
                x[:, :, :1] = image
        return x, previous

    async def decode(self, state: _State, batch_key: BatchKey, preview: bool = False) -> Decoded:
        video = self._timed_decode(state, preview)
        return Decoded(video.cpu().numpy(), is_preview=preview)

    async def score(self, frames: Frames, prompt: str) -> Sequence[float]:
        video = torch.tensor(frames.copy(), device=self._device)
        return self._timed_score(video, prompt)

    async def evaluate(self, state: _State, batch_key: BatchKey, prompt: str, preview: bool = False) -> Evaluation:
        video = self._timed_decode(state, preview)
        scores = self._timed_score(video, prompt)
        return Evaluation(Decoded(video.cpu().numpy(), is_preview=preview), scores)

    async def diagnose(self, case: Case) -> Diagnosis:
        return await self._workload.diagnoser.diagnose(case)

    def noise(self, key: int, geometry: Geometry) -> Tensor:
        frames, rows, columns = self._workload.spec.grid(geometry)
        channels = self._workload.spec.latent_channels
        shape = (1, channels, frames, 2 * rows, 2 * columns)  # A token is a patch of 2 by 2.
        generator = torch.Generator(self._device).manual_seed(key)
        return torch.randn(shape, device=self._device, generator=generator)

    def predict(
        self, x: Tensor, timestep: float, texts: list[Tensor], image: Tensor | None = None, next_timestep: float = 0
    ) -> Tensor:
        """One row for each of `texts`. A tuned stack runs them as one batch."""
        dtype = self._model.transformer.proj_out.weight.dtype
        batches = [torch.cat(texts)] if self._tuned else texts
        images = [] if image is None else [image]
        # Only few-step models read the next timestep. Each value of it is a graph of its own.
        constants = (next_timestep if self._workload.settings.is_few_step else 0,)
        outputs = []
        for batch in batches:
            rows = len(batch)
            latents = x.to(dtype).expand(rows, -1, -1, -1, -1)
            timesteps = torch.full((rows,), float(timestep), device=self._device)
            inputs = [latents, timesteps, batch.to(dtype), *images]
            outputs.append(self._call(self._pass, inputs, constants))
        return torch.cat(outputs).float()

    def decode_latent(self, latent: Tensor, preview: bool = False) -> Tensor:
        """Frames as [frames, height, width, 3], nominally in -1 .. 1."""
        decode = self._tiny_decoder if preview else self._model.decode
        assert decode is not None
        channels_first = self._call(decode, [latent])[0]
        return channels_first.movedim(0, -1).float()

    def _pass(
        self, next_timestep: float, latents: Tensor, timesteps: Tensor, text: Tensor, image: Tensor | None = None
    ) -> Tensor:
        return self._model.predict(latents, timesteps, text, Extras(next_timestep=next_timestep, image=image))

    def _encode_picture(self, picture: Picture, geometry: Geometry) -> Tensor:
        return self._model.encode_image(self._workload.spec.first_frame(picture, geometry), geometry)

    def _denoise(
        self,
        x: Tensor,
        previous: Tensor,
        steps: Sequence[GuidedStep],
        texts: list[Tensor],
        image: Tensor | None,
    ) -> _State:
        for solver, guidance, passes in steps:
            estimate = previous
            if passes:
                branches = self.predict(x, solver.timestep, texts[:passes], image, solver.next_timestep)
                positive = branches[:1]
                # A rollout's first step runs every branch. Later ones may reuse its difference.
                if passes == len(texts):
                    difference = positive - branches[-1:]
                guided = positive + (guidance - 1) * difference
                estimate = solver.p * x + solver.q * guided
            mean = solver.a * x + solver.b * estimate + solver.c * previous
            x = mean + solver.d * torch.randn_like(x)
            previous = estimate
        return x, previous

    def _timed_decode(self, state: _State, preview: bool) -> Tensor:
        with self._stage("decode"):
            return to_bytes(self.decode_latent(state[0], preview))

    def _timed_score(self, video: Tensor, prompt: str) -> list[float]:
        with self._stage("score"):
            scores = self._workload.reward.score(video, prompt, self._workload.spec.fps)
        return torch.as_tensor(scores).tolist()

    def _call(self, function: Callable[..., Tensor], inputs: list[Tensor], constants: tuple[Any, ...] = ()) -> Tensor:
        """`function(*constants, *inputs)`, whose first input is a latent.

        On a small video, a tuned stack replays a CUDA graph.
        """
        latent = inputs[0]
        is_small = latent[0].numel() <= _GRAPHED_VALUES
        if not (self._tuned and is_small):
            return function(*constants, *inputs)

        key = (function, constants, latent.shape, len(inputs))
        if key not in self._replays:
            self._replays[key] = self._capture(functools.partial(function, *constants), inputs)
        replay = self._replays[key]
        for place, tensor in zip(replay.inputs, inputs, strict=True):
            place.copy_(tensor)
        return replay.run()

    def _capture(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Replay:
        held_inputs = [tensor.clone() for tensor in inputs]
        call = functools.partial(function, *held_inputs)
        for _ in range(WARM_UP_CALLS):
            call()
        return _Replay(held_inputs, self._graphs.prepare(call))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._workload.synchronize()
        self.stages[name] += time.perf_counter() - started

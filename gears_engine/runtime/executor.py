"""Takes the requests of all searches, and hands each to the device's thread or to the diagnoser."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gears_engine.core.estimate import Pace
from gears_engine.core.settings import Settings
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Case, Diagnoser, Diagnosis, Frames, Reward
from gears_engine.core.work import (
    BatchKey,
    Decoded,
    Evaluation,
    Keep,
    Listener,
    ManagedExecutor,
    PassesDone,
    Rollout,
)
from gears_engine.models.backbone import Backbone
from gears_engine.runtime import pacing, plugins
from gears_engine.runtime.evaluator import Evaluator
from gears_engine.runtime.events import Events
from gears_engine.runtime.lanes import Lanes
from gears_engine.runtime.prompt_cache import PromptCache
from gears_engine.runtime.stepper import Stepper
from gears_engine.runtime.worker import Worker
from gears_engine.weights.transfer import upload


class DeviceExecutor(ManagedExecutor):
    """Its coroutines run on the engine's event loop, and all work for the device on `worker`."""

    def __init__(
        self,
        backbone: Backbone,
        reward: Reward,
        diagnoser: Diagnoser | None,
        tuning: Tuning,
    ) -> None:
        self.backbone = backbone
        self.token_limit = backbone.token_limit
        self.worker = Worker(backbone.device)
        self._diagnoser = diagnoser
        self._on_gpu = backbone.device.type == "cuda"

        timeline = self.worker.timeline
        self._events = Events()
        self._prompts = PromptCache(backbone, timeline)
        self._lanes = Lanes(backbone, tuning, timeline)
        self._stepper = Stepper(self.worker, self._lanes, self._prompts, self._events)
        self._evaluator = Evaluator(backbone, reward, timeline)

    @property
    def thread(self) -> Thread:
        return self.worker.thread

    def listen(self, listener: Listener | None) -> None:
        self._events.listener = listener

    def slots(self, settings: Settings) -> int:
        return self._lanes.slots(BatchKey.of(settings))

    def warm_up(self, settings: Settings) -> bool:
        def open_lane() -> bool:
            lane = self._lanes.get(BatchKey.of(settings))
            return lane.graphs.enabled

        return self.worker.call(open_lane).result()

    def measure_pace(self, settings: Settings) -> Pace:
        def measure() -> Pace:
            lane = self._lanes.get(BatchKey.of(settings))
            with self.worker.timeline.stage("warm-up"):
                return pacing.measure_pace(lane, self.backbone.device)

        return self.worker.call(measure).result()

    def stage_seconds(self) -> dict[str, float]:
        """Device time so far by stage, once all that was launched has finished."""

        def read() -> dict[str, float]:
            self.worker.timeline.retire(leave=0)
            return dict(self.worker.timeline.seconds)

        return self.worker.call(read).result()

    def close(self) -> None:
        has_stopped = self.worker.close()
        if has_stopped:
            self._lanes.clear()
            self._prompts.clear()
            # Each of these holds weights, and the caller may well keep the closed engine.
            del self.backbone, self._prompts, self._lanes, self._stepper, self._evaluator

    def count_tokens(self, prompt: str) -> int:
        return len(self._prompts.tokenize(prompt))

    async def rollout(self, rollout: Rollout, keep: Keep | None = None) -> Tensor:
        texts = rollout.conditioning.branch_texts(rollout.batch_key.branches)
        tokens = [self._prompts.tokenize(text) for text in texts]
        return await self._launch(self._stepper.add, rollout, tokens, keep)

    async def restore(self, values: np.ndarray, passes: int) -> Tensor:
        def restore() -> Tensor:
            self._events.send(PassesDone(passes))
            return upload(values, torch.float32, self.backbone.device)

        return await asyncio.wrap_future(self.worker.call(restore))

    async def decode(self, state: Tensor, batch_key: BatchKey, preview: bool = False) -> Decoded:
        return await self._launch(self._with_decoder, self._evaluator.decode, batch_key, state, preview)

    async def score(self, frames: Frames, prompt: str) -> Sequence[float]:
        return await self._launch(self._evaluator.score, frames, prompt)

    async def evaluate(self, state: Tensor, batch_key: BatchKey, prompt: str, preview: bool = False) -> Evaluation:
        return await self._launch(self._with_decoder, self._evaluator.evaluate, batch_key, state, prompt, preview)

    async def diagnose(self, case: Case) -> Diagnosis:
        with self._nvtx_range("diagnose"):
            return await plugins.diagnose(self._diagnoser, case)

    async def expand(self, prompt: str, seed: int) -> Diagnosis:
        assert self._diagnoser
        with self._nvtx_range("expand"):
            return await plugins.expand(self._diagnoser, prompt, seed)

    def _with_decoder(self, job: Callable[..., None], batch_key: BatchKey, *arguments: object, future: Any) -> None:
        job(self._lanes.get(batch_key).decoder, *arguments, future=future)

    def _launch(self, job: Callable[..., None], *arguments: object) -> Awaitable[Any]:
        """Run `job` on the worker. It is given a future to settle once the device is done.

        This is no coroutine, because a waiting frame must not hold the future. The future's error
        would hold that frame in turn, and the cycle would keep a latent until the collector runs.
        """
        future = self.worker.promise()
        self.worker.post(functools.partial(job, *arguments, future=future), future)
        return asyncio.wrap_future(future)

    @contextmanager
    def _nvtx_range(self, name: str) -> Iterator[None]:
        """A start and end range, because pushed ranges cannot span an await."""
        nvtx_range = torch.cuda.nvtx.range_start(name) if self._on_gpu else None
        try:
            yield
        finally:
            if nvtx_range is not None:
                torch.cuda.nvtx.range_end(nvtx_range)

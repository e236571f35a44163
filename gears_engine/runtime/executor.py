"""Takes the requests of all searches, and hands each to the device's thread or to the diagnoser."""

import asyncio
import copy
import functools
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from threading import Thread
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gears_engine.core.estimate import Pace
from gears_engine.core.pictures import Picture
from gears_engine.core.scoring import Answer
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
from gears_engine.runtime.batcher import Row
from gears_engine.runtime.encodings import Encodings
from gears_engine.runtime.evaluator import Evaluator
from gears_engine.runtime.events import Events
from gears_engine.runtime.experts import Experts
from gears_engine.runtime.jobs import DecodeJob, ScoreJob
from gears_engine.runtime.lanes import Lane, Lanes
from gears_engine.runtime.scheduler import Work
from gears_engine.runtime.stepper import Stepper
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.turns import Turns
from gears_engine.runtime.worker import Worker, resolve
from gears_engine.weights.transfer import download, upload

_REPLIES_TIMED = 9


class DeviceExecutor(ManagedExecutor):
    """Its coroutines run on the engine's event loop, and all work for the device on `worker`."""

    def __init__(
        self,
        backbone: Backbone,
        reward: Reward | Future[Reward],
        diagnoser: Diagnoser | None,
        tuning: Tuning,
        graphs_on_demand: bool = False,
    ) -> None:
        """The `reward` may still be loading. Then rollouts start, and only scores wait for it.

        `graphs_on_demand` shortens the warm-up, and makes the first search a little longer.
        """
        self.backbone = backbone
        self.token_limit = backbone.token_limit
        self.worker = Worker(backbone.device)
        self._reward = reward if isinstance(reward, Future) else _done(reward)
        self.diagnoser = diagnoser
        self._on_gpu = backbone.device.type == "cuda"
        self._reply_seconds: deque[float] = deque(maxlen=_REPLIES_TIMED)
        self._ticket = Ticket(arrival=-1)
        """Requests that belong to no search share this one."""

        timeline = self.worker.timeline
        self._events = Events()
        self._encodings = Encodings(backbone, timeline)
        self._experts = Experts(backbone, timeline)
        self._lanes = Lanes(backbone, tuning, timeline, graphs_on_demand)
        self._evaluator = Evaluator(backbone, self._reward, timeline)
        self._turns = Turns(
            worker=self.worker,
            lanes=self._lanes,
            experts=self._experts,
            encodings=self._encodings,
            stepper=Stepper(self.worker, self._encodings, self._events),
            evaluator=self._evaluator,
        )

    def for_search(self, ticket: Ticket) -> Self:
        """An executor on the same device, whose requests carry `ticket`."""
        executor = copy.copy(self)
        executor._ticket = ticket
        return executor

    @property
    def thread(self) -> Thread:
        return self.worker.thread

    @property
    def swaps(self) -> int:
        """How often one expert has made room for the other."""
        return self._experts.swaps

    def listen(self, listener: Listener | None) -> None:
        self._events.listener = listener

    def slots(self, settings: Settings) -> int:
        return self._lanes.slots(BatchKey.of(settings))

    def warm_up(self, settings: Settings, has_image: bool = False) -> bool:
        def open_lanes() -> bool:
            with self._warming_up(settings, has_image) as ticket:
                # The last expert goes first, which leaves the first on the device for the drafts.
                lanes = [self._lane(key, ticket) for key in reversed(ticket.keys)]
            return all(lane.graphs.enabled for lane in lanes)

        return self.worker.call(open_lanes).result()

    def measure_pace(self, settings: Settings, has_image: bool = False) -> Pace:
        def measure() -> Pace:
            with self._warming_up(settings, has_image) as ticket:
                lane = self._lane(BatchKey.of(settings, has_image=has_image), ticket)
                small_lane = self._lane(ticket.keys[0], ticket) if settings.small_geometry else None
                decoder = self._lanes.decoder(settings.geometry, ticket)
            swap_seconds = self._experts.seconds_per_swap()
            has_previews = settings.tiny_decoder and self.backbone.previews.decoder is not None
            with self.worker.timeline.stage("warm-up"):
                pace = pacing.measure_pace(lane, small_lane, decoder, has_previews, self.backbone.device)
            return replace(pace, swap_seconds=swap_seconds)

        return self.worker.call(measure).result()

    @contextmanager
    def _warming_up(self, settings: Settings, has_image: bool) -> Iterator[Ticket]:
        """A ticket that keeps the lanes of `settings` open as a search's would."""
        keys = BatchKey.all_of(settings, has_image)
        ticket = Ticket(arrival=-1, keys=keys, uses_previews=settings.tiny_decoder)
        self._lanes.reserve(ticket, keys[0])
        try:
            yield ticket
        finally:
            ticket.end()

    def _lane(self, key: BatchKey, ticket: Ticket) -> Lane:
        self._experts.bring_in(key.expert)
        return self._lanes.get(key, ticket)

    def stage_seconds(self) -> dict[str, float]:
        """Device time so far by stage, once all that was launched has finished."""

        def read() -> dict[str, float]:
            self.worker.timeline.retire(leave=0)
            return dict(self.worker.timeline.seconds)

        return self.worker.call(read).result()

    def close(self) -> None:
        has_stopped = self.worker.close()
        if has_stopped:
            self._turns.clear()
            self._lanes.clear()
            self._encodings.clear()
            # Each of these holds weights, and the caller may well keep the closed engine.
            del self.backbone, self._reward, self._encodings, self._experts, self._lanes
            del self._evaluator, self._turns

    def count_tokens(self, prompt: str) -> int:
        return len(self._encodings.tokenize(prompt))

    async def rollout(self, rollout: Rollout, keep: Keep | None = None) -> Tensor:
        texts = rollout.conditioning.branch_texts(rollout.batch_key.branches)
        tokens = [self._encodings.tokenize(text) for text in texts]
        return await self._request(
            Row,
            rollout=rollout,
            tokens=tokens,
            keep=keep,
            expert=rollout.batch_key.expert,
            rank=rollout.rank,
        )

    async def restore(self, values: np.ndarray, rollout: Rollout) -> Tensor:
        def restore() -> Tensor:
            self._events.send(PassesDone(rollout.nfe))
            self._ticket.advance(rollout.nfe, rollout.batch_key.geometry)
            return upload(values, torch.float32, self.backbone.device)

        return await asyncio.wrap_future(self.worker.call(restore))

    async def latent_of(self, state: Tensor, batch_key: BatchKey) -> np.ndarray:
        def copy_to_host(future: Future[np.ndarray]) -> None:
            def deliver() -> None:
                resolve(future, on_host.numpy().copy())  # The original is page-locked.

            with self.worker.timeline.stage("decode", then=deliver):
                pixels = self.backbone.to_pixels(state[0], batch_key.geometry)
                on_host = download(pixels.movedim(-1, 0).contiguous())

        return await self._launch(copy_to_host)

    async def decode(self, state: Tensor, batch_key: BatchKey, preview: bool = False) -> Decoded:
        return await self._request(DecodeJob, state=state, key=batch_key, preview=preview)

    async def score(self, frames: Frames, prompt: str) -> Answer:
        await self._loaded_reward()
        return await self._request(ScoreJob, frames=frames, prompt=prompt)

    async def evaluate(
        self,
        state: Tensor,
        batch_key: BatchKey,
        prompt: str,
        preview: bool = False,
    ) -> Evaluation:
        reward = await self._loaded_reward()
        is_in_a_hurry = self._ticket.is_in_a_hurry or (lambda: False)
        is_gathered = getattr(reward, "is_offloaded", False) and not is_in_a_hurry()
        return await self._request(
            DecodeJob,
            state=state,
            key=batch_key,
            preview=preview,
            prompt=prompt,
            is_gathered=is_gathered,
        )

    async def diagnose(self, case: Case) -> Diagnosis:
        started = time.perf_counter()
        with self._nvtx_range("diagnose"):
            diagnosis = await plugins.diagnose(self.diagnoser, case)
        self._reply_seconds.append(time.perf_counter() - started)
        return diagnosis

    def seconds_per_reply(self) -> float:
        """How long the latest diagnoses took, or before the first what the diagnoser expects."""
        if self._reply_seconds:
            return statistics.median_low(self._reply_seconds)
        return self.diagnoser.expected_seconds if self.diagnoser else 0.0

    async def expand(self, prompt: str, seed: int, image: Picture | None = None) -> Diagnosis:
        assert self.diagnoser
        with self._nvtx_range("expand"):
            return await plugins.expand(self.diagnoser, prompt, seed, image)

    async def _loaded_reward(self) -> Reward:
        if not self._reward.done():
            # Shielded, so that cancelling a search does not cancel the loading.
            await asyncio.shield(asyncio.wrap_future(self._reward))
        return self._reward.result()

    def _request(self, kind: type[Work], **fields: Any) -> Awaitable[Any]:
        """Queue work of that `kind` for its turn on the device."""

        def add(future: Future[Any]) -> None:
            self._turns.add(kind(ticket=self._ticket, future=future, **fields))

        return self._launch(add)

    def _launch(self, job: Callable[[Future[Any]], None]) -> Awaitable[Any]:
        """Run `job` on the worker. It is given a future to settle once the device is done.

        This is no coroutine, because a waiting frame must not hold the future. The future's error
        would hold that frame in turn, and the cycle would keep a latent until the collector runs.
        """
        future = self.worker.promise()
        self.worker.post(functools.partial(job, future), future)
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


def _done(reward: Reward) -> Future[Reward]:
    future: Future[Reward] = Future()
    future.set_result(reward)
    return future

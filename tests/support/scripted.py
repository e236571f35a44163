"""An executor with no model: a state is its rollout's name, and scores are looked up by that name."""

import asyncio
import heapq
import itertools
import selectors
from dataclasses import replace
from random import Random

from gears_engine import Diagnosis, Item, Settings
from gears_engine.search import Context, method_named
from gears_engine.search.planning import IdleExecutor, fitted


def append_the_focus(case):
    return Diagnosis(f"{case.prompt} +{case.focus}")


class Scripted(IdleExecutor):
    def __init__(self, scores=None, reply=append_the_focus, token_limit=512):
        self.scores = scores or {}
        self.reply = reply
        self.token_limit = token_limit
        self.expansion = Diagnosis("a koala, expanded", input_tokens=30, output_tokens=7)

        # All that it was asked, in order.
        self.rollouts = []
        self.cases = []
        self.scored_against = []
        self.expansions = []

    def count_tokens(self, prompt):
        return len(prompt)

    async def rollout(self, rollout):
        self.rollouts.append(rollout)
        return rollout.name

    async def evaluate(self, state, batch_key, prompt, preview=False):
        self.scored_against.append(prompt)
        scores = self.scores.get(state.removesuffix(" edit"), (0, 0, 0))
        evaluation = await super().evaluate(state, batch_key, prompt, preview)
        return replace(evaluation, scores=scores)

    async def diagnose(self, case):
        self.cases.append(case)
        return self.reply(case)

    async def expand(self, prompt, seed, image=None):
        self.expansions.append((prompt, seed))
        self.expanded_image = image
        return self.expansion


class Hurried(Scripted):
    """Scores depend on the name alone, and often tie. `timing` seeds the order in which rollouts end."""

    def __init__(self, timing):
        super().__init__()
        self.timing = Random(timing)

    async def rollout(self, rollout):
        name = rollout.name.removesuffix(" edit")
        self.scores[name] = Random(name).choices(range(3), k=3)
        for _ in range(self.timing.randrange(12)):
            await asyncio.sleep(0)
        return await super().rollout(rollout)


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class SimulatedTime(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer, so that sleeping takes no real time."""

    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class Timed(Scripted):
    """One device at an H100's pace on Wan-1.3B, which takes a step at a time, the lowest rank first."""

    def __init__(self, scores=None, mllm_seconds=3.0):
        super().__init__(scores)
        self.mllm_seconds = mllm_seconds
        self.busy_seconds = 0.0
        self.seconds = None
        self._waiting = []
        self._arrivals = itertools.count()
        self._device = None

    async def rollout(self, rollout):
        pass_seconds = 0.065 if rollout.batch_key.geometry.width == 832 else 0.011
        for step in rollout.steps:
            await self._work(step.passes * pass_seconds, rollout.rank)
        return await super().rollout(rollout)

    async def evaluate(self, state, batch_key, prompt, preview=False):
        await self._work(0.030 + (0.025 if preview else 0.224), rank=-1)
        return await super().evaluate(state, batch_key, prompt, preview)

    async def diagnose(self, case):
        diagnosis = await super().diagnose(case)
        await asyncio.sleep(self.mllm_seconds)
        return diagnosis

    async def _work(self, seconds, rank):
        done = asyncio.Future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), seconds, done))
        if self._device is None or self._device.done():
            self._device = asyncio.create_task(self._serve())
        await done

    async def _serve(self):
        while self._waiting:
            await asyncio.sleep(1e-6)  # Whoever had the last turn may want the next.
            _, _, seconds, done = heapq.heappop(self._waiting)
            if not done.done():
                await asyncio.sleep(seconds)
                self.busy_seconds += seconds
            if not done.done():
                done.set_result(None)


def search(executor, seed=42, image=None, hooks=None, defaults=None, **changes):
    """Run a search on `executor`, and return its context and its winner."""
    settings = fitted(defaults.changed(**changes) if defaults else Settings(**changes))
    ctx = Context(executor, Item("a koala", seed, image=image), settings, **(hooks or {}))
    running = ctx.run(method_named(settings.method))
    if not isinstance(executor, Timed):
        return ctx, asyncio.run(asyncio.wait_for(running, timeout=30))
    with asyncio.Runner(loop_factory=SimulatedTime) as runner:
        winner = runner.run(running)
        executor.seconds = runner.get_loop().time()
    return ctx, winner


def totals(values):
    """Scores for `Scripted`, from each name's total."""
    return {name: (value, 0, 0) for name, value in values.items()}

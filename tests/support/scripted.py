"""An executor with no model: a state is its rollout's name, and scores are looked up by that name."""

import asyncio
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

    async def expand(self, prompt, seed):
        self.expansions.append((prompt, seed))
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


def search(executor, seed=42, **changes):
    """Run a search on `executor`, and return its context and its winner."""
    settings = fitted(Settings(**changes))
    ctx = Context(executor, Item("a koala", seed), settings)
    running = ctx.run(method_named(settings.method))
    winner = asyncio.run(asyncio.wait_for(running, timeout=30))
    return ctx, winner

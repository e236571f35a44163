"""An executor with no model: a state is its rollout's name, and scores are looked up by that name."""

import asyncio
from dataclasses import replace

from gears_engine import Diagnosis, Item, Settings
from gears_engine.search import Context, method_named
from gears_engine.search.planning import IdleExecutor


class Scripted(IdleExecutor):
    def __init__(self, scores=None, reply=lambda case: Diagnosis(f"{case.prompt} +{case.focus}"), token_limit=512):
        self.scores, self.reply, self.token_limit = scores or {}, reply, token_limit
        self.rollouts, self.cases, self.scored_against = [], [], []

    def count_tokens(self, prompt):
        return len(prompt)

    async def rollout(self, rollout):
        self.rollouts.append(rollout)
        return rollout.name

    async def evaluate(self, state, settings, prompt):
        self.scored_against.append(prompt)
        scores = self.scores.get(state.removesuffix(" edit"), (0, 0, 0))
        return replace(await super().evaluate(state, settings, prompt), scores=scores)

    async def diagnose(self, case):
        self.cases.append(case)
        return self.reply(case)


def search(executor, **changes):
    ctx = Context(executor, Item("a koala"), Settings(**changes))
    return ctx, asyncio.run(asyncio.wait_for(ctx.run(method_named(ctx.settings.method)), 30))

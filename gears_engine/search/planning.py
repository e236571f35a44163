"""The cost of a search, found by running it on an executor that does nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gears_engine.result import Cost, Item
from gears_engine.search import Context, method_named
from gears_engine.settings import Settings
from gears_engine.types import Case, Diagnosis
from gears_engine.work import Evaluation, Rollout


class IdleExecutor:
    token_limit = 0

    def count_tokens(self, prompt: str) -> int:
        return 0

    async def rollout(self, rollout: Rollout) -> Any:
        return None

    async def evaluate(self, state: Any, settings: Settings, prompt: str) -> Evaluation:
        return Evaluation(np.zeros((1, 1, 1, 3), np.uint8), (0.0, 0.0, 0.0))

    async def diagnose(self, case: Case) -> Diagnosis:
        return Diagnosis(case.prompt)


def planned_cost(settings: Settings) -> Cost:
    method = method_named(settings.method)
    ctx = Context(IdleExecutor(), Item("plan"), settings)
    # On a thread of its own, because the caller's may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, ctx.run(method)).result()
    return ctx.cost

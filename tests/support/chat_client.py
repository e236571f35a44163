"""A case, and ways to put it to a `ChatServer` through a `ChatDiagnoser`."""

import asyncio

import numpy as np

from gears_engine.core.types import Case, Scores
from gears_engine.diagnosis import ChatDiagnoser

KEY = "sk-7Hq2vXw9Lm4Rt8Zc1Bn6"
GOOD = "A koala sways as it plays the piano."
FRAMES = np.broadcast_to(np.array([0, 80, 160, 240], np.uint8).reshape(4, 1, 1, 1), (4, 16, 32, 3))
CASE = Case("a koala {playing} piano", "考拉, close-up", "mq", Scores(0.25, -1.5, 0.75, -0.5), FRAMES, 2**31 - 1)


def make(server, **options):
    return ChatDiagnoser(**{"url": server.url, "backoff": 0.002, "patience": 0.3, **options})


def session(diagnoser, work):
    async def main():
        try:
            await diagnoser.start()
            return await work(diagnoser)
        finally:
            await diagnoser.close()

    return asyncio.run(main())


def run(server, cases=(CASE,), **options):
    async def in_turn(diagnoser):
        return [await diagnoser.diagnose(case) for case in cases]

    return session(make(server, **options), in_turn)

"""Times pieces of GPU work against each other."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch

from gears_kernels.recorder import Recorder

_ROUNDS = 5
_SHORTEST_TURN_MS = 5
"""Shorter work is repeated for this long."""


def milliseconds_of_each(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median time of each call, replayed from a CUDA graph as the engine's steps are.

    They take turns, so that a card that warms up, or that another program uses too, slows all alike.
    """
    recorder = Recorder()
    replays = []
    for call in calls:
        call()  # Compiles its kernels.
        replays.append(recorder.capture(call))

    quickest = min(mean_ms(replay, repeats=2) for replay in replays)
    repeats = math.ceil(_SHORTEST_TURN_MS / quickest)
    rounds = [[mean_ms(replay, repeats) for replay in replays] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def mean_ms(replay: Callable[[], object], repeats: int) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats

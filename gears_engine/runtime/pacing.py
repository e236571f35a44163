"""Measures how long the device takes for a pass and for a decode, at little cost."""

import statistics
from collections.abc import Callable
from time import perf_counter

import torch

from gears_engine.core.estimate import Pace
from gears_engine.runtime.decoder import Decoder
from gears_engine.runtime.lanes import Lane

_QUICK_SECONDS = 0.1
_MOST_RUNS = 5


def measure_pace(
    lane: Lane,
    small_lane: Lane | None,
    decoder: Decoder,
    has_previews: bool,
    device: torch.device,
) -> Pace:
    """Time decodes and full steps. It overwrites every slot, so no row may hold one."""
    # On zeros a GPU draws less power, and runs faster than it will in a search.
    noisy_state = lane.runner.fill_with_noise()
    decode_seconds = _seconds_of(lambda: decoder.decode(noisy_state), device)
    preview_seconds = None
    if has_previews:
        preview_seconds = _seconds_of(lambda: decoder.decode(noisy_state, preview=True), device)
    return Pace(
        pass_seconds=_seconds_per_pass(lane, device),
        decode_seconds=decode_seconds,
        small_pass_seconds=_seconds_per_pass(small_lane, device) if small_lane else None,
        preview_seconds=preview_seconds,
    )


def _seconds_per_pass(lane: Lane, device: torch.device) -> float:
    lane.runner.fill_with_noise()
    step_seconds = _seconds_of(lane.runner.full_step(), device)
    lane.runner.clear()
    passes = lane.slots * lane.key.branches
    return step_seconds / passes


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Slow work runs once. Quick work is repeated, since a first call's costs would outweigh it."""
    runs: list[float] = []
    _wait_for(device)
    while len(runs) < _MOST_RUNS and sum(runs) < _QUICK_SECONDS:
        started = perf_counter()
        work()
        _wait_for(device)
        runs.append(perf_counter() - started)
    return statistics.median_low(runs)


def _wait_for(device: torch.device) -> None:
    # Only this thread's stream: waiting for the whole device would break another engine's capture.
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()

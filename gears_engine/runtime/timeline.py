"""Tracks work on the device: names it for profilers, times it, and reports when it is done."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch


class _HostEvent:
    """A CUDA event's interface for the CPU, where work is done when its call returns."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._time - self._time)


class _Span(NamedTuple):
    """The launches of one stage, between two events."""

    stage: str
    start: Any
    end: Any
    then: Callable[[], object] | None
    charge: Callable[[float], None] | None


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Device time of finished work, by stage."""
        self.stages_launched = 0
        self._on_gpu = device.type == "cuda"
        self._pending: deque[_Span] = deque()
        self._charge: Callable[[float], None] | None = None

    def has_pending(self) -> bool:
        return bool(self._pending)

    @contextmanager
    def stage(self, name: str, then: Callable[[], object] | None = None) -> Iterator[None]:
        """Wrap some launches. `then` is called once the device has finished them."""
        nvtx_range = torch.cuda.nvtx.range(name) if self._on_gpu else nullcontext()
        with nvtx_range, torch.profiler.record_function(name):
            start = self._mark()
            yield
            end = self._mark()
            self._pending.append(_Span(name, start, end, then, self._charge))
            self.stages_launched += 1

    @contextmanager
    def charged_to(self, charge: Callable[[float], None]) -> Iterator[None]:
        """`charge` is given the seconds of each stage inside, once the device has finished it."""
        self._charge = charge
        try:
            yield
        finally:
            self._charge = None

    def retire(self, leave: int) -> None:
        """Account for what has finished, waiting until at most `leave` stages are outstanding."""
        while self._pending:
            must_wait = len(self._pending) > leave
            if not must_wait and not self._pending[0].end.query():
                return
            span = self._pending.popleft()
            span.end.synchronize()
            seconds = span.start.elapsed_time(span.end) / 1000
            self.seconds[span.stage] += seconds
            if span.charge:
                span.charge(seconds)
            if span.then:
                span.then()

    def _mark(self) -> Any:
        if not self._on_gpu:
            return _HostEvent()
        # Waiting for a blocking event puts the thread to sleep, where it would otherwise spin.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

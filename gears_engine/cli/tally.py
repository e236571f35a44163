"""A run's progress bar and summary."""

import sys
from collections import Counter

from tqdm import tqdm

from gears_engine.cli.shell import explain, say
from gears_engine.result import Item
from gears_engine.run_folder import Record

_LAYOUT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed} elapsed, {remaining} left]"


class Tally:
    def __init__(self, wanted: int, skipped: int, nfe: int) -> None:
        self.done = self.failed = 0
        self._wanted, self._skipped, self._nfe = wanted, skipped, nfe
        self._mllm_calls = 0
        self._fallbacks: Counter[str] = Counter()
        self._announced: set[str] = set()
        self._bar: tqdm | None = None

    @property
    def started(self) -> bool:
        return self._bar is not None

    @property
    def mostly_undiagnosed(self) -> bool:
        return 2 * self._fallbacks["diagnosis"] > self._mllm_calls

    def begin(self, environment: Record) -> None:
        """Called for each engine, when it is ready."""
        where = "Running on {device} in {dtype} with {kernels[attention]} attention".format(**environment)
        if where not in self._announced:
            self._announced.add(where)
            say(where)
        if self._bar is None:
            pause = 0.2 if sys.stderr.isatty() else 30
            total = self._nfe * self._wanted
            self._bar = tqdm(
                desc=self._count(), total=total, bar_format=_LAYOUT, mininterval=pause, maxinterval=60, smoothing=0
            )

    def advance(self, passes: int) -> None:
        if self._bar is not None:
            self._bar.update(min(passes, self._bar.total - self._bar.n))  # A dead worker's passes count twice.

    def add(self, record: Record) -> None:
        self.done += 1
        self._mllm_calls += record["mllm_calls"]
        self._fallbacks.update(fallback["stage"] for fallback in record["fallbacks"])
        if self._bar is not None:
            self._bar.set_description_str(self._count(), refresh=False)

    def fail(self, item: Item, error: Exception) -> None:
        self.failed += 1
        say(f"Failed: {(item.id or item.prompt)[:80]!r} with seed {item.seed}: {explain(error)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        stages = ", ".join(f"{count} in {stage}" for stage, count in sorted(self._fallbacks.items()))
        text = (
            f"{self.done} done, {self._skipped} done earlier, {self.failed} failed, {self._fallbacks.total()} fallbacks"
        )
        text += f" ({stages})." if stages else "."
        if left := self._wanted - self.done - self.failed:
            text += f" {left} not done: run the same command to go on."
        if self.mostly_undiagnosed:
            text += (
                f" Most of the {self._mllm_calls} diagnoses gave no prompt, so this is not GEARS: see results.jsonl."
            )
        say(text)

    def _count(self) -> str:
        return f"{self.done}/{self._wanted} videos"

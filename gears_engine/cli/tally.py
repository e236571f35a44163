"""A run's progress bar and summary."""

import math
import sys
import time
from collections import Counter

from tqdm import tqdm

from gears_engine.cli.shell import say
from gears_engine.core.errors import explain
from gears_engine.core.estimate import Estimate, in_words
from gears_engine.core.items import Item
from gears_engine.runs.folder import Plan
from gears_engine.runs.layout import FAILURES, RESULTS, Record
from gears_engine.runs.packing import item_record
from gears_engine.runs.runner import Observer
from gears_engine.runs.status import Status
from gears_engine.runs.summary import Summary
from gears_engine.search.planning import PlannedCost

_LAYOUT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed} elapsed, {remaining} left]"
_NAME_CHARACTERS_SHOWN = 80
_COSTS = ("nfe", "flops", "decodes", "mllm_calls", "mllm_input_tokens", "mllm_output_tokens", "device_seconds")


class Tally(Observer):
    def __init__(self, plan: Plan, cost: PlannedCost) -> None:
        self.done = 0
        self.failures: list[Record] = []
        self._cut_short = 0
        self._spent: Counter[str] = Counter()
        self._started_at = time.perf_counter()
        self._wanted = len(plan.to_make)
        self._statuses = plan.statuses
        self._cost = cost
        self._announced: set[str] = set()
        self._bar: tqdm | None = None

    @property
    def has_begun(self) -> bool:
        return self._bar is not None

    def announce(self) -> None:
        """Say what is made again, and why."""
        for status in (Status.FAILED, Status.DAMAGED, Status.UNGUIDED):
            count = self._statuses[status]
            if count:
                say(f"Making {_counted(count, 'item')} again: {status.value}.")

    def begin(self, environment: Record, estimate: Estimate, engines: int = 1) -> None:
        """Called for each of the `engines`, when it is ready."""
        attention = environment["kernels"]["attention"]
        where = f"Running on {environment['device']} in {environment['dtype']} with {attention} attention"
        if where not in self._announced:
            self._announced.add(where)
            say(where)
        if self._bar is not None:
            return

        if self._wanted > 1 and not estimate.is_open_ended:
            searches_per_engine = math.ceil(self._wanted / engines)
            seconds = searches_per_engine * estimate.seconds
            say(f"The {self._wanted:,} searches should take {in_words(seconds)}")
        # Where the passes cannot be planned, the bar counts items.
        ticks_per_item = 1 if self._cost.is_estimate else self._cost.nfe
        self._bar = tqdm(
            desc=self._videos_done(),
            total=ticks_per_item * self._wanted,
            bar_format=_LAYOUT,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # A log file keeps every redraw.
            maxinterval=60,
            smoothing=0,
        )

    def advance(self, passes: int) -> None:
        if self._bar is None or self._cost.is_estimate:
            return
        # The passes of a worker that died are made again, and would overfill the bar.
        room = self._bar.total - self._bar.n
        self._bar.update(min(passes, room))

    def committed(self, item: Item, record: Record) -> None:
        self.done += 1
        self._cut_short += bool(record.get("cut_short"))
        self._spent.update({name: record.get(name) or 0 for name in _COSTS})
        if self._bar is not None:
            self._bar.set_description_str(self._videos_done(), refresh=False)
            if self._cost.is_estimate:
                self._bar.update()

    def failed(self, item: Item, error: Exception) -> None:
        self.failures.append({**item_record(item), "reason": explain(error)})
        name = (item.id or item.prompt)[:_NAME_CHARACTERS_SHOWN]
        say(f"Failed: {name!r} with seed {item.seed}: {explain(error)}")

    def close(self, summary: Summary) -> None:
        if self._bar is not None:
            self._bar.close()
        counts = (
            f"{self.done} done, {self._statuses[Status.DONE]} done earlier, {len(self.failures)} failed, "
            f"{summary.fallbacks.total()} fallbacks"
        )
        stages = ", ".join(f"{count} in {stage}" for stage, count in sorted(summary.fallbacks.items()))
        sentences = [f"{counts} ({stages})." if stages else f"{counts}."]
        if self._cut_short:
            sentences.append(f"The time limit cut {_counted(self._cut_short, 'item')} short.")
        if self._left:
            sentences.append(f"{self._left} not done: run the same command to go on.")
        sentences += _remarks(summary)
        say(" ".join(sentences))

    def as_dict(self, summary: Summary) -> Record:
        """What `close` says, and what the items that this command made have cost."""
        return {
            "done": self.done,
            "done_earlier": self._statuses[Status.DONE],
            "failed": len(self.failures),
            "not_done": self._left,
            "cut_short": self._cut_short,
            "seconds": round(time.perf_counter() - self._started_at, 3),
            "cost": {name: round(self._spent[name], 3) for name in _COSTS},
            "failures": self.failures,
            "fallbacks": dict(summary.fallbacks),
            "mllm_mostly_failed": summary.mllm_mostly_failed,
        }

    @property
    def _left(self) -> int:
        return self._wanted - self.done - len(self.failures)

    def _videos_done(self) -> str:
        return f"{self.done}/{self._wanted} videos"


def _remarks(summary: Summary) -> list[str]:
    remarks = []
    if summary.mllm_mostly_failed:
        remarks.append(
            f"{summary.failed_calls} of the folder's {summary.mllm_calls} requests to the MLLM gave no prompt, "
            f"so for those items this is not GEARS: see {RESULTS}."
        )
    if summary.unguided:
        remarks.append(f"The same command asks the MLLM again for {_counted(summary.unguided, 'item')}.")
    if summary.unasked_results:
        remarks.append(f"The folder also keeps {_counted(summary.unasked_results, 'result')} no longer asked for.")
    if summary.unasked_failures:
        remarks.append(f"{FAILURES}/ also has {_counted(summary.unasked_failures, 'failure')} no longer asked for.")
    return remarks


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

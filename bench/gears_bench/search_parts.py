"""The parts of `gears-bench search` that run in this process, all on one set of weights."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from gears_bench import accuracy, baselines, output, timing
from gears_bench.workload import Job, Workload
from gears_engine import Engine, Tuning
from gears_engine.cli.shell import say
from gears_engine.core.settings import SPEEDS

_REFERENCES = ("stock", "tuned-16")
"""The baselines over which every row's speed-up is given."""


class SearchParts:
    """Adds to `figures` and saves them after each part, so that a later failure loses nothing."""

    def __init__(self, arguments: argparse.Namespace, figures: output.Figures) -> None:
        self._arguments = arguments
        self._figures = figures
        self._workload = Workload(arguments)

    def time_all(self, baseline_names: Sequence[str]) -> None:
        """Of the parts that the arguments ask for."""
        workload = self._workload
        parts = self._arguments.parts
        main_speed = self._arguments.speed

        with workload.engine() as engine:
            self._figures["setup"] = self._setup(engine)
            if main_speed in parts:
                self._record(main_speed, timing.time_engine(workload, engine, self._job(main_speed)))
            if "mllm" in parts:
                self._time_with_slow_mllm(engine)
            if "accuracy" in parts:
                self._figures["accuracy"] = accuracy.against_fp32(workload, engine)
        del engine

        for speed in SPEEDS:
            if speed in parts and speed != main_speed:
                self._time_new_engine(speed, workload.tuning, speed)
        if "same-attention" in parts:
            on_baselines_attention = replace(workload.tuning, attention=workload.library)
            self._time_new_engine("same-attention", on_baselines_attention, "exact")
        if "ablation" in parts:
            self._figures["ablation"] = timing.ablation(workload)
            output.save(self._figures, self._arguments)

        # Last, because torchao turns on inductor's autotuning for the whole process.
        for name in baseline_names:
            can_run = name == "stock" or workload.device.type == "cuda"
            if name in parts and can_run:
                self._time_baseline(name)

    def _setup(self, engine: Engine) -> output.Figures:
        workload = self._workload
        negative_tokens = engine.executor.count_tokens(engine.settings.negative_prompt or "")
        return {
            "model": self._arguments.model,
            "weights": "seeded random, at the published shapes" if workload.is_random else "trained",
            **engine.environment,
            **workload.settings.as_dict(),
            "negative_prompt": f"{negative_tokens} tokens",
        }

    def _time_with_slow_mllm(self, engine: Engine) -> None:
        speed = self._arguments.speed
        latency = self._arguments.mllm_latency
        self._workload.diagnoser.expected_seconds = latency
        for searches in self._arguments.mllm_searches:
            row = timing.time_engine(self._workload, engine, self._job(speed, searches))
            self._record(f"{speed}, {latency:g} s MLLM, {searches} prompts", row)
        if self._arguments.mllm_alone:
            # The wait depends on which drafts are repaired, so one prompt is only one draw.
            job = self._job(speed, self._arguments.mllm_alone)
            rows = [timing.time_engine(self._workload, engine, job._replace(items=[item])) for item in job.items]
            idle_seconds = [row["idle_seconds"] for row in rows]
            self._figures["idle_seconds_of_prompts_alone"] = idle_seconds
            self._figures["mean_idle_seconds_alone"] = fmean(idle_seconds)
        self._workload.diagnoser.expected_seconds = 0

    def _time_new_engine(self, label: str, tuning: Tuning, speed: str) -> None:
        self._workload.release_memory()
        with self._workload.engine(tuning, speed) as engine:
            self._record(label, timing.time_engine(self._workload, engine, self._job(speed)))

    def _time_baseline(self, name: str) -> None:
        self._workload.release_memory()
        job = self._job("turbo" if name.endswith("-skipping") else "exact")
        time_it = timing.time_by_parts if name in self._arguments.quick else timing.time_baseline
        with baselines.baseline(name.removesuffix("-skipping"), self._workload) as runner:
            self._record(name, time_it(self._workload, runner, job))

    def _job(self, speed: str, searches: int | None = None) -> Job:
        items = self._workload.items(searches or self._arguments.searches)
        return Job(items, self._workload.savings(speed))

    def _record(self, label: str, new_row: output.Figures) -> None:
        rows = self._figures.setdefault("search", {})
        rows[label] = new_row
        for reference in _REFERENCES:
            if reference in rows:
                reference_seconds = rows[reference]["seconds_per_search"]
                for row in rows.values():
                    row[f"speed_over_{reference}"] = reference_seconds / row["seconds_per_search"]
        output.save(self._figures, self._arguments)
        say(f"{label}: {new_row['seconds_per_search']:.2f} s per search, {new_row['ms_per_pass']:.2f} ms per pass")

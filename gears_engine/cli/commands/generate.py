"""Search for a video for each prompt. The same command again does only what is missing."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine.cli import options
from gears_engine.cli.shell import FAILED, explain, say
from gears_engine.errors import InputError
from gears_engine.models.catalog import ModelSpec, describe
from gears_engine.result import DEFAULT_SEED, Cost, Item, Result
from gears_engine.settings import Settings

if TYPE_CHECKING:
    from gears_engine.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT")
    parser.add_argument("--prompts", metavar="FILE", help="text, CSV, TSV, JSON or JSON Lines; a folder of those; or -")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder")
    parser.add_argument("--seed", type=int, default=DEFAULT_SEED, help=f"of a prompt's first video ({DEFAULT_SEED})")
    parser.add_argument("--videos-per-prompt", type=int, default=1, metavar="N", help="video i uses seed + i (1)")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its cost, and load nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run, print one JSON object")
    options.add_settings(parser)
    options.add_engine(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.search.planning import planned_cost

    if arguments.json and not arguments.dry_run:
        raise InputError("--json goes with --dry-run; a run's results are in its results.jsonl")
    if arguments.out is None and not arguments.dry_run:
        raise InputError("name a folder for the results with --out DIR")
    items = _items(arguments)
    spec = describe(arguments.model)
    settings = spec.settings(**options.settings_from(arguments))
    cost, engine_options = planned_cost(settings), options.engine_from(arguments)
    if arguments.dry_run:
        _print_plan(items, spec, settings, cost, arguments.json)
        return 0

    from gears_engine.report import write_report
    from gears_engine.run_folder import RunFolder

    with RunFolder(arguments.out, _identity(arguments, spec, settings)) as folder:
        missing = [item for item in items if item not in folder]
        tally = _Tally(skipped=len(items) - len(missing))
        try:
            if missing:
                _generate(missing, folder, engine_options, cost, tally)
        finally:
            if tally.started or not missing:
                say(tally.summary(len(items)))
                say(f"Report: {write_report(folder.path)}")
    return FAILED if tally.failed or tally.mostly_undiagnosed else 0


@dataclass
class _Tally:
    skipped: int
    started: bool = False
    done: int = 0
    failed: int = 0
    mllm_calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)

    @property
    def mostly_undiagnosed(self) -> bool:
        return 2 * self.fallbacks["diagnosis"] > self.mllm_calls

    def add(self, result: Result) -> None:
        self.done += 1
        self.mllm_calls += result.cost.mllm_calls
        self.fallbacks.update(fallback.stage for fallback in result.fallbacks)

    def fail(self, item: str | Item, error: Exception) -> None:
        assert isinstance(item, Item)
        self.failed += 1
        say(f"Failed: {(item.id or item.prompt)[:80]!r} with seed {item.seed}: {explain(error)}")

    def summary(self, total: int) -> str:
        left = total - self.skipped - self.done - self.failed
        stages = ", ".join(f"{count} in {stage}" for stage, count in sorted(self.fallbacks.items()))
        text = (
            f"{self.done} done, {self.skipped} done earlier, {self.failed} failed, {self.fallbacks.total()} fallbacks"
        )
        text += f" ({stages})." if stages else "."
        if left:
            text += f" {left} not done: run the same command to go on."
        if self.mostly_undiagnosed:
            text += f" Most of the {self.mllm_calls} diagnoses gave no prompt, so this is not GEARS: see results.jsonl."
        return text


def _generate(items: list[Item], folder: RunFolder, engine_options: dict[str, Any], cost: Cost, tally: _Tally) -> None:
    from tqdm import tqdm

    from gears_engine.engine import Engine

    say(f"Loading {engine_options['model']}")
    with Engine.from_pretrained(**engine_options) as engine:
        folder.begin(engine.environment)
        tally.started = True
        say("Running on {device} in {dtype} with {kernels[attention]} attention".format(**engine.environment))
        layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed} elapsed, {remaining} left]"
        pause = 0.2 if sys.stderr.isatty() else 30
        with tqdm(
            total=cost.nfe * len(items), bar_format=layout, mininterval=pause, maxinterval=60, smoothing=0
        ) as bar:
            engine.executor.on_passes = bar.update
            bar.set_description_str(f"0/{len(items)} videos", refresh=False)
            for result in engine.generate_many(items, ordered=False, on_error=tally.fail):
                folder.add(result)
                tally.add(result)
                bar.set_description_str(f"{tally.done}/{len(items)} videos", refresh=False)


def _items(arguments: argparse.Namespace) -> list[Item]:
    from gears_engine.prompts import items_from_texts, read_items, unique

    if not arguments.prompt and arguments.prompts is None:
        raise InputError("give a prompt, or a file of them with --prompts FILE")
    seeds = arguments.seed, arguments.videos_per_prompt
    given = items_from_texts(arguments.prompt, *seeds) if arguments.prompt else []
    given += read_items(arguments.prompts, *seeds) if arguments.prompts is not None else []
    items = unique(given)
    if len(items) < len(given):
        say(f"{len(given) - len(items)} items repeat an earlier one exactly, and are made once.")
    return items


def _identity(arguments: argparse.Namespace, spec: ModelSpec, settings: Settings) -> dict[str, Any]:
    """All that must stay the same for a folder's videos to belong together. A server's address may change."""

    def source(name: str | None) -> str | None:
        return str(Path(name).resolve()) if name and Path(name).exists() else name

    return {
        "model": spec.name if spec.is_named else spec.source,
        "speed": arguments.speed,
        **asdict(settings),
        "reward": source(arguments.reward),
        "reward_template": source(arguments.reward_template),
        "mllm_model": arguments.mllm_model,
        "mllm_server": arguments.mllm_url is not None,
    }


def _print_plan(items: list[Item], spec: ModelSpec, settings: Settings, cost: Cost, as_json: bool) -> None:
    pflops = cost.nfe * spec.pass_flops(settings.geometry) / 1e15
    each = {"nfe": cost.nfe, "pflops": float(f"{pflops:.4g}"), "decodes": cost.decodes, "mllm_calls": cost.mllm_calls}
    if as_json:
        listed = [{name: value for name, value in vars(item).items() if value is not None} for item in items]
        print(json.dumps({"model": spec.name, "settings": asdict(settings), **each, "items": listed}))
        return
    print(f"{'model':16} {spec.name}")
    for name, value in asdict(settings).items():
        print(f"{name:16} {'(the default)' if value is None else options.shown(name, value)}")
    for label, count in (("Each item", 1), (f"All {len(items):,}", len(items))):
        print(
            f"{label}: {count * cost.nfe:,} NFE, {count * pflops:,.4g} PFLOPs, {count * cost.decodes:,} decodes, "
            f"{count * cost.mllm_calls:,} MLLM calls"
        )

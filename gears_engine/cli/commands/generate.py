"""Search for a video for each prompt. The same command again does only what is missing."""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine.cli import options
from gears_engine.cli.shell import FAILED, say
from gears_engine.errors import InputError
from gears_engine.models.catalog import ModelSpec, describe
from gears_engine.result import DEFAULT_SEED, Cost, Item
from gears_engine.settings import Settings
from gears_engine.signals import uninterrupted

if TYPE_CHECKING:
    from gears_engine.cli.tally import Tally
    from gears_engine.run_folder import RunFolder, Shard

_QUICK_REPORT_BYTES = 10_000_000
"""Of results.jsonl: some 3,000 items, whose report takes under a second."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT")
    parser.add_argument("--prompts", metavar="FILE", help="text, CSV, TSV, JSON or JSON Lines; a folder of those; or -")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder")
    parser.add_argument("--seed", type=int, default=DEFAULT_SEED, help=f"of a prompt's first video ({DEFAULT_SEED})")
    parser.add_argument("--videos-per-prompt", type=int, default=1, metavar="N", help="video i uses seed + i (1)")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="make only part I of N, counted from 0")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its cost, and load nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run, print one JSON object")
    options.add_settings(parser)
    options.add_engine(parser)
    options.add_cluster(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.cli.tally import Tally
    from gears_engine.cluster import require_ray
    from gears_engine.run_folder import RunFolder
    from gears_engine.search.planning import planned_cost

    if arguments.json and not arguments.dry_run:
        raise InputError("--json goes with --dry-run; a run's results are in its results.jsonl")
    if arguments.out is None and not arguments.dry_run:
        raise InputError("name a folder for the results with --out DIR")
    shard, on_ray = _shard(arguments.shard), options.uses_ray(arguments)
    items = list(filter(shard.owns, _items(arguments)))
    spec = describe(arguments.model)
    settings = options.settings_for(spec, arguments)
    cost, engine_options = planned_cost(settings), options.engine_from(arguments)
    if arguments.dry_run:
        _print_plan(items, spec, settings, cost, arguments.json)
        return 0
    if on_ray:
        require_ray(arguments.ray_address)

    with RunFolder(arguments.out, _identity(arguments, spec, settings), shard, asdict(spec.defaults)) as folder:
        missing = folder.missing(items)
        tally = Tally(len(missing), len(items) - len(missing), cost.nfe)
        try:
            if missing:
                say(f"Loading {arguments.model}")
                if on_ray:
                    _generate_on_ray(missing, folder, engine_options, tally, arguments)
                else:
                    _generate(missing, folder, engine_options, tally)
        finally:
            if tally.started or not missing:
                tally.close()
                say(_report(folder.path))
    return FAILED if tally.failed or tally.mostly_undiagnosed else 0


def _generate(items: list[Item], folder: RunFolder, engine_options: dict[str, Any], tally: Tally) -> None:
    from gears_engine.engine import Engine

    def fail(item: str | Item, error: Exception) -> None:
        assert isinstance(item, Item)
        folder.forget(item, error)
        tally.fail(item, error)

    with Engine.from_pretrained(**engine_options) as engine:
        folder.begin(engine.environment)
        tally.begin(engine.environment)
        engine.executor.on_passes = tally.advance
        for result in engine.generate_many(items, ordered=False, on_error=fail, journals=folder.journal):
            with uninterrupted():
                tally.add(folder.add(result))


def _generate_on_ray(
    items: list[Item], folder: RunFolder, engine_options: dict[str, Any], tally: Tally, arguments: argparse.Namespace
) -> None:
    from gears_engine.cluster import Dispatcher, connected

    with connected(arguments.ray_address, arguments.gpus, arguments.device == "cpu") as workers:
        Dispatcher(items, folder, engine_options, tally).run(workers)


def _report(folder: Path) -> str:
    from gears_engine.report import write_report
    from gears_engine.run_folder import RESULTS

    if (folder / RESULTS).exists() and (folder / RESULTS).stat().st_size > _QUICK_REPORT_BYTES:
        return f"A run this large is not reported on its own; for that, run: gears report {folder}"
    try:
        return f"Report: {write_report(folder)}"
    except InputError as error:  # It must not hide why the run ended.
        return f"No report: {error}"


def _shard(text: str) -> Shard:
    from gears_engine.run_folder import Shard

    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard must be I/N with I from 0 to N - 1, such as 0/8, not {text!r}")
    return Shard(int(match[1]), int(match[2]))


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
        "lora": [_lora_identity(entry) for entry in arguments.lora] or None,
        **asdict(settings),
        "reward": source(arguments.reward),
        "reward_template": source(arguments.reward_template),
        "mllm_model": arguments.mllm_model,
        "mllm_server": arguments.mllm_url is not None,
    }


def _lora_identity(entry: str) -> dict[str, Any]:
    from gears_engine.models.lora import identity, parse_entry

    return identity(*parse_entry(entry))


def _print_plan(items: list[Item], spec: ModelSpec, settings: Settings, cost: Cost, as_json: bool) -> None:
    pflops = cost.nfe * spec.pass_flops(settings.geometry) / 1e15
    each = {"nfe": cost.nfe, "pflops": float(f"{pflops:.4g}"), "decodes": cost.decodes, "mllm_calls": cost.mllm_calls}
    if as_json:
        listed = [{name: value for name, value in vars(item).items() if value is not None} for item in items]
        print(json.dumps({"model": spec.name, "settings": asdict(settings), **each, "items": listed}))
        return
    print(f"{'model':17} {spec.name}")
    for name, value in asdict(settings).items():
        print(f"{name:17} {'(the default)' if value is None else options.shown(name, value)}")
    for label, count in (("Each item", 1), (f"All {len(items):,}", len(items))):
        print(
            f"{label}: {count * cost.nfe:,} NFE, {count * pflops:,.4g} PFLOPs, {count * cost.decodes:,} decodes, "
            f"{count * cost.mllm_calls:,} MLLM calls"
        )

"""Search for a video for each prompt. The same command again does only what is missing."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.cli import options, process
from gears_engine.cli.shell import FAILED, say
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item
from gears_engine.core.stages import stage

if TYPE_CHECKING:
    from gears_engine.cli.request import Request
    from gears_engine.cli.tally import Tally
    from gears_engine.runs.folder import RunFolder

_QUICK_REPORT_BYTES = 10_000_000
"""Of results.jsonl: some 3,000 items, whose report takes under a second."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="text, CSV, TSV, JSON, JSON Lines, a workbook or Parquet; a folder of those; or -",
    )
    options.add_image(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder")
    parser.add_argument("--seed", type=int, help="of a prompt's first video (one that follows from its text)")
    parser.add_argument("--videos-per-prompt", type=int, default=1, metavar="N", help="video i uses seed + i (1)")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="make only part I of N, counted from 0")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its cost, and load nothing")
    parser.add_argument(
        "--json", action="store_true", help="print the summary, or a dry run's plan, as one JSON object"
    )
    options.add_settings(parser)
    options.add_engine(parser)
    options.add_cluster(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.cli.dry_run import print_plan
    from gears_engine.cli.request import read_request
    from gears_engine.cli.tally import Tally
    from gears_engine.cluster import require_ray
    from gears_engine.runs.folder import RunFolder
    from gears_engine.search.planning import planned_cost

    if arguments.out is None and not arguments.dry_run:
        raise InputError("name a folder for the results with --out DIR")
    on_ray = options.uses_ray(arguments)
    with stage("reading the prompts and the flags"):
        request = read_request(arguments)
    if arguments.dry_run:
        print_plan(request)
        return 0
    if on_ray:
        require_ray(arguments.ray_address)

    cost = planned_cost(request.settings)
    with stage("identifying the models"):
        identity = request.identity()
    with RunFolder(arguments.out, identity, request.shard) as folder:
        plan = folder.plan(request.items)
        tally = Tally(plan, cost)
        try:
            if plan.to_make:
                tally.announce()
                say(f"Loading {arguments.model}")
                generate = _generate_on_ray if on_ray else _generate
                generate(plan.to_make, folder, request, tally)
        finally:
            summary = folder.summary()
            if tally.has_begun or not plan.to_make:
                tally.close(summary)
                with stage("the report"):
                    say(_report(folder.path))
            if arguments.json:
                print(json.dumps({"out": str(folder.path), **tally.as_dict(summary)}), flush=True)
    process.skip_teardown()
    return FAILED if tally.failures or summary.mllm_mostly_failed else 0


def _generate(items: list[Item], folder: RunFolder, request: Request, tally: Tally) -> None:
    from gears_engine.cli.opening import open_engine
    from gears_engine.core.video import load_encoder_in_background
    from gears_engine.runs.runner import Runner

    first_image = items[0].image
    with open_engine(request.engine_options, first_image) as engine:
        folder.require_admission(engine.environment)
        tally.begin(engine.environment, engine.estimate(image=first_image))
        engine.executor.listen(lambda event: tally.advance(event.passes))
        engine.ready.add_done_callback(lambda _: load_encoder_in_background())
        runner = Runner(engine, folder, tally)
        for item in items:
            runner.add(item)
        with stage("the searches and their videos"):
            runner.run()


def _generate_on_ray(items: list[Item], folder: RunFolder, request: Request, tally: Tally) -> None:
    from gears_engine.cluster import Dispatcher, connected

    arguments = request.arguments
    on_cpu = arguments.device == "cpu"
    with connected(arguments.ray_address, arguments.gpus, on_cpu) as workers:
        Dispatcher(items, folder, request.engine_options, tally).run(workers)


def _report(folder: Path) -> str:
    """Write the report if that is quick, and return what to tell the user."""
    from gears_engine.runs.layout import RESULTS
    from gears_engine.runs.report import write_report

    results = folder / RESULTS
    if results.exists() and results.stat().st_size > _QUICK_REPORT_BYTES:
        return f"A run this large is not reported on its own; for that, run: gears report {folder}"
    try:
        return f"Report: {write_report(folder)}"
    except InputError as error:  # It must not hide why the run ended.
        return f"No report: {error}"

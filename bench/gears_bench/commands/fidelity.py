"""Compare a speed tier with exact, on the same prompts and seeds."""

import argparse
import pickle
import tempfile
from typing import Any

from gears_bench import output, trials
from gears_engine.cli import options
from gears_engine.core.errors import InputError
from gears_engine.core.settings import SAVINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    parser.set_defaults(speed="fast")


def run(arguments: argparse.Namespace) -> None:
    if arguments.speed == "exact" and not any(getattr(arguments, name) for name in SAVINGS):
        raise InputError("--speed names the tier to compare with exact, unless a switch skips work")
    items = trials.items(arguments)

    from gears_bench.similarity import compare_searches
    from gears_engine import Engine
    from gears_engine.runs.compare.intervals import mean_by_prompt

    tier_options: dict[str, Any] = options.engine_from(arguments) | {"keep_candidates": True}
    exact_options: dict[str, Any] = tier_options | {"speed": "exact"} | dict.fromkeys(SAVINGS, None)
    # One engine at a time fits where two would not, so the first one's videos wait on disk.
    comparisons = []
    with tempfile.TemporaryFile() as spool:
        with Engine.from_pretrained(**exact_options) as engine:
            for result in engine.generate_many(items):
                pickle.dump(result, spool)
        spool.seek(0)
        with Engine.from_pretrained(**tier_options) as engine:
            for result in engine.generate_many(items):
                exact_result = pickle.load(spool)
                comparisons.append(compare_searches(result, exact_result))

    prompts = [item.prompt for item in items]
    rows = {}
    for measure in comparisons[0]:
        mean, interval = mean_by_prompt([comparison[measure] for comparison in comparisons], prompts)
        rows[measure] = {"mean": mean, "interval_95": interval}
    setup = {"model": arguments.model, "first_seed": arguments.seed, **engine.environment}
    output.show({"setup": setup, "searches": len(items), arguments.speed: rows}, arguments)

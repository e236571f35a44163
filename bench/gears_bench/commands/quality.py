"""Score against cost for each method, on the same prompts and seeds; or VBench's scores from its result files."""

import argparse
import math
from pathlib import Path

from gears_bench import output, quality_rows, trials
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError

_PASS_MS, _DECODE_MS, _SCORE_MS = 105.8, 221, 30
"""Measured at Wan-1.3B's size on an H100, in `exact`."""
_DECODE_COST = round((_DECODE_MS + _SCORE_MS) / _PASS_MS, 2)
_SCORING_SHARE = _SCORE_MS / (_DECODE_MS + _SCORE_MS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    parser.add_argument(
        "--row",
        nargs="+",
        action="append",
        metavar=("NAME", "SETTING=VALUE"),
        help="a row to run instead of the default ones; may be repeated. set=NAME=VALUE is a method's own setting",
    )
    parser.add_argument("--turbo", action="store_true", help="compare turbo and its switches instead of the methods")
    parser.add_argument(
        "--against",
        action="append",
        metavar="NAME",
        help="a row to pair all rows with; may be repeated (best-of-7, plain and expanded; or else the first row)",
    )
    parser.add_argument(
        "--decode-cost",
        type=float,
        default=_DECODE_COST,
        metavar="PASSES",
        help=f"what a decode and its scoring count as ({_DECODE_COST}, as for wan-1.3b on an H100)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write score against cost as an image")
    parser.add_argument(
        "--vbench", nargs="+", type=Path, metavar="RESULTS", help="run nothing; total VBench's result files or folders"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.vbench:
        _show_vbench(arguments)
    else:
        _compare(arguments)


def _show_vbench(arguments: argparse.Namespace) -> None:
    from gears_engine.vbench.scores import normalised, read_scores, summary

    if arguments.row or arguments.plot:
        raise InputError("--vbench reads finished results, so it does not go with --row or --plot")
    raw = read_scores(arguments.vbench)
    dimensions = {name: {"raw": score, "normalised": normalised(name, score)} for name, score in raw.items()}
    output.show({**summary(raw), "dimensions": dimensions}, arguments)


def _compare(arguments: argparse.Namespace) -> None:
    rows, references = quality_rows.chosen_rows(arguments)
    decode_cost = arguments.decode_cost
    if not 0 <= decode_cost < math.inf:
        raise InputError(f"--decode-cost must be a number of passes, 0 or more, not {decode_cost}")
    items = trials.items(arguments)
    # The references run first, so that the figures that are saved on the way have their gains.
    in_running_order = {name: rows[name] for name in [*references, *rows]}
    engines = quality_rows.engines_for(in_running_order, arguments)

    from gears_bench import comparison
    from gears_engine import Engine

    prices = comparison.Prices(decode=decode_cost, preview=decode_cost * _SCORING_SHARE)
    measured = comparison.Comparison(items, list(rows), references, prices)
    for engine_options, its_rows in engines:
        videos = len(its_rows) * len(items)
        with Engine.from_pretrained(**engine_options) as engine, comparison.held_out_pool(videos) as pool:
            setup = {
                "model": engine.spec.name,
                "first_seed": arguments.seed,
                "reward_weights": engine.settings.reward_weights,
                "rows": rows,
                **engine.environment,
            }
            for name, changes in its_rows.items():
                say(f"Running {name}")
                measured.run_row(name, engine, changes, quality_rows.settings_of(rows[name], arguments), pool)
                figures = {"setup": setup, **measured.figures()}
                output.save(figures, arguments)

    output.show(figures, arguments)
    if arguments.plot:
        from gears_bench.quality_plot import plot

        plot(figures["quality"], rows, decode_cost, arguments.plot)

"""Compare runs on the items that they share, and write a page with their videos side by side."""

import argparse
import json
from pathlib import Path

from gears_engine.cli.scoring.flags import add_reward_flags
from gears_engine.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="the first is the reference")
    parser.add_argument(
        "--out", type=Path, default=Path("comparison.html"), metavar="FILE", help="the page (comparison.html)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    add_reward_flags(parser, "scoring again", "With --reward, all winners are scored by it, whatever chose them.")


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.cli.comparison_table import print_comparison
    from gears_engine.runs.compare.figures import figures_of, require_same_reward
    from gears_engine.runs.compare.page import PAGE, write_page
    from gears_engine.runs.compare.pairing import read_runs

    if not arguments.reward and (arguments.reward_template or arguments.reward_weights):
        raise InputError("--reward-template and --reward-weights go with --reward")
    PAGE.refuse_foreign_file(arguments.out)
    runs = read_runs(arguments.folders)
    if arguments.reward:
        from gears_engine.cli.scoring.of_winners import rescored_runs

        runs, notes = rescored_runs(runs, arguments)
        figures = figures_of(runs, rescored=True)
        figures["notes"] += notes
    else:
        require_same_reward(runs)
        figures = figures_of(runs)

    # The figures come first, so that a folder which takes no page does not lose them.
    if arguments.json:
        print(json.dumps({**figures, "page": str(arguments.out)}))
    else:
        print_comparison(figures)
    write_page(arguments.out, runs, figures)
    if not arguments.json:
        print(f"Page: {arguments.out}")

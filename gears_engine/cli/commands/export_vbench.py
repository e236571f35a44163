"""Copy a run's videos into a folder that VBench's evaluator reads, and report what is missing."""

import argparse
from pathlib import Path

from gears_engine.cli.shell import FAILED, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out folder of a run")
    parser.add_argument("destination", type=Path, metavar="DEST", help="a folder for these videos alone")
    parser.add_argument(
        "--prompts", metavar="FILE", help="the run's prompts, to notice those that have no video at all"
    )
    parser.add_argument("--videos-per-prompt", type=int, default=5, metavar="N", help="fewer is incomplete (5)")


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.prompts import read_items
    from gears_engine.vbench.export import export

    expected = [item.prompt for item in read_items(arguments.prompts, 0)] if arguments.prompts is not None else []
    outcome = export(arguments.folder, arguments.destination, arguments.videos_per_prompt, expected)
    for label, messages in (("Warning", outcome.warnings), ("Incomplete", outcome.problems)):
        for message in messages:
            say(f"{label}: {message}")
    unchecked = "" if expected else " Prompts with no video at all are noticed only with --prompts."
    say(f"{outcome.videos} videos in {arguments.destination}, {len(outcome.problems)} problems.{unchecked}")
    return FAILED if outcome.problems else 0

"""Export a run's candidates as preference pairs, which datasets and pandas open as they are."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from gears_engine.cli.shell import FAILED, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run that was made with --keep-candidates")
    parser.add_argument("destination", type=Path, metavar="DEST", help="a new or empty folder")
    parser.add_argument("--score", default="total", metavar="NAME", help="the score that decides (total)")
    parser.add_argument(
        "--min-margin", type=float, default=0.0, metavar="X", help="leave out pairs that differ by less"
    )
    parser.add_argument("--same-prompt", action="store_true", help="pair only videos that were made under one prompt")
    parser.add_argument("--all-pairs", action="store_true", help="every pair of an item, not only its widest")
    parser.add_argument("--json", action="store_true", help="print the counts as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.runs.pairs.choosing import PairRule
    from gears_engine.runs.pairs.export import METADATA, export_pairs

    rule = PairRule(
        score=arguments.score,
        min_margin=arguments.min_margin,
        same_prompt=arguments.same_prompt,
        all_pairs=arguments.all_pairs,
    )
    exported = export_pairs(arguments.folder, arguments.destination, rule)
    metadata = arguments.destination / METADATA
    if arguments.json:
        print(json.dumps({**asdict(exported), "metadata": str(metadata)}))
    else:
        print(f"Pairs: {exported.pairs:,}, from {exported.items:,} of the items, in {metadata}")

    left_out = {
        "without two videos to compare": exported.without_rivals,
        "whose videos tie or fail the filters": exported.filtered_out,
        "with a missing or changed file": exported.damaged,
    }
    for reason, count in left_out.items():
        if count:
            say(f"Items left out {reason}: {count:,}")
    return FAILED if exported.damaged else 0

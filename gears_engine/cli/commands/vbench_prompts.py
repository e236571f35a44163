"""Print a seeded subset of VBench's prompts, for gears generate --prompts."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="VBench's prompts folder or VBench_full_info.json")
    parser.add_argument("--per-dimension", type=int, default=10, metavar="N", help="from each of its 11 lists (10)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the choice of prompts (0)")


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.vbench.suites import read_suites, subset

    for dimension, prompts in subset(read_suites(arguments.source), arguments.per_dimension, arguments.seed).items():
        for prompt in prompts:
            print(json.dumps({"prompt": prompt, "dimension": dimension}))

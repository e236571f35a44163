"""Time other sizes, prompts, backbones and methods through the API and the command line, beside tuned-16."""

import argparse
import copy
from collections import defaultdict
from typing import Any

from gears_bench import output
from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError
from gears_engine.core.settings import SPEEDS

_OTHER_MODELS = ("vace-1.3b", "cogvideox-2b", "wan-14b", "wan2.2-5b", "wan2.2-a14b")
_OTHER_METHODS = ("best-of-n", "dlbs", "evosearch", "imagery")
_SMALL = {"size": (256, 256), "frames": 17}
CASES: dict[str, dict[str, Any]] = {
    "17-frames": {"frames": 17},
    "81-frames": {"frames": 81},
    "portrait": {"size": (480, 832)},
    "720p": {"size": (1280, 720)},
    "256x256": {"size": (256, 256)},
    "400-tokens": {"words": 399},
    **{model: {"model": model} for model in _OTHER_MODELS},
    "5b-image": {"model": "wan2.2-5b", "has_image": True},
    "5b-odd-size": {"model": "wan2.2-5b", "size": (736, 544), "frames": 45},
    "5b-odd-size-image": {"model": "wan2.2-5b", "size": (736, 544), "frames": 45, "has_image": True},
    "i2v-a14b-odd-size": {"model": "wan2.2-i2v-a14b", "size": (720, 544), "frames": 21},
    "anyflow-odd-size": {"model": "anyflow-1.3b", "size": (624, 624), "frames": 21, "method": "gears"},
    "base": {**_SMALL, "method": "base", "steps": 50},
    "gears": {**_SMALL, "method": "gears", "steps": 10},
    **{method: {**_SMALL, "method": method, "steps": 5, "population": 4} for method in _OTHER_METHODS},
    "64-prompts": {**_SMALL, "method": "base", "steps": 2, "prompts": 64},
}
"""Settings, and perhaps a `model`, a number of `prompts`, their length in `words`, and `has_image`.

Without a method, a case times one sample of a few steps, and scales its parts up to the default search."""
STACKS = (*SPEEDS, "tuned-16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=f"of {', '.join(CASES)} (all)"
    )
    parser.add_argument("--stacks", nargs="+", choices=(*STACKS, "stock"), default=STACKS, help="(all but stock)")
    output.add_arguments(parser)
    options.add_settings(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.speed != "exact":
        raise InputError("name the tiers with --stacks")

    from gears_bench.cases import time_cases
    from gears_bench.workload import Workload
    from gears_engine.startup.environment import library_versions

    by_model: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for name in arguments.cases:
        case = dict(CASES[name])
        model = case.pop("model", arguments.model)
        by_model[model][name] = case

    figures: output.Figures = {"setup": {"versions": library_versions()}}
    for model, cases in by_model.items():
        model_arguments = copy.copy(arguments)
        model_arguments.model = model
        workload = Workload(model_arguments)
        for stack in arguments.stacks:
            workload.release_memory()
            for name, row in time_cases(workload, stack, cases):
                figures.setdefault(name, {})[stack] = row
                output.save(figures, arguments)
                say(f"{name}, {stack}: {row['ms_per_pass']:.1f} ms per pass, {row['seconds']:.2f} s")
        del workload  # Its weights must be gone before the next model's are made.
    output.show(figures, arguments)

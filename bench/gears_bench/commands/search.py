"""Time whole searches beside the diffusers baselines, in one run on one device."""

import argparse

from gears_bench import output, startup
from gears_engine.cli import options
from gears_engine.core.errors import InputError
from gears_engine.core.settings import SPEEDS

BASELINES = ("stock", "tuned-16", "tuned-8", "tuned-8-skipping")
PARTS = (*SPEEDS, "same-attention", "mllm", *BASELINES, "accuracy", "ablation", "startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, metavar="PART", help=f"of {', '.join(PARTS)} (all)"
    )
    parser.add_argument(
        "--quick",
        nargs="*",
        choices=BASELINES,
        default=(),
        metavar="BASELINE",
        help="time only the parts of these, and add them up",
    )
    parser.add_argument("--searches", type=int, default=1, metavar="N", help="prompts per timing (1)")
    parser.add_argument("--mllm-latency", type=float, default=3, metavar="SECONDS", help="in the mllm part (3)")
    parser.add_argument(
        "--mllm-searches", type=int, nargs="*", default=(1, 4), metavar="N", help="in the mllm part (1 4)"
    )
    parser.add_argument(
        "--mllm-alone", type=int, default=0, metavar="N", help="in the mllm part, also N prompts one at a time (0)"
    )
    output.add_arguments(parser)
    options.add_settings(parser)
    options.add_device(parser)
    parser.epilog = (
        "The baselines use the best attention library installed, and the part same-attention runs exact on it. "
        "tuned-8-skipping does only the work that turbo does. With empty caches, it and tuned-8 compile for minutes."
    )


def run(arguments: argparse.Namespace) -> None:
    if min([arguments.searches, *arguments.mllm_searches]) < 1:
        raise InputError("the number of searches must be at least 1")
    figures: output.Figures = {}
    try:
        # First, while this process holds none of the GPU's memory.
        if "startup" in arguments.parts:
            _time_start_ups(arguments, figures)
        if set(arguments.parts) != {"startup"}:
            from gears_bench.search_parts import SearchParts

            SearchParts(arguments, figures).time_all(BASELINES)
    finally:
        if figures:
            output.show(figures, arguments)


def _time_start_ups(arguments: argparse.Namespace, figures: output.Figures) -> None:
    from gears_engine.models.catalog import describe
    from gears_engine.startup.hardware import choose_device

    spec = describe(arguments.model)
    device = choose_device(arguments.device, spec, options.settings_for(spec, arguments))
    stacks = ["exact", "fast"]
    if device.type == "cuda":
        stacks.append("tuned-16")
    for stack in stacks:
        figures.setdefault("startup", {})[stack] = startup.cold_and_warm(stack, arguments)
        output.save(figures, arguments)

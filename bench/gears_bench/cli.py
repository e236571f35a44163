"""The `gears-bench` command."""

import argparse
from collections.abc import Sequence

from gears_bench.commands import fidelity, flops, kernels, quality, search, trace
from gears_engine.cli.shell import run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gears-bench", description="Measure the engine's speed and quality.")
    return run(
        parser,
        {
            "search": search,
            "kernels": kernels,
            "flops": flops,
            "trace": trace,
            "quality": quality,
            "fidelity": fidelity,
        },
        argv,
    )

"""The `gears-bench` command."""

import argparse
from collections.abc import Sequence

from gears_bench import commands
from gears_engine.cli.shell import run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gears-bench", description="Measure the engine's speed and quality.")
    return run(parser, commands, argv)

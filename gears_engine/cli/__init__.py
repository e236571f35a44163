"""The `gears` command."""

import argparse
from collections.abc import Sequence

from gears_engine.cli import commands
from gears_engine.cli.shell import run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gears", description="Text-to-video search with diagnosis and latent repair.")
    return run(parser, commands, argv)

"""Say what a run with these flags would use and what it lacks. Loads no weights and downloads nothing."""

import argparse

from gears_engine.cli import options
from gears_engine.cli.shell import FAILED
from gears_engine.weights.hub import NotDownloadedError, cache_only


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_image(parser)
    options.add_settings(parser)
    options.add_engine(parser)
    options.add_cluster(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.cli.examination import examine

    with cache_only():
        problems = examine(arguments)
    if not problems:
        print("A run would work, with nothing to download.")
        return 0
    if any(isinstance(problem, NotDownloadedError) for problem in problems):
        print("`gears download` with the same flags fetches missing files. So does a run, if it has a network.")
    return FAILED

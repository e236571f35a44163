"""Score video files against a prompt, or score a run again without changing it."""

import argparse
from pathlib import Path

from gears_engine.cli.scoring.flags import add_reward_flags
from gears_engine.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("videos", nargs="+", metavar="VIDEO_OR_RUN", help="video files, or one run's folder")
    parser.add_argument("--prompt", help="what the video files should show")
    parser.add_argument("--model", metavar="DIR", help="where a run's model is now, if it has moved")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    add_reward_flags(parser, "reward", "By default VideoAlign for files, and a run's own if that is built in.")


def run(arguments: argparse.Namespace) -> int:
    folders = [Path(name) for name in arguments.videos if Path(name).is_dir()]
    if not folders:
        from gears_engine.cli.scoring.of_files import score_files

        score_files(arguments)
        return 0
    if len(arguments.videos) > 1:
        raise InputError("name one run or some video files; gears compare --reward scores several runs")

    from gears_engine.cli.scoring.of_run import score_run

    return score_run(folders[0], arguments)

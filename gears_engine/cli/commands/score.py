"""Score existing videos against a prompt, with the reward that a search uses."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine import rewards
from gears_engine.cli.score_table import print_scores
from gears_engine.core.errors import GearsError, InputError
from gears_engine.core.types import Geometry, Reward

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("videos", nargs="+", metavar="VIDEO")
    parser.add_argument("--prompt", required=True, help="what the videos should show")
    parser.add_argument("--reward", action="append", metavar="SOURCE[:WEIGHT]", help=rewards.HELP)
    parser.add_argument("--reward-template", type=Path, metavar="FILE", help="VideoAlign's prompt template")
    parser.add_argument("--device", help="cuda, cuda:N or cpu (a GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.core.video import read_video
    from gears_engine.prompts import items_from_texts

    (item,) = items_from_texts([arguments.prompt], 0)
    source = rewards.resolve_reward(arguments.reward, template=arguments.reward_template)
    if arguments.reward_template and not source.reads_template:
        raise InputError(f"--reward-template is for VideoAlign, not for {source.name}")
    # Each file is decoded twice, so that a bad one is found before the model loads and only one is in memory.
    for path in arguments.videos:
        read_video(path)

    from gears_engine.host.devices import open_device
    from gears_engine.startup.hardware import default_dtype

    device = open_device(arguments.device)
    reward, scale = source.load_alone(device, default_dtype(device))
    rows = [_score(path, item.prompt, reward, device) for path in arguments.videos]

    if arguments.json:
        print(json.dumps({"prompt": item.prompt, "scale": scale, "videos": rows}))
    else:
        print_scores([(row, row["video"]) for row in rows], scale)


def _score(path: str, prompt: str, reward: Reward, device: torch.device) -> dict[str, Any]:
    import torch

    from gears_engine.core.scoring import to_scores
    from gears_engine.core.video import read_video
    from gears_engine.runtime.answers import answer_now

    frames, fps = read_video(path)
    video = torch.from_numpy(frames).to(device)
    scores = to_scores(answer_now(reward, video, prompt, fps), weights=(1, 1, 1))
    if scores is None:
        raise GearsError(f"the reward of {path} is not finite")

    row = {"video": path, **{name: value for name, value in asdict(scores).items() if value != {}}, "fps": fps}
    if hasattr(reward, "describe"):
        frame_count, height, width, _ = frames.shape
        row["seen"] = reward.describe(Geometry(width, height, frame_count), fps)
    return row

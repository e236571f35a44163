"""`gears score` for video files."""

import argparse
import json

from gears_engine.cli.scoring import flags
from gears_engine.cli.scoring.table import print_scores
from gears_engine.core.errors import GearsError, InputError
from gears_engine.core.types import Geometry
from gears_engine.core.video import read_video
from gears_engine.prompts import items_from_texts
from gears_engine.runs.kept import flat_scores


def score_files(arguments: argparse.Namespace) -> None:
    if arguments.model:
        raise InputError("--model is for a run's latents, not for video files")
    source = flags.reward_from(arguments)
    weights = flags.weights_from(arguments)
    # Each file is decoded twice, so that a bad one is found before the model loads and only one is in memory.
    for path in arguments.videos:
        read_video(path)
    if arguments.prompt is None:
        raise InputError("say what the videos should show, with --prompt")
    (item,) = items_from_texts([arguments.prompt], 0)

    from gears_engine.cli.scoring.judge import Judge
    from gears_engine.host.devices import open_device

    judge = Judge(source, open_device(arguments.device), weights)
    rows = []
    for path in arguments.videos:
        frames, fps = read_video(path)
        scores = judge.scores(frames, item.prompt, fps)
        if scores is None:
            raise GearsError(f"the reward of {path} is not finite")
        row = {"video": path, **scores, "fps": fps}
        if hasattr(judge.reward, "describe"):
            frame_count, height, width, _ = frames.shape
            row["seen"] = judge.reward.describe(Geometry(width, height, frame_count), fps)
        rows.append(row)

    if arguments.json:
        print(json.dumps({"prompt": item.prompt, "scale": judge.scale, "videos": rows}))
    else:
        print_scores([(flat_scores(row), row["video"]) for row in rows], judge.scale)

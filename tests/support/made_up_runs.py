"""Run folders of made-up results, for the commands that only read one."""

from dataclasses import replace

import numpy as np

from gears_engine.core.result import Cost, Result
from gears_engine.core.types import Candidate, Scores
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.identity import Identity, Source


def grey_clip(shade):
    return np.full((8, 32, 32, 3), shade, np.uint8)


def candidate(name, total, prompt="a cat", named=None, **fields):
    """Its video is as bright as ten times its total."""
    scores = Scores(total / 2, total / 4, total / 4, total, named or {})
    fields.setdefault("video", grey_clip(round(10 * total)))
    return Candidate(name, None, 0, prompt, scores, **fields)


def result(item, candidates, method="best-of-n", nfe=100):
    """The first of `candidates` wins."""
    winner = candidates[0]
    video = grey_clip(round(10 * winner.scores.total))
    found = Result(item.seeded(), method, video, 8, winner.id, winner.scores, candidates, [], Cost(nfe), 1.5)
    return replace(found, flops=1e9 * nfe, device_seconds=0.5)


def write_run(folder, results, reward=None, environment=None, sources=None, **settings):
    settings = {"model": "mini", "size": [32, 32], "frames": 5, **settings}
    sources = {"reward": reward or Source("mini"), **(sources or {})}
    with RunFolder(folder, Identity(settings, sources)) as writer:
        writer.begin(environment or {})
        for each in results:
            writer.keep_image(each.item)
        return [writer.add(each) for each in results]


def snapshot(folder):
    """All that a command which only reads must leave as it is."""
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}

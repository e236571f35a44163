"""Scores the winners of several runs with one reward, so that the runs can be compared."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from gears_engine.cli.scoring import flags
from gears_engine.cli.scoring.judge import Judge
from gears_engine.cli.scoring.kept_latents import LatentReader
from gears_engine.cli.scoring.rescoring import FROM_MP4S, Rescorer, has_latents
from gears_engine.core.errors import GearsError
from gears_engine.host.devices import open_device
from gears_engine.runs.compare.pairing import Run


def rescored_runs(runs: Sequence[Run], arguments: argparse.Namespace) -> tuple[list[Run], list[str]]:
    """The runs with new scores in their records, and what a reader must know about those."""
    source = flags.reward_from(arguments)
    weights = flags.weights_from(arguments)
    judge = Judge(source, open_device(arguments.device), weights)
    from_latents = all(has_latents(run.records) for run in runs)
    notes = [f"The winners were scored again, by {source.name}."]
    if not from_latents:
        notes.append(FROM_MP4S)
    return [_rescored(run, judge, from_latents) for run in runs], notes


def _rescored(run: Run, judge: Judge, from_latents: bool) -> Run:
    latents = LatentReader(run.manifest, judge.device) if from_latents else None
    rescorer = Rescorer(run.folder, judge, latents)
    records = []
    for record in tqdm(run.records, desc=run.name, unit="item", disable=None, leave=False):
        scores = rescorer.scores_by_candidate(record).get(record["winner"])
        if scores is None:
            raise GearsError(f"the reward of {run.folder / record['video']} is not finite")
        records.append({**record, "scores": scores})
    return replace(run, records=records)

"""`gears score` for a run."""

import argparse
import json
from pathlib import Path

from tqdm import tqdm

from gears_engine import rewards
from gears_engine.cli.scoring import flags
from gears_engine.cli.scoring.table import print_scores
from gears_engine.cli.shell import FAILED, say
from gears_engine.core.errors import InputError
from gears_engine.runs.compare.intervals import mean_by_prompt
from gears_engine.runs.kept import DamagedFileError, flat_scores
from gears_engine.runs.layout import Record
from gears_engine.runs.manifest import identity_of, read_manifest
from gears_engine.runs.results import read_results


def score_run(folder: Path, arguments: argparse.Namespace) -> int:
    if arguments.prompt is not None:
        raise InputError("a run's videos are scored against their own prompts, so --prompt does not go with it")
    manifest = read_manifest(folder)
    source = flags.reward_from(arguments, default=None if arguments.reward else _own_reward(manifest))
    weights = flags.weights_from(arguments, default=manifest["settings"].get("reward_weights"))
    item_count = sum(1 for _ in read_results(folder))
    if not item_count:
        raise InputError(f"{folder} has no finished item")

    from gears_engine.cli.scoring.judge import Judge
    from gears_engine.cli.scoring.kept_latents import LatentReader
    from gears_engine.cli.scoring.rescoring import FROM_MP4S, Rescorer, has_latents
    from gears_engine.host.devices import open_device

    source.known_identity()  # A fault in a user's own reward shows here, before the decoder loads.
    device = open_device(arguments.device)
    latents = LatentReader(manifest, device, arguments.model) if has_latents(read_results(folder)) else None
    judge = Judge(source, device, weights)
    rescorer = Rescorer(folder, judge, latents)

    items = []
    skipped = 0
    for record in tqdm(read_results(folder), total=item_count, unit="item", disable=None, leave=False):
        try:
            items.append(_item(record, rescorer.scores_by_candidate(record)))
        except DamagedFileError as error:
            skipped += 1
            say(f"Leaving out an item: {error}")

    summary = {
        "run": str(folder),
        "reward": source.name,
        "scale": judge.scale,
        "decoded_from": "latents" if latents else "mp4",
        "means": _means(items),
        "best_changed": sum(item["best"] != item["recorded_best"] for item in items),
        "skipped": skipped,
        "items": items,
    }
    if arguments.json:
        print(json.dumps(summary))
    else:
        _print(summary)
    if not latents:
        say(FROM_MP4S)
    return FAILED if skipped else 0


def _own_reward(manifest: Record) -> str:
    """Only a built-in one is loaded, since a folder may come from someone else."""
    name = identity_of(manifest).source("reward").name
    built_in = rewards.built_in_recorded_as(name)
    if built_in is None:
        raise InputError(f"name a reward with --reward; the run's own, {name}, is never loaded on the folder's word")
    return built_in


def _item(record: Record, rescored: dict[str, Record | None]) -> Record:
    recorded = {candidate["id"]: candidate["scores"] for candidate in record["candidates"]}
    candidates = [
        {"id": name, "scores": scores, "recorded_scores": recorded[name]} for name, scores in rescored.items()
    ]

    def best_by(kind: str) -> str | None:
        scored = [candidate for candidate in candidates if candidate[kind]]
        return max(scored, key=lambda candidate: candidate[kind]["total"])["id"] if scored else None

    return {
        **{name: record[name] for name in ("prompt", "seed", "id", "video", "winner")},
        "scores": rescored.get(record["winner"]),
        "recorded_scores": record["scores"],
        "best": best_by("scores"),
        "recorded_best": best_by("recorded_scores"),
        "candidates": candidates,
    }


def _means(items: list[Record]) -> Record:
    """Of the winners' scores."""
    scored = [item for item in items if item["scores"]]
    prompts = [item["prompt"] for item in scored]
    all_scores = [flat_scores(item["scores"]) for item in scored]
    names = dict.fromkeys(name for scores in all_scores for name in scores)
    return {name: mean_by_prompt([scores.get(name) for scores in all_scores], prompts).as_dict() for name in names}


def _print(summary: Record) -> None:
    items = summary["items"]
    rows = [(flat_scores(item["scores"]) if item["scores"] else {}, item["video"]) for item in items]
    means = {name: figures["mean"] for name, figures in summary["means"].items()}
    print_scores([*rows, (means, "(the mean over prompts)")], summary["scale"])
    with_rivals = sum(len(item["candidates"]) > 1 for item in items)
    if with_rivals:
        print(f"Another candidate now scores highest in {summary['best_changed']:,} of {with_rivals:,} items.")
    if summary["decoded_from"] == "latents":
        print("The videos were decoded from the kept latents.")

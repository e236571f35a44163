"""Reads runs, and lines up the items that they all have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED
from gears_engine.runs.layout import Record, image_digest
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.results import read_results

_ITEM_FIELDS = ("prompt", "seed", "id", "negative_prompt", "image", "settings", "method")
_OUTCOME_FIELDS = ("winner", "scores", "video", "latent", "cut_short")
_COST_FIELDS = ("nfe", "decodes", "mllm_calls", "flops", "seconds", "device_seconds")


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    manifest: Record
    records: list[Record]
    """Each has its winner as its only candidate, which keeps large runs small."""
    unpaired: int = 0
    """Its items that some other run lacks."""


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Their `records` are of the same items, in the same order."""
    if len(folders) < 2:
        raise InputError("name at least two runs to compare")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a run is named twice")
    runs = []
    for name, folder in zip(_names(folders), folders, strict=True):
        manifest = read_manifest(folder)
        records = [_slim(record, manifest["settings"]) for record in read_results(folder)]
        if not records:
            raise InputError(f"{folder} has no finished item")
        runs.append(Run(name, folder, manifest, records))
    return _lined_up(runs)


def _names(folders: Sequence[Path]) -> list[str]:
    short = [folder.resolve().name for folder in folders]
    return short if len(set(short)) == len(short) else [str(folder) for folder in folders]


def _slim(record: Record, settings: Record) -> Record:
    slim = {name: record.get(name) for name in (*_ITEM_FIELDS, *_OUTCOME_FIELDS, *_COST_FIELDS)}
    winners = [each for each in record["candidates"] if each["id"] == record["winner"]]
    checksums = record.get("sha256", {})
    winners_files = {record["video"], record["latent"], *(each.get("video") for each in winners)}
    slim["candidates"] = winners
    slim["sha256"] = {path: checksums[path] for path in winners_files if path in checksums}
    slim["fallbacks"] = len(record["fallbacks"])
    if slim["flops"] is None:
        slim["flops"] = _flops_of_earlier_release(record, settings)
    return slim


def _flops_of_earlier_release(record: Record, settings: Record) -> int | None:
    """Its records have none, but its passes were all of one size."""
    spec = NAMED.get(settings.get("model", ""))
    if spec is None:
        return None
    width, height = settings["size"]
    return record["nfe"] * spec.pass_flops(Geometry(width, height, settings["frames"]))


def _lined_up(runs: list[Run]) -> list[Run]:
    repeated: set[Hashable] = set()
    for run in runs:
        counts = Counter(_task(record) for record in run.records)
        repeated |= {task for task, count in counts.items() if count > 1}

    def key(record: Record) -> Hashable:
        """Only items that their prompt, seed and image do not tell apart must agree in the rest too."""
        task = _task(record)
        return (task, record["id"], record["negative_prompt"]) if task in repeated else task

    by_key = [{key(record): record for record in run.records} for run in runs]
    shared = [each for each in by_key[0] if all(each in records for records in by_key)]
    if not shared:
        raise InputError(_why_none_is_shared(runs))
    return [
        replace(run, records=[records[each] for each in shared], unpaired=len(run.records) - len(shared))
        for run, records in zip(runs, by_key, strict=True)
    ]


def _task(record: Record) -> Hashable:
    return record["prompt"], record["seed"], image_digest(record)


def _why_none_is_shared(runs: list[Run]) -> str:
    prompts = [{record["prompt"] for record in run.records} for run in runs]
    if set.intersection(*prompts):
        return "the runs share prompts, but none with the same seed and image; make them with the same --seed"
    return "the runs have no prompt in common"

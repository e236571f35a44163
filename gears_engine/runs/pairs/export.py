"""Writes the folder of pairs, one item at a time."""

import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from gears_engine.core.errors import GearsError, InputError
from gears_engine.core.pictures import Picture
from gears_engine.runs.kept import DamagedFileError, finished_candidates, flat_scores, intact_file
from gears_engine.runs.layout import Record
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.pairs.choosing import Pair, PairRule
from gears_engine.runs.pairs.table import Table
from gears_engine.runs.results import read_results

log = logging.getLogger(__name__)

METADATA = "metadata.jsonl"
_SUBFOLDERS = ("videos", "latents", "images")
_SIDES = ("chosen", "rejected")
_DAMAGED_ITEMS_NAMED = 10


@dataclass
class Exported:
    pairs: int = 0
    items: int = 0
    """Those that gave a pair."""
    without_rivals: int = 0
    """Items with fewer than two videos that can be compared."""
    filtered_out: int = 0
    damaged: int = 0

    def note_damage(self, error: DamagedFileError) -> None:
        self.damaged += 1
        if self.damaged <= _DAMAGED_ITEMS_NAMED:
            log.warning("Leaving out an item: %s", error)


def export_pairs(run: Path, destination: Path, rule: PairRule) -> Exported:
    """The run is not changed. `destination` must be new or empty, and after a failure is left so."""
    read_manifest(run)
    was_there = _require_empty(destination)
    try:
        destination.mkdir(parents=True, exist_ok=True)
        return _export(run, destination, rule)
    except BaseException as error:
        for subfolder in _SUBFOLDERS:
            shutil.rmtree(destination / subfolder, ignore_errors=True)
        if not was_there and destination.is_dir() and not any(destination.iterdir()):
            destination.rmdir()
        if isinstance(error, OSError):
            raise GearsError(f"cannot write to {destination}: {error.strerror or error}") from error
        raise


def _require_empty(destination: Path) -> bool:
    """Returns whether it exists."""
    if not destination.exists():
        return False
    if not destination.is_dir() or any(destination.iterdir()):
        raise InputError(f"{destination} is not an empty folder, and is left as it is; name a new one")
    return True


def _export(run: Path, destination: Path, rule: PairRule) -> Exported:
    exported = Exported()
    score_names: dict[str, None] = {}
    with tempfile.TemporaryFile(dir=destination) as spool:
        table = Table(spool, reserved=set(_SIDES))
        for record in read_results(run):
            score_names |= dict.fromkeys(flat_scores(record["scores"]))
            rivals = [each for each in finished_candidates(record) if each.get("video")]
            pairs = rule.pairs(rivals)
            if len(rivals) < 2:
                exported.without_rivals += 1
                continue
            if not pairs:
                exported.filtered_out += 1
                continue

            try:
                new_paths = _copy_files(run, record, pairs, destination, number=exported.items)
            except DamagedFileError as error:
                exported.note_damage(error)
                continue
            for pair in pairs:
                table.add(_fields(record, pair, rule, new_paths), record["columns"])
            exported.items += 1
            exported.pairs += len(pairs)

        if not table.rows:
            raise InputError(_why_none(run, rule, exported, list(score_names)))
        table.write(destination / METADATA)
    return exported


def _copy_files(run: Path, record: Record, pairs: list[Pair], destination: Path, *, number: int) -> dict[str, str]:
    """Returns their new paths. If one of the item's files is damaged, none is copied."""
    new_paths = _new_paths(record, pairs, number)
    sources = {path: intact_file(run, record, path) for path in new_paths}
    if record["image"]:
        _write_image(run, record, destination)
    for path, source in sources.items():
        target = destination / new_paths[path]
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    return new_paths


def _new_paths(record: Record, pairs: list[Pair], number: int) -> dict[str, str]:
    """Where each of the item's files goes, by its path in the run.

    The names are numbers, because `datasets` takes a word such as "train" in a file's name for a split.
    """
    positions = {candidate["id"]: position for position, candidate in enumerate(record["candidates"])}
    paths = {}
    for pair in pairs:
        for candidate in (pair.chosen, pair.rejected):
            stem = f"{number:06d}-{positions[candidate['id']]}"
            paths[candidate["video"]] = f"videos/{stem}.mp4"
            if candidate["latent"]:
                paths[candidate["latent"]] = f"latents/{stem}.safetensors"
    return paths


def _image_path(record: Record) -> str:
    return f"images/{Path(record['image']['file']).stem}.png"


def _write_image(run: Path, record: Record, destination: Path) -> None:
    """Only its upright pixels: a photo's own file may say where it was taken, and a data set is passed on."""
    target = destination / _image_path(record)
    if target.exists():  # Items may share an image.
        return
    source = intact_file(run, record, record["image"]["file"])
    try:
        picture = Picture.of(source)
    except InputError as error:
        raise DamagedFileError(str(error)) from error
    if picture.digest != record["image"]["digest"]:
        raise DamagedFileError(f"{source} has changed since the run wrote it")
    target.parent.mkdir(exist_ok=True)
    Image.fromarray(picture.pixels()).save(target)


def _fields(record: Record, pair: Pair, rule: PairRule, new_paths: dict[str, str]) -> Record:
    fields = {name: record[name] for name in ("prompt", "seed", "id", "negative_prompt")}
    fields["margin"] = float(pair.margin)
    for side, candidate in zip(_SIDES, (pair.chosen, pair.rejected), strict=True):
        fields[f"{side}_file_name"] = new_paths[candidate["video"]]
        fields[f"{side}_candidate"] = candidate["id"]
        fields[f"{side}_prompt"] = candidate["prompt"]
        fields[f"{side}_score"] = rule.score_of(candidate)
        for name, score in flat_scores(candidate["scores"]).items():
            fields[f"{side}_score_{name}"] = score
        if candidate["latent"]:
            fields[f"{side}_latent"] = new_paths[candidate["latent"]]
    if record["image"]:
        fields["image_path"] = _image_path(record)
    return fields


def _why_none(run: Path, rule: PairRule, exported: Exported, score_names: list[str]) -> str:
    if not score_names:
        return f"{run} has no finished item"
    if rule.score not in score_names:
        return f"{run} has no score {rule.score!r}; it has {', '.join(score_names)}"
    if exported.damaged:
        return f"every item of {run} that has a pair has a missing or changed file"
    if exported.filtered_out:
        return f"no item of {run} has two videos that differ in score and pass the filters"
    return f"no item of {run} has two videos to compare; make the run with --keep-candidates and several candidates"

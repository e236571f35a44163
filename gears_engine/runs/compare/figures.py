"""The figures of a comparison, as JSON values."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gears_engine.core.errors import InputError
from gears_engine.core.scoring import ROLES, TOTAL
from gears_engine.runs.compare.intervals import mean_by_prompt, paired_by_prompt
from gears_engine.runs.compare.pairing import Run
from gears_engine.runs.compare.same_reward import is_same_score, reward_change
from gears_engine.runs.kept import flat_scores
from gears_engine.runs.layout import Record
from gears_engine.runs.manifest import identity_of

_COSTS = ("nfe", "flops", "decodes", "mllm_calls", "seconds", "device_seconds")
_SHAPE_SETTINGS = ("size", "frames", "fps")


def require_same_reward(runs: Sequence[Run]) -> None:
    reference, *others = runs
    for run in others:
        change = reward_change(run.manifest, reference.manifest) or _own_weights_change(run, reference)
        if change:
            raise InputError(
                f"{reference.name} and {run.name} were scored by different rewards ({change}), "
                "so their scores cannot be compared; add --reward to score them all again with one"
            )


def _own_weights_change(run: Run, reference: Run) -> str | None:
    """A server's job may have weights of its own."""
    for ours, theirs in zip(run.records, reference.records, strict=True):
        if ours["settings"].get("reward_weights") != theirs["settings"].get("reward_weights"):
            return f"the items with the prompt {ours['prompt']!r:.60} have different reward_weights"
    return None


def figures_of(runs: Sequence[Run], *, rescored: bool = False) -> Record:
    """The first run is the reference. With `rescored`, the records' scores are not those of the runs' own rewards."""
    reference = runs[0]
    prompts = [record["prompt"] for record in reference.records]
    names = _score_names(runs, rescored)
    values = [{name: _values(run, name) for name in names} for run in runs]
    differing = _differing_settings(runs)

    entries = []
    for run, its_values in zip(runs, values, strict=True):
        scores = {name: mean_by_prompt(its_values[name], prompts).as_dict() for name in names}
        differences = None
        if run is not reference:
            differences = {name: _difference(its_values[name], values[0][name], prompts) for name in names}
        entries.append(
            {
                "name": run.name,
                "folder": str(run.folder),
                "settings": {name: run.manifest["settings"].get(name) for name in differing},
                "unpaired_items": run.unpaired,
                "cost": {name: _mean_cost(run, name) for name in _COSTS},
                "scores": scores,
                "differences": differences,
            }
        )
    return {
        "items": len(prompts),
        "prompts": len(set(prompts)),
        "reference": reference.name,
        "runs": entries,
        "notes": _notes(runs, differing, prompt_count=len(set(prompts))),
    }


def _score_names(runs: Sequence[Run], rescored: bool) -> list[str]:
    """The total, its parts unless the reward is one number, and the named scores that every run has."""
    all_scores = [record["scores"] for run in runs for record in run.records]
    has_parts = any(scores[role] != scores[TOTAL] for scores in all_scores for role in ROLES)
    named = [
        dict.fromkeys(name for record in run.records for name in record["scores"].get("named", {})) for run in runs
    ]
    shared = [name for name in named[0] if all(name in its_names for its_names in named)]
    if not rescored:
        shared = [name for name in shared if all(is_same_score(name, run.manifest, runs[0].manifest) for run in runs)]
    return [TOTAL, *(ROLES if has_parts else ()), *shared]


def _values(run: Run, name: str) -> list[float | None]:
    return [flat_scores(record["scores"]).get(name) for record in run.records]


def _difference(values: list[float | None], reference: list[float | None], prompts: list[str]) -> Record:
    paired = paired_by_prompt(values, reference, prompts)
    counts = {"wins": paired.wins, "ties": paired.ties, "losses": paired.losses}
    return paired.difference.as_dict("difference") | counts


def _mean_cost(run: Run, name: str) -> float | None:
    costs = [record[name] for record in run.records]
    return None if None in costs else statistics.fmean(costs)


def _differing_settings(runs: Sequence[Run]) -> list[str]:
    """A setting that only some of the methods read is no difference of its own."""
    first, *others = (run.manifest["settings"] for run in runs)
    all_settings: list[dict[str, Any]] = [first, *others]
    same_method = all(settings.get("method") == first.get("method") for settings in others)
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    differing = []
    for name in names:
        values = [settings.get(name) for settings in all_settings if same_method or name in settings]
        if any(value != values[0] for value in values):
            differing.append(name)
    return differing


def _notes(runs: Sequence[Run], differing: Sequence[str], prompt_count: int) -> list[str]:
    notes = []
    if prompt_count < 2:
        notes.append("There are no intervals, because they need at least two prompts.")
    for run in runs:
        cut_short = sum(bool(record["cut_short"]) for record in run.records)
        if run.unpaired:
            notes.append(f"{run.unpaired:,} of the items of {run.name} are left out, because another run lacks them.")
        if cut_short:
            notes.append(f"A time limit cut short {cut_short:,} of the searches of {run.name}.")
    shapes = [name for name in _SHAPE_SETTINGS if name in differing]
    if shapes:
        notes.append(f"The videos differ in {' and '.join(shapes)}, which can move a reward's scores by itself.")
    for part, contents in (("model", "weights"), ("method", "code")):
        for name in _names_with_several_contents(runs, part):
            notes.append(f"The runs differ in the {contents} of {name}.")
    devices = {environment.get("device") for run in runs for environment in run.manifest["environments"]}
    if len(devices) > 1:
        notes.append("The runs were made on different devices, so their seconds say little about the methods.")
    return notes


def _names_with_several_contents(runs: Sequence[Run], part: str) -> list[str]:
    """The settings show no difference where a file was edited between two runs."""
    fingerprints = defaultdict(set)
    for run in runs:
        source = identity_of(run.manifest).source(part)
        if source.name and source.fingerprint:
            fingerprints[source.name].add(source.fingerprint)
    return [name for name, its_fingerprints in fingerprints.items() if len(its_fingerprints) > 1]

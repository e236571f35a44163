"""A record, cut down to what `item.js` shows of it."""

from typing import Any

from gears_engine.core.scoring import STEERING
from gears_engine.runs.layout import Record

_SHOWN_AS_THEY_ARE = (
    "prompt",
    "id",
    "negative_prompt",
    "expanded_prompt",
    "method",
    "video",
    "winner",
    "nfe",
    "seconds",
    "cut_short",
    "environment",
)
_DIGITS = 6


def item_view(record: Record) -> Record:
    """A search that is still running needs only a `prompt`, a `seed`, a `method` and its `candidates` so far."""
    view = {name: record[name] for name in _SHOWN_AS_THEY_ARE if name in record}
    view["seed"] = str(record["seed"])  # JavaScript rounds integers above 2**53.
    view["fallbacks"] = record.get("fallbacks", [])
    view["candidates"] = [_candidate(candidate, record["prompt"]) for candidate in record["candidates"]]
    return view | scores_view(record.get("scores")) | image_view(record)


def scores_view(scores: Record | None) -> Record:
    if not scores:
        return {"scores": None}
    view: Record = {"scores": [_rounded(scores[name]) for name in STEERING]}
    if scores.get("named"):
        view["named"] = {name: _rounded(score) for name, score in scores["named"].items()}
    return view


def image_view(record: Record) -> Record:
    image = record.get("image")
    return {"image": {"preview": image["preview"], "name": image["name"]}} if image else {}


def _candidate(candidate: Record, item_prompt: str) -> list[Any]:
    """A list and not an object, which keeps a large run's page small. `item.js` reads it by position."""
    more = scores_view(candidate["scores"])
    scores = more.pop("scores")
    if candidate.get("is_preview"):
        more["isPreview"] = True
    if candidate.get("preview_scores"):
        more["previewTotal"] = _rounded(candidate["preview_scores"]["total"])
    return [
        candidate["id"],
        candidate["parent"],
        candidate["round"],
        candidate["route"],
        scores,
        None if candidate["prompt"] == item_prompt else candidate["prompt"],
        candidate.get("video"),
        candidate.get("level"),
        more,
    ]


def _rounded(score: float | None) -> float | None:
    return None if score is None else float(f"{score:.{_DIGITS}g}")

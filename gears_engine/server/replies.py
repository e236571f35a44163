"""A job as clients see it. `schemas.py` describes the same fields."""

import math

from gears_engine.models.spec import ModelSpec
from gears_engine.runs.layout import Record
from gears_engine.server.job import Search

_RESULT_FIELDS = ("winner", "scores", "expanded_prompt", "cut_short", "fallbacks", "nfe", "device_seconds")


def video_object(record: Record, search: Search | None, spec: ModelSpec, expire_after: float | None) -> Record:
    """`search` is None for a job that has ended."""
    item = record["item"]
    plan = record["plan"]
    result = record["result"] or {}
    ended_at = record["ended_at"]
    width, height = plan["size"]
    expires_at = None if ended_at is None or expire_after is None else math.ceil(ended_at + expire_after)
    return {
        "id": record["id"],
        "object": "video",
        "model": spec.name,
        "status": _status(record, search),
        "progress": _progress(record, search),
        "created_at": int(record["created_at"]),
        "completed_at": None if ended_at is None else int(ended_at),
        "expires_at": expires_at,
        "prompt": item["prompt"],
        "seconds": f"{(plan['frames'] - 1) / spec.fps:g}",
        "size": f"{width}x{height}",
        "remixed_from_video_id": None,
        "error": record["error"],
        "seed": item["seed"],
        "negative_prompt": item["negative_prompt"],
        "method": plan["method"],
        "frames": plan["frames"],
        "fps": spec.fps,
        "settings": record["settings"],
        **{name: result.get(name) for name in _RESULT_FIELDS},
        "candidates": candidates_of(record, search),
    }


def candidates_of(record: Record, search: Search | None) -> list[Record]:
    """Each has `has_video` in place of its paths in the folder."""
    if record["result"] is None:
        so_far = search.candidate_records() if search else []
        return [{**each, "has_video": record["plan"]["keeps_candidates"]} for each in so_far]

    candidates = []
    for stored in record["result"]["candidates"]:
        shown = {name: value for name, value in stored.items() if name not in ("video", "latent")}
        candidates.append({**shown, "has_video": stored["video"] is not None})
    return candidates


def _status(record: Record, search: Search | None) -> str:
    if record["ended_at"] is not None:
        return "completed" if record["result"] else "failed"
    return "in_progress" if search and search.has_begun else "queued"


def _progress(record: Record, search: Search | None) -> int:
    """It is 100 only once the video can be fetched."""
    if record["result"]:
        return 100
    return min(int(100 * search.fraction), 99) if search else 0

"""Records as JSON values. Pixels and latents are left out."""

from typing import Any

from gears_engine.core.items import Item
from gears_engine.core.scoring import STEERING
from gears_engine.core.types import Candidate, Scores


def item_as_dict(item: Item) -> dict[str, Any]:
    values: dict[str, Any] = {
        "prompt": item.prompt,
        "seed": item.seed,
        "id": item.id,
        "negative_prompt": item.negative_prompt,
        "columns": dict(item.columns),
    }
    image = item.image
    if image is not None:
        values["image"] = {
            "digest": image.digest,
            "name": image.name,
            "width": image.width,
            "height": image.height,
        }
    return values


def scores_as_dict(scores: Scores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    values: dict[str, Any] = {name: getattr(scores, name) for name in STEERING}
    if scores.named:
        values["named"] = dict(scores.named)
    return values


def candidate_as_dict(candidate: Candidate) -> dict[str, Any]:
    values: dict[str, Any] = {
        "id": candidate.id,
        "parent": candidate.parent,
        "round": candidate.round,
        "prompt": candidate.prompt,
        "scores": scores_as_dict(candidate.scores),
        "route": candidate.route,
        "level": candidate.level,
    }
    if candidate.is_preview or candidate.preview_scores is not None:
        values["is_preview"] = candidate.is_preview
        values["preview_scores"] = scores_as_dict(candidate.preview_scores)
    return values

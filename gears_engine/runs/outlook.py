"""What a command would find in a folder, and how much it would add. Nothing here writes, or takes a lock."""

from collections.abc import Iterable
from pathlib import Path

from gears_engine.core.items import Item
from gears_engine.core.settings import Settings
from gears_engine.models.spec import ModelSpec
from gears_engine.runs import notes, results
from gears_engine.runs.admission import admit_alone, refuse_foreign_folder, require_current_weights
from gears_engine.runs.identity import Identity
from gears_engine.runs.layout import Record, item_name, name_of
from gears_engine.runs.locks import Shard
from gears_engine.runs.status import Outcome, Status, statuses_of
from gears_engine.runs.videos import Videos

_VIDEO_BITS_PER_PIXEL = 0.5
"""An assumption. A still scene takes a tenth of it, and a busy one can take twice as much."""
_VIDEO_HEADER_BYTES = 4_000
_RECORD_BYTES_PER_CANDIDATE = 400
_PREVIEW_BYTES = 100_000
_LATENT_SIDES_PER_TOKEN = 2
_FP32_BYTES = 4


def unfinished(
    folder: Path, manifest: Record | None, identity: Identity, items: list[Item], shard: Shard
) -> list[Item]:
    """Those of a shard's `items` that the command would make. If it would be refused, so is this."""
    refuse_foreign_folder(folder)
    if manifest is None:
        return items
    outcomes = {name_of(record): Outcome.of(record) for record in results.every_record(folder)}
    admitted = admit_alone(folder, manifest, identity, outcomes.values())

    own_outcomes = {name: outcome for name, outcome in outcomes.items() if shard.owns(name)}
    asked = {item_name(item): item for item in items}
    statuses = statuses_of(asked, own_outcomes, Videos(folder), notes.failed_names(folder))
    to_make = [asked[name] for name, status in statuses.items() if status is not Status.DONE]
    if to_make:
        require_current_weights(folder, admitted)
    return to_make


def item_bytes(spec: ModelSpec, settings: Settings, candidates: int) -> int:
    """About how much of the disk a finished item takes, without its image."""
    geometry = settings.geometry
    pixels = geometry.width * geometry.height * geometry.frames
    video_bytes = _VIDEO_HEADER_BYTES + pixels * _VIDEO_BITS_PER_PIXEL / 8
    latent_values = spec.video_tokens(geometry) * _LATENT_SIDES_PER_TOKEN**2 * spec.latent_channels

    candidate_bytes: float = _RECORD_BYTES_PER_CANDIDATE
    if settings.keep_candidates:
        candidate_bytes += video_bytes
    if settings.keep_latents:
        candidate_bytes += latent_values * _FP32_BYTES
    return round(video_bytes + candidates * candidate_bytes)


def image_bytes(items: Iterable[Item]) -> int:
    """Of the folder's copies of these items' images."""
    pictures = {item.image for item in items if item.image is not None}
    sources = [picture.source for picture in pictures]
    sizes = [len(source) if isinstance(source, bytes) else source.stat().st_size for source in sources]
    return sum(size + min(size, _PREVIEW_BYTES) for size in sizes)

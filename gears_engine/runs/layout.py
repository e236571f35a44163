"""Where things lie in a run's folder, and what an item's files are called."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from gears_engine.core.items import Item

MANIFEST = "run.json"
RESULTS = "results.jsonl"
REPORT = "report.html"
VIDEOS = "videos"
CANDIDATES = "candidates"
LATENTS = "latents"
IMAGES = "images"
JOBS = "jobs"
FAILURES = "failures"
SET_ASIDE = "set-aside"
JOURNAL = ".journal"
LOCKS = ".locks"
STATE = ".state"

LATENT_PATH = rf"{LATENTS}/[\w-]+/[\w.-]+\.safetensors"
"""A regular expression."""

Record = dict[str, Any]

_ITEM_NAME = re.compile(r"[a-z0-9-]+-s\d+-[0-9a-f]{12}")
_WORD = re.compile("[a-z0-9]+")


def item_name(item: Item) -> str:
    """A short file stem that is safe everywhere and differs between items, also on disks that ignore case."""
    assert item.seed is not None, "an item gets its seed before it gets a place in a folder"
    identity = [item.prompt, item.seed, item.id, item.negative_prompt]
    if item.image is not None:
        identity.append(item.image.digest)
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    words = _WORD.findall((item.id or item.prompt).lower())
    label = "-".join(words)[:48].rstrip("-") or "video"
    return f"{label}-s{item.seed}-{digest}"


def is_item_name(name: str) -> bool:
    return _ITEM_NAME.fullmatch(name) is not None


def name_of(record: Record) -> str:
    """The name of a record's item."""
    return record["video"].removeprefix(f"{VIDEOS}/").removesuffix(".mp4")


def image_digest(record: Record) -> str | None:
    """That of the first frame of a result's or a failure's item."""
    image = record.get("image")
    return image["digest"] if image else None


def item_paths(folder: Path, suffix: str = "") -> dict[str, Path]:
    """What in `folder` is named after an item, by that name. Anything else there is the user's."""
    paths = {path.name.removesuffix(suffix): path for path in folder.glob(f"*{suffix}")}
    return {name: path for name, path in paths.items() if is_item_name(name)}

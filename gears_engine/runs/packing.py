"""Turns a search's result into its record and its encoded videos, ready to be sent to the folder's writer."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gears_engine.core.items import Item
from gears_engine.core.json_forms import item_as_dict
from gears_engine.core.result import Result
from gears_engine.core.types import Frames
from gears_engine.runs.images import image_paths
from gears_engine.runs.layout import CANDIDATES, LATENT_PATH, LATENTS, VIDEOS, Record, item_name

_RECORD_ENTRY = "record.json"
_LONGEST_STEM = 100
_ITEM_FILE = re.compile(rf"({VIDEOS}|{CANDIDATES}/[\w-]+)/[\w.-]+\.mp4|{LATENT_PATH}")


class Packed(NamedTuple):
    record: Record
    files: dict[str, bytes]
    """By their paths in the run's folder."""

    def as_archive(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(_RECORD_ENTRY, json.dumps(self.record))
            for path, content in self.files.items():
                archive.writestr(path, content)
        return buffer.getvalue()

    @staticmethod
    def from_archive(path: Path) -> Packed | None:
        """None if it is damaged, or another shard has just removed it."""
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            record = json.loads(files.pop(_RECORD_ENTRY))
        except (zipfile.BadZipFile, FileNotFoundError, KeyError, ValueError, EOFError):
            return None
        # A folder may come from someone else, and the archive's names say where to write.
        stays_inside = all(_ITEM_FILE.fullmatch(name) for name in files)
        return Packed(record, files) if stays_inside else None


def pack(result: Result) -> Packed:
    name = item_name(result.item)
    record = {**result.as_dict(), **item_record(result.item), "video": f"{VIDEOS}/{name}.mp4"}
    videos = {record["video"]: result.video}
    latents = {}
    stems = _file_stems([candidate.id for candidate in result.candidates])
    for candidate, candidate_record, stem in zip(result.candidates, record["candidates"], stems, strict=True):
        candidate_record["video"] = None
        if candidate.video is not None:
            candidate_record["video"] = f"{CANDIDATES}/{name}/{stem}.mp4"
            videos[candidate_record["video"]] = candidate.video
        if candidate.latent is not None:
            candidate_record["latent"] = f"{LATENTS}/{name}/{stem}.safetensors"
            latents[candidate_record["latent"]] = candidate.latent

    files = _encoded_videos(videos, result.fps) | _encoded_latents(latents)
    record["sha256"] = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    return Packed(record, files)


def item_record(item: Item) -> Record:
    record = item_as_dict(item)
    if item.image is not None:
        record["image"] |= image_paths(item.image)
    return record


def _file_stems(candidate_ids: list[str]) -> list[str]:
    """A user's method may choose any ids, and no two candidates may share a file."""
    stems: dict[str, str] = {}  # By their lower case, which is all that some disks tell apart.
    for candidate_id in candidate_ids:
        stem = re.sub(r"[^\w.-]", "_", candidate_id, flags=re.ASCII)[:_LONGEST_STEM]
        while stem.lower() in stems:
            stem += f"-{len(stems)}"
        stems[stem.lower()] = stem
    return list(stems.values())


def _encoded_videos(videos: dict[str, Frames], fps: float) -> dict[str, bytes]:
    from gears_engine.core.video import ENCODER_THREADS, encode_video  # Reading a folder needs no NumPy.

    encode = partial(encode_video, fps=fps, format="mp4")
    if len(videos) == 1:  # Most items have one, which needs no other thread.
        return {path: encode(frames) for path, frames in videos.items()}
    at_once = max(1, (os.cpu_count() or 1) // ENCODER_THREADS)
    with ThreadPoolExecutor(at_once, "gears-encoder") as encoders:
        contents = encoders.map(encode, videos.values())
        return dict(zip(videos, contents, strict=True))


def _encoded_latents(latents: dict[str, Any]) -> dict[str, bytes]:
    from gears_engine.runs.latents import encode_latent

    return {path: encode_latent(latent) for path, latent in latents.items()}

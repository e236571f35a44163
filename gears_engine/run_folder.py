"""A run's folder: `run.json`, `results.jsonl` and `videos/`.

An item is done once its line is in `results.jsonl` and its video exists. The line is written last.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from gears_engine.errors import InputError
from gears_engine.files import PARTIAL_SUFFIX, replacing
from gears_engine.result import Item, Result, save_video
from gears_engine.types import Candidate

FORMAT = 1
MANIFEST, RESULTS, VIDEOS, CANDIDATES = "run.json", "results.jsonl", "videos", "candidates"

Record = dict[str, Any]


def item_name(item: Item) -> str:
    """A short file stem that is safe everywhere and differs between items, also on disks that ignore case."""
    identity = json.dumps([item.prompt, item.seed, item.id, item.negative_prompt])
    words = "-".join(re.findall("[a-z0-9]+", (item.id or item.prompt).lower()))[:48].rstrip("-")
    return f"{words or 'video'}-s{item.seed}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def read_manifest(folder: Path) -> Record:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} is not a run folder: cannot read its {MANIFEST} ({error})") from error
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}, which needs a newer gears-engine; this one reads {FORMAT}")
    return manifest


def read_results(folder: Path) -> Iterator[Record]:
    """The record of every item in `results.jsonl`. A last line that was torn by a kill is not one."""
    return (record for record, _ in _lines(folder / RESULTS))


def _lines(path: Path) -> Iterator[tuple[Record, bytes]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                record["video"]
            except (ValueError, LookupError, TypeError) as error:
                if line.endswith(b"\n") and line.strip():
                    raise InputError(f"line {number} of {path} is damaged; delete it to redo that item") from error
            else:
                yield record, line


class RunFolder:
    """The only writer of a folder. Opening it again with the same `settings` carries on where it stopped."""

    def __init__(self, path: Path, settings: Record) -> None:
        self.path = path
        self._manifest: Record = {"format": FORMAT, "settings": json.loads(json.dumps(settings)), "environments": []}
        self._environment: int | None = None
        self._lock = FileLock(path / ".lock", timeout=0)
        try:
            (path / VIDEOS).mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._done = self._recover()
        except Timeout:
            raise InputError(f"another run is writing to {path}") from None
        except OSError as error:
            self.close()
            raise InputError(f"cannot write to {path}: {error.strerror}") from error
        except BaseException:
            self.close()
            raise

    def __contains__(self, item: Item) -> bool:
        return _video_path(item) in self._done

    def begin(self, environment: Record) -> None:
        """Note what the coming items run on. Each record gives its position in the manifest's `environments`."""
        environments: list[Record] = self._manifest["environments"]
        environment = json.loads(json.dumps(environment))
        if environment not in environments:
            environments.append(environment)
            with replacing(self.path / MANIFEST) as temporary:
                temporary.write_text(json.dumps(self._manifest, indent=2) + "\n", encoding="utf-8")
        self._environment = environments.index(environment)

    def add(self, result: Result) -> Record:
        video = _video_path(result.item)
        result.save(self.path / video)
        record = {
            **asdict(result.item),
            "method": result.method,
            "video": video,
            "winner": result.winner,
            "scores": asdict(result.scores),
            **asdict(result.cost),
            "seconds": round(result.seconds, 3),
            "candidates": [self._candidate(candidate, result) for candidate in result.candidates],
            "fallbacks": [asdict(fallback) for fallback in result.fallbacks],
            "environment": self._environment,
        }
        with (self.path / RESULTS).open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._done.add(video)
        return record

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _candidate(self, candidate: Candidate, result: Result) -> Record:
        record = {field.name: getattr(candidate, field.name) for field in fields(candidate)}
        record["scores"] = asdict(candidate.scores) if candidate.scores else None
        if candidate.video is not None:
            name = re.sub(r"[^\w.-]", "_", candidate.id, flags=re.ASCII)
            record["video"] = f"{CANDIDATES}/{item_name(result.item)}/{name}.mp4"
            save_video(candidate.video, self.path / record["video"], result.fps)
        return record

    def _recover(self) -> set[str]:
        """Check the settings, drop what a kill left half done, and return the finished videos."""
        results = self.path / RESULTS
        videos = {f"{VIDEOS}/{entry.name}" for entry in (self.path / VIDEOS).iterdir()}
        if (self.path / MANIFEST).exists() or results.exists():
            earlier = read_manifest(self.path)
            # Until an item is done there is nothing to mix up, so a mistyped first attempt can be corrected.
            if results.exists() and results.stat().st_size:
                self._require_same(earlier["settings"])
                self._manifest["environments"] = earlier["environments"]
        for pattern in ("", f"{VIDEOS}/", f"{CANDIDATES}/*/"):
            for partial in self.path.glob(f"{pattern}.*{PARTIAL_SUFFIX}"):
                partial.unlink()

        done, sound_bytes = set(), 0
        for record, line in _lines(results):
            if record["video"] in videos:
                done.add(record["video"])
                sound_bytes += len(line) if line.endswith(b"\n") else 0
        if results.exists() and sound_bytes != results.stat().st_size:
            with replacing(results) as temporary, temporary.open("wb") as file:
                file.writelines(line.rstrip() + b"\n" for record, line in _lines(results) if record["video"] in done)
        tempfile.TemporaryFile(dir=self.path / VIDEOS).close()  # Better to fail now than after the first search.
        return done

    def _require_same(self, earlier: Record) -> None:
        now: Record = self._manifest["settings"]
        if changes := [
            f"{name} was {was!r}, not {now.get(name)!r}" for name, was in earlier.items() if was != now.get(name)
        ]:
            raise InputError(f"{self.path} holds a run with other settings ({'; '.join(changes)}); use another folder")


def _video_path(item: Item) -> str:
    return f"{VIDEOS}/{item_name(item)}.mp4"

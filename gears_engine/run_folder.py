"""A run's folder: `run.json`, `results.jsonl` and `videos/`.

An item is done once its line is in `results.jsonl` and its video exists. The line is written last. Several
shards may write at once: each holds a lock of its own, and they take turns at the two files that they share.
"""

from __future__ import annotations

import errno
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from filelock import FileLock, Timeout

from gears_engine.errors import DeviceMemoryError, GearsError, InputError
from gears_engine.files import PARTIAL_PATTERN, replacing, write_whole
from gears_engine.result import Item, Journal, Result, save_video
from gears_engine.types import Candidate

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST, RESULTS, VIDEOS, CANDIDATES = "run.json", "results.jsonl", "videos", "candidates"
JOURNAL, LOCKS = ".journal", ".locks"

Record = dict[str, Any]


def item_name(item: Item) -> str:
    """A short file stem that is safe everywhere and differs between items, also on disks that ignore case."""
    identity = json.dumps([item.prompt, item.seed, item.id, item.negative_prompt])
    words = "-".join(re.findall("[a-z0-9]+", (item.id or item.prompt).lower()))[:48].rstrip("-")
    return f"{words or 'video'}-s{item.seed}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    def owns(self, item: Item) -> bool:
        """Decided by the item alone, so that other prompts and their order make no difference."""
        return self.total == 1 or int(item_name(item)[-12:], 16) % self.total == self.number


class Packed(NamedTuple):
    """A result with its videos encoded, for a process that does not write to the folder itself."""

    record: Record
    files: dict[str, bytes]


def pack(result: Result) -> Packed:
    with tempfile.TemporaryDirectory() as folder:
        record = _save(result, Path(folder))
        names = [part["video"] for part in (*record["candidates"], record) if part["video"]]
        return Packed(record, {name: Path(folder, name).read_bytes() for name in names})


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
    """The only writer of a folder, or of one shard of it. With the same `settings` it carries on where it stopped.

    `defaults` stand in for settings that did not exist yet when the folder was begun.
    """

    def __init__(
        self, path: Path, settings: Record, shard: Shard | None = None, defaults: Record | None = None
    ) -> None:
        self.path, self._shard = path, shard or Shard()
        self._settings, self._defaults = _as_json(settings), _as_json(defaults or {})
        self._environment, self._warned = 0, False
        self._turn = FileLock(path / LOCKS / "turn")
        self._lock = FileLock(path / LOCKS / "{}-of-{}".format(*self._shard), timeout=0)
        try:
            for name in (VIDEOS, LOCKS):
                (path / name).mkdir(parents=True, exist_ok=True)
            with self._turn:
                self._open(self._claim())
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(f"cannot write to {path}: {error.strerror or error}") from error
            raise

    def missing(self, items: Iterable[Item]) -> list[Item]:
        """The items that are not done. Those whose video was deleted lose their line, since they will get a new one."""
        results = self.path / RESULTS
        listed = {record["video"] for record, _ in _lines(results)}
        done = listed & {f"{VIDEOS}/{video.name}" for video in (self.path / VIDEOS).iterdir()}
        missing = {video: item for item in items if (video := _video_path(item)) not in done}
        if not listed.isdisjoint(missing):
            with self._writing(), self._turn, replacing(results) as temporary, temporary.open("wb") as file:
                file.writelines(line for record, line in _lines(results) if record["video"] not in missing)
        for journal in self.path.glob(f"{JOURNAL}/*"):
            if f"{VIDEOS}/{journal.name}.mp4" in done:
                shutil.rmtree(journal, ignore_errors=True)
        return list(missing.values())

    def begin(self, environment: Record) -> int:
        """Note what the coming items run on, and return its position in the manifest's `environments`."""
        environment = _as_json(environment)
        with self._writing(), self._turn:
            environments: list[Record] = read_manifest(self.path)["environments"]
            if environment not in environments:
                if environments and (earlier := environments[-1].get("revisions")) != environment.get("revisions"):
                    log.warning("The weights have changed from %s to %s", earlier, environment.get("revisions"))
                environments.append(environment)
                self._write_manifest(environments)
        self._environment = environments.index(environment)
        return self._environment

    def add(self, result: Result | Packed, environment: int | None = None) -> Record:
        """Commit an item, made in `environment` or else in the one begun last."""
        with self._writing():
            record, files = result if isinstance(result, Packed) else (_save(result, self.path), {})
            for name, data in files.items():
                write_whole(self.path / name, data)
            record = {**record, "environment": self._environment if environment is None else environment}
            with self._turn, (self.path / RESULTS).open("a+b") as file:
                _finish_last_line(file)
                file.write(json.dumps(record).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        shutil.rmtree(self.path / JOURNAL / Path(record["video"]).stem, ignore_errors=True)
        return record

    def journal(self, item: Item) -> Journal:
        entries = {path.name: path.read_bytes() for path in (self.path / JOURNAL / item_name(item)).glob("[!.]*")}
        return Journal(entries, functools.partial(self.keep, item))

    def keep(self, item: Item, key: str, entry: bytes) -> None:
        """Add to an item's journal. Failing to is no reason to stop a search that may still be committed."""
        try:
            write_whole(self.path / JOURNAL / item_name(item) / key, entry)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot keep unfinished work in %s: %s", self.path, error.strerror)
            self._warned = True

    def forget(self, item: Item, error: Exception) -> None:
        """Drop a failed item's journal if it may hold the cause."""
        if not isinstance(error, DeviceMemoryError):
            shutil.rmtree(self.path / JOURNAL / item_name(item), ignore_errors=True)

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self) -> bool:
        """Take this shard's lock, and return whether no other shard is running."""
        running = [path.name for path in (self.path / LOCKS).glob("*-of-*") if _is_held(path)]
        for name in running:
            number, total = map(int, name.split("-of-"))
            if number == self._shard.number or total != self._shard.total:
                raise InputError(f"another run is writing to {self.path}" + f" as shard {number}/{total}" * (total > 1))
        self._lock.acquire()
        return not running

    def _open(self, alone: bool) -> None:
        """Check the settings, and drop what a kill left half done."""
        results = self.path / RESULTS
        earlier = read_manifest(self.path) if (self.path / MANIFEST).exists() or results.exists() else None
        changes = self._changes(earlier["settings"]) if earlier else ""
        # Until a video is made there is nothing to mix up, so a mistyped first attempt can be corrected.
        if changes and (not alone or any(read_results(self.path)) or any(self.path.glob(f"{VIDEOS}/*.mp4"))):
            raise InputError(f"{self.path} holds a run with other settings ({changes}); use another folder")
        if changes or not earlier:
            shutil.rmtree(self.path / JOURNAL, ignore_errors=True)
            self._write_manifest([])
        if alone:
            for place in ("", f"{VIDEOS}/", f"{CANDIDATES}/*/"):
                for partial in self.path.glob(place + PARTIAL_PATTERN):
                    partial.unlink()
        if results.exists():
            with results.open("a+b") as file:
                _finish_last_line(file)
        tempfile.TemporaryFile(dir=self.path / VIDEOS).close()  # Better to fail now than after the first search.

    def _changes(self, earlier: Record) -> str:
        earlier, now = {**self._defaults, **earlier}, {**self._defaults, **self._settings}
        changed = [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]
        return "; ".join(f"{name} was {earlier.get(name)!r}, not {now.get(name)!r}" for name in changed)

    def _write_manifest(self, environments: list[Record]) -> None:
        manifest = {"format": FORMAT, "settings": self._settings, "environments": environments}
        write_whole(self.path / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or error
            raise GearsError(
                f"cannot write to {self.path}: {cause}. Finished items are kept, and the same command goes on from them"
            ) from error


def _save(result: Result, folder: Path) -> Record:
    """Write a result's videos, and return its record."""

    def candidate_record(candidate: Candidate) -> Record:
        record = {field.name: getattr(candidate, field.name) for field in fields(candidate)}
        record["scores"] = asdict(candidate.scores) if candidate.scores else None
        if candidate.video is not None:
            name = re.sub(r"[^\w.-]", "_", candidate.id, flags=re.ASCII)
            record["video"] = f"{CANDIDATES}/{item_name(result.item)}/{name}.mp4"
            save_video(candidate.video, folder / record["video"], result.fps)
        return record

    video = _video_path(result.item)
    result.save(folder / video)
    return {
        **asdict(result.item),
        "method": result.method,
        "video": video,
        "winner": result.winner,
        "scores": asdict(result.scores),
        **asdict(result.cost),
        "seconds": round(result.seconds, 3),
        "candidates": [candidate_record(candidate) for candidate in result.candidates],
        "fallbacks": [asdict(fallback) for fallback in result.fallbacks],
    }


def _finish_last_line(file: BinaryIO) -> None:
    """Cut off a line that a kill or a full disk tore, and end one that an editor left without its line break."""
    start, tail = file.seek(0, os.SEEK_END), b""
    while start and b"\n" not in tail:
        step = min(start, len(tail) + 1)
        start = file.seek(start - step)
        tail = file.read(step) + tail
    if tail := tail.rpartition(b"\n")[2]:
        try:
            json.loads(tail)
            file.write(b"\n")
        except ValueError:
            file.truncate(file.seek(-len(tail), os.SEEK_END))


def _is_held(lock: Path) -> bool:
    with suppress(Timeout), FileLock(lock, timeout=0):
        return False
    return True


def _as_json(values: Record) -> Record:
    return json.loads(json.dumps(values))


def _video_path(item: Item) -> str:
    return f"{VIDEOS}/{item_name(item)}.mp4"

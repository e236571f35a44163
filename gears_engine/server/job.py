"""One job, as the server keeps it in memory."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gears_engine.core.events import Progress, Scored, SearchEvent
from gears_engine.core.items import Item
from gears_engine.core.json_forms import candidate_as_dict
from gears_engine.core.pictures import Picture
from gears_engine.core.plugins import label_of
from gears_engine.core.types import Candidate
from gears_engine.core.video import encode_video
from gears_engine.runs.layout import Record, item_name
from gears_engine.runs.packing import item_record
from gears_engine.runtime.reporter import Inline, OnEvent
from gears_engine.runtime.scheduler import SHORTER_BY
from gears_engine.server.orders import Order


def digest_of(order: Order) -> str:
    """Equal for two requests that ask for the same video."""
    asked = [item_name(order.item), order.settings]
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


def new_record(job_id: str, item: Item, order: Order, key: str | None) -> Record:
    """What the job's file holds. `item` is the order's, with the job's id and the folder's copy of its image."""
    return {
        "id": job_id,
        "name": item_name(item),
        "created_at": time.time(),
        "idempotency_key": key,
        "request_digest": digest_of(order),
        "item": item_record(item),
        "settings": order.settings,
        "plan": {**order.plan._asdict(), "method": label_of(order.plan.method)},
        "faults": 0,
        "ended_at": None,
        "result": None,
        "error": None,
    }


def item_of(record: Record, run_folder: Path) -> Item:
    """Raises `InputError` if its image has gone from the folder."""
    stored = record["item"]
    image = None
    if "image" in stored:
        image = replace(Picture.of(run_folder / stored["image"]["file"]), name=None)
    return Item(stored["prompt"], stored["seed"], record["id"], stored["negative_prompt"], image=image)


@dataclass(eq=False)
class Search:
    """What is known of a job that has not ended. The engine's threads write to it, and others read it."""

    record: Record
    has_begun: bool = False
    fraction: float = 0.0
    candidates: dict[str, Candidate] = field(default_factory=dict)
    videos: dict[str, bytes] = field(default_factory=dict)
    """Each candidate's MP4, if the job keeps them. The search itself holds their far larger frames."""
    ending: Record | None = None
    """The job's last record, for those who waited for it."""
    waiters: set[Callable[[], object]] = field(default_factory=set)
    """Each is called when the job ends."""

    @property
    def seconds(self) -> float:
        return self.record["plan"]["seconds"]

    def overtakes(self, other: Search) -> bool:
        """Whether the engine would let it go first."""
        return self.seconds * SHORTER_BY < other.seconds

    def listener(self) -> OnEvent:
        """Only encoding the candidates' videos needs a thread."""
        return self._on_event if self.record["plan"]["keeps_candidates"] else Inline(self._on_event)

    def _on_event(self, event: SearchEvent) -> None:
        if isinstance(event, Progress):
            self.has_begun = True
            self.fraction = max(self.fraction, event.fraction or 0.0)  # An interrupted search counts again from 0.
        elif isinstance(event, Scored):
            if self.record["plan"]["keeps_candidates"]:
                self.videos[event.candidate.id] = encode_video(event.video, event.fps, "mp4")
            self.candidates[event.candidate.id] = event.candidate

    def candidate_records(self) -> list[Record]:
        """Their routes are decided after their events."""
        return [{**candidate_as_dict(candidate), "route": None} for candidate in list(self.candidates.values())]

    def wake_waiters(self) -> None:
        for wake in list(self.waiters):
            wake()


@dataclass(eq=False, slots=True)
class Job:
    """Once it has ended, all but these few fields is left on the disk."""

    id: str
    name: str
    """Of its item in the run folder."""
    key: str | None
    """The digest of the Idempotency-Key that it came with."""
    ended_at: float | None
    search: Search | None = None
    unsaved: Record | None = None
    """Its last record, if the disk would not take that."""

    @staticmethod
    def of(record: Record) -> Job:
        search = Search(record) if record["ended_at"] is None else None
        return Job(record["id"], record["name"], record["idempotency_key"], record["ended_at"], search)

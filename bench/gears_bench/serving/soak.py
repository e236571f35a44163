"""Many clients, cancellations and kills against one server, and then an audit of what they were told."""

import hashlib
import random
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from gears_bench.serving.client import Client, Fields, fields_for, has_ended
from gears_bench.serving.process import ServerProcess
from gears_engine.core.items import Item
from gears_engine.runs.results import every_record

_CANCELLED_SHARE = 0.15
_LATEST_CANCELLATION_SECONDS = 2.0
_DELETED_SHARE = 0.05
"""Of the jobs, those that are deleted after their download."""
_GLANCE_SECONDS = 0.005
_MEBIBYTE = 2**20


@dataclass
class Story:
    """What one request's client does, and what it is told."""

    item: Item
    cancel_after: float | None
    deletes_at_the_end: bool
    job_id: str | None = None
    ending: Fields | None = None
    sha256: str | None = None

    @property
    def is_kept(self) -> bool:
        return self.cancel_after is None and not self.deletes_at_the_end


class Soak:
    def __init__(self, server: ServerProcess, items: list[Item], seed: int) -> None:
        self._server = server
        self._chance = random.Random(seed)
        cancelled = self._chance.sample(range(len(items)), round(_CANCELLED_SHARE * len(items)))
        self.stories = [self._story(item, is_cancelled=number in cancelled) for number, item in enumerate(items)]
        self.unfinished_at_kills: list[int] = []
        self.memory_mib: dict[int, float] = {}
        """Of the last server, by how many clients' jobs were over."""

    def run(self, *, clients: int, kills: int) -> None:
        """The first kill meets the first requests. The last comes half way, so that memory can be watched after it."""
        with ThreadPoolExecutor(clients) as threads:
            try:
                self._server.start()
                tasks = [threads.submit(self._play, story) for story in self.stories]
                for number in range(kills):
                    self._wait_for_a_kill(tasks, over=number * len(tasks) // (2 * max(kills - 1, 1)), clients=clients)
                    self._server.kill()
                    accepted = sum(story.job_id is not None for story in self.stories)
                    self.unfinished_at_kills.append(accepted - _count_over(tasks))
                    self._server.start()
                while _count_over(tasks) < len(tasks):
                    over = _count_over(tasks)
                    if over not in self.memory_mib:
                        self.memory_mib[over] = self._server.resident_bytes() / _MEBIBYTE
                    self._pause()
            except BaseException:
                self._server.close()  # That releases the clients.
                raise

    def faults(self, out: Path, expected: Mapping[int, str]) -> list[str]:
        """All that went wrong. `expected` has the SHA-256 of each seed's video."""
        with closing(Client(self._server.url())) as client:
            listed = {job["id"]: job for job in client.all_jobs()}
        kept = {story.job_id: story for story in self.stories if story.is_kept}
        lines = Counter(record["id"] for record in every_record(out))

        faults = [f"{job_id} is listed, but no client has it" for job_id in listed.keys() - kept.keys()]
        faults += [
            f"{job_id} ended {times} times" for job_id, times in Counter(self._server.endings).items() if times > 1
        ]
        for story in self.stories:
            if story.cancel_after is None and story.sha256 != expected[story.item.seed or 0]:
                faults.append(f"{story.job_id} did not give the video of gears generate")
            if story.is_kept and listed.get(story.job_id) != story.ending:
                faults.append(f"{story.job_id} is no longer as its client saw it end")
        for job_id in lines.keys() | kept.keys():
            if lines[job_id] != int(job_id in kept):
                faults.append(f"{job_id} has {lines[job_id]} results")

        kept_names = {str(job_id).removeprefix("video_") for job_id in kept}
        for path in [*out.glob("*/video[-_]*"), *out.glob("*/.*.partial")]:
            if not any(name in path.name for name in kept_names):
                faults.append(f"{path.relative_to(out)} was left behind")
        return faults

    def _story(self, item: Item, is_cancelled: bool) -> Story:
        cancel_after = self._chance.uniform(0, _LATEST_CANCELLATION_SECONDS) if is_cancelled else None
        return Story(item, cancel_after, deletes_at_the_end=self._chance.random() < _DELETED_SHARE)

    def _play(self, story: Story) -> None:
        send = self._server.send
        key = {"Idempotency-Key": f"seed {story.item.seed}"}
        job = send("POST", "/v1/videos", fields_for(story.item), key).checked().json()
        story.job_id = job["id"]
        path = f"/v1/videos/{job['id']}"
        if story.cancel_after is None:
            while not has_ended(job):
                job = send("GET", f"{path}?wait=60").checked().json()
            story.ending = job
            story.sha256 = hashlib.sha256(send("GET", f"{path}/content").checked().body).hexdigest()
        else:
            time.sleep(story.cancel_after)
        if not story.is_kept:
            reply = send("DELETE", path)
            if reply.status != 404:  # A server that was killed may have deleted it, and not said so.
                reply.checked()

    def _wait_for_a_kill(self, tasks: list[Future[None]], *, over: int, clients: int) -> None:
        """At a moment of chance after that many are over, and a quarter of the first clients have been answered."""
        answered = max(1, min(clients, len(tasks)) // 4)
        while _count_over(tasks) < over or sum(story.job_id is not None for story in self.stories) < answered:
            self._pause()
        if over:
            time.sleep(self._chance.uniform(0, 0.2))

    def _pause(self) -> None:
        self._server.require_alive()
        time.sleep(_GLANCE_SECONDS)


def _count_over(tasks: list[Future[None]]) -> int:
    """It raises what a client raised."""
    over = [task for task in tasks if task.done()]
    for task in over:
        task.result()
    return len(over)

"""The life of a job: accepted, searched, ended, deleted. A kill at any moment loses none, and repeats none.

The searching and the run folder are the `Runner`'s, as in `gears generate`. This adds a file for
each job, and keeps to an order of steps from which `_recover` can always go on:

- A job's file is written before its client is answered, and before it is searched.
- The runner commits its result, and only then does its file say that it has ended.
- Its file is marked as deleted before any of its other files go, and goes last itself.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from gears_engine.core.errors import GearsError, InputError, explain
from gears_engine.core.items import Item
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.layout import Record, name_of
from gears_engine.runs.notes import read_failures
from gears_engine.runs.results import every_record
from gears_engine.runs.runner import Observer, Runner, Searcher
from gears_engine.server.job import Job, Search, digest_of, item_of, new_record
from gears_engine.server.job_files import JobFiles, new_job_id
from gears_engine.server.metrics import Metrics
from gears_engine.server.orders import Order
from gears_engine.server.refusals import Refusal, damaged_file, too_busy
from gears_engine.server.table import JobTable

log = logging.getLogger(__name__)


class Jobs(Observer):
    """Any thread may call its methods. Most of them wait for the disk."""

    def __init__(self, engine: Searcher, folder: RunFolder, *, max_queue: int, expire_after: float | None) -> None:
        self.folder = folder.path
        self.expire_after = expire_after
        self.table = JobTable()
        self.metrics = Metrics(self.table)
        self.runner = Runner(engine, folder, observer=self)
        self.last_ending = 0.0
        """When a job last ended, on the monotonic clock."""

        self._max_queue = max_queue
        self._run_folder = folder
        self._files = JobFiles(folder.path)
        self._changing = threading.Lock()
        """Held while jobs are added or removed. The observer's methods hold the runner's lock, so may not take it."""
        self._held: dict[str, tuple[Search, Item]] = {}
        """Jobs that the runner has not been given yet."""
        self._doomed: dict[str, str] = {}
        """The item's name of each deleted job whose files are still there."""
        self._can_remove_files = True
        self._recover()

    # Accepting.

    def require_room(self, key: str | None) -> None:
        """It is quick. A request that is sent again needs no room."""
        if len(self.table.searches()) >= self._max_queue and not self.table.with_key(key):
            raise too_busy("queue_full", f"the queue is full: {self._max_queue} jobs have not ended yet")

    def accept(self, order: Order, key: str | None) -> Record:
        """Returns the job's record. Clients post again after an error, so nothing may fail once the job exists."""
        with self._changing:
            earlier = self.table.with_key(key)
            if earlier:
                return self._accepted_before(earlier, order)
            self.require_room(key)

            job_id = new_job_id(after=self.table.newest_id)
            item = replace(order.item, id=job_id)
            try:
                item = self.runner.keep_image(item)
                record = new_record(job_id, item, order, key)
                self._files.write(record)
            except (OSError, GearsError) as error:
                log.warning("Cannot accept a job: %s", explain(error))
                raise Refusal(507, "cannot_store_job", "the server cannot write to its disk") from error

            job = Job.of(record)
            assert job.search is not None
            self._held[job_id] = (job.search, item)
            self.table.add(job)
            self.metrics.accepted.inc()
            self._release_held_jobs()
            return record

    def _accepted_before(self, job: Job, order: Order) -> Record:
        record = self.record_of(job)
        if record["request_digest"] != digest_of(order):
            raise Refusal(422, "idempotency_key_reused", "this Idempotency-Key was used for another request")
        return record

    def _release_held_jobs(self) -> None:
        """A job that was under way when the device failed runs alone, which shows whether it was the cause."""
        searches = self.table.searches()
        suspects = [search.record["id"] for search in searches if search.record["faults"]]
        for job_id in suspects[:1] or list(self._held):
            if job_id not in self._held:
                continue
            search, item = self._held.pop(job_id)
            is_short = any(search.overtakes(other) for other in searches)
            self.runner.add(
                item,
                search.record["settings"],
                at_once=is_short,
                has_journal=search.record["plan"]["has_journal"],
                on_event=search.listener(),
            )

    # Reading.

    def record_of(self, job: Job) -> Record:
        search = job.search
        if search:
            return search.record
        try:
            return job.unsaved or self._files.read(job.id)
        except FileNotFoundError:
            raise no_such_job(job.id) from None
        except InputError:
            raise damaged_file() from None

    # Ending.

    def committed(self, item: Item, record: Record) -> None:
        self._end(self.table.get(item.id), result=record)

    def failed(self, item: Item, error: Exception) -> None:
        self._end(self.table.get(item.id), error=_failure(explain(error)))

    def note_fault(self, error: Exception) -> None:
        """The device has failed. A job fails only if this is the second time, when it ran alone."""
        for search in self.table.searches():
            if not search.has_begun:
                continue
            search.has_begun = False
            if search.record["faults"]:
                reason = f"the engine failed twice during this job, the second time with no other: {explain(error)}"
                self._end(self.table.get(search.record["id"]), error=_failure(reason, code="engine_fault"))
            else:
                self._save({**search.record, "faults": 1})

    def _end(self, job: Job | None, *, result: Record | None = None, error: Record | None = None) -> None:
        search = job.search if job else None
        if job is None or search is None:
            return
        if search.record["plan"]["has_journal"]:
            self._run_folder.drop_journal(job.name)
        record = {**search.record, "ended_at": time.time(), "result": result, "error": error}
        if not self._save(record):
            job.unsaved = record
        search.ending = record
        if self.table.end(job, record["ended_at"]):
            self.metrics.note_ending(record)
            log.info("%s %s", job.id, f"failed: {error['message']}" if error else "is completed")
        self.last_ending = time.monotonic()
        search.wake_waiters()

    def _save(self, record: Record) -> bool:
        try:
            self._files.write(record)
        except OSError as error:  # The next start finds the ending in the run folder.
            log.warning("Cannot update the file of %s: %s", record["id"], error.strerror)
            return False
        return True

    # Deleting.

    def delete(self, job_id: str) -> None:
        """Stop the job if it has not ended, and remove all that the folder has of it."""
        with self._changing:
            job = self.table.get(job_id)
            if job is None:
                raise no_such_job(job_id)
            self._mark_deleted([job])
        # Deletions that wait for the lock meanwhile share one rewrite of the results.
        self.tidy()

    def expire(self) -> None:
        if self.expire_after is not None:
            with self._changing:
                self._mark_deleted(self.table.ended_before(time.time() - self.expire_after))
            self.tidy()

    def tidy(self) -> None:
        """Remove the files of deleted jobs, and start the jobs that were held for a suspect."""
        with self._changing:
            try:
                self._remove_doomed_files()
            except (OSError, GearsError) as error:
                if self._can_remove_files:
                    log.warning("Cannot remove the files of deleted jobs yet: %s", explain(error))
                self._can_remove_files = False
            else:
                self._can_remove_files = True
            if self._held:
                self._release_held_jobs()

    def _mark_deleted(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            search = job.search
            self._files.mark_deleted(job.id)
            self._doomed[job.id] = job.name
            self._held.pop(job.id, None)
            if self.table.remove(job):
                self.metrics.note_cancellation()
            if search:
                search.wake_waiters()

    def _remove_doomed_files(self) -> None:
        if self._doomed:
            self.runner.remove(self._doomed.values())
            for job_id in self._doomed:
                self._files.forget(job_id)
            self._doomed.clear()

    # Starting.

    def _recover(self) -> None:
        for record in self._files.kept():
            self.table.add(Job.of(record))
        self._end_what_the_folder_has_ended()

        for search in self.table.searches():
            job_id = search.record["id"]
            try:
                item = item_of(search.record, self.folder)
            except InputError as error:
                self._end(self.table.get(job_id), error=_failure(str(error)))
            else:
                self._run_folder.expect(item)
                self._held[job_id] = (search, item)

        # Only now is it known which images other jobs still need.
        self._doomed = {record["id"]: record["name"] for record in self._files.deleted()}
        self.tidy()
        self._run_folder.remove_unused_images()
        self.expire()

    def _end_what_the_folder_has_ended(self) -> None:
        unfinished = {search.record["name"]: search.record["id"] for search in self.table.searches()}
        if not unfinished:
            return
        for result in every_record(self.folder):
            self._end(self.table.get(unfinished.get(name_of(result))), result=result)
        for name, failure in read_failures(self.folder).items():
            self._end(self.table.get(unfinished.get(name)), error=_failure(failure["reason"]))


def no_such_job(job_id: str) -> Refusal:
    return Refusal(404, "video_not_found", f"there is no video {job_id!r}; it may have been deleted, or have expired")


def _failure(message: str, code: str = "search_failed") -> Record:
    return {"code": code, "message": message}

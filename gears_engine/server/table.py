"""Finds the server's jobs by id, by key and by page."""

import bisect
import threading

from gears_engine.server.job import Job, Search


class JobTable:
    """Any thread may use it. It never touches the disk, so the event loop need not wait for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str, Job] = {}
        self._by_key: dict[str, Job] = {}
        self._ids: list[str] = []
        """Sorted, which is the order of acceptance."""
        self._searches: dict[str, Search] = {}
        self.newest_id: str | None = None

    def add(self, job: Job) -> None:
        """Its id must come after all others."""
        with self._lock:
            self._by_id[job.id] = job
            self._ids.append(job.id)
            self.newest_id = job.id
            if job.key:
                self._by_key[job.key] = job
            if job.search:
                self._searches[job.id] = job.search

    def end(self, job: Job, ended_at: float) -> bool:
        """Returns whether this is the job's end, which it is not for a job that was deleted first."""
        with self._lock:
            job.ended_at = ended_at
            job.search = None
            return self._searches.pop(job.id, None) is not None

    def remove(self, job: Job) -> bool:
        """Returns whether this is the job's end."""
        with self._lock:
            del self._by_id[job.id]
            del self._ids[bisect.bisect_left(self._ids, job.id)]
            if job.key:
                self._by_key.pop(job.key, None)
            return self._searches.pop(job.id, None) is not None

    def get(self, job_id: str | None) -> Job | None:
        return self._by_id.get(job_id or "")

    def with_key(self, key: str | None) -> Job | None:
        return self._by_key.get(key or "")

    def searches(self) -> list[Search]:
        """Those of the jobs that have not ended, the oldest first."""
        with self._lock:
            return list(self._searches.values())

    def ended_before(self, moment: float) -> list[Job]:
        with self._lock:
            return [job for job in self._by_id.values() if job.ended_at is not None and job.ended_at < moment]

    def page(self, *, after: str | None, limit: int, newest_first: bool) -> tuple[list[Job], bool]:
        """The jobs that follow the id `after`, which need not exist any more, and whether there are more."""
        with self._lock:
            ids = self._ids
            if newest_first:
                end = len(ids) if after is None else bisect.bisect_left(ids, after)
                positions = range(end - 1, -1, -1)
            else:
                start = 0 if after is None else bisect.bisect_right(ids, after)
                positions = range(start, len(ids))
            return [self._by_id[ids[position]] for position in positions[:limit]], len(positions) > limit

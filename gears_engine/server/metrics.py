"""What `/metrics` reports. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gears_engine.runs.layout import Record
from gears_engine.server.table import JobTable

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)


class Metrics:
    def __init__(self, table: JobTable) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        self.accepted = self._counter("jobs_accepted", "Jobs that were accepted")
        self.refused = self._counter("requests_refused", "Requests that were refused", "code")
        self.healthy = Gauge("gears_healthy", "1 while /health passes", registry=self.registry)
        self._ended = self._counter("jobs_ended", "Jobs that have ended", "status")
        self._nfe = self._counter("nfe", "Transformer passes of completed jobs")
        self._device_seconds = self._counter("device_seconds", "Device time of completed jobs")
        self._seconds = Histogram(
            "gears_job_seconds", "Time from acceptance to completion", buckets=_SECONDS, registry=self.registry
        )
        for status in ("completed", "failed", "cancelled"):
            self._ended.labels(status)

        unfinished = Gauge("gears_jobs", "Jobs that have not ended", ["status"], registry=self.registry)
        unfinished.labels("queued").set_function(lambda: sum(not each.has_begun for each in table.searches()))
        unfinished.labels("in_progress").set_function(lambda: sum(each.has_begun for each in table.searches()))

    def note_ending(self, record: Record) -> None:
        result = record["result"]
        self._ended.labels("completed" if result else "failed").inc()
        if result:
            self._nfe.inc(result["nfe"])
            self._device_seconds.inc(result["device_seconds"])
            self._seconds.observe(record["ended_at"] - record["created_at"])

    def note_cancellation(self) -> None:
        self._ended.labels("cancelled").inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"gears_{name}", meaning, labels, registry=self.registry)

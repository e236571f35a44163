"""Keeps the runner going, and knows whether the server is healthy."""

import logging
import threading
import time
from collections.abc import Callable

from gears_engine.core.errors import ClosedError, DeviceError, GearsError, explain
from gears_engine.server.jobs import Jobs
from gears_engine.server.refusals import Refusal

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60.0
_CHORE_SECONDS = 1.0
_LONGEST_EXPIRY_SECONDS = 60.0
"""Each round of expiries rewrites the results, so rounds are few."""


class Supervisor:
    def __init__(self, jobs: Jobs, device_fault: Callable[[], DeviceError | None]) -> None:
        self._jobs = jobs
        self._device_fault = device_fault
        self._stopped = threading.Event()
        self._is_broken = False
        self._stalled_at: float | None = None

    def require_engine(self) -> None:
        if self._is_broken or self._device_fault():
            message = "the engine has failed, and the server must be restarted; jobs that were accepted then go on"
            raise Refusal(503, "engine_fault", message)

    def trouble(self) -> Refusal | None:
        """Why jobs are not being finished. Anyone may ask, so the details are left to the log."""
        try:
            self.require_engine()
        except Refusal as refusal:
            return refusal
        if self._is_stalled():
            return Refusal(503, "stalled", "jobs are waiting for the MLLM or the disk; the server's log says which")
        return None

    def work(self) -> None:
        """Search and commit until `stop`. After a fault of the device, finished jobs can still be fetched."""
        pause = FIRST_PAUSE_SECONDS
        while not self._stopped.is_set():
            try:
                self._jobs.runner.run(until_stopped=True)
            except ClosedError:
                raise
            except Exception as error:
                may_pass = isinstance(error, GearsError | OSError) and not isinstance(error, DeviceError)
                if not may_pass:
                    self._give_up(error)
                    return
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if self._is_stalled() else FIRST_PAUSE_SECONDS
                self._stalled_at = time.monotonic()
                log.warning("Jobs are stalled, and are tried again in %g s: %s", pause, explain(error))
                self._stopped.wait(pause)

    def do_chores(self) -> None:
        """Until `stop`, on a thread of its own."""
        expiry_seconds = min((self._jobs.expire_after or 0) / 10, _LONGEST_EXPIRY_SECONDS)
        last_expiry = time.monotonic()
        while not self._stopped.wait(_CHORE_SECONDS):
            try:
                if time.monotonic() - last_expiry > expiry_seconds:
                    last_expiry = time.monotonic()
                    self._jobs.expire()
                self._jobs.tidy()
            except OSError as error:
                log.warning("Cannot delete expired jobs: %s", error)

    def stop(self) -> None:
        self._stopped.set()
        self._jobs.runner.stop()

    def _is_stalled(self) -> bool:
        has_ended_one_since = self._stalled_at is None or self._jobs.last_ending > self._stalled_at
        return not has_ended_one_since and bool(self._jobs.table.searches())

    def _give_up(self, error: Exception) -> None:
        self._jobs.note_fault(error)
        self._is_broken = True
        log.error("The engine has failed, so restart the server: %s", explain(error))
        self._stopped.wait()

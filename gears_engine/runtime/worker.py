"""The one thread that owns the device."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import torch

from gears_engine.core.errors import (
    ClosedError,
    DeviceError,
    DeviceMemoryError,
    GearsError,
    explained,
    first_line,
)
from gears_engine.runtime.failures import drop_frames
from gears_engine.runtime.timeline import Timeline

T = TypeVar("T")

log = logging.getLogger(__name__)

_Job = tuple[Callable[[], object], Future[Any] | None]
"""A function, and the future that takes its error. Without one, an error ends the worker."""

_POLL_SECONDS = 0.0005
"""How often an idle worker looks whether the device has finished something."""
_CLOSE_SECONDS = 5
_OUT_OF_MEMORY = "the GPU ran out of memory; free some, or ask for a smaller size or fewer frames"


def resolve(future: Future[T], outcome: T | BaseException) -> None:
    """Settle `future`, unless its owner has cancelled it."""
    with contextlib.suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


class Worker:
    """Runs jobs in order, launching each while the device is still busy with the one before."""

    def __init__(self, device: torch.device) -> None:
        self.timeline = Timeline(device)
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._promises: set[Future[Any]] = set()
        self._stages_of_last_job = 0
        self._lock = threading.Lock()
        self._stop_reason: GearsError | None = None
        """Why it takes no more work, once that is so."""
        self.thread = threading.Thread(target=self._serve, name="gears-device", daemon=True)
        self.thread.start()

    @property
    def fault(self) -> DeviceError | None:
        """Why the device cannot be used any more, if it has failed."""
        return self._stop_reason if isinstance(self._stop_reason, DeviceError) else None

    def promise(self) -> Future[Any]:
        """A future that fails by itself if the device does, or the worker closes."""
        future: Future[Any] = Future()
        with self._lock:
            if self._stop_reason:
                raise self._stop_reason
            self._promises.add(future)
        future.add_done_callback(self._promises.discard)
        return future

    def post(self, job: Callable[[], None], future: Future[Any] | None = None) -> None:
        """Queue `job`. Its error goes to `future`, and it is skipped if that was cancelled."""
        self._jobs.put((job, future))

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Queue `function`, and return the future of its result."""
        future = self.promise()
        self.post(lambda: resolve(future, function()), future)
        return future

    def fail(self, error: Exception, *futures: Future[Any]) -> None:
        """Fail `futures`. If the error has left the device unusable, fail everything."""
        if self._on_gpu:
            torch.cuda.synchronize()  # Raises after a fatal error, which ends `_serve`.
        if isinstance(error, torch.OutOfMemoryError):
            # torch's text has the figures. The error itself is let go, since its frames hold tensors.
            cause = torch.OutOfMemoryError(str(error))
            error = DeviceMemoryError(_OUT_OF_MEMORY)
            error.__cause__ = cause
        elif isinstance(error, StopIteration):
            # asyncio cannot pass this one on, so its search would hang.
            error = explained(error, "a job on the device")
        drop_frames(error)
        for future in futures:
            resolve(future, error)

    @contextlib.contextmanager
    def failing(self, *futures: Future[Any]) -> Iterator[None]:
        """An error inside fails `futures`, and the job goes on after the block."""
        try:
            yield
        except Exception as error:
            self.fail(error, *futures)

    def close(self) -> bool:
        """Fail all that is pending. Returns whether the thread stopped, which a long job delays."""
        self._stop(ClosedError())
        self.post(lambda: None)  # Wakes the thread.
        self.thread.join(_CLOSE_SECONDS)
        if self.thread.is_alive():
            return False
        # A job that never ran holds its latents, and through its lane the weights.
        self._jobs = queue.SimpleQueue()
        return True

    def _stop(self, reason: GearsError) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            promises = list(self._promises)
        for future in promises:
            resolve(future, self._stop_reason)

    def _serve(self) -> None:
        try:
            if self._on_gpu:
                torch.cuda.set_device(self._device)
                torch.cuda.synchronize()  # Weights were loaded on another stream.
                torch.cuda.set_stream(torch.cuda.Stream())
            with torch.inference_mode():
                while not self._stop_reason:
                    self._run_next()
            if self._on_gpu:
                torch.cuda.synchronize()
        except BaseException as error:
            failure = DeviceError(f"the device failed: {first_line(error)}")
            failure.__cause__ = error
            log.info("The engine has stopped, because %s", failure)
            self._stop(failure)

    def _run_next(self) -> None:
        # The last job's stages stay in flight, so that the device has work while the next is
        # launched. Its last stage alone may be too short for that.
        self.timeline.retire(leave=self._stages_of_last_job)
        timeout = _POLL_SECONDS if self.timeline.has_pending() else None
        try:
            job, future = self._jobs.get(timeout=timeout)
        except queue.Empty:
            return

        launched_before = self.timeline.stages_launched
        if future is None:
            job()
        elif not future.done():
            try:
                job()
            except Exception as error:
                self.fail(error, future)
        launched = self.timeline.stages_launched - launched_before
        if launched:
            self._stages_of_last_job = launched

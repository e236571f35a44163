"""Hands the outcomes of searches to callers, so that no use of a future can stall the engine."""

import threading
import weakref
from concurrent.futures import Future
from typing import TypeVar

from gears_engine.core.errors import ClosedError, GearsError
from gears_engine.runtime.worker import resolve

T = TypeVar("T")


class Delivery:
    def __init__(self) -> None:
        self.engine_threads: set[threading.Thread] = set()
        """The threads that searches need. Rewards, diagnosers and methods run on them."""
        self._callback_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.Lock()

    def forbid_on_engine_threads(self, action: str) -> None:
        if threading.current_thread() in self.engine_threads:
            reason = "the engine is waiting for it to return"
            raise GearsError(f"a reward, diagnoser or method cannot {action}: {reason}")

    def future_of(self, search: Future[T], events_thread: threading.Thread | None = None) -> Future[T]:
        """A caller's future for `search`. Its callbacks get a thread, and may use the engine."""
        promised: Future[T] = _SearchFuture(self, events_thread)
        # Weakly, since a cycle would keep the result's video until the garbage collector next runs.
        search_if_alive = weakref.ref(search)

        def stop_if_cancelled(promised: Future[T]) -> None:
            if promised.cancelled():
                # Only this wakes `concurrent.futures.wait`.
                promised.set_running_or_notify_cancel()
                live_search = search_if_alive()
                if live_search is not None:
                    live_search.cancel()

        promised.add_done_callback(stop_if_cancelled)
        search.add_done_callback(lambda search: self._deliver(search, promised))
        return promised

    def close(self) -> None:
        """Wait for the callbacks that are running, except one that is itself closing the engine."""
        with self._lock:
            threads = set(self._callback_threads) - {threading.current_thread()}
        for thread in threads:
            thread.join()

    def _deliver(self, search: Future[T], promised: Future[T]) -> None:
        if promised.cancelled():
            return
        outcome = _outcome_of(search)
        # One thread each, because a callback may wait for any other search.
        # It is no daemon, so Python waits for it before it exits.
        thread = threading.Thread(
            target=resolve,
            args=(promised, outcome),
            name="gears-callback",
            daemon=False,
        )
        try:
            with self._lock:
                thread.start()
                self._callback_threads.add(thread)
        except RuntimeError:  # Python is exiting, and starts no more threads.
            resolve(promised, outcome)


def _outcome_of(search: Future[T]) -> T | BaseException:
    """Its result or its error. If its caller did not cancel it, the engine's closing did."""
    if search.cancelled():
        return ClosedError()
    error = search.exception()
    return search.result() if error is None else error


class _SearchFuture(Future[T]):
    """Refuses a wait that could never end."""

    def __init__(self, delivery: Delivery, events_thread: threading.Thread | None) -> None:
        super().__init__()
        self._events_thread = events_thread
        self._delivery = delivery

    def result(self, timeout: float | None = None) -> T:
        self._forbid_endless_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._forbid_endless_wait()
        return super().exception(timeout)

    def _forbid_endless_wait(self) -> None:
        if self.done():
            return
        self._delivery.forbid_on_engine_threads("wait for a search")
        if threading.current_thread() is self._events_thread:
            raise GearsError("on_event cannot wait for its own search, which ends after its last event")

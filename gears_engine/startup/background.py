"""Work of start-up that goes on while the first searches draft."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Run `work` on a thread that does not keep the process alive. Its future cannot be cancelled."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def raise_if_failed(futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        if future.done():
            future.result()


def after_all(futures: Sequence[Future[Any]], then: Callable[[], None]) -> Future[None]:
    """Done once all `futures` are and `then` has run. It fails as soon as any of them does."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()
    lock = threading.Lock()

    def look(_: object = None) -> None:
        with lock:
            if outcome.done():
                return
            have_ended = all(future.done() for future in futures)
            try:
                raise_if_failed(futures)
                if not have_ended:
                    return
                then()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    for future in futures:
        future.add_done_callback(look)
    look()
    return outcome

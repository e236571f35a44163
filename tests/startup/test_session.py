"""The order of start-up's phases, and what is closed when one of them fails."""

import threading

import pytest

from gears_engine import GearsError, LocalDiagnoser
from gears_engine.startup import session
from gears_engine.startup.choices import checked_choices
from tests.support.plugins import Suffixer


class LoadFailed(Exception):
    pass


@pytest.fixture
def events(monkeypatch):
    """What start-up has done so far. Loading always fails."""
    events = []

    def load_models(plan, fetched, load_reward):
        events.append("load")
        raise LoadFailed

    monkeypatch.setattr(session, "fetch_all", lambda *_: events.append("fetch"))
    monkeypatch.setattr(session, "load_models", load_models)
    return events


def watched(diagnoser, events):
    async def start():
        events.append("start")

    async def close():
        events.append("close")

    diagnoser.start = start
    diagnoser.close = close
    return diagnoser


def open_with(diagnoser):
    return session.open_session(checked_choices("mini", device="cpu", diagnoser=diagnoser))


def test_an_endpoint_starts_before_any_download(events):
    with pytest.raises(LoadFailed):
        open_with(watched(Suffixer(), events))
    assert events == ["start", "fetch", "load", "close"]


def test_a_local_mllm_starts_after_the_downloads_and_before_the_memory_is_planned(events):
    with pytest.raises(LoadFailed):
        open_with(watched(LocalDiagnoser("some/mllm", "cpu"), events))
    assert events == ["fetch", "start", "load", "close"]


def test_a_diagnoser_that_fails_to_start_is_closed_and_no_thread_is_left(events):
    async def refuse():
        raise ConnectionError("nobody is there")

    diagnoser = watched(Suffixer(), events)
    diagnoser.start = refuse
    threads_before = set(threading.enumerate())
    with pytest.raises(GearsError, match="nobody is there"):
        open_with(diagnoser)
    assert events == ["close"]
    assert set(threading.enumerate()) <= threads_before

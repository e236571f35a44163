"""Whatever a user's reward, diagnoser, method or callback does, it ends in a result or a `GearsError`."""

import asyncio
import gc
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import Future, wait

import pytest
import torch

from gears_engine import ClosedError, DeviceMemoryError, Diagnosis, EndpointError, GearsError, InputError, SearchError
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.search import METHODS
from gears_engine.startup import session
from tests.support.plugins import ColourReward, Suffixer

pytestmark = pytest.mark.timeout(120)

SMALL = {"size": (16, 16), "frames": 1, "steps": 2, "population": 2, "checkpoints": (1, 0.9)}
RAISED = [StopIteration, StopAsyncIteration, SystemExit, KeyboardInterrupt, asyncio.CancelledError, KeyError]
PATIENCE = 60


class Plugins(Suffixer, ColourReward):
    """A reward, a diagnoser and a method in one. For the prompt "odd", the part named `where` returns `act()`."""

    where = act = None

    def _acts(self, where, prompt):
        return (where, prompt) == (self.where, "odd")

    def score(self, video, prompt, fps):
        return self.act() if self._acts("reward", prompt) else super().score(video, prompt, fps)

    async def diagnose(self, case):
        return self.act() if self._acts("diagnose", case.original_prompt) else Diagnosis(case.prompt)

    async def expand(self, prompt, seed):
        return self.act() if self._acts("expand", prompt) else Diagnosis(prompt)

    async def method(self, ctx):
        async def task():
            return self.act()

        winner = await METHODS["gears"](ctx)
        if self._acts("task", ctx.prompt):
            return await ctx.start(task())
        return self.act() if self._acts("method", ctx.prompt) else winner


PLACES = ["reward", "diagnose", "expand", "method", "task"]


@pytest.fixture
def plugins(monkeypatch):
    plugins = Plugins()
    monkeypatch.setitem(METHODS, "mine", plugins.method)
    return plugins


@pytest.fixture
def engine(open_engine, plugins):
    return open_engine(reward=plugins, diagnoser=plugins, method="mine", expand_prompt=True, **SMALL)


def raising(error):
    def act(*_):
        raise error

    return act


def causes(error):
    return [] if error is None else [error, *causes(error.__cause__)]


@pytest.mark.parametrize("where", PLACES)
def test_an_error_in_a_plugin_is_the_cause_of_a_search_error_and_spares_other_searches(engine, plugins, where):
    for kind in RAISED:
        plugins.where, plugins.act = where, raising(kind("on purpose"))
        odd, plain = engine.submit("odd"), engine.submit("plain")
        error = odd.exception(PATIENCE)
        assert type(error) is SearchError, kind
        assert kind in map(type, causes(error))
        assert plain.result(PATIENCE).prompt == "plain"


def test_the_error_names_the_plugin_and_shows_the_line_that_raised(engine, plugins):
    plugins.where, plugins.act = "reward", lambda: next(iter([]))
    with pytest.raises(SearchError, match=r"^the reward Plugins raised StopIteration$") as failure:
        engine.generate("odd")
    assert "lambda: next(iter([]))" in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("where", ["reward", "diagnose"])
def test_a_plugin_that_runs_out_of_memory_says_so(engine, plugins, where):
    plugins.where, plugins.act = where, raising(torch.OutOfMemoryError())
    with pytest.raises(DeviceMemoryError):
        engine.generate("odd")


@pytest.mark.parametrize("where", PLACES)
def test_an_answer_of_the_wrong_type_is_named(engine, plugins, where):
    for answer in (None, "sharper", {"vq": "a"}, ["1", "2", "3"], Diagnosis(5), Diagnosis("ok", input_tokens=None)):
        plugins.where, plugins.act = where, lambda answer=answer: answer
        with pytest.raises(GearsError, match=r"must return|Diagnosis holds"):
            engine.generate("odd")


@pytest.mark.parametrize("where", PLACES)
def test_a_plugin_that_would_wait_for_its_own_engine_is_refused_at_once(engine, plugins, where):
    waits = [
        lambda: engine.generate("plain"),
        lambda: engine.submit("plain").result(),
        lambda: list(engine.generate_many(["plain"])),
        engine.close,
    ]
    for act in waits:
        plugins.where, plugins.act = where, act
        assert "the engine is waiting for it" in str(engine.submit("odd").exception(PATIENCE))
    assert engine.generate("plain").prompt == "plain"


def test_errors_while_the_engine_opens_and_closes_name_the_plugin(open_engine, monkeypatch):
    async def broken(*_):
        raise KeyError("on purpose")

    def diagnoser(**methods):
        return type("Mine", (Suffixer,), methods)()

    with pytest.raises(EndpointError, match="starting the diagnoser Mine raised KeyError"):
        open_engine(diagnoser=diagnoser(start=broken, close=broken))
    with pytest.raises(InputError, match="describing the diagnoser Mine raised TypeError"):
        open_engine(diagnoser=diagnoser(describe=lambda self: None), **SMALL)
    with pytest.raises(GearsError, match="closing the diagnoser Mine raised KeyError"):
        open_engine(diagnoser=diagnoser(close=broken), **SMALL).close()
    monkeypatch.setitem(METHODS, "broken", broken)
    with pytest.raises(SearchError, match="the method broken raised KeyError"):
        open_engine(method="broken")


def test_a_method_that_fails_only_on_the_scores_of_a_plan_runs(open_engine, monkeypatch):
    async def divides(ctx):
        draft = await ctx.draft(0)
        return ctx.best([draft], lambda scores: 1 / scores.total)

    monkeypatch.setitem(METHODS, "divides", divides)
    assert open_engine(**SMALL).generate("a koala", method="divides").winner == "c0"


def test_errors_in_callbacks_stop_no_more_than_their_own_call(engine, caplog):
    engine.executor.listen(raising(StopIteration()))
    assert engine.generate("plain").nfe > 0
    assert caplog.text.count("The listener raised StopIteration") == 1
    with pytest.raises(GearsError, match="on_error raised StopIteration"):
        list(engine.generate_many([""], on_error=raising(StopIteration())))
    with pytest.raises(KeyError):
        list(engine.generate_many([""], on_error=raising(KeyError())))
    with pytest.raises(GearsError, match="journals raised KeyError"):
        list(engine.generate_many(["plain"], journals=raising(KeyError())))


def called_back(engine, callback):
    """What `callback` returns when it is called for a search that ends after it was added."""
    held, answer = threading.Event(), Future()
    engine.executor.worker.post(held.wait)
    engine.submit("first").add_done_callback(lambda _: answer.set_result(callback()))
    held.set()
    return answer.result(PATIENCE)


def test_a_done_callback_may_search_and_close(engine):
    assert called_back(engine, lambda: engine.generate("second")).prompt == "second"
    assert called_back(engine, lambda: engine.submit("third").result()).prompt == "third"
    assert called_back(engine, lambda: called_back(engine, lambda: "nested")) == "nested"
    called_back(engine, engine.close)
    with pytest.raises(ClosedError):
        engine.generate("late")


def test_closing_waits_for_callbacks_and_ends_the_searches_that_they_wait_for(engine):
    entered, errors = threading.Event(), []

    def callback(_):
        endless = engine.submit("second", steps=1000, population=200)
        entered.set()
        errors.append(type(endless.exception()))

    engine.submit("first", steps=20).add_done_callback(callback)
    assert entered.wait(PATIENCE)
    engine.close()
    assert errors == [ClosedError]


def test_cancelling_a_future_stops_its_search_and_wakes_those_who_wait(engine):
    started = threading.Event()
    engine.executor.listen(lambda event: started.set())
    endless = engine.submit("first", steps=1000, population=200)
    assert started.wait(PATIENCE)
    assert endless.cancel()
    assert wait([endless], PATIENCE).done == {endless}
    assert engine.submit("second").result(PATIENCE).prompt == "second"  # It would wait its turn behind the first.


def test_a_program_exits_with_a_callback_and_a_search_still_running():
    program = """
from gears_engine import Engine
engine = Engine.from_pretrained("mini", device="cpu", method="base", steps=2, frames=5)
first = engine.submit("a red circle")
first.add_done_callback(lambda _: print(engine.generate("a blue square").prompt))
first.result()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stdout) == (0, "a blue square\n"), done.stderr


@pytest.mark.parametrize(
    ("where", "method"), [("diagnose", "gears"), ("method", "mine"), *(("reward", name) for name in METHODS)]
)
def test_a_kept_error_keeps_no_video_or_latent_alive(engine, plugins, monkeypatch, where, method):
    tracked, evaluate, score = [], DeviceExecutor.evaluate, ColourReward.score

    async def tracking_evaluate(self, state, *arguments):
        tracked.append(weakref.ref(state))
        evaluation = await evaluate(self, state, *arguments)
        tracked.append(weakref.ref(evaluation.video.frames))
        return evaluation

    def tracking_score(self, video, prompt, fps):
        tracked.append(weakref.ref(video))
        return video.no_such_attribute if where == "reward" else score(self, video, prompt, fps)

    monkeypatch.setattr(DeviceExecutor, "evaluate", tracking_evaluate)
    monkeypatch.setattr(Plugins, "score", tracking_score)
    plugins.where, plugins.act = where, lambda: 1 / 0
    errors = []
    gc.disable()  # A GPU's memory must not wait for the collector, which knows nothing of it.
    try:
        results = engine.generate_many(["odd"] * 5, method=method, on_error=lambda _, error: errors.append(error))
        assert list(results) == []
        engine.close()
        alive = [reference for reference in tracked if reference() is not None]
    finally:
        gc.enable()
    assert (len(errors), len(alive)) == (5, 0)
    assert len(tracked) >= 10


def test_expansion_needs_a_diagnoser_that_can_expand(open_engine, monkeypatch):
    with pytest.raises(InputError, match=r"Suffixer cannot.*async def expand"):
        open_engine(**SMALL).submit("a koala", expand_prompt=True)
    with pytest.raises(InputError, match="this engine has none"):
        open_engine(diagnoser=None, diagnosis=False, **SMALL).submit("a koala", expand_prompt=True)
    monkeypatch.setattr(session, "fetch_all", lambda *_, **__: pytest.fail("models were looked for"))
    with pytest.raises(InputError, match="Suffixer cannot"):
        open_engine(expand_prompt=True)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_every_method_drafts_from_the_expanded_prompt_also_without_diagnosis(open_engine, method):
    options = {"reward": None, "diagnoser": None, "diagnosis": False, "expand_prompt": True}
    result = open_engine("mini", method=method, **options, **SMALL).generate("a red circle")
    assert result.prompt == "a red circle" != result.expanded_prompt
    assert {candidate.prompt for candidate in result.candidates} == {result.expanded_prompt}
    assert result.cost.mllm_calls == 1

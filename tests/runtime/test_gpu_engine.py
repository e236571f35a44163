"""The graphed path, on the tiny checkpoint."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gears_bench.compiles import count_compiles
from gears_engine import Engine, Item, Tuning
from gears_engine.weights.transfer import download
from gears_kernels.recorder import Recorder
from tests.support.plugins import ColourReward, Suffixer, same_result
from tests.support.wan import SETTINGS

pytestmark = pytest.mark.gpu

LONG = "a long and winding prompt " * 8


@pytest.fixture(scope="module")
def engine(tiny_wan):
    options = {"reward": ColourReward(), "diagnoser": Suffixer(), "tuning": Tuning(max_batch=6), **SETTINGS}
    with Engine.from_pretrained(tiny_wan, **options) as engine:
        yield engine


def distance(first, second):
    return np.abs(first.video.astype(int) - second.video).mean()


def test_the_tuned_path_is_in_force(engine):
    assert engine.environment["rejected_kernels"] == {}
    assert [engine.environment["tuning"][name] for name in ("compile", "graphs")] == [False, True]
    assert set(engine.environment["kernels"].values()) <= {"portable", "flash-attn-3", "hopper", "cudnn"}


@pytest.mark.parametrize("prompt", ["a koala", LONG], ids=["short", "long"])
def test_the_tuned_path_makes_the_video_that_the_cpu_does(engine, open_engine, prompt):
    on_cpu = open_engine(method="base")
    wanted = on_cpu.generate(prompt)
    assert distance(engine.generate(prompt, method="base"), wanted) < 0.1 * distance(
        on_cpu.generate(prompt, seed=1), wanted
    )


def test_nothing_compiles_after_warm_up(engine):
    with count_compiles() as compiles:
        list(engine.generate_many(["a", "x" * 31, LONG, "y" * 700, "a koala"]))
    assert compiles.total() == 0
    with count_compiles() as compiles:
        engine.generate("a koala", frames=5, method="base")
    assert compiles["cuda graphs"] > 0


@pytest.mark.parametrize("switch", [{"compile": True}, {"fused_kernels": False}], ids=str)
def test_blocks_are_compiled_on_request_and_where_kernels_are_missing(engine, open_engine, switch):
    with count_compiles() as compiles:
        compiled = open_engine(device="cuda", method="base", tuning=Tuning(max_batch=1, **switch))
    assert compiled.environment["tuning"]["compile"] and compiles["torch.compile"] > 0
    with count_compiles() as compiles:
        assert distance(compiled.generate("a koala"), engine.generate("a koala", method="base")) < 1
    assert compiles.total() == 0


def test_replays_do_not_overwrite_what_an_earlier_search_holds(engine):
    first, other, again = (
        engine.generate(prompt, keep_candidates=True) for prompt in ("a koala", "a panda", "a koala")
    )
    assert same_result(first, again)
    assert not same_result(first, other)
    assert distance(first, engine.generate("a koala", guidance=2)) > 1
    for candidate in first.candidates:
        assert candidate.scores.total == pytest.approx(3 * candidate.video.mean())


def test_an_item_is_the_same_bit_for_bit_alone_and_batched_with_others(engine):
    items = [Item("a cat", 1), Item(LONG), Item("a koala", 0), Item("rain", negative_prompt="sun")]
    for item, batched in zip(items, list(engine.generate_many(items)), strict=True):
        assert same_result(engine.generate(item), batched)


def test_a_new_shape_is_captured_while_other_threads_use_the_gpu(engine, caplog):
    stop = threading.Event()

    def copy_frames():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                torch.ones(1000, device="cuda").cpu()

    with ThreadPoolExecutor(3) as threads:
        noise = threads.submit(copy_frames)
        try:
            results = list(threads.map(lambda frames: engine.generate("a koala", frames=frames), [13, 9]))
        finally:
            stop.set()
    noise.result()
    assert [len(result.video) for result in results] == [13, 9]
    assert same_result(results[1], engine.generate("a koala"))
    assert "capture failed" not in caplog.text


def test_a_failed_capture_falls_back_and_says_so(engine, open_engine, monkeypatch, caplog):
    capture, calls = Recorder.capture, itertools.count()

    def failing(self, function):
        is_step = hasattr(function, "func") and next(calls) == 1
        return capture(self, (lambda: torch.ones(1, device="cuda").item()) if is_step else function)

    monkeypatch.setattr(Recorder, "capture", failing)
    eager = open_engine(device="cuda", tuning=Tuning(max_batch=2))
    assert "capture failed" in caplog.text
    assert eager.environment["tuning"]["graphs"] is False
    assert distance(eager.generate("a koala", method="base"), engine.generate("a koala", method="base")) < 1


def test_a_result_may_be_dropped_while_a_graph_is_captured():
    """A search's frames and journal entries are freed on other threads, at any moment."""
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1000, device="cuda")
        results = [download(x + 1)]
        torch.cuda.synchronize()

        def step():
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(results.clear).result()
            return x + 1

        replay = Recorder().capture(step)
        found = download(replay())
        torch.cuda.synchronize()
    assert found.tolist() == [2] * 1000

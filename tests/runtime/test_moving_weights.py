"""Weights that do not fit the device move once a stage, and not once a candidate."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from gears_engine import SearchError, Tuning
from gears_engine.models.base_backbone import BaseBackbone
from gears_engine.models.block_stack import BlockStack
from gears_engine.runtime import evaluator, timeline, turns
from gears_engine.runtime.lanes import Lane
from gears_engine.weights import memory
from tests.support.plugins import ColourReward, Suffixer, same_result
from tests.support.runs import until
from tests.support.wan import save_tiny_a14b

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = {"size": (32, 32), "frames": 1, "steps": 12}
PROGRESSIVE = {"progressive": True, "grow_at": 0.97}
FOUR_STEPS = {"steps": 4, "timesteps": (1000, 937.5, 833.33, 625)}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine the searches may need longer to send their next requests."""
    monkeypatch.setattr(turns, "SETTLING_SECONDS", 0.1)


@pytest.fixture(scope="module")
def a14b(tmp_path_factory):
    return save_tiny_a14b(tmp_path_factory.mktemp("a14b"))


@pytest.fixture
def swaps(monkeypatch):
    """An entry for each time that an expert's weights were really copied in."""
    seen = []
    swap_in = BlockStack.swap_in

    def recording_swap_in(stack):
        if not stack.is_resident:
            seen.append(stack)
        swap_in(stack)

    monkeypatch.setattr(BlockStack, "swap_in", recording_swap_in)
    return seen


@pytest.fixture
def open_both(open_engine, a14b, monkeypatch, swaps, weights_copied_as_on_a_gpu):
    """Opens an engine in which both experts fit, and then one in which they take turns."""

    def open_both(**options):
        roomy = open_engine(a14b, **SMALL | options)
        sizes = [stack.block_sizes() for stack in roomy.executor.backbone.stacks]
        one_expert = sum(map(max, *sizes))
        monkeypatch.setattr(memory, "plan", lambda *_, **__: memory.Plan(block_budget=one_expert))
        swapping = open_engine(a14b, **SMALL | options)
        swaps.clear()
        return roomy, swapping

    return open_both


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [FOUR_STEPS, PROGRESSIVE], ids=["four steps", "progressive"])
def test_a_search_swaps_once_and_opens_no_lane(open_both, swaps, monkeypatch, device, changes):
    roomy, swapping = open_both(device=device, tuning=Tuning(max_batch=1), **changes)
    monkeypatch.setattr(Lane, "__init__", lambda *_: pytest.fail("the warm-up missed a lane"))
    wanted = roomy.generate("a koala")
    assert (wanted.cost.small_nfe > 0, swaps) == (changes is PROGRESSIVE, [])

    assert same_result(swapping.generate("a koala"), wanted)
    assert len(swaps) == 1
    assert same_result(swapping.generate("a koala"), wanted)
    assert len(swaps) == 3
    assert swapping.estimate().pace.swap_seconds > roomy.estimate().pace.swap_seconds == 0


def test_searches_in_flight_share_their_swaps_and_a_stream_needs_two_each_at_most(open_both, swaps):
    roomy, swapping = open_both(population=3, diagnoser=Suffixer(lambda case: 0.05), **FOUR_STEPS)
    prompts = ["a koala", "a cat", "rain"]
    wanted = list(roomy.generate_many(prompts))

    held = threading.Event()
    worker = swapping.executor.worker
    worker.post(held.wait)
    with mock.patch.object(worker, "post", wraps=worker.post) as post:
        futures = [swapping.submit(prompt) for prompt in prompts]
        # A search is in flight only once the event loop has asked for its drafts.
        until(lambda: post.call_count >= 3 * len(prompts))
    held.set()
    assert all(map(same_result, [future.result() for future in futures], wanted))
    assert len(swaps) == 1

    swaps.clear()
    assert all(map(same_result, swapping.generate_many(prompts), wanted))
    assert 2 < len(swaps) <= 2 * len(prompts)


def test_under_a_time_limit_the_first_draft_does_not_wait_for_its_stage(open_both):
    _, swapping = open_both(method="best-of-n", population=20)
    result = swapping.generate("a koala", time_limit=1e-6)
    assert result.cut_short
    assert result.nfe < swapping.estimate().nfe / 2


class Offloaded(ColourReward):
    is_offloaded = True

    def __init__(self):
        self.visits = []
        self.is_on_device = False

    @contextmanager
    def on_device(self):
        self.visits.append(0)
        self.is_on_device = True
        try:
            yield
        finally:
            self.is_on_device = False

    def score(self, video, prompt, fps):
        if prompt == "doomed":
            raise ValueError(prompt)
        if self.is_on_device:
            self.visits[-1] += 1
        return super().score(video, prompt, fps)


@pytest.mark.parametrize("device", DEVICES)
def test_an_offloaded_reward_scores_a_stage_in_one_visit(open_engine, device):
    reward = Offloaded()
    engine = open_engine(reward=reward, device=device, tuning=Tuning(max_batch=1), **SMALL | {"steps": 4})
    gathered = engine.generate("a koala", keep_candidates=True)
    assert reward.visits == [6, 2, 2]
    for candidate in gathered.candidates:
        assert candidate.scores.total == pytest.approx(3 * candidate.video.mean()), candidate.id

    reward.is_offloaded = False
    assert same_result(engine.generate("a koala"), gathered)
    reward.is_offloaded = True

    reward.visits.clear()
    engine.generate("a koala", method="best-of-n", population=11)
    assert reward.visits == [8, 3]

    doomed, sound = (engine.submit(prompt, method="base") for prompt in ("doomed", "a cat"))
    assert isinstance(doomed.exception(), SearchError)
    assert sound.result().winner == "c0"


def test_a_gathered_video_is_read_back_only_after_the_device_has_delivered_it(open_engine, monkeypatch):
    """As on a busy GPU, a copy to the host holds nothing until the host has waited for it."""
    on_their_way = []

    def late_download(tensor):
        copy = torch.zeros_like(tensor)
        on_their_way.append((copy, tensor.clone()))
        return copy

    def arrive(event):
        while on_their_way:
            copy, tensor = on_their_way.pop()
            copy.copy_(tensor)

    engine = open_engine(reward=Offloaded(), method="base", **SMALL)
    wanted = engine.generate("a koala")
    monkeypatch.setattr(evaluator, "download", late_download)
    monkeypatch.setattr(timeline._HostEvent, "synchronize", arrive)
    assert same_result(engine.generate("a koala"), wanted)


@pytest.mark.parametrize("hurry", [{"time_limit": 1000}, {"on_event": lambda event: None}], ids=["limit", "events"])
def test_a_search_in_a_hurry_gets_each_score_at_once(open_engine, hurry):
    reward = Offloaded()
    open_engine(reward=reward, method="best-of-n", population=2, **SMALL).generate("a koala", **hurry)
    assert reward.visits == []


@pytest.mark.usefixtures("weights_copied_as_on_a_gpu")
def test_an_offloaded_text_encoder_takes_a_stages_prompts_in_one_visit(open_engine, a14b, monkeypatch):
    wanted = open_engine(a14b, **SMALL | FOUR_STEPS).generate("a koala")
    monkeypatch.setattr(memory, "plan", lambda *_, **__: memory.Plan(text_encoder_bytes=0))
    engine = open_engine(a14b, reward=Offloaded(), **SMALL | FOUR_STEPS)
    visits = []
    text_rows_of_many = BaseBackbone.text_rows_of_many

    def recording(backbone, prompts):
        visits.append(len(prompts))
        return text_rows_of_many(backbone, prompts)

    monkeypatch.setattr(BaseBackbone, "text_rows_of_many", recording)
    assert same_result(engine.generate("a koala"), wanted)
    # The prompt, for both experts; then two repairs at each checkpoint.
    assert visits == [1, 2, 2]

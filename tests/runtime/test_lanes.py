"""What a lane does only on a GPU, with stand-ins for the GPU's parts."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo  # Now, so that its import does not see the stand-ins.

from gears_engine import Tuning
from gears_engine.core.types import Geometry
from gears_engine.core.work import BatchKey
from gears_engine.models.backbone import DecodeMode
from gears_engine.runtime import graphs, lanes, runner
from gears_engine.runtime.batcher import batch_sizes
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.timeline import Timeline

GEOMETRY = Geometry(width=16, height=16, frames=1)
CPU = torch.device("cpu")


class FakeBackbone:
    """It says that it is on a GPU, and writes down its launches."""

    device = SimpleNamespace(type="cuda")
    decode_modes = tuple(DecodeMode)
    decode_mode = DecodeMode.FASTEST

    def __init__(self, tokens=4, slot_bytes=1, leanest_needed=DecodeMode.FASTEST, is_streamed=False):
        self.streams_blocks = is_streamed
        self.tokens = tokens
        self.slot_bytes = slot_bytes
        self.leanest_needed = leanest_needed
        self.launches = []
        self.ops = SimpleNamespace(solver_step=self.solver_step)

    def latent_shape(self, geometry):
        return self.tokens, 2

    def denoiser(self, geometry, slots, branches, expert, has_image):
        return mock.Mock(variants=["only"], side_effect=self.predict)

    def predict(self, latents, timesteps, slots, variant, branches):
        self.launches.append(f"slots {slots.tolist()} x {branches}")
        return latents.expand(branches, -1, -1)

    def solver_step(self, state, prediction, index, coefficients):
        if prediction is None:
            self.launches.append("noise")

    def decode(self, latent, geometry, mode):
        self.launches.append("decode")
        if mode < self.leanest_needed:
            raise torch.OutOfMemoryError
        return torch.zeros(1, 16, 16, 3)

    def tokenize(self, prompt):
        return ()

    def encode(self, tokens):
        self.launches.append("encode")


@pytest.fixture
def lanes_on(monkeypatch):
    """Makes the `Lanes` of a fake backbone, whose launches also show rehearsals and captures."""

    def on_cpu(factory):
        return lambda *arguments, device=None, **options: factory(*arguments, **options)

    monkeypatch.setattr(torch, "zeros", on_cpu(torch.zeros))
    monkeypatch.setattr(torch, "arange", on_cpu(torch.arange))
    monkeypatch.setattr(runner, "upload", lambda values, dtype, device: torch.tensor(values, dtype=dtype))

    def lanes_on(backbone, slots):
        launches = backbone.launches

        @contextmanager
        def rehearsal():
            launches.append("rehearsal starts")
            yield
            launches.append("rehearsal ends")

        def capture(function):
            function()
            launches[-1] = f"graph of {launches[-1]}"
            return function

        monkeypatch.setattr(lanes, "rehearsal", rehearsal)
        monkeypatch.setattr(graphs, "_make_room", lambda: None)
        monkeypatch.setattr(graphs, "Recorder", lambda: SimpleNamespace(capture=capture))
        return lanes.Lanes(backbone, Tuning(max_batch=slots), Timeline(CPU))

    return lanes_on


@pytest.fixture
def warm_up(lanes_on):
    """Opens a lane on `backbone`, and returns what it launched."""

    def warm_up(backbone, slots, reuses_guidance=False):
        key = BatchKey(GEOMETRY, branches=2, reuses_guidance=reuses_guidance)
        lanes_on(backbone, slots).get(key, Ticket(0, keys=[key]))
        return backbone.launches

    return warm_up


def search_at(all_lanes, side):
    """The ticket of a search with a half-size lane and two experts, which has used only the first."""
    full = BatchKey(Geometry(side, side, 1), branches=2, reuses_guidance=False)
    small = full._replace(geometry=Geometry(side // 2, side // 2, 1))
    ticket = Ticket(0, keys=[small, full, full._replace(expert=1)])
    all_lanes.reserve(ticket, small)
    all_lanes.get(small, ticket)
    return ticket


def sides_of(all_lanes):
    return sorted({lane.key.geometry.width for lane in all_lanes})


def test_the_lanes_of_a_search_share_one_pool_with_those_of_similar_sizes_only(lanes_on):
    all_lanes = lanes_on(FakeBackbone(), slots=1)
    first = search_at(all_lanes, side=32)
    other = search_at(all_lanes, side=48)
    similar = search_at(all_lanes, side=36)
    pools = [{all_lanes.get(key, ticket).graphs for key in ticket.keys} for ticket in (first, other, similar)]
    assert [len(pool) for pool in pools] == [1, 1, 1]
    assert pools[2] == pools[0] != pools[1]


def test_a_running_search_keeps_even_the_lanes_that_it_has_yet_to_use(lanes_on):
    all_lanes = lanes_on(FakeBackbone(), slots=1)
    running = search_at(all_lanes, side=32)
    waiting_lanes = list(all_lanes)
    for side in (48, 80, 112):
        search_at(all_lanes, side).end()
    assert all(all_lanes.get(lane.key, running) is lane for lane in waiting_lanes)
    assert sides_of(all_lanes) == [16, 32, 40, 56, 80, 112]

    running.end()
    search_at(all_lanes, side=144)
    assert sides_of(all_lanes) == [56, 72, 112, 144]


def test_every_form_of_a_step_is_rehearsed_and_then_captured_largest_first(warm_up):
    steps = ["slots [0, 1] x 2", "slots [0, 1] x 1", "slots [0] x 2", "slots [0] x 1"]
    rehearsed = ["rehearsal starts", "noise", *steps, "decode", "encode", "rehearsal ends"]
    captured = [f"graph of {launch}" for launch in [*steps, "decode"]]
    assert warm_up(FakeBackbone(), slots=2, reuses_guidance=True) == rehearsed + captured


@pytest.mark.parametrize(
    ("slots", "leanest_needed"),
    [(1, DecodeMode.FASTEST), (2, DecodeMode.SMALLEST_CHUNKS)],
    ids=["a large video", "after running out of memory"],
)
def test_a_decode_that_needs_much_memory_is_not_captured(warm_up, slots, leanest_needed):
    launches = warm_up(FakeBackbone(leanest_needed=leanest_needed), slots)
    assert launches[-1] == "graph of slots [0] x 2"


@pytest.mark.parametrize(
    ("tokens", "slot_bytes", "branches", "slots"),
    [(32_760, 1, 2, 1), (4096, 1, 2, 4), (4096, 1, 1, 8), (16, 1, 2, 64), (16, 2**28, 2, 4)],
)
def test_a_gpu_gets_the_slots_that_fill_it_and_fit(tokens, slot_bytes, branches, slots):
    on_gpu = lanes.Lanes(FakeBackbone(tokens, slot_bytes), Tuning(), Timeline(CPU))
    assert on_gpu.slots(BatchKey(GEOMETRY, branches, reuses_guidance=False)) == slots


@pytest.mark.parametrize(("tokens", "resident", "streamed"), [(3510, 4, 7), (14_040, 1, 1), (8192, 2, 2)])
def test_small_passes_get_more_slots_where_they_must_hide_the_copies_of_blocks(tokens, resident, streamed):
    key = BatchKey(GEOMETRY, branches=2, reuses_guidance=False)
    backbones = [FakeBackbone(tokens, is_streamed=is_streamed) for is_streamed in (False, True)]
    slots = [lanes.Lanes(backbone, Tuning(), Timeline(CPU)).slots(key) for backbone in backbones]
    assert slots == [resident, streamed]


def test_batch_sizes_thin_out_above_eight_and_include_a_full_batch():
    assert batch_sizes(3) == [1, 2, 3]
    assert batch_sizes(50) == [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 50]


@pytest.mark.parametrize(("free_bytes", "releases"), [(9, 1), (10, 0)])
def test_a_capture_releases_torchs_cache_only_if_memory_is_short(monkeypatch, free_bytes, releases):
    cuda = mock.Mock(mem_get_info=lambda: (free_bytes, 80), memory_reserved=lambda: 10)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(graphs, "Recorder", mock.Mock())
    graphs.Graphs(enabled=True).prepare(print)
    assert cuda.empty_cache.call_count == releases

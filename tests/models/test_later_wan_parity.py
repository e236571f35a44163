"""Whole rollouts and decodes of Wan2.2 and the distilled models, against the stock diffusers pipelines."""

import asyncio

import numpy as np
import pytest
import torch
from diffusers import AnyFlowPipeline, FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline

from gears_engine import Item, Tuning
from gears_engine.search import Context
from gears_kernels.error_measures import relative_error
from tests.support.stock_runs import StockRun, multistep_on_wans_grid
from tests.support.wan import save_tiny_anyflow, save_tiny_wan, tiny_photo

PROMPT = "a koala"
LONG_PROMPT = "a koala " * 6
"""Too long for its values to be folded."""
SIZE = (96, 64)
PHOTO = tiny_photo(*SIZE)
OPTIONS = {"size": SIZE, "method": "base", "tuning": Tuning(self_check=False)}
MODELS_OWN_STEPS = {"steps": None}
FOUR_STEPS = (1000, 937.5, 2500 / 3, 625)


def assert_same_as_stock(engine, item, pipeline, **arguments):
    run = StockRun(engine, item)
    wanted_latent = run.by_stock(pipeline, "latent", **arguments)
    assert relative_error(run.by_engine(), wanted_latent) < 1e-4
    wanted_frames = 255 * run.by_stock(pipeline, "np", **arguments)[0]
    assert wanted_frames.std() > 20
    assert np.abs(engine.generate(item).video - wanted_frames).max() < 0.55


def euler(sigmas, **config):
    scheduler = FlowMatchEulerDiscreteScheduler(**config)
    set_timesteps = scheduler.set_timesteps
    scheduler.set_timesteps = lambda steps, device: set_timesteps(sigmas=sigmas, device=device)
    return scheduler


@pytest.mark.parametrize(
    ("changes", "scales"),
    [({}, (4, 3)), ({"guidance": 1, "guidance_2": 1}, (1, 1)), ({"guidance_2": 1}, (4, 1))],
    ids=["guided", "unguided", "only the first expert guided"],
)
def test_two_experts_share_one_solver_history_and_have_their_own_guidance(open_engine, tiny, changes, scales):
    pipeline = WanPipeline.from_pretrained(tiny("a14b"), scheduler=multistep_on_wans_grid(shift=12))
    engine = open_engine(tiny("a14b"), **OPTIONS, steps=6, **changes)
    assert_same_as_stock(engine, Item(PROMPT), pipeline, guidance_scale=scales[0], guidance_scale_2=scales[1])


@pytest.mark.parametrize("photo", [PHOTO, tiny_photo(150, 96)], ids=["of the video's size", "stretched"])
def test_an_image_as_a_condition_matches_its_pipeline(open_engine, tiny, photo):
    pipeline = WanImageToVideoPipeline.from_pretrained(tiny("i2v"), scheduler=multistep_on_wans_grid(shift=5))
    engine = open_engine(tiny("i2v"), **OPTIONS, steps=5)
    assert_same_as_stock(engine, Item(PROMPT, image=photo), pipeline, image=photo, guidance_scale=3.5)


def test_the_5b_from_text_matches_its_pipeline(open_engine, tiny):
    pipeline = WanPipeline.from_pretrained(tiny("5b"), scheduler=multistep_on_wans_grid(shift=5))
    engine = open_engine(tiny("5b"), **OPTIONS, steps=4)
    assert_same_as_stock(engine, Item(PROMPT), pipeline, guidance_scale=5)


@pytest.mark.parametrize(
    ("prompt", "changes"),
    [
        (PROMPT, {}),
        (LONG_PROMPT, {"tuning": Tuning(self_check=False).plain()}),
        (PROMPT, {"frames": 1}),
    ],
    ids=["short prompt", "nothing rearranged", "one frame"],
)
def test_the_5b_from_an_image_matches_its_pipeline(open_engine, tiny, prompt, changes):
    pipeline = WanImageToVideoPipeline.from_pretrained(tiny("5b"), scheduler=multistep_on_wans_grid(shift=5))
    engine = open_engine(tiny("5b"), **OPTIONS | changes, steps=4)
    assert_same_as_stock(engine, Item(prompt, image=PHOTO), pipeline, image=PHOTO, guidance_scale=5)


def test_the_first_frame_stays_clean_through_a_repair(open_engine, tiny):
    engine = open_engine(tiny("5b"), **OPTIONS, steps=4)
    item = Item(PROMPT, image=PHOTO)
    run = StockRun(engine, item)
    draft = asyncio.run(run.context.rollout(run.context.noise("c0")))
    noisy = run.context.renoise(draft, 0.8, "c1", prompt="a panda")
    halfway = asyncio.run(run.context.rollout(noisy, "ode", until=3))
    repaired = asyncio.run(run.context.rollout(halfway))

    pipeline = WanImageToVideoPipeline.from_pretrained(tiny("5b"), scheduler=multistep_on_wans_grid(shift=5))
    clean_frame = run.by_stock(pipeline, "latent", image=PHOTO)[:, :, 0]
    for latent in (draft, halfway, repaired):
        assert relative_error(run.as_stock(latent.state[0])[:, :, 0], clean_frame) < 1e-5
    assert relative_error(repaired.state[0], draft.state[0]) > 0.1


@pytest.mark.parametrize("kind", ["5b", "i2v"])
def test_items_with_other_images_share_a_pass_without_mixing(open_engine, tiny, kind):
    items = [Item(PROMPT, seed=1, image=tiny_photo(*SIZE, seed=seed)) for seed in range(3)]
    alone = open_engine(tiny(kind), **OPTIONS, steps=3)
    together = open_engine(tiny(kind), **OPTIONS | {"tuning": Tuning(self_check=False, max_batch=3)}, steps=3)
    wanted = [alone.generate(item).video.astype(int) for item in items]
    assert np.abs(wanted[0] - wanted[1]).max() > 10
    for result, video in zip(together.generate_many(items), wanted, strict=True):
        assert np.abs(result.video - video).max() <= 1


@pytest.mark.parametrize(("kind", "image"), [("a14b", None), ("i2v", PHOTO), ("5b", PHOTO)])
def test_four_euler_steps_see_untruncated_timesteps(open_engine, tiny, kind, image):
    pipeline_class = WanPipeline if image is None else WanImageToVideoPipeline
    pipeline = pipeline_class.from_pretrained(tiny(kind))
    pipeline.scheduler = euler([1, 0.75, 0.5, 0.25], shift=5)
    engine = open_engine(tiny(kind), **OPTIONS, **MODELS_OWN_STEPS, timesteps=FOUR_STEPS)
    arguments = {} if image is None else {"image": image}
    assert_same_as_stock(engine, Item(PROMPT, image=image), pipeline, guidance_scale=1, **arguments)


def test_fastwan_noises_its_clean_estimate_afresh_at_each_step(open_engine, tiny):
    pipeline = WanPipeline.from_pretrained(tiny("fastwan"))
    pipeline.scheduler = euler([1, 0.757, 0.522], stochastic_sampling=True)
    engine = open_engine(tiny("fastwan"), **OPTIONS, **MODELS_OWN_STEPS)
    assert_same_as_stock(engine, Item(PROMPT), pipeline, guidance_scale=1)


@pytest.mark.parametrize(("asked", "taken"), [(None, 4), (1, 1), (7, 7)])
def test_anyflow_matches_its_pipeline_at_any_number_of_steps(open_engine, tiny, asked, taken):
    engine = open_engine(tiny("anyflow"), **OPTIONS, steps=asked)
    assert_same_as_stock(engine, Item(PROMPT), AnyFlowPipeline.from_pretrained(tiny("anyflow")))
    assert engine.generate(PROMPT).nfe == taken


def test_anyflow_follows_the_gate_and_the_kind_of_delta_in_its_config(open_engine, tmp_path):
    folder = save_tiny_anyflow(tmp_path, gate_value=0.6, deltatime_type="t-r")
    engine = open_engine(folder, **OPTIONS, **MODELS_OWN_STEPS)
    assert_same_as_stock(engine, Item(PROMPT), AnyFlowPipeline.from_pretrained(folder))


@pytest.mark.parametrize("kind", ["vace", "i2v", "5b"])
def test_a_progressive_draft_starts_with_the_control_or_the_image_of_its_small_size(open_engine, tiny, tmp_path, kind):
    folder = save_tiny_wan(tmp_path, vace=True) if kind == "vace" else tiny(kind)
    item = Item(PROMPT, image=None if kind == "vace" else tiny_photo(128, 64))
    engine = open_engine(folder, **OPTIONS, steps=4, frames=5)

    def draft(until, **changes):
        context = Context(engine.executor, item, engine.settings.changed(**changes))
        return asyncio.run(context.rollout(context.noise("c0"), "ode", until=until)).state[0]

    progressive = {"size": (128, 64), "progressive": True, "grow_at": 0.7}
    assert torch.equal(draft(2, **progressive), draft(2, size=(64, 32)))
    grown = draft(4, **progressive)
    full_size = draft(4, size=(128, 64))
    assert grown.shape == full_size.shape
    first_frames = (latent.chunk(2)[0] for latent in (grown, full_size))
    assert torch.equal(*first_frames) == (kind == "5b")

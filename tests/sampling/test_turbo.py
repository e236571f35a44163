"""The switches that skip work: which steps run, what they compute, and that no state outlives its rollout."""

import json
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from hypothesis import given
from hypothesis import strategies as st

from gears_engine import Engine, InputError, Item, Tuning
from gears_engine.cli import main
from gears_engine.core.journal import Journal
from gears_engine.core.settings import TURBO
from gears_engine.models.cogvideox.schedule import CogVideoXSchedule
from gears_engine.models.wan.denoiser import WanDenoiser
from gears_engine.runs import journal
from gears_engine.sampling.schedule import flow_schedule
from gears_engine.sampling.solvers import SAMPLERS
from gears_engine.search.planning import planned_cost
from gears_kernels.error_measures import relative_error
from tests.support.plugins import same_result
from tests.support.scripted import Scripted, search
from tests.support.stock_runs import StockRun
from tests.support.wan import SETTINGS

SKIPS = {name: TURBO[name] for name in ("skip_steps", "reuse_guidance")}
SAVING = {"steps": 20, "skip_steps": 3, "reuse_guidance": 0.84}


@pytest.mark.parametrize(
    ("skip", "computed"),
    [
        (2, [12, 15, 18, 21, 24, 27, 30, 33, 36, 39, 42, 44, 46, 48, 49]),
        (4, [14, 19, 24, 29, 34, 38, 41, 44, 46, 48, 49]),
    ],
)
def test_the_steps_that_run_are_magcaches_for_wan(skip, computed):
    """They follow from its published ratios for Wan2.1-1.3B, at its threshold of 0.12."""
    steps = flow_schedule(50, 5).steps("sde", 0, 50, skip=skip)
    assert [step.number for step in steps if step.q] == [*range(10), *computed]


@given(
    st.sampled_from([flow_schedule, CogVideoXSchedule]), st.sampled_from(sorted(SAMPLERS)), st.integers(1, 9), st.data()
)
def test_skipping_loses_nothing_while_the_clean_estimate_stands_still(kind, sampler, skip, data):
    count = data.draw(st.integers(2, 60))
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    ends = []
    for skipped in (0, skip):
        x = 0.7
        previous = 1e9  # It would show if the first step used it.
        steps = kind(count, 5).steps(sampler, start, stop, 0.5, skip=skipped)
        for step in steps:
            x = step.a * x + step.b * 3 + step.c * previous + step.d * np.sin(step.number)
            previous = 3
        ends.append(x)
    assert ends[1] == pytest.approx(ends[0], rel=1e-6, abs=1e-6)
    assert steps[0].q and steps[-1].q
    predicting = [step.number for step in steps if step.q]
    assert all(later - earlier <= skip + 1 for earlier, later in pairwise(predicting))


def test_a_stride_follows_a_moving_estimate_to_second_order():
    """The estimate is linear in the log signal-to-noise ratio, and the oracle is a grid ten times as fine."""

    def end(count, skip, order=2):
        schedule = flow_schedule(count, 5)
        x = 0.0
        previous = None
        for step in schedule.steps("sde", count // 50, count * 4 // 5, skip=skip):
            level = schedule.levels[step.number]
            estimate = np.log((1 - level) / level) if step.q else previous
            older = estimate if order == 1 else previous or 0
            x = step.a * x + step.b * estimate + step.c * older
            previous = estimate
        return x

    assert abs(end(50, 4) - end(500, 0)) < 0.2 * abs(end(50, 4, order=1) - end(500, 0))


def test_a_rollout_matches_diffusers_transformer_driven_by_hand(open_engine, tiny_wan):
    engine = open_engine(method="base", **SAVING)
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    run = StockRun(engine, Item("a koala"))
    ctx = run.context
    ours = run.by_engine()

    x = run._noise("noise")
    previous = 0
    passes = 0
    with torch.no_grad():
        texts = pipeline.encode_prompt("a koala", SETTINGS["negative_prompt"], max_sequence_length=512)
        for step in ctx.schedule.steps("sde", 0, 20, skip=3):
            estimate = previous
            if step.q:
                wanted, unwanted = (pipeline.transformer(x, torch.tensor([step.timestep]), t).sample for t in texts)
                if ctx.schedule.levels[step.number] >= 0.84:
                    difference = wanted - unwanted
                    passes += 1
                estimate = x + step.q * (wanted + 4 * difference)
                passes += 1
            x = step.a * x + step.b * estimate + step.c * previous + step.d * run._noise("steps", step.number)
            previous = estimate
    assert relative_error(ours, x) < 1e-4
    assert ctx.cost.nfe == passes < 20


def test_skipped_rows_leave_the_batch_and_the_count_is_what_ran(open_engine, monkeypatch):
    ran = []
    denoise = WanDenoiser.__call__

    def recording(denoiser, latents, timesteps, slots, variant, branches):
        ran.append((len(latents), branches))
        return denoise(denoiser, latents, timesteps, slots, variant, branches)

    monkeypatch.setattr(WanDenoiser, "__call__", recording)
    engine = open_engine(tuning=Tuning(max_batch=5), **SAVING)
    reported = []
    ran.clear()  # Warm-up times a step.
    engine.executor.listen(lambda event: reported.append(event.passes))
    results = list(engine.generate_many(["a koala", "rain"]))
    engine.executor.stage_seconds()
    assert sum(rows * branches for rows, branches in ran) == sum(reported) == sum(result.nfe for result in results)
    assert results[0].nfe == planned_cost(engine.settings).nfe
    assert {branches for rows, branches in ran if rows > 1} == {1, 2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_item_is_the_same_after_others_and_after_an_aborted_one(open_engine, device):
    max_batch = 3 if device == "cuda" else 1
    engine = open_engine(device=device, tuning=Tuning(max_batch=max_batch), **SAVING)
    steps = []
    alone = engine.generate("a koala")
    engine.executor.listen(steps.append)
    aborted = engine.submit("rain", guidance=90, steps=400)
    while len(steps) < 30:
        time.sleep(0.001)
    aborted.cancel()
    assert same_result(list(engine.generate_many(["a panda", "a koala"]))[1], alone)
    for switch in SKIPS:
        assert not same_result(engine.generate("a koala", **{switch: 0}), alone)


def test_every_rollout_of_a_search_starts_afresh():
    executor = Scripted()
    ctx, _ = search(executor, **SKIPS)
    assert [rollout.steps[0].passes for rollout in executor.rollouts] == [2] * 12
    assert [rollout.steps[0].solver.c for rollout in executor.rollouts] == [0] * 12
    assert ctx.cost.nfe == 240


@pytest.mark.parametrize("method", ["base", "best-of-n", "dlbs", "evosearch", "imagery", "gears"])
def test_a_budget_counts_the_passes_that_run(method):
    def passes_run(**sizes):
        executor = Scripted()
        ctx, _ = search(executor, method=method, **sizes, **SKIPS)
        return ctx, sum(rollout.nfe for rollout in executor.rollouts)

    ctx, passes = passes_run(budget=400)
    assert passes == ctx.cost.nfe <= 400
    _, passes_of_one_more = passes_run(population=ctx.sizes.population + 1)
    assert passes_of_one_more > 400 or method == "base"


@pytest.mark.parametrize(
    ("flags", "nfe"),
    [
        ([], 144 + 114),
        (["--no-progressive"], 240),
        (["--no-progressive", "--skip-steps", "2"], 276),
        (["--no-progressive", "--skip-steps=0", "--reuse-guidance=0"], 712),
        (["--model=cogvideox-2b"], 216),
        (["--model=anyflow-1.3b"], 34),
    ],
)
def test_turbo_sets_the_switches_that_are_left_open(capfd, flags, nfe):
    assert main(["generate", "a koala", "--dry-run", "--json", "--speed", "turbo", *flags]) == 0
    assert json.loads(capfd.readouterr().out)["nfe"] == nfe


def test_a_run_records_its_switches_and_refuses_others(tmp_path, capfd):
    command = ["generate", "a red circle", "--model=mini", "--method=base", "--frames=5", f"--out={tmp_path}"]
    command.append("--no-progressive")
    assert main([*command, "--speed=turbo"]) == 0
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert {name: settings[name] for name in SKIPS} == SKIPS
    assert json.loads((tmp_path / "results.jsonl").read_text())["nfe"] == 34
    assert main([*command, "--speed=turbo", "--skip-steps=2"]) == 2
    assert "skip_steps was 4, not 2" in capfd.readouterr().err
    with pytest.raises(InputError, match="reuse_guidance must be"):
        Engine.from_pretrained("mini", reuse_guidance=2)


def test_journal_keys_tell_the_switches_apart(monkeypatch):
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)
    small = {"steps": 3, "population": 1, "keep": 1, "checkpoints": (1, 0.9), "frames": 5, "device": "cpu"}
    with Engine.from_pretrained("mini", **small) as engine:

        def keys(**switches):
            written = set()
            engine.submit("a red circle", journal=Journal({}, lambda key, _: written.add(key)), **switches).result()
            return written

        plain = keys()
        assert len(plain) == 3
        assert plain.isdisjoint(keys(reuse_guidance=1))

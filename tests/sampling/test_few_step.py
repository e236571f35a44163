"""Distilled models: their timesteps, their steps, and searches that stay on both."""

import logging
import math
from unittest import mock

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from gears_engine import InputError, Settings
from gears_engine.core import distilled
from gears_engine.core.settings import at_speed
from gears_engine.models.catalog import NAMED
from gears_engine.search import METHODS
from gears_engine.search.planning import fitted, planned_cost
from tests.support.scripted import Scripted, search

LIGHTNING = (1000, 937.5, 833.33, 625)
FASTWAN = (1000, 757, 522)
RCM = (987.65, 933.78, 852.90, 608.98)
WAN = NAMED["wan-1.3b"].defaults
ANYFLOW = NAMED["anyflow-1.3b"].defaults


def plain_steps(settings):
    return settings.noise_schedule().steps("sde", 0, settings.steps)


@pytest.mark.parametrize("sampler", ["euler", "renoise"])
@pytest.mark.parametrize("timesteps", [LIGHTNING, FASTWAN, RCM])
def test_steps_are_those_of_diffusers_scheduler(timesteps, sampler):
    theirs = FlowMatchEulerDiscreteScheduler(shift=1, stochastic_sampling=sampler == "renoise")
    theirs.set_timesteps(sigmas=[timestep / 1000 for timestep in timesteps])
    x, v, z = torch.eye(3)
    steps = plain_steps(Settings(timesteps=timesteps, sampler=sampler))
    for step, timestep in zip(steps, theirs.timesteps, strict=True):
        with (
            mock.patch(f"{theirs.__module__}.randn_tensor", return_value=z, create=True),
            mock.patch("torch.randn_like", return_value=z),
        ):
            wanted = theirs.step(v, timestep, x).prev_sample.tolist()
        assert [step.a + step.b * step.p, step.b * step.q, step.d, step.c] == pytest.approx([*wanted, 0], abs=1e-6)
    assert [step.timestep for step in steps] == list(timesteps)  # Not truncated.
    assert [step.next_timestep for step in steps] == [*timesteps[1:], 0]


def test_a_model_that_takes_any_count_gets_wans_grid_and_not_diffusers_default():
    """`FlowMatchEulerDiscreteScheduler(shift=5)` alone would give 1000, 909.7, 717.3 and 24.4."""
    assert [step.timestep for step in plain_steps(ANYFLOW)] == pytest.approx(LIGHTNING, abs=0.01)
    assert [step.timestep for step in plain_steps(ANYFLOW.changed(steps=2))] == pytest.approx([1000, 2500 / 3])


def test_timesteps_from_before_a_shift_are_shifted_and_those_from_after_it_never(caplog):
    assert WAN.changed(timesteps="[1000, 750, 500, 250]", shift=5).timesteps == pytest.approx(LIGHTNING, abs=0.01)
    assert WAN.changed(timesteps="1000,750,500,250", shift=1).timesteps == (1000, 750, 500, 250)
    assert WAN.changed(timesteps="1000,757,522,0", shift=5).timesteps == FASTWAN
    assert not caplog.records

    distilled._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert WAN.changed(timesteps="1000,750,500,250").timesteps == (1000, 750, 500, 250)
    assert "--shift 5 to get 1000,937.5,833.3,625" in caplog.text


def test_a_model_that_starts_below_pure_noise_starts_from_that_much_noise():
    executor = Scripted()
    search(executor, method="base", timesteps=RCM, sampler="renoise")
    assert executor.rollouts[0].noisings[0][:2] == pytest.approx((0, 0.98765))


def test_timesteps_turn_off_guidance_and_turbos_skips_unless_those_are_asked_for():
    turbo = WAN.changed(**at_speed("turbo", {}, WAN))
    from_the_start = WAN.changed(**at_speed("turbo", {"timesteps": LIGHTNING}, WAN))
    for settings in (from_the_start, turbo.changed(timesteps=LIGHTNING)):
        assert (settings.steps, settings.sampler, settings.branches) == (4, "euler", 1)
        assert settings.savings == {"tiny_decoder": True}
    assert at_speed("turbo", {}, ANYFLOW) == {"tiny_decoder": True}

    asked = WAN.changed(**at_speed("turbo", {"timesteps": LIGHTNING, "guidance": 2, "skip_steps": 1}, WAN))
    assert (asked.guidance, asked.skip_steps) == (2, 1)
    both_experts = NAMED["wan2.2-a14b"].defaults.changed(timesteps=LIGHTNING)
    assert (both_experts.guidance_of(0), both_experts.guidance_of(1)) == (1, 1)


@pytest.mark.parametrize(
    ("timesteps", "levels", "nfe"),
    [
        (LIGHTNING, [0.83333, 0.625], 24 + 2 * 4 + 2 * 1),
        (FASTWAN, [0.757, 0.522], 18 + 2 * 4 + 2 * 1),
        ((1000, 800), [0.8], 12 + 2 * 1),
        ((1000,), [], 6),
    ],
)
def test_each_repair_has_a_trained_level_of_its_own(timesteps, levels, nfe):
    """The paper's 0.6 and 0.3 would both land on the last step."""
    ctx, _ = search(Scripted(), timesteps=timesteps)
    assert ctx.settings.checkpoints == pytest.approx([1, *levels])
    assert [c.level for c in ctx.candidates if c.round] == pytest.approx(sorted(2 * levels, reverse=True))
    assert ctx.cost.nfe == nfe


def test_checkpoints_that_are_given_move_to_trained_levels():
    ctx, _ = search(Scripted(), timesteps=LIGHTNING, checkpoints="1,0.6,0.3")
    assert sorted({c.level for c in ctx.candidates if c.round}) == pytest.approx([0.625, 0.83333])
    assert fitted(ANYFLOW.changed(steps=25)).checkpoints == pytest.approx([1, 30 / 49, 10 / 33])


class NoiseMeter(Scripted):
    """A state is the deviation of a latent's noise, as it is if every prediction is perfect."""

    def __init__(self):
        super().__init__()
        self.told_and_true = []

    async def rollout(self, rollout):
        std = rollout.state or 0
        for noising in rollout.noisings:
            std = math.hypot(noising.keep * std, noising.std)
        for step in rollout.steps:
            self.told_and_true.append((step.solver.timestep, 1000 * std))
            std = math.hypot(step.solver.a * std, step.solver.d)
        self.rollouts.append(rollout)
        return std

    async def evaluate(self, state, batch_key, prompt):
        return await super().evaluate("any", batch_key, prompt)


@pytest.mark.parametrize("sampler", ["euler", "renoise"])
@pytest.mark.parametrize("method", list(METHODS))
def test_every_method_shows_the_model_only_its_trained_timesteps_with_just_that_much_noise(method, sampler):
    executor = NoiseMeter()
    ctx, _ = search(executor, method=method, timesteps=LIGHTNING, sampler=sampler, lookahead=2)
    told, true = zip(*executor.told_and_true, strict=True)
    assert set(told) == set(LIGHTNING)
    assert true == pytest.approx(told)
    assert len(told) == ctx.cost.nfe == planned_cost(ctx.settings).nfe


@pytest.mark.parametrize("method", ["dlbs", "evosearch"])
def test_children_differ_although_eulers_step_has_no_noise(method):
    executor = Scripted()
    search(executor, method=method, timesteps=LIGHTNING)
    assert all(noising.std > 0 for rollout in executor.rollouts for noising in rollout.noisings)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("wan-1.3b", {"timesteps": "1,0.75,0.5"}, "multiply sigmas by 1000"),
        ("wan-1.3b", {"timesteps": "522,757,1000"}, "fall strictly"),
        ("wan-1.3b", {"timesteps": "1000,1000"}, "fall strictly"),
        ("wan-1.3b", {"timesteps": "1000,nan"}, "from 0 to 1000"),
        ("wan-1.3b", {"timesteps": FASTWAN, "steps": 4}, "steps must be 3"),
        ("wan-1.3b", {"timesteps": FASTWAN, "shift": 8}, "had their shift"),
        ("wan-1.3b", {"timesteps": FASTWAN, "sampler": "unipc"}, "one of euler, renoise"),
        ("wan-1.3b", {"sampler": "euler"}, "give its timesteps"),
        ("wan-14b-4step", {"steps": 50}, "steps must be 4"),
        ("wan-14b-4step", {"shift": 3}, "had their shift"),
        ("cogvideox-2b", {"timesteps": FASTWAN}, "timesteps cannot be used"),
    ],
)
def test_what_does_not_fit_is_refused(model, changes, message):
    with pytest.raises(InputError, match=message):
        NAMED[model].settings(**changes)

"""Two experts, and a first frame: what each request of a search says of them."""

import numpy as np
import pytest

from gears_engine import InputError
from gears_engine.core.settings import at_speed
from gears_engine.core.work import BatchKey
from gears_engine.models import spec
from gears_engine.models.catalog import NAMED
from gears_engine.search import METHODS
from tests.support.scripted import Scripted, search

TEXT = NAMED["wan2.2-a14b"].defaults
IMAGE = NAMED["wan2.2-i2v-a14b"].defaults
FOUR_STEP = NAMED["wan2.2-a14b-4step"].defaults


def draft(defaults, **changes):
    executor = Scripted()
    search(executor, defaults=defaults, method="base", **changes)
    return executor.rollouts


@pytest.mark.parametrize(
    ("defaults", "changes", "steps", "guidance"),
    [
        (TEXT, {}, [26, 14], [4, 3]),
        (IMAGE, {}, [15, 25], [3.5, 3.5]),
        (TEXT, {"shift": 3}, [13, 27], [4, 3]),  # Its thirteenth timestep is the boundary itself.
        (IMAGE, {"shift": 3}, [11, 29], [3.5, 3.5]),
        (FOUR_STEP, {}, [2, 2], [1, 1]),
    ],
)
def test_the_experts_share_the_steps_as_published_each_with_its_own_guidance(defaults, changes, steps, guidance):
    rollouts = draft(defaults, **changes)
    assert [rollout.batch_key.expert for rollout in rollouts] == [0, 1]
    assert [len(rollout.steps) for rollout in rollouts] == steps
    assert [{step.guidance for step in rollout.steps} for rollout in rollouts] == [{scale} for scale in guidance]


def test_one_solver_history_spans_the_switch():
    high, low = draft(TEXT)
    assert (low.state, low.noisings, low.key) == ("c0", (), high.key)
    assert [step.solver for step in (*high.steps, *low.steps)] == TEXT.noise_schedule().steps("sde", 0, 40)
    assert low.steps[0].solver.c != 0


@pytest.mark.parametrize(
    ("model", "changes", "is_told"),
    [
        ("wan2.2-a14b", {"guidance": 1}, True),
        ("wan2.2-a14b", {"guidance": 1, "guidance_2": 3}, False),
        ("wan2.2-a14b", {"guidance": 2, "timesteps": "1000,800"}, False),
        ("wan2.2-a14b", {"guidance": None}, False),
        ("wan2.2-i2v-a14b", {"guidance": 1}, False),
    ],
)
def test_a_user_who_sets_only_the_first_scale_hears_once_that_the_second_stays(caplog, model, changes, is_told):
    spec._say_once_that_the_second_scale_stays.cache_clear()
    NAMED[model].settings(**changes)
    NAMED[model].settings(**changes)
    assert caplog.text.count("stays 3, unless you give --guidance-2") == is_told


def test_an_expert_without_guidance_runs_one_branch():
    high, low = draft(TEXT, guidance_2=1, reuse_guidance=0.5)
    assert (high.nfe, low.nfe) == (2 * 26, 14)
    assert (low.batch_key.branches, low.batch_key.reuses_guidance) == (1, False)
    with pytest.raises(InputError, match="two experts"):
        NAMED["wan-14b"].settings(guidance_2=3)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("method", list(METHODS))
def test_nothing_skipped_or_reused_crosses_the_boundary(method, progressive):
    executor = Scripted()
    changes = at_speed("turbo", {"progressive": progressive, "reuse_guidance": 1}, TEXT)
    changes |= {"population": 2, "lookahead": 3, "checkpoints": "1,0.95,0.5"}
    ctx, _ = search(executor, defaults=TEXT, method=method, **changes)
    assert {rollout.batch_key for rollout in executor.rollouts} == set(BatchKey.all_of(ctx.settings))
    for rollout in executor.rollouts:
        if rollout.nfe:
            assert {int(step.solver.timestep < 875) for step in rollout.steps} == {rollout.batch_key.expert}
            assert rollout.steps[0].passes == 2


@pytest.mark.parametrize("defaults", [TEXT, IMAGE])
def test_default_repairs_leave_the_share_of_steps_that_they_do_on_wan_2_1(defaults):
    """That is 12 and 4 of 50. At shift 12, the paper's levels would leave 4 and 1 of 40."""

    def repairs(**changes):
        executor = Scripted()
        search(executor, defaults=defaults, **changes)
        return [rollout for rollout in executor.rollouts if rollout.name.endswith("edit")]

    assert [(len(edit.steps), edit.batch_key.expert) for edit in repairs()] == [(10, 1), (10, 1), (3, 1), (3, 1)]
    papers = repairs(checkpoints="1,0.6,0.3", repair_steps="nearest", shift=12)
    assert [len(edit.steps) for edit in papers] == [4, 4, 1, 1]


@pytest.mark.parametrize("method", list(METHODS))
def test_every_rollout_and_the_mllm_get_the_first_frame(method):
    executor = Scripted()
    photo = np.zeros((32, 48, 3), np.uint8)
    ctx, _ = search(executor, image=photo, defaults=IMAGE, method=method, steps=6, expand_prompt=True)
    assert ctx.image.size == (48, 32)
    assert all(r.conditioning.image is ctx.image and r.batch_key.has_image for r in executor.rollouts)
    assert [case.image for case in executor.cases] == [ctx.image] * (4 if method == "gears" else 0)
    assert executor.expanded_image is ctx.image

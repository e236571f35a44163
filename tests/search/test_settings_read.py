"""Which settings each method reads."""

from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gears_engine import InputError, Settings
from gears_engine.search import METHODS, settings_read
from tests.search.test_budgets import until_good
from tests.support.scripted import Hurried, search

BUILT_IN = list(METHODS)


OTHER_VALUES = {
    "budget": 10**6,
    "size": (64, 32),
    "frames": 9,
    "steps": 11,
    "guidance": 1,
    "shift": 2,
    "negative_prompt": "dull",
    "checkpoints": (1, 0.9, 0.8, 0.7),
    "alpha": 0,
    "population": 3,
    "keep": 1,
    "edit_ratio": 1,
    "eta": 0.9,
    "edit_sampler": "sde",
    "repair_steps": "nearest",
    "loop": "paper",
    "pick": "last",
    "children": 3,
    "lookahead": 3,
    "evolve_at": (0.5,),
    "offspring": 4,
    "elites": 1,
    "mutation": 0.7,
    "semantic_distance": 2,
    "reward_weights": (-1, 2, 0),
    "diagnosis": False,
    "expand_prompt": True,
    "keep_candidates": True,
    "skip_steps": 3,
    "reuse_guidance": 0.95,
    "schedule": "cogvideox",
    "keep_latents": True,
    "time_limit": 1000,
    "tiny_decoder": True,
    "grow_at": 0.9,
}
TESTED_ELSEWHERE = {"timesteps", "sampler", "boundary", "guidance_2", "progressive", "set"}
"""These go only with certain values of the others."""


def everything_asked(changes):
    """What a search asks of its executor, and what it makes of the answers."""
    executor = Hurried(0)
    ctx, winner = search(executor, **{"steps": 10, "population": 2, **changes})
    cases = [replace(case, keyframes=None) for case in executor.cases]
    return executor.rollouts, cases, executor.expansions, ctx.candidates, winner.candidate


@given(st.sampled_from(BUILT_IN), st.sets(st.sampled_from(sorted(OTHER_VALUES)), max_size=5))
@example("gears", {"edit_sampler"})
def test_a_setting_that_a_method_does_not_read_changes_nothing(method, changed):
    chosen = {"method": method, **{name: OTHER_VALUES[name] for name in changed}}
    read = settings_read(Settings(**chosen))
    unread = {name: value for name, value in OTHER_VALUES.items() if name not in read}
    without = {name: value for name, value in chosen.items() if name in read}
    assert everything_asked(without | unread) == everything_asked(without)
    assert settings_read(Settings(**without | unread)) == read


def test_each_method_reads_its_own_settings_and_a_users_method_all(monkeypatch):
    every = Settings().as_dict()
    assert every.keys() == {"method", *OTHER_VALUES, *TESTED_ELSEWHERE}
    readers = {name: [m for m in BUILT_IN if name in settings_read(Settings(method=m))] for name in every}
    assert readers["eta"] == readers["diagnosis"] == ["gears"]
    assert (readers["children"], readers["offspring"]) == (["dlbs"], ["evosearch", "imagery"])
    # No search looks at these, but the executor does.
    for name in ("size", "frames", "guidance", "negative_prompt", "keep_candidates", "reuse_guidance"):
        assert readers[name] == BUILT_IN
    monkeypatch.setitem(METHODS, "gears", until_good)
    assert settings_read(Settings()) == every


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evolve_at": "0.5,0.5"}, "rise strictly"),
        ({"evolve_at": "1"}, "below 1"),
        ({"elites": 3, "offspring": 2}, "at most the 2 offspring"),
        ({"budget": 0}, "budget must be a whole number"),
    ],
)
def test_bad_settings_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        Settings(**changes)

"""A method from `MODULE:NAME`, whose keyword parameters are its settings."""

import json
import pickle

import pytest

from gears_engine import InputError, Settings
from gears_engine.search import METHODS, settings_read
from gears_engine.search.planning import fitted, planned_cost
from tests.support.scripted import Scripted, search

SOURCE = """
from __future__ import annotations

import enum
import functools
import math
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

if TYPE_CHECKING:
    from gears_engine.search import Context, Sample


class Mood(enum.Enum):
    CALM = "calm"


async def many(
    ctx: Context,
    drafts: Annotated[int, Field(ge=1)] = 2,
    *,
    level: float = 0.5,
    levels: tuple[float, ...] = (0.6,),
    mode: Literal["fast", "slow"] = "fast",
    order: Literal[1, 2] = 1,
    mood: Mood = Mood.CALM,
    greedy: bool = False,
    cap: int | None = 3,
    suffix: str = "",
    weights: dict[str, float] | None = None,
    keep=4,
    elites: int = 1,
    anything=None,
    limit=math.inf,
    combine=max,
) -> Sample:
    ctx.received = dict(locals())
    return ctx.best(await ctx.contest(ctx.draft(number) for number in range(drafts)))


three = functools.partial(many, drafts=3)


async def demanding(ctx, rounds: int):
    return await ctx.draft(0)


async def clashing(ctx, steps: int = 3):
    return await ctx.draft(0)


async def noisy(ctx):
    return await ctx.score(await ctx.rollout(ctx.noise("c0"), "ma-sde"))


async def lonely():
    pass


def blocking(ctx):
    return None


not_a_function = 3
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("methods") / "mine.py"
    path.write_text(SOURCE)
    return path


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("level=1e-1", 0.1),
        ("levels=0.7, 0.2", (0.7, 0.2)),
        ("levels=[0.7,0.2]", (0.7, 0.2)),
        ("levels=0.7", (0.7,)),
        ("mode=slow", "slow"),
        ("order=2", 2),
        ("greedy=true", True),
        ("greedy=False", False),
        ("cap=None", None),
        ("suffix=3", "3"),
        ("suffix=a=b, none", "a=b, none"),
        ('weights={"vq": 2}', {"vq": 2.0}),
        ("keep=2", 2),
        ("anything=2.5", 2.5),
        ("anything=red", "red"),
    ],
)
def test_text_becomes_what_the_annotation_or_the_default_says(file, text, value):
    ctx, _ = search(Scripted(), method=f"{file}:many", set=[text])
    received = ctx.received[text.partition("=")[0]]
    assert (received, type(received)) == (value, type(value))


def test_a_setting_shapes_the_plan_and_is_recorded_with_the_defaults(file):
    settings = Settings(method=f"{file}:many", set={"drafts": "5", "levels": [0.5]})
    settings = pickle.loads(pickle.dumps(fitted(settings)))
    assert planned_cost(settings).nfe == 500
    recorded = json.loads(json.dumps(settings_read(settings)["set"], allow_nan=False))
    assert {"drafts": 5, "levels": [0.5], "level": 0.5, "mood": "calm", "combine": "max"}.items() <= recorded.items()
    assert planned_cost(Settings(method=f"{file}:three", set="level=1")).nfe == 300


def test_a_default_is_the_same_record_whether_it_is_given_or_not(file):
    left_open = Settings(method=f"{file}:many")
    assert settings_read(left_open.changed(set="drafts=2")) == settings_read(left_open)


def test_values_add_up_over_calls_and_stay_with_their_method(file):
    settings = Settings(method=f"{file}:many", set=["drafts=4", "level=0.2"]).changed(set={"level": 0.3})
    assert dict(settings.set) == {"drafts": "4", "level": 0.3}
    assert planned_cost(settings.changed(method="base")).nfe == 100


def test_set_serves_a_built_in_method_too():
    assert fitted(Settings(set=["keep=2", "edit-ratio=1"])) == fitted(Settings(keep=2, edit_ratio=1))


def test_one_methods_setting_does_not_reach_another(file):
    usual, other = Scripted(), Scripted()
    search(usual, method=f"{file}:noisy")
    search(other, method=f"{file}:noisy", eta=2)
    assert other.rollouts == usual.rollouts


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("many", {"set": "drafts=2.5"}, "drafts cannot be '2.5'.* valid integer"),
        ("many", {"set": "drafts=0"}, "greater than or equal to 1"),
        ("many", {"set": "level=nan"}, "finite"),
        ("many", {"set": "levels=0.5,high"}, "valid number"),
        ("many", {"set": "mode=quick"}, "'fast' or 'slow'"),
        ("many", {"set": "keep=some"}, "valid integer"),
        ("many", {"set": "combine=min"}, "annotation cannot be checked"),
        ("many", {"set": "draft=3"}, "no setting 'draft'; did you mean drafts"),
        ("many", {"set": "drafts"}, "NAME=VALUE"),
        ("many", {"set": ["drafts=3", "drafts=4"]}, "drafts only once"),
        ("many", {"set": "steps=3"}, "give it as --steps"),
        ("many", {"keep": 2}, "use --set keep=VALUE"),
        ("demanding", {}, "needs --set rounds=VALUE"),
        ("clashing", {}, "steps, which clashes"),
        ("lonely", {}, "first parameter is a Context"),
        ("not_a_function", {}, "must be an async function"),
        ("blocking", {}, "async def"),
        ("missing", {}, "has no missing"),
        (None, {"set": "children=3"}, "gears has no setting 'children'"),
        (None, {"set": "keep=0"}, "keep must be a whole number"),
        (None, {"set": "keep=3", "keep": 2}, "keep is given twice"),
    ],
)
def test_bad_methods_and_values_are_refused_by_name(file, name, changes, message):
    with pytest.raises(InputError, match=message):
        planned_cost(Settings(method=f"{file}:{name}" if name else "gears", **changes))


def test_videos_that_a_method_scores_under_one_name_get_ids_of_their_own(monkeypatch):
    async def polish_again(ctx):
        best = await ctx.draft(0)
        for name in ("polished", "polished (2)", "polished", "polished"):
            best = await ctx.score(await ctx.rollout(ctx.renoise(best.latent, 0.5, name)), parent=best)
        return best

    monkeypatch.setitem(METHODS, "again", polish_again)
    ctx, winner = search(Scripted(), method="again")
    assert len({candidate.id for candidate in ctx.candidates}) == 5
    assert winner.candidate.id == "polished (3)"

"""Seeds, and arguments of the wrong type."""

import contextlib
import inspect
import math
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_engine import ChatDiagnoser, Engine, GearsError, InputError, Item, LocalDiagnoser, Tuning, seed_for
from gears_engine.core.settings import all_options
from gears_engine.startup import fetch, session
from tests.support.plugins import ColourReward, same_result

JUNK = [object(), b"bytes", -1.5, 10**400, math.nan, [None], {"a": 1}, np.zeros((2, 2)), ColourReward, "nul\0"]


class Loading(BaseException):
    """Every check has passed."""


@pytest.fixture
def unloaded(monkeypatch):
    """Stops an engine as it goes to fetch the weights."""

    def stop(*_, **__):
        raise Loading

    monkeypatch.setattr(fetch, "fetch_model", stop)


def test_a_seed_is_the_items_own_or_else_the_calls_or_else_follows_the_prompt(open_engine):
    engine = open_engine(method="base", steps=1)
    prompts = [Item("a koala", 0), Item("a koala"), "a koala", "a cat"]
    seeded, unseeded = list(engine.generate_many(prompts, seed=9)), list(engine.generate_many(prompts))
    assert [result.seed for result in seeded] == [0, 9, 9, 9]
    assert [result.seed for result in unseeded] == [0, seed_for("a koala"), seed_for("a koala"), seed_for("a cat")]
    assert same_result(engine.generate(Item("a koala"), seed=9), engine.generate(Item("a koala", 9)))
    assert same_result(unseeded[1], engine.generate("a koala", seed=unseeded[1].seed))
    assert not same_result(seeded[1], unseeded[1], exactly=False)


def test_the_seed_of_a_prompt_never_changes():
    assert seed_for("abc") == 0xBA7816BF >> 1  # SHA-256's published test vector begins so.


@given(st.lists(st.text(min_size=1), unique=True))
def test_prompts_get_seeds_of_their_own_that_any_library_takes(prompts):
    seeds = {seed_for(prompt) for prompt in prompts}
    assert len(seeds) == len(prompts)
    assert all(0 <= seed < 2**31 for seed in seeds)


def test_columns_do_not_tell_items_apart():
    assert len({Item("a koala", 1, columns={"tags": ["a"]}), Item("a koala", 1)}) == 1


@pytest.mark.parametrize(
    "options",
    [{"id": 5}, {"id": 0}, {"negative_prompt": ["dull"]}, {"seed": "7"}, {"seed": 1.0}, {"seed": True}, {"columns": 1}],
    ids=str,
)
def test_an_item_refuses_a_field_of_the_wrong_type_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Item("a koala", **options)


@pytest.mark.parametrize(
    ("lora", "entries"),
    [
        (None, []),
        ("style.safetensors:0.5", ["style.safetensors:0.5"]),
        (Path("style"), ["style"]),
        (iter(["style", Path("motion")]), ["style", "motion"]),
    ],
)
def test_loras_may_be_none_one_or_several(monkeypatch, lora, entries):
    def stop(plan, hurried):
        assert plan.choices.loras == entries
        raise Loading

    monkeypatch.setattr(session, "fetch_all", stop)
    with pytest.raises(Loading):
        Engine.from_pretrained("mini", lora=lora)


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


def bare_errors(call, names):
    """The junk, for each of the keywords `names`, that makes `call` raise anything but a `GearsError`."""
    found = {}
    for name in names:
        for junk in JUNK:
            try:
                with contextlib.suppress(GearsError, Loading):
                    call(**{name: junk})
            except Exception as error:
                found[f"{name}={junk!r:.20}"] = repr(error)[:80]
    return found


def test_opening_an_engine_raises_only_its_own_errors(unloaded):
    def open_mini(model="mini", **options):
        Engine.from_pretrained(model, **options)

    names = keywords(Engine.from_pretrained) + [setting.name for setting in all_options()]
    assert bare_errors(open_mini, names) == {}


@pytest.mark.parametrize("name", keywords(Engine.from_pretrained))
def test_opening_an_engine_refuses_an_argument_that_it_could_not_use(unloaded, name):
    for junk in (object(), {"file": 0.5}, ColourReward):
        with pytest.raises(InputError, match=f"{name} must be"):
            Engine.from_pretrained(**{"model": "mini", name: junk})


def test_searching_raises_only_the_engines_own_errors(open_engine):
    engine = open_engine(method="base", steps=1, size=(16, 16), frames=1)

    def generate(prompt="a koala", **options):
        engine.generate(prompt, **options)

    def generate_many(prompts=("a koala", ""), **options):
        list(engine.generate_many(prompts, **options))

    assert bare_errors(generate, [*keywords(engine.submit), "speed"]) == {}
    assert bare_errors(generate_many, keywords(engine.generate_many)) == {}


def test_making_an_argument_raises_only_the_engines_own_errors():
    def item(prompt="a koala", **options):
        Item(prompt, **options)

    def chat(url="http://127.0.0.1/v1", **options):
        ChatDiagnoser(url, **options)  # It connects to nothing until it is started.

    assert bare_errors(item, keywords(Item)) == {}
    assert bare_errors(seed_for, ["prompt"]) == {}
    assert bare_errors(Tuning, [switch.name for switch in fields(Tuning)]) == {}
    assert bare_errors(chat, keywords(ChatDiagnoser)) == {}
    assert bare_errors(LocalDiagnoser, keywords(LocalDiagnoser)) == {}

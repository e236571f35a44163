"""A method's own settings, and all that follows from declaring them."""

import argparse
import pickle
import re
import subprocess
import sys
from dataclasses import FrozenInstanceError, dataclass, replace

import pytest

from gears_engine import InputError, Settings
from gears_engine.cli import options
from gears_engine.core import parsers
from gears_engine.core.declarations import DECLARED, MethodSettings, declare, setting
from gears_engine.core.settings import all_options
from gears_engine.search import METHODS, settings_read
from gears_engine.search.sizes import sizes_of
from tests.support.scripted import Scripted, search


@dataclass(frozen=True)
class RedrawSettings(MethodSettings):
    default_population = 3

    redraws: int = setting(default=2, parse=parsers.whole_number(1, 20), summary="drafts to throw away")

    def __post_init__(self):
        if self.redraws == 13:
            raise InputError("13 is unlucky")


async def redraw(ctx):
    for number in range(RedrawSettings.of(ctx.settings).redraws):
        await ctx.draft(number)
    return await ctx.draft(ctx.settings.redraws)


@pytest.fixture
def declared(monkeypatch):
    monkeypatch.setitem(METHODS, "redraw", redraw)
    monkeypatch.setitem(DECLARED, "redraw", RedrawSettings)


def test_a_declared_setting_is_a_flag_and_reaches_its_method(declared):
    parser = argparse.ArgumentParser()
    options.add_settings(parser)
    assert "drafts to throw away (2)" in " ".join(parser.format_help().split())

    arguments = parser.parse_args(["--method=redraw", "--redraws=4"])
    flags = {name: value for name, value in options.settings_from(arguments).items() if value is not None}
    ctx, winner = search(Scripted(), **flags)
    assert winner.candidate.id == "c4"
    assert ctx.sizes.population == 3


def test_a_declared_setting_is_checked_with_any_method_and_read_by_no_other(declared):
    with pytest.raises(InputError, match="redraws must be a whole number from 1 to 20, not 0"):
        Settings(method="base", redraws=0)
    with pytest.raises(InputError, match="unlucky"):
        Settings(method="base", redraws=13)

    settings = Settings(method="base", redraws=5)
    assert settings.as_dict()["redraws"] == 5
    assert "redraws" not in settings_read(settings)


def test_two_methods_cannot_declare_different_settings_of_one_name():
    @dataclass(frozen=True)
    class Clashing(MethodSettings):
        keep: bool = setting(default=True, parse=parsers.true_or_false, summary="keep going")

    with pytest.raises(InputError, match="keep of mine clashes"):
        declare("mine", Clashing)
    assert "mine" not in DECLARED


def test_a_methods_settings_outlast_other_methods_copies_and_pickling():
    settings = Settings(eta=0.9, children=3).changed(method="dlbs", eta=None)
    settings = replace(settings, method="gears", keep=2)
    settings = pickle.loads(pickle.dumps(settings))
    assert (settings.eta, settings.children, settings.keep) == (0.9, 3, 2)


def test_settings_are_equal_whether_a_default_is_given_or_left_open():
    assert Settings(eta="0.5", keep=2, alpha=0) == Settings(alpha=0).changed(keep=2)
    assert hash(Settings(eta=0.9).changed(eta=0.5)) == hash(Settings())
    assert Settings(eta=0.9) != Settings()


def test_a_methods_setting_cannot_be_assigned_or_misspelt():
    with pytest.raises(FrozenInstanceError):
        Settings().eta = 1
    assert not hasattr(Settings(), "etta")
    with pytest.raises(InputError, match="did you mean eta"):
        Settings(etta=1)


def test_the_help_states_each_methods_default_population():
    summary = next(option.summary for option in all_options() if option.name == "population")
    usual = re.search(r"\((\d+);", summary)[1]
    for method in METHODS:
        stated = re.search(rf"\b{method}\b\D*(\d+)", summary)
        population = stated[1] if stated else usual
        assert sizes_of(Settings(method=method)).population == int(population)


def test_the_declarations_load_without_the_slow_libraries():
    program = "import sys, gears_engine; gears_engine.Settings(eta=1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncio", "numpy", "torch"}.intersection(loaded)

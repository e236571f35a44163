"""The work that a command leaves out or puts off at start-up, and that none of it changes a result."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from gears_engine.cli import main
from gears_engine.core.tuning import Tuning
from gears_engine.models.catalog import describe
from gears_engine.runs.results import read_results
from gears_engine.runtime.graphs import Graphs
from gears_engine.startup import self_tests
from gears_engine.startup.kernel_choice import choose_kernels
from gears_kernels import selection
from gears_kernels.kernel import Probe
from tests.support.runs import contents
from tests.support.videoalign import save_tiny_videoalign

SMALL = ["--device=cpu", "--size=32x32", "--frames=5", "--steps=4", "--population=2", "--no-diagnosis"]
GEARS_AND_ITS_IMPORTS = """
import atexit, sys
from gears_engine.cli import main
atexit.register(lambda: print([name for name in ("accelerate", "scipy") if sys.modules.get(name)]))
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_are_compared_once_for_each_setup(device, monkeypatch):
    compared = []
    verify = selection.verify
    monkeypatch.setattr(selection, "verify", lambda *case: compared.append(verify(*case)))

    def choose(hurried=True):
        compared.clear()
        ops, _ = choose_kernels(describe("mini"), torch.device(device), "fast", Tuning(), hurried=hurried)
        return ops, bool(compared)

    first, was_compared = choose()
    assert (first.rejected, was_compared) == ({}, True)
    again, was_compared = choose()
    assert (again.chosen, again.eight_bit, was_compared) == (first.chosen, first.eight_bit, False)
    if device == "cpu":
        assert choose(hurried=False)[1]
        for changed in ("code_digest", "device_name", "installed_packages"):
            monkeypatch.setattr(self_tests, changed, lambda *_: "another")
            assert choose()[1]


@pytest.mark.parametrize("change", [{"rejected": {"conv": "no compiler"}}, {"chosen": {"attention": "untested"}}])
def test_a_choice_that_is_not_the_one_that_passed_is_tested_in_full(change):
    probe = Probe(torch.device("cpu"), torch.float32, heads=2, head_dim=16)
    good = selection.select(probe)
    calls = []

    def comparisons_for(ops):
        calls.clear()
        self_tests.select_with_remembered_tests(lambda compare: calls.append(compare) or ops, probe, switches=[])
        return calls

    assert comparisons_for(replace(good, rejected={"conv": "out of memory"})) == [True]
    assert comparisons_for(good) == [True]
    assert comparisons_for(good) == [False]
    assert comparisons_for(replace(good, **change)) == [False, True]


def test_a_command_prepares_only_the_steps_that_it_takes(tmp_path, monkeypatch, open_engine):
    prepared = []
    monkeypatch.setattr(Graphs, "prepare", lambda self, function: prepared.append(function.args) or function)
    open_engine("mini", size=(32, 32), frames=5, speed="turbo", tuning=Tuning(max_batch=4)).close()
    all_forms = set(prepared)
    prepared.clear()
    command = ["generate", "a red circle", "--model=mini", *SMALL, "--speed=turbo", "--max-batch=4"]
    assert main([*command, f"--out={tmp_path}/run"]) == 0
    assert set(prepared) < all_forms


def run_in_own_process(*arguments):
    """The optional libraries that it imported."""
    command = [sys.executable, "-c", GEARS_AND_ITS_IMPORTS, "generate", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()[-1]


def test_optional_libraries_are_not_imported_and_make_no_difference(tiny_wan, tmp_path):
    save_tiny_videoalign(tmp_path / "reward")
    arguments = ["a koala", f"--model={tiny_wan}", "--negative-prompt=dull", *SMALL]
    arguments += [f"--reward={tmp_path}/reward", f"--reward-template={tmp_path}/reward/template.txt"]
    assert run_in_own_process(*arguments, f"--out={tmp_path}/without") == "[]"
    assert main(["generate", *arguments, f"--out={tmp_path}/with"]) == 0
    assert contents(tmp_path / "without") == contents(tmp_path / "with")


def test_a_users_own_reward_may_import_them_late(tmp_path):
    (tmp_path / "own.py").write_text("def score(video, prompt, fps):\n    import scipy\n    return 1.0\n")
    arguments = ["a red circle", "--model=mini", "--method=best-of-n", "--no-self-check", *SMALL]
    imported = run_in_own_process(*arguments, f"--reward={tmp_path}/own.py:score", f"--out={tmp_path}/run")
    assert "scipy" in imported
    assert len(list(read_results(tmp_path / "run"))) == 1

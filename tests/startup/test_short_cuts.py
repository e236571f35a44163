"""The work that a command leaves out or puts off at start-up, and that none of it changes a result."""

import importlib.metadata
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from gears_engine.cli import main, process, quick_imports
from gears_engine.core.tuning import Tuning
from gears_engine.models.catalog import describe
from gears_engine.runs.results import read_results
from gears_engine.runtime.graphs import Graphs
from gears_engine.startup import self_tests
from gears_engine.startup.first_use import use_common_operations
from gears_engine.startup.kernel_choice import choose_kernels
from gears_kernels import selection
from gears_kernels.kernel import Probe
from tests.support.runs import contents
from tests.support.videoalign import save_tiny_videoalign
from tests.support.wan import save_tiny_wan
from tests.support.wan_original import save_original

SMALL = ["--device=cpu", "--size=32x32", "--frames=5", "--steps=4", "--population=2", "--no-diagnosis"]
GEARS_AND_ITS_IMPORTS = """
import atexit, sys
from gears_engine.cli import main
atexit.register(lambda: print([name for name in ("accelerate", "scipy") if sys.modules.get(name)]))
sys.exit(main())
"""
GEARS_AND_ITS_LEFTOVERS = """
import gc, sys
from gears_engine.cli import main, opening
open_engine = opening.open_engine

def open_and_look(*arguments):
    engine = open_engine(*arguments)
    is_frozen = gc.get_freeze_count() > 100_000
    gc.unfreeze()
    leftovers = [each for each in gc.get_objects() if type(each).__name__ == "WanTransformer3DModel"]
    print(is_frozen, gc.isenabled(), len(leftovers))
    return engine

opening.open_engine = open_and_look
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


def run_in_own_process(*arguments, program=GEARS_AND_ITS_IMPORTS):
    """The last line that it prints, which by default lists the optional libraries that it imported."""
    command = [sys.executable, "-c", program, "generate", *arguments]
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


def test_the_server_does_not_import_them_either(tmp_path):
    command = [sys.executable, "-c", GEARS_AND_ITS_IMPORTS, "serve", "--model=mini", *SMALL]
    command += ["--port=0", f"--out={tmp_path}/jobs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        has_started = any(line.startswith("Serving") for line in server.stderr)
        server.terminate()
        imported, _ = server.communicate()
    assert has_started
    assert imported.strip() == "[]"


def test_a_users_own_reward_may_import_them_late(tmp_path):
    (tmp_path / "own.py").write_text("def score(video, prompt, fps):\n    import scipy\n    return 1.0\n")
    arguments = ["a red circle", "--model=mini", "--method=best-of-n", "--no-self-check", *SMALL]
    imported = run_in_own_process(*arguments, f"--reward={tmp_path}/own.py:score", f"--out={tmp_path}/run")
    assert "scipy" in imported
    assert len(list(read_results(tmp_path / "run"))) == 1


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_the_libraries_objects_are_set_aside_but_no_weights_with_them(tiny_wan, tmp_path, layout):
    """Some libraries keep the frames that imported them. The 16-bit weights of such a frame would stay for good."""
    model = tiny_wan
    if layout == "original":  # Reading it imports diffusers sooner.
        model = save_original(save_tiny_wan(tmp_path / "source", vae_blocks=2), tmp_path / "original")
    arguments = ["a red circle", f"--model={model}", "--reward=mini", "--negative-prompt=dull", "--speed=fast"]
    arguments += ["--no-self-check", *SMALL, f"--out={tmp_path}/run"]
    assert run_in_own_process(*arguments, program=GEARS_AND_ITS_LEFTOVERS) == "True True 0"


def test_the_installed_packages_are_scanned_again_only_when_they_change(tmp_path, monkeypatch):
    site = tmp_path / "site"
    scan = importlib.metadata.packages_distributions
    scans = []

    def install(name):
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "top_level.txt").write_text(f"{name}_module\n")

    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: scans.append(1) or scan())
    monkeypatch.setattr(process, "is_owned", lambda: True)
    quick_imports.cache_package_scan()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(site)])
        install("koala")
        found = [importlib.metadata.packages_distributions() for _ in range(2)]
        install("piano")
        importlib.invalidate_caches()
        found.append(importlib.metadata.packages_distributions())
    only_koala = {"koala_module": ["koala"]}
    assert found == [only_koala, only_koala, {**only_koala, "piano_module": ["piano"]}]
    assert len(scans) == 2


def test_triton_still_keeps_the_hash_that_a_command_makes_early():
    cache = pytest.importorskip("triton.runtime.cache")
    assert cache.triton_key() is cache.triton_key()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loading_kernels_early_draws_no_random_numbers(device):
    """Start-up passes over an error in it, so this also shows that it has none."""
    torch.manual_seed(0)
    wanted = torch.rand(3, device=device)
    torch.manual_seed(0)
    use_common_operations(torch.device(device), torch.bfloat16)
    assert torch.equal(torch.rand(3, device=device), wanted)

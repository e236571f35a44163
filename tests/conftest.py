import signal
import sys

import pytest
import torch
from hypothesis import settings

from gears_engine import Engine
from gears_engine.weights import staging
from tests.support.own_code import forget_code
from tests.support.plugins import ColourReward, Suffixer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and several tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEARS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def no_plugins_left_behind(tmp_path_factory):
    """Loading a plug-in makes its folder importable, where it would hide a later test's module of the same name."""
    yield
    scratch = str(tmp_path_factory.getbasetemp())
    for folder in [entry for entry in sys.path if entry.startswith(scratch)]:
        forget_code(folder)


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    from tests.support.wan import save_tiny_wan

    return save_tiny_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def weights_copied_as_on_a_gpu(request, monkeypatch):
    """For tests that offload on a CPU and compare bits.

    A CPU leaves weights mapped from their file, at other alignments than offloaded copies have, and some processors
    round a product by its weight's alignment.
    """
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(staging, "to_device", lambda tensor, device: tensor.to(device, copy=True))


@pytest.fixture
def open_engine(tiny_wan):
    """Opens engines on the tiny checkpoint, and closes them after the test."""
    from tests.support.wan import SETTINGS

    engines = []

    def open_engine(model=tiny_wan, **options):
        defaults = {"device": "cpu", "reward": ColourReward(), "diagnoser": Suffixer(), **SETTINGS}
        engines.append(Engine.from_pretrained(model, **{**defaults, **options}))
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()

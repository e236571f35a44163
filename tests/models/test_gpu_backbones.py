"""The graphed path of the backbones other than Wan2.1, on tiny checkpoints."""

from unittest import mock

import numpy as np
import pytest

from gears_engine import Item, Tuning
from gears_kernels import nvrtc
from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.wan import save_tiny_wan, tiny_photo

SAVERS = {
    "vace": lambda folder: save_tiny_wan(folder, heads=2, head_dim=128, vace=True),
    # As in the published model, the width is not a whole number of the linear kernel's widest tiles.
    "cogvideox": lambda folder: save_tiny_cogvideox(folder, heads=10, head_dim=64),
}
SMALL = {"method": "base", "size": (96, 64), "frames": 17, "steps": 4, "guidance": 2}


def distance(first, second):
    return np.abs(first.video.astype(int) - second.video).mean()


@pytest.mark.gpu
@pytest.mark.parametrize("setup", ["default", "compiled", "portable"])
@pytest.mark.parametrize(("speed", "share"), [("exact", 0.1), ("fast", 0.3)])
@pytest.mark.parametrize("family", SAVERS)
def test_the_tuned_path_makes_the_video_that_the_cpu_does(
    open_engine, tmp_path, monkeypatch, family, speed, share, setup
):
    folder = SAVERS[family](tmp_path)
    on_cpu = open_engine(folder, **SMALL)
    wanted, unrelated = (on_cpu.generate("a koala", seed=seed) for seed in (0, 1))
    if setup == "portable":  # As on other GPUs.
        monkeypatch.setattr(nvrtc, "require_hopper", mock.Mock(side_effect=NotImplementedError))
    # Named, because a FlashAttention-3 that was built without fp16 would be rejected for CogVideoX.
    tuning = Tuning("cudnn" if setup == "portable" else "auto", max_batch=1, compile=setup == "compiled" or None)
    engine = open_engine(folder, device="cuda", speed=speed, tuning=tuning, **SMALL)
    engine.generate("a panda", seed=1)
    assert distance(engine.generate("a koala", seed=0), wanted) < share * distance(unrelated, wanted)
    assert [engine.environment["tuning"][name] for name in ("compile", "graphs")] == [setup == "compiled", True]
    assert engine.environment["rejected_kernels"] == {}
    assert setup != "portable" or "hopper" not in engine.environment["kernels"].values()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "speed", "setup"),
    [
        ("5b", "exact", "default"),
        ("5b", "fast", "default"),
        ("5b", "fast", "portable"),
        ("5b", "fast", "compiled"),
        ("i2v", "exact", "default"),
        ("i2v", "fast", "default"),
        ("anyflow", "exact", "default"),
    ],
)
def test_wan_2_2_and_anyflow_make_the_video_that_the_cpu_does(open_engine, tiny, monkeypatch, kind, speed, setup):
    """A frame has 15 or 60 tokens, so the first one ends in the middle of a kernel's tile."""
    folder = tiny(kind, heads=2, head_dim=128)
    small = SMALL | {"size": (160, 96)}

    def item(seed):
        return Item("a koala", seed=seed, image=None if kind == "anyflow" else tiny_photo(160, 96, seed=seed))

    on_cpu = open_engine(folder, tuning=Tuning(self_check=False), **small)
    wanted, unrelated = (on_cpu.generate(item(seed)) for seed in (0, 1))
    if setup == "portable":
        monkeypatch.setattr(nvrtc, "require_hopper", mock.Mock(side_effect=NotImplementedError))
    tuning = Tuning(max_batch=2, compile=setup == "compiled" or None)
    engine = open_engine(folder, device="cuda", speed=speed, tuning=tuning, **small)
    _, found = engine.generate_many([item(1), item(0)])
    share = 0.1 if speed == "exact" else 0.3
    assert distance(found, wanted) < share * distance(unrelated, wanted)
    assert engine.environment["self_check"]["verdict"] == "agrees"
    assert engine.environment["rejected_kernels"] == {}

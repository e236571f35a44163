"""gears-bench on the named models other than Wan-1.3B."""

import argparse
import json
from dataclasses import replace

import pytest
import torch

from gears_bench import accuracy, random_backbone
from gears_bench.baselines import baseline
from gears_bench.cli import main
from gears_bench.commands import search
from gears_bench.random_backbone import published_config
from gears_bench.workload import Workload
from gears_engine.mini import MiniReward
from gears_engine.models.catalog import NAMED
from gears_engine.weights.checkpoint import PARTS, empty_module
from tests.support.small_shapes import small_config

WAN_PARTS = [126_892_531, 5_680_910_336]


@pytest.mark.parametrize(
    ("model", "nfe", "parameters"),
    [
        ("wan-14b", 712, [14_288_491_584, *WAN_PARTS]),
        ("wan2.2-5b", 712, [4_999_787_712, 704_688_668, WAN_PARTS[1]]),
        ("vace-1.3b", 712, [2_153_972_032, *WAN_PARTS]),
        ("cogvideox-2b", 732, [1_693_783_872, 215_583_907, 4_762_310_656]),
    ],
)
def test_the_published_shapes_have_the_published_parameter_counts(capfd, model, nfe, parameters):
    assert main(["flops", "--json", "--model", model]) == 0
    assert json.loads(capfd.readouterr().out)["nfe"] == nfe
    with torch.device("meta"):
        modules = [empty_module(NAMED[model], part, published_config(NAMED[model], part)) for part in PARTS]
    modules[-1].set_input_embeddings(modules[-1].shared)
    assert [sum(map(torch.numel, module.parameters())) for module in modules] == parameters


@pytest.mark.parametrize("model", ["vace-1.3b", "cogvideox-2b", "wan2.2-5b", "wan2.2-i2v-a14b", "anyflow-1.3b"])
def test_on_random_weights_the_baselines_compute_what_the_engine_does(monkeypatch, model):
    spec = replace(NAMED[model], heads=2, head_dim=32, layers=3, control_layers=NAMED[model].control_layers[:2])
    monkeypatch.setitem(NAMED, model, spec)
    monkeypatch.setattr(random_backbone, "published_config", small_config)
    monkeypatch.setattr("gears_bench.workload.random_videoalign", lambda *_: MiniReward())
    search.add_arguments(parser := argparse.ArgumentParser())
    workload = Workload(parser.parse_args(["--model", model, "--size", "64x32", "--frames", "9", "--device", "cpu"]))
    with workload.engine() as engine:
        ours = accuracy.against_fp32(workload, engine)["engine"]
    assert ours["rollout_error"] < 1e-4
    assert ours["decode_psnr"] > 80

    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    predictions = []
    for name in ("stock", "tuned-16"):
        with baseline(name, workload) as runner:
            texts = [runner.embed(prompt) for prompt in ("a koala", "")]
            geometry = workload.settings.geometry
            picture = workload.items(1)[0].image
            image = None if picture is None else runner.encode_image(picture, geometry)
            predictions.append(runner.predict(runner.noise(0, geometry), 500, texts, image))
    torch.testing.assert_close(*predictions, atol=1e-4, rtol=1e-4)

"""gears-bench on the backbones other than Wan."""

import argparse
import json

import pytest
import torch

from gears_bench import accuracy
from gears_bench.baselines import baseline
from gears_bench.cli import main
from gears_bench.commands import search
from gears_bench.workload import Workload
from tests.support.wan import save_tiny_wan

SAVERS = {"vace": lambda folder: save_tiny_wan(folder, vace=True)}


@pytest.mark.parametrize(("model", "nfe", "parameters"), [("vace-1.3b", 712, 2_153_972_032)])
def test_the_published_shapes_have_the_published_parameter_counts(capfd, model, nfe, parameters):
    assert main(["flops", "--json", "--model", model]) == 0
    figures = json.loads(capfd.readouterr().out)
    assert (figures["nfe"], figures["parameters"]) == (nfe, parameters)


@pytest.mark.parametrize("family", SAVERS)
def test_the_stock_and_tuned_baselines_compute_what_the_engine_does(tmp_path, monkeypatch, family):
    search.add_arguments(parser := argparse.ArgumentParser())
    flags = ["--model", str(SAVERS[family](tmp_path)), "--size", "48x32", "--frames", "9", "--device", "cpu"]
    workload = Workload(parser.parse_args(flags))
    with workload.engine() as engine:
        ours = accuracy.against_fp32(workload, engine)["engine"]
    assert (ours["rollout_error"] < 1e-4, ours["decode_psnr"] > 80) == (True, True)

    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    predictions = []
    for name in ("stock", "tuned-16"):
        with baseline(name, workload) as runner:
            texts = [runner.embed(prompt) for prompt in ("a koala", "")]
            predictions.append(runner.predict(runner.noise(0, workload.settings), 500, texts, 2))
    torch.testing.assert_close(*predictions, atol=1e-4, rtol=1e-4)

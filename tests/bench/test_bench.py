import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from itertools import pairwise
from unittest import mock

import pytest
import torch

from gears_bench import timing
from gears_bench.baselines import baseline
from gears_bench.cli import main
from gears_bench.commands import wide
from gears_bench.commands.flops import counted_by_torch
from gears_bench.workload import Job, Workload
from gears_engine import Item
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED


@pytest.fixture
def bench(tiny_wan, capfd):
    def bench(command, *arguments):
        small = ["--model", str(tiny_wan), "--size", "48x32", "--frames", "9", "--steps", "4", "--device", "cpu"]
        assert main([command, *small, "--negative-prompt", "dull", *arguments, "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return bench


@pytest.mark.parametrize(
    ("arguments", "pflops", "parameters"),
    [([], 51.92, 1_418_996_800), (["--model", "wan-14b", "--method", "base"], 50.52, 14_288_491_584)],
)
def test_flops_are_the_papers_and_torchs(capfd, arguments, pflops, parameters):
    assert main(["flops", "--json", *arguments]) == 0
    figures = json.loads(capfd.readouterr().out)
    assert (figures["pflops"], figures["torch_pflops_blocks"], figures["parameters"]) == (pflops, pflops, parameters)


@pytest.mark.parametrize("name", NAMED)
def test_the_flop_formula_equals_torchs_counter_at_any_size(name):
    geometry = Geometry(480, 288, 81)
    assert NAMED[name].pass_flops(geometry) == counted_by_torch(NAMED[name], geometry)[0]


def test_search_reports_every_part(bench):
    figures = bench("search", "--mllm-latency", "0.5", "--mllm-searches", "1")
    rows = figures["search"]
    assert list(rows) == ["exact", "exact, 0.5 s MLLM, 1 prompts", "fast", "turbo", "same-attention", "stock"]
    assert rows["exact"]["speed_over_stock"] == pytest.approx(rows["stock"]["seconds"] / rows["exact"]["seconds"], 1e-3)
    assert rows["exact, 0.5 s MLLM, 1 prompts"]["idle_seconds"] > 0
    assert figures["accuracy"]["engine"]["rollout_error"] < 1e-4
    assert figures["accuracy"]["engine"]["decode_psnr"] > 80
    assert len(figures["ablation"]) == 8
    assert min(figures["startup"]["exact"][f"{caches}_seconds"] for caches in ("cold", "warm")) > 0


def test_the_ablation_adds_one_switch_a_row_and_shares_out_the_saving(tiny_wan, monkeypatch):
    with mock.patch("gears_bench.commands.search.run", return_value=0) as run:
        main(["search", "--model", str(tiny_wan), "--size", "32x32", "--frames", "5", "--device", "cpu"])
    workload, tunings = Workload(run.call_args.args[0]), []
    milliseconds = iter([200, 120, 110, 106, 104, 101, 102, 100])
    monkeypatch.setattr(workload, "engine", lambda tuning, speed: nullcontext(tunings.append(asdict(tuning))))
    monkeypatch.setattr(timing, "time_engine", lambda *_: {"ms_per_pass": next(milliseconds)})
    rows = timing.ablation(workload).values()
    assert [row.get("share_of_saving_percent") for row in rows] == [None, 80, 10, 4, 2, 3, -1, 2]
    changed = [[name for name in after if after[name] != before[name]] for before, after in pairwise(tunings)]
    switches = ["fused_kernels", "attention", "fold_padding", "fold_values", "share_first_block", "compile", "graphs"]
    assert changed == [[name] for name in switches]


def test_a_tuned_baselines_decoder_is_compiled_and_warm_before_it_is_timed(tiny_wan, monkeypatch):
    with mock.patch("gears_bench.commands.search.run", return_value=0) as run:
        main(["search", "--model", str(tiny_wan), "--size", "32x32", "--frames", "5", "--device", "cpu"])
    workload, compiled, calls = Workload(run.call_args.args[0]), [], []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(module))
    monkeypatch.setattr(timing, "_timed", lambda *_: ({"decodes_before": len(calls) // 2}, {}))
    with baseline("tuned-16", workload) as runner:
        (decoder,) = (module for module in compiled if type(module).__name__ == "WanDecoder3d")
        decoder.register_forward_hook(lambda *_: calls.append(None))  # Once for each of the two latent frames.
        assert timing.time_baseline(workload, runner, Job(workload.items(1), {}))["decodes_before"] >= 3


@pytest.mark.parametrize(("speed", "passes"), [("exact", 712), ("turbo", 240)])
def test_the_stock_baseline_does_the_same_passes_as_the_engine(tiny_wan, speed, passes):
    with mock.patch("gears_bench.commands.search.run", return_value=0) as run:
        main(["search", "--model", str(tiny_wan), "--size", "32x32", "--frames", "5", "--device", "cpu"])
    workload, calls = Workload(run.call_args.args[0]), []
    workload.modules.transformer.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    with baseline("stock", workload) as runner:
        runner.search(Item("a koala"), workload.settings.changed(**workload.savings(speed)))
    assert calls == [1] * passes


def test_trace_holds_a_range_for_every_stage(bench, tmp_path):
    bench("trace", "--out", str(tmp_path / "trace.json"))
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"text", "noise", "denoise", "decode", "score"} <= names


@pytest.mark.parametrize(
    ("tool", "flag"), [("nsys", "--capture-range=cudaProfilerApi"), ("ncu", "--profile-from-start")]
)
def test_trace_starts_itself_under_a_profiler_with_a_capture_range(bench, tmp_path, monkeypatch, tool, flag):
    (tmp_path / tool).write_text(
        f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv, open(sys.argv[0] + '.json', 'w'))"
    )
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bench("trace", "--under", tool, "--out", str(tmp_path / "out"))["trace"].endswith(f"out.{tool}-rep")
    assert {flag, "--range-only", "--size=48x32"} <= set(json.loads((tmp_path / f"{tool}.json").read_text()))


def test_quality_compares_rows_on_matched_seeds(bench, tmp_path):
    rows = ["--row", "one", "method=base", "--row", "same", "method=best-of-n", "population=1"]
    rows += ["--row", "three", "method=best-of-n", "population=3", "--plot", str(tmp_path / "plot.png")]
    table = bench("quality", "--model", "mini", "--size", "64x64", "--searches", "6", *rows)["quality"]
    assert table["three"]["held_out"][1] > 0
    assert [row["nfe"] for row in table.values()] == [8, 8, 24]
    assert table["same"]["total_win_tie_loss"] == [0, 6, 0]
    wins, _, losses = table["three"]["total_win_tie_loss"]
    assert (wins > 0, losses) == (True, 0)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_quality_rows_can_differ_in_tier(bench):
    rows = ["--row", "turbo", "speed=turbo", "--row", "exact", "--row", "more", "speed=turbo", "skip-steps=0"]
    small = ["--model", "mini", "--size", "32x32", "--method", "base", "--steps", "10", "--searches", "2"]
    table = bench("quality", *small, "--no-progressive", *rows)["quality"]
    assert {name: row["nfe"] for name, row in table.items()} == {"turbo": 10, "exact": 20, "more": 15}


def test_fidelity_compares_a_tier_with_exact(bench, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red circle\n")
    arguments = "--prompts", str(tmp_path / "prompts.txt"), "--searches", "3", "--reward", "mini", "--no-diagnosis"
    means = {name: row["mean"] for name, row in bench("fidelity", *arguments)["fast"].items()}
    assert 20 < means["draft_psnr"] < 60
    assert 0.8 < means["draft_ssim"] < 1
    assert means["score_shift"] == pytest.approx(means["score"] - means["exact_score"], abs=1e-3)
    assert means["share_of_passes"] == 1


def test_wide_scales_a_short_sample_up_and_times_methods_whole(bench, monkeypatch):
    monkeypatch.setitem(wide.CASES, "gears", {"method": "gears", "steps": 2, "prompts": 2})
    figures = bench("wide", "--cases", "17-frames", "gears", "--stacks", "exact", "turbo", "stock", "--steps", "50")
    for stack in ("exact", "stock"):
        short, whole = figures["17-frames"][stack], figures["gears"][stack]
        assert short["default_search_seconds"] > 0.712 * short["ms_per_pass"] + 0.0099 * short["ms_per_decode"]
        assert (whole["nfe"], whole["searches"], "default_search_seconds" in whole) == (36, 2, False)
    assert min(figures["gears"][speed]["cli_seconds"] for speed in ("exact", "turbo")) > 0
    assert figures["gears"]["turbo"]["nfe"] < 36 and "turbo" not in figures["17-frames"]

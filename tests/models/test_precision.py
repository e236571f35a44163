"""The 8-bit tier and its guard. On a CPU the references imitate the kernels' arithmetic."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from gears_engine import Tuning
from gears_engine.models.precision import decision
from gears_engine.models.wan.denoiser import WanDenoiser
from gears_kernels import fp8, hopper_linear, linear
from gears_kernels.error_measures import relative_error
from gears_kernels.linear import Layer
from tests.support.plugins import same_result
from tests.support.wan import save_tiny_a14b, save_tiny_wan


def planted(tiny_wan, folder, change, part="transformer"):
    path = shutil.copytree(tiny_wan, folder) / part / "diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)
    return folder


def outlier_keys(tensors, block="blocks.1"):
    """Two huge key channels that the queries ignore: they use up INT8's range and carry nothing."""
    tensors[f"{block}.attn1.norm_k.weight"][:2] *= 500
    tensors[f"{block}.attn1.norm_q.weight"][:2] = 0
    tensors[f"{block}.attn1.norm_q.weight"] *= 3


def cancelling_weights(tensors):
    """Two hidden units whose large outputs all but cancel, which three mantissa bits cannot follow."""
    for name in ("weight", "bias"):
        tensors[f"blocks.0.ffn.net.0.proj.{name}"][1] = 1.01 * tensors[f"blocks.0.ffn.net.0.proj.{name}"][0]
    tensors["blocks.0.ffn.net.2.weight"][:, :2] = torch.tensor([20.0, -20.0])


def test_fp8_layers_are_close_for_tokens_of_any_size_with_outlier_channels():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(64, 512), torch.randn(256, 512) / 512**0.5, torch.zeros(256)
    x[:, 7] *= 60
    x *= torch.logspace(-4, 4, 64)[:, None]
    tokens, layer, wanted = fp8.reference(x), Layer(weight, bias).in_fp8(), F.linear(x, weight)
    assert max(map(relative_error, linear.reference(*tokens, *layer, 0)[0], wanted)) < 0.05
    for with_gelu in (linear.gelu_reference, hopper_linear.gelu_reference):
        hidden, scales = with_gelu(*tokens, *layer)
        assert max(map(relative_error, hidden.float() * scales[:1].T, F.gelu(wanted, approximate="tanh"))) < 0.06


def test_fast_is_close_to_exact_and_keeps_nothing_of_a_healthy_checkpoint(open_engine):
    exact, fast = open_engine(method="base"), open_engine(method="base", speed="fast")
    assert fast.environment["precision"]["kept_in_16_bits"] == {"attention": [], "linears": []}
    wanted = exact.generate("a koala").video.astype(int)
    distance, unrelated = (
        np.abs(r.video - wanted).mean() for r in (fast.generate("a koala"), exact.generate("a koala", seed=1))
    )
    assert 0 < distance < 0.15 * unrelated


@pytest.mark.parametrize(
    ("change", "kept"),
    [(outlier_keys, {"attention": [1], "linears": []}), (cancelling_weights, {"attention": [], "linears": [0]})],
)
def test_a_planted_outlier_layer_is_kept_in_16_bits(open_engine, tiny_wan, tmp_path, change, kept):
    engine = open_engine(planted(tiny_wan, tmp_path / "model", change), speed="fast")
    assert engine.environment["precision"]["kept_in_16_bits"] == kept
    blocks = engine.executor.backbone._transformer.arithmetic
    in_force = [(block.attention_8bit, block.fp8_linears) for block in blocks]
    assert in_force == [(i not in kept["attention"], i not in kept["linears"]) for i in range(2)]


def test_vaces_control_blocks_are_guarded_after_its_main_ones(open_engine, tmp_path):
    vace = save_tiny_wan(tmp_path / "vace", vace=True)
    engine = open_engine(planted(vace, tmp_path / "model", lambda t: outlier_keys(t, "vace_blocks.1")), speed="fast")
    assert engine.environment["precision"]["kept_in_16_bits"] == {"attention": [5], "linears": []}
    assert engine.executor.backbone._transformer.blocks[6].up.weight.dtype == fp8.E4M3


def test_the_guard_holds_int8_to_the_same_budgets(open_engine, tiny_wan, tmp_path):
    folder = planted(tiny_wan, tmp_path / "model", outlier_keys)
    engine = open_engine(folder, speed="fast", tuning=Tuning(int8=True))
    assert engine.environment["precision"]["kept_in_16_bits"] == {"attention": [1], "linears": []}


@pytest.mark.parametrize("from_image", [False, True])
def test_each_expert_is_guarded_on_its_own_noise_levels(open_engine, tmp_path, monkeypatch, from_image):
    healthy = save_tiny_a14b(tmp_path / "healthy", from_image=from_image)
    engine = open_engine(planted(healthy, tmp_path / "model", outlier_keys, part="transformer_2"), speed="fast")
    assert engine.environment["precision"]["kept_in_16_bits"] == {"attention": [3], "linears": []}
    backbone = engine.executor.backbone
    in_8_bits = [[block.attention_8bit for block in stack.arithmetic] for stack in backbone.stacks]
    assert in_8_bits == [[True, True], [True, False]]

    timesteps = {}
    time_row = WanDenoiser.time_row

    def noting(denoiser, timestep, next_timestep):
        timesteps.setdefault(denoiser, []).append(timestep)
        return time_row(denoiser, timestep, next_timestep)

    monkeypatch.setattr(WanDenoiser, "time_row", noting)
    decision.measure_errors(backbone, engine.settings)
    high, low = timesteps.values()
    assert min(high) >= 1000 * engine.settings.boundary > max(low)


def test_the_decision_is_cached_and_a_damaged_or_unwritable_cache_only_costs_time(open_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    measure = mock.Mock(wraps=decision.measure_errors)
    monkeypatch.setattr(decision, "measure_errors", measure)
    first, second = (open_engine(speed="fast", method="base") for _ in range(2))
    assert (measure.call_count, first.environment) == (1, second.environment)
    assert same_result(first.generate("a koala"), second.generate("a koala"))
    (entry,) = tmp_path.glob("precision/*.json")
    entry.write_text('{"atten')
    assert open_engine(speed="fast").environment["precision"] == first.environment["precision"]
    monkeypatch.setenv("GEARS_CACHE", str(entry))
    assert open_engine(speed="fast").environment["precision"] == first.environment["precision"]
    assert measure.call_count == 3

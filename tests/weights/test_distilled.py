"""Few-step weights that no named model covers. One that can be recognised never silently gets 50 guided steps."""

import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import CheckpointError, InputError
from gears_engine.models.catalog import describe
from gears_engine.startup.needs import check_own_files, fetch_model
from gears_engine.weights import distilled
from gears_engine.weights.checkpoint import load_modules
from tests.support.wan import save_tiny_anyflow
from tests.support.wan_original import renamed

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def fetched(folder, changes=None, **files):
    spec = describe(str(folder))
    changes = changes or {}
    return fetch_model(spec, check_own_files(spec, spec.settings(**changes), asked=changes, **files))


def loaded(files):
    modules = load_modules(files.spec, files.folder, torch.device("cpu"), torch.float32, **files.fine_tunes)
    return modules.transformer.state_dict()


def advice(refusal):
    """The settings that a refusal's flags stand for."""
    timesteps, sampler = re.search(r"--timesteps (\S+) --sampler (\w+)", str(refusal.value)).groups()
    return {"timesteps": [float(each) for each in timesteps.split(",")], "sampler": sampler}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1/high_noise_model.safetensors", distilled.LIGHTNING),
        ("wan2.1_t2v_14b_lora_rank64_lightx2v_4step.safetensors", distilled.LIGHTNING),
        ("Wan2.2-Lightning_T2V_HIGH_fp16.safetensors", distilled.LIGHTNING),
        ("Wan2.1-T2V-14B-StepDistill-CfgDistill/distill_model.pt", distilled.LIGHTNING),
        ("rCM_Wan2.1_T2V_1.3B_480p.pt", distilled.RCM),
        ("FastWan_T2V_14B_480p_lora_rank_64_bf16.safetensors", distilled.FAST_VIDEO),
        ("lightning_strike.safetensors", None),
        ("lightning_logs/last.safetensors", None),
        ("koala_2004steps.safetensors", None),
        ("koala_v2_step_1500.safetensors", None),
        ("koala_wan2.2_steps50.safetensors", None),
        ("armcmp_4stepping.safetensors", None),
    ],
)
def test_published_names_are_recognised_and_ordinary_ones_are_not(name, kind):
    found = distilled.by_file_name(Path(name))
    assert (found and found.distillation) == kind


def test_an_rcm_file_is_known_by_its_tensors_and_loads_as_its_flat_layer_computes(tiny_wan, tmp_path):
    base = load_file(tiny_wan / WEIGHTS)
    flat = torch.randn(96, 64)
    tensors = {f"net.{renamed(name)}": tensor for name, tensor in base.items()}
    tensors |= {"net.patch_embedding.weight": flat, "net.accum_iteration": torch.tensor(7)}
    file = tmp_path / "model.pt"
    torch.save(tensors, file)
    with pytest.raises(InputError, match=r"\(rCM\), by its flat patch_embedding") as refusal:
        fetched(tiny_wan, transformer=file)

    angles = torch.tensor([torch.tensor(80.0).atan(), 1.5, 1.4, 1.0], dtype=torch.float64)
    levels = angles.sin() / (angles.sin() + angles.cos())
    assert advice(refusal) == {"timesteps": pytest.approx((1000 * levels).tolist(), abs=0.006), "sampler": "renoise"}

    weights = loaded(fetched(tiny_wan, advice(refusal), transformer=file))
    patch = torch.randn(1, 16, 1, 2, 2)  # rCM's layer reads it by channel, then frame, row and column.
    token = torch.nn.functional.conv3d(patch, weights.pop("patch_embedding.weight")).flatten()
    torch.testing.assert_close(token, flat @ patch.flatten())
    torch.testing.assert_close(weights, {name: base[name] for name in weights}, atol=0, rtol=0)


def test_a_folder_with_sparse_attentions_gates_is_known_whatever_its_index_says(tiny_wan, tmp_path, caplog):
    folder = shutil.copytree(tiny_wan, tmp_path / "model")
    base = load_file(tiny_wan / WEIGHTS)
    save_file(base | {"blocks.0.to_gate_compress.weight": torch.ones(96, 96)}, folder / WEIGHTS)
    with pytest.raises(InputError, match="1000,757,522 --sampler renoise") as refusal:
        fetched(folder)
    caplog.clear()
    torch.testing.assert_close(loaded(fetched(folder, advice(refusal))), base, atol=0, rtol=0)
    assert "dense attention" in caplog.text


@pytest.mark.parametrize("given_as", ["loras", "transformer", "folder"])
def test_a_distilled_name_is_refused_until_the_user_has_chosen_the_steps(tiny_wan, tmp_path, caplog, given_as):
    path = tmp_path / "wan2.1_lightx2v_4step.safetensors"
    if given_as == "folder":
        folder, files = shutil.copytree(tiny_wan, path.with_suffix("")), {}
    else:
        lora = {"blocks.0.self_attn.q.diff_b": torch.ones(96)}
        save_file(lora if given_as == "loras" else load_file(tiny_wan / WEIGHTS), path)
        folder, files = tiny_wan, {given_as: [str(path)]}
    with pytest.raises(InputError, match=r"by its name.*1000,937.5,833.33,625 --sampler euler") as refusal:
        fetched(folder, {"guidance": 1}, **files)

    with caplog.at_level(logging.WARNING):
        fetched(folder, advice(refusal), **files)
        assert caplog.messages == []
        fetched(folder, {"steps": 4}, **files)
        assert "were trained for --timesteps" in caplog.text


def test_an_anyflow_file_does_not_load_as_plain_wan(tiny_wan, tmp_path):
    file = save_tiny_anyflow(tmp_path / "model") / WEIGHTS
    with pytest.raises(CheckpointError, match=r"--model must name.*unused tensors.*delta_embedder"):
        fetched(tiny_wan, transformer=file)

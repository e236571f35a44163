"""What a loaded model really holds, against what the memory plan allows for it."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gears_bench.random_backbone import published_config
from gears_engine import Tuning
from gears_engine.checks import reference
from gears_engine.models.catalog import NAMED
from gears_engine.models.wan import vae_memory
from gears_engine.runtime.slots import slot_count
from gears_engine.startup.checked_backbone import build_backbone
from gears_engine.startup.choices import checked_choices
from gears_engine.startup.fetch import fetch_all
from gears_engine.startup.kernel_choice import choose_kernels
from gears_engine.startup.load import load_models
from gears_engine.startup.plan import make_plan
from gears_engine.weights import checkpoint, memory
from gears_engine.weights.loading import dtype_of, move_buffers
from tests.support.wan import SETTINGS, save_tiny_a14b

META = torch.device("meta")


def live_bytes(device_type):
    """Of all tensors that Python knows, whether or not anything can still reach them."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [each.untyped_storage() for each in tensors if each.device.type == device_type and not each.is_sparse]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("speed", ["exact", "fast"])
def test_loading_and_its_checks_leave_no_weights_for_the_collector(tmp_path, monkeypatch, speed):
    """Running out of GPU memory starts no collection, and the self-check keeps most of what is free."""
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(reference, "spare_bytes", lambda device: 1e12)
    folder = save_tiny_a14b(tmp_path / "model")
    plan = make_plan(checked_choices(folder, device="cpu", speed=speed, reward="mini", method="base", **SETTINGS))
    fetched = fetch_all(plan)
    gc.collect()
    gc.disable()
    try:
        models = load_models(plan, fetched)
        with_garbage = live_bytes("cpu")
    finally:
        gc.enable()
    gc.collect()
    assert models.record["self_check"]["verdict"] == "agrees"
    assert with_garbage - live_bytes("cpu") < 0.05 * sum(models.backbone.stacks[0].block_sizes())


def published_part(spec, part):
    with META:
        module = checkpoint.empty_module(spec, part, published_config(spec, part.removesuffix("_2")))
    dtype, keep_fp32 = checkpoint.precision_of(part, module, torch.bfloat16)
    state = {name: tensor.to(dtype_of(name, dtype, keep_fp32)) for name, tensor in module.state_dict().items()}
    module.load_state_dict(state, assign=True)
    move_buffers(module, META)
    return module.requires_grad_(False)


@pytest.mark.parametrize("model", ["wan-1.3b", "wan2.2-5b", "wan2.2-a14b"])
def test_the_plan_covers_all_that_stays_on_the_device_beside_a_decode_at_the_published_shapes(model, monkeypatch):
    """That is the backbone, a lane of each size for each expert, and the cached prompts. A decode has its own test."""
    # These two keep their weights on the host, to which the meta device cannot copy.
    monkeypatch.setattr("gears_engine.models.wan.time_table._EmbeddingOnHost", lambda module: None)
    monkeypatch.setattr("gears_engine.models.wan.backbone.Encoder", lambda vae: None)
    spec = NAMED[model]
    geometry = spec.defaults.geometry
    ops, tuning = choose_kernels(spec, torch.device("cpu"), "exact", Tuning())
    gc.collect()
    before = live_bytes("meta")

    parts = {part: published_part(spec, part) for part in checkpoint.parts_of(spec) if part != "text_encoder"}
    backbone = build_backbone(spec, checkpoint.Modules(SimpleNamespace(), text_encoder=None, **parts), ops, tuning)
    del parts
    half = replace(geometry, width=geometry.width // 64 * 32, height=geometry.height // 64 * 32)
    lanes = []
    for expert, size in [(0, half), *((expert, geometry) for expert in range(spec.experts))]:
        slots = slot_count(tokens=spec.video_tokens(size), slot_bytes=backbone.slot_bytes, branches=2)
        lanes.append(backbone.denoiser(size, slots, branches=2, compiled=False, expert=expert))
    short_prompt = torch.empty(12, 4096, dtype=torch.bfloat16, device=META)
    prompt_bytes = -live_bytes("meta")
    prompt = backbone.project_text(short_prompt)
    prompt_bytes += live_bytes("meta")
    gc.collect()
    held = live_bytes("meta") - before + 4 * prompt_bytes
    del prompt

    decode = 2 * vae_memory.decode_values(spec, geometry) + 16 * geometry.frames * geometry.width * geometry.height
    blocks = spec.experts * spec.blocks * memory.block_bytes(spec, 2)
    planned = blocks + memory.work_bytes(spec, geometry, 2, reward_bytes=0, with_graphs=False)
    assert 0.8 * planned < held + decode < planned

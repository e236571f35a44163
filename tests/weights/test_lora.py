"""LoRA merging, against the closed form W + scale * alpha / rank * up @ down."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import InputError
from gears_engine.models.catalog import describe
from gears_engine.startup.choices import checked_choices
from gears_engine.startup.fetch import fetch_all
from gears_engine.startup.load import load_models
from gears_engine.startup.plan import make_plan
from gears_engine.weights.checkpoint import load_modules
from gears_engine.weights.lora import parse_entry
from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.loras import read_loras
from tests.support.wan import SETTINGS, save_tiny_wan
from tests.support.wan_original import renamed

CPU = torch.device("cpu")
RANK = 4
QUERY = "blocks.0.attn1.to_q"


def transformer_tensors(folder):
    return load_file(folder / "transformer/diffusion_pytorch_model.safetensors")


def random_pairs(base):
    """Down and up for every linear layer."""
    torch.manual_seed(0)
    shapes = {name.removesuffix(".weight"): tensor.shape for name, tensor in base.items() if tensor.ndim == 2}
    return {name: (torch.randn(RANK, n) / n**0.5, torch.randn(m, RANK) / 4) for name, (m, n) in shapes.items()}


@pytest.fixture(scope="module")
def base(tiny_wan):
    return transformer_tensors(tiny_wan)


@pytest.fixture(scope="module")
def pairs(base):
    return random_pairs(base)


def save(path, pairs, name="transformer.{}".format, roles=("lora_A", "lora_B"), alpha=None, header=None, **more):
    """The values of `header` that are not text are written as JSON."""
    for module, pair in pairs.items():
        more |= {f"{name(module)}.{role}.weight": tensor for role, tensor in zip(roles, pair, strict=True)}
        more |= {f"{name(module)}.alpha": torch.tensor(alpha)} if alpha else {}
    metadata = header and {key: value if isinstance(value, str) else json.dumps(value) for key, value in header.items()}
    save_file(more, path, metadata) if path.suffix == ".safetensors" else torch.save(more, path)
    return str(path)


def merged(folder, *entries, dtype=torch.float32):
    spec = describe(str(folder))
    return load_modules(spec, folder, CPU, dtype, read_loras(spec, entries)).transformer.state_dict()


def closed_form(base, pairs, gain):
    changes = {f"{name}.weight": gain(name) * up.double() @ down.double() for name, (down, up) in pairs.items()}
    return {name: (tensor + changes.get(name, 0)).float() for name, tensor in base.items()}


def original(module):
    return renamed(f"{module}.").removesuffix(".")


def videox_fun(module):
    return f"lora_unet__{original(module).replace('.', '_')}"


KOHYA = ("lora_down", "lora_up")
FORMATS = {
    "diffusers": ({}, 1),
    "diffusers with alpha": (
        {"header": {"lora_adapter_metadata": {"transformer.r": RANK, "transformer.lora_alpha": 2}}},
        0.5,
    ),
    "rank-stabilised": (
        {"header": {"lora_adapter_metadata": {"transformer.lora_alpha": 6, "transformer.use_rslora": True}}},
        3,
    ),
    "finetrainers": ({"header": {"format": "pt", "lora_config": {"r": RANK, "lora_alpha": 12}}}, 3),
    "rank-stabilised lora_config": ({"header": {"lora_config": {"lora_alpha": 6, "use_rslora": True}}}, 3),
    "lora_alpha in the header": ({"header": {"lora_alpha": "8"}}, 2),
    "network_alpha in the header": ({"header": {"network_alpha": "2.0"}}, 0.5),
    "alpha in the header": ({"header": {"alpha": "1"}}, 0.25),
    "one alpha stated twice": ({"header": {"alpha": "8.0", "lora_config": {"lora_alpha": 8}}}, 2),
    "alpha tensors before the header": ({"alpha": 2.0, "header": {"lora_alpha": "8", "alpha": "Dynamic"}}, 0.5),
    "kohya's training notes": ({"header": {"ss_network_alpha": "1"}}, 1),
    "VideoX-Fun": ({"name": videox_fun, "roles": KOHYA, "alpha": 2}, 0.5),
    "VideoX-Fun without alphas": ({"name": videox_fun, "roles": KOHYA}, 1),
    "compiled blocks": ({"name": lambda name: re.sub(r"^(blocks\.\d+\.)", r"\1_orig_mod.", name)}, 1),
    "diffusion-pipe": ({"name": lambda name: f"diffusion_model.{original(name)}"}, 1),
    "ComfyUI": ({"name": lambda name: f"diffusion_model.{original(name)}", "roles": KOHYA, "alpha": 8}, 2),
    "DiffSynth": ({"name": original, "roles": ("lora_A.default", "lora_B.default")}, 1),
    "musubi": (
        {"name": lambda name: f"lora_unet_{original(name).replace('.', '_')}", "roles": KOHYA, "alpha": 1.0},
        0.25,
    ),
}


@pytest.mark.parametrize(("options", "strength"), FORMATS.values(), ids=FORMATS)
def test_every_format_merges_to_the_closed_form(tiny_wan, tmp_path, base, pairs, options, strength):
    entry = save(tmp_path / "style.safetensors", pairs, **options) + ":-0.7"
    torch.testing.assert_close(merged(tiny_wan, entry), closed_form(base, pairs, lambda _: -0.7 * strength))


def test_a_peft_adapter_takes_its_alphas_from_its_config(tiny_wan, tmp_path, base, pairs):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8, "alpha_pattern": {"attn1.to_q": 1}}))
    entry = save(tmp_path / "adapter_model.bin", pairs, "base_model.model.{}".format)
    wanted = closed_form(base, pairs, lambda name: 0.25 if name.endswith("attn1.to_q") else 2)
    torch.testing.assert_close(merged(tiny_wan, entry), wanted)


@pytest.mark.parametrize("spelling", ["transformer.{}".format, videox_fun], ids=["diffusers", "VideoX-Fun"])
def test_the_patterns_of_a_config_in_the_header_set_their_layers_alphas(tiny_wan, tmp_path, base, pairs, spelling):
    config = {"lora_alpha": 8, "alpha_pattern": {"^blocks.1.attn1.to_q": 16, "to_[qk]": 1, "q": 100}}
    entry = save(tmp_path / "a.safetensors", pairs, spelling, header={"lora_config": config})

    def strength(layer):
        if layer == "blocks.1.attn1.to_q":
            return 4
        return 0.25 if layer.endswith(("to_q", "to_k")) else 2

    torch.testing.assert_close(merged(tiny_wan, entry), closed_form(base, pairs, strength))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        *(({"lora_alpha": text}, "not a positive number: lora_alpha") for text in ("eight", "", "nan", "0", "-8")),
        ({"lora_config": {"lora_alpha": True}}, "not a positive number: lora_alpha in lora_config"),
        ({"lora_config": {"lora_alpha": None}}, "not a positive number"),
        ({"lora_config": "{'r': 4}"}, "cannot read the lora_config"),
        ({"lora_adapter_metadata": "[]"}, "lora_adapter_metadata.*not a JSON object"),
        ({"lora_config": {"alpha_pattern": {"to_q": "big"}}}, "'to_q' in alpha_pattern"),
        ({"lora_config": {"alpha_pattern": {"to_q(": 1}}}, "cannot read.*alpha_pattern"),
        ({"lora_config": {"alpha_pattern": ["to_q"]}}, "alpha_pattern that is not"),
        ({"lora_config": {"use_rslora": "false"}}, "use_rslora"),
        ({"lora_config": {"init_lora_weights": "pissa_niter_4"}}, "base weights that pissa"),
        ({"lora_config": {"lora_alpha": 8}, "alpha": "4"}, "different alphas.*is 8.*is 4"),
    ],
)
def test_a_strength_that_cannot_be_read_is_an_error(tiny_wan, tmp_path, pairs, header, message):
    entry = save(tmp_path / "a.safetensors", {QUERY: pairs[QUERY]}, header=header)
    with pytest.raises(InputError, match=message):
        read_loras(describe(str(tiny_wan)), [entry])


@pytest.mark.parametrize("family", ["vace", "cogvideox"])
def test_videox_fun_reaches_every_linear_layer_of_the_other_families(tmp_path, family):
    folder = tmp_path / family
    if family == "vace":
        save_tiny_wan(folder, vace=True)
    else:
        save_tiny_cogvideox(folder)
    base = transformer_tensors(folder)
    pairs = random_pairs(base)
    spelling = videox_fun if family == "vace" else lambda name: f"lora_unet__{name.replace('.', '_')}"
    entry = save(tmp_path / "a.safetensors", pairs, spelling, KOHYA, alpha=2)
    torch.testing.assert_close(merged(folder, entry), closed_form(base, pairs, lambda _: 0.5))


def test_names_without_any_dot_are_read(tiny_wan, tmp_path, base, pairs):
    dotted = load_file(save(tmp_path / "a.safetensors", pairs, videox_fun, alpha=2))
    save_file({name.replace(".", "_"): tensor for name, tensor in dotted.items()}, tmp_path / "b.safetensors")
    found = merged(tiny_wan, tmp_path / "b.safetensors")
    torch.testing.assert_close(found, closed_form(base, pairs, lambda _: 0.5))


@pytest.mark.parametrize("layer", [QUERY, "blocks.0.ffn.net.0.proj"], ids=["square", "oblong"])
@pytest.mark.parametrize("rank", [1, RANK])
def test_no_turned_or_swapped_pair_is_reshaped_into_place(tiny_wan, tmp_path, pairs, layer, rank):
    spec = describe(str(tiny_wan))
    down = pairs[layer][0][:rank]
    up = pairs[layer][1][:, :rank]
    wrong = [(down.T, up), (down, up.T), (down.T, up.T), (up, down), (up.T, down), (up, down.T)]
    if layer != QUERY:  # For a square layer this has the shapes of a sound pair.
        wrong.append((up.T, down.T))
    for number, pair in enumerate(wrong):
        entry = save(tmp_path / f"{number}.safetensors", {layer: [matrix.contiguous() for matrix in pair]})
        with pytest.raises(InputError, match="transposed or swapped"):
            read_loras(spec, [entry])


def test_a_convolutions_pair_keeps_the_order_of_its_axes(tiny_wan, tmp_path, base):
    down = torch.randn(RANK, 16, 1, 2, 2)
    up = torch.randn(96, RANK, 1, 1, 1)
    wanted = base["patch_embedding.weight"] + torch.einsum("or,rcthw->octhw", up.squeeze(), down)
    for number, fitting in enumerate([(down, up), (down.flatten(1), up.squeeze())]):
        entry = save(tmp_path / f"{number}.safetensors", {"patch_embedding": fitting})
        torch.testing.assert_close(merged(tiny_wan, entry)["patch_embedding.weight"], wanted)
    channels_last = down.movedim(1, -1).contiguous()
    with pytest.raises(InputError, match=r"patch_embedding\.lora_A"):
        merged(tiny_wan, save(tmp_path / "turned.safetensors", {"patch_embedding": (channels_last, up)}))


def test_whole_differences_reach_norms_biases_and_tables(tiny_wan, tmp_path, base):
    targets = {
        "blocks.0.norm3.diff": "blocks.0.norm2.weight",
        "blocks.1.self_attn.norm_q.diff": "blocks.1.attn1.norm_q.weight",
        "blocks.1.cross_attn.o.diff_b": "blocks.1.attn2.to_out.0.bias",
        "patch_embedding.diff": "patch_embedding.weight",
        "blocks.1.diff_m": "blocks.1.scale_shift_table",
        "head.diff_m": "scale_shift_table",
    }
    changes = {f"diffusion_model.{name}": 2 * base[target] for name, target in targets.items()}
    wanted = {**base, **{target: 2 * base[target] for target in targets.values()}}
    torch.testing.assert_close(merged(tiny_wan, save(tmp_path / "d.safetensors", {}, **changes) + ":0.5"), wanted)


def test_several_files_add_up_in_fp32_before_rounding(tiny_wan, tmp_path, base, pairs):
    file = save(tmp_path / "a.safetensors", pairs)
    name = f"{QUERY}.weight"
    found = merged(tiny_wan, f"{file}:101", f"{file}:-100", dtype=torch.bfloat16)[name]
    torch.testing.assert_close(found, closed_form(base, pairs, lambda _: 1)[name].bfloat16(), atol=1e-4, rtol=0.008)


def plan_with(model, **options):
    return make_plan(checked_choices(model, device="cpu", reward="mini", diagnosis=False, **SETTINGS, **options))


def test_the_fast_tier_quantises_merged_weights_and_the_file_is_recorded(tiny_wan, tmp_path, base, pairs):
    file = save(tmp_path / "a.safetensors", pairs)
    plan = plan_with(tiny_wan, lora=f"{file}:0.5", speed="fast")
    models = load_models(plan, fetch_all(plan))
    digest = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    assert models.record["loras"] == [{"file": file, "sha256": digest, "scale": 0.5}]
    up = models.backbone._transformer.blocks[0].up
    wanted = closed_form(base, pairs, lambda _: 0.5)["blocks.0.ffn.net.0.proj.weight"]
    torch.testing.assert_close(up.weight.float() * up.scale[:, None], wanted, atol=1e-4, rtol=0.07)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blocks.0.cross_attn.k_img.diff_b": torch.ones(96)}, "match nothing.*k_img.diff_b"),
        ({"blocks.2.ffn.0.diff_b": torch.ones(128)}, "match nothing.*blocks.2.ffn"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(96)}, "match nothing.*magnitude"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 96)}, "other half.*to_q.lora_A"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64), f"{QUERY}.lora_B.weight": torch.ones(96, 4)}, "size.*lora_A"),
        ({f"{QUERY}.diff_b": torch.ones(1)}, "another size.*diff_b"),
        ({f"{QUERY}.diff_b": torch.full((96,), torch.nan)}, "not finite.*diff_b"),
        ({}, "no tensors"),
        ({"lora_unet__blocks_9_self_attn_v.diff_b": torch.ones(96)}, "match nothing.*blocks_9"),
        ({"lora_unet__blocks_0_self_attn_w.diff_b": torch.ones(96)}, "match nothing.*attn_w"),
        ({f"{QUERY}.diff_b": torch.ones(96), "blocks.0.self_attn.q.diff_b": torch.ones(96)}, "under another name"),
        ({f"{QUERY}.weight": torch.ones(96, 96)}, "not a LoRA; give it as --transformer"),
    ],
)
def test_a_faulty_file_is_refused_before_any_weight_loads(tiny_wan, tmp_path, tensors, message):
    file = save(tmp_path / "a.safetensors", {}, **tensors)
    with pytest.raises(InputError, match=message):
        fetch_all(plan_with(tiny_wan, lora=file))


def test_a_colon_is_a_scale_only_where_it_is_not_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", r"C:\loras\a", "step:2"):
        Path(name).touch()
        assert [parse_entry(name + end) for end in ("", ":0.5")] == [(Path(name), 1), (Path(name), 0.5)]
    for entry, message in (("a:nan", "scale"), ("a:half", "scale"), ("b:1", "b is not"), (r"D:\b", "D:.b is not")):
        with pytest.raises(InputError, match=message):
            parse_entry(entry)

"""Rewrites a tiny diffusers checkpoint in Wan's own layout, with the names of the modules in Wan's repository."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

STEM = "diffusion_pytorch_model"

TRANSFORMER = {
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"norm2": "norm3",
    r"proj_in": "before_proj",
    r"proj_out": "after_proj",
}
VAE = {
    r"(resnets|down_blocks)(\.\d+)\.norm1": r"\1\2.residual.0",
    r"(resnets|down_blocks)(\.\d+)\.conv1": r"\1\2.residual.2",
    r"(resnets|down_blocks)(\.\d+)\.norm2": r"\1\2.residual.3",
    r"(resnets|down_blocks)(\.\d+)\.conv2": r"\1\2.residual.6",
    r"conv_shortcut": "shortcut",
    r"mid_block\.resnets\.(\d)": lambda found: f"middle.{2 * int(found[1])}",
    r"mid_block\.attentions\.0": "middle.1",
    r"down_blocks": "downsamples",
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"upsamples.{4 * int(found[1]) + 3}",
    r"conv_in|^quant_conv": "conv1",
    r"post_quant_conv": "conv2",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
}
VAE_2_2 = {
    r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
    r"(samples\.\d)\.norm(\d)": lambda found: f"{found[1]}.residual.{3 * int(found[2]) - 3}",
    r"(samples\.\d)\.conv(\d)": lambda found: f"{found[1]}.residual.{4 * int(found[2]) - 2}",
    **VAE,
}
"""For two residual blocks to a stage, as published."""
TEXT_ENCODER = {
    r"^shared|encoder\.embed_tokens": "token_embedding",
    r"encoder\.final_layer_norm": "norm",
    r"encoder\.block": "blocks",
    r"layer\.(\d)\.layer_norm": lambda found: f"norm{int(found[1]) + 1}",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.1\.DenseReluDense": "ffn",
    r"wi_0": "gate.0",
    r"wi_1": "fc1",
    r"\bwo\b": "fc2",
}


def renamed(name, rules=TRANSFORMER):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def save_original(source, folder, shards=1):
    index = json.loads((source / "model_index.json").read_text())
    shutil.copytree(source / "tokenizer", folder / "google/umt5-xxl")
    vae_file, rules = ("Wan2.2_VAE.pth", VAE_2_2) if index.get("expand_timesteps") else ("Wan2.1_VAE.pth", VAE)
    torch.save(_tensors(source / f"vae/{STEM}.safetensors", rules), folder / vae_file)
    encoder = _tensors(source / "text_encoder/model.safetensors", TEXT_ENCODER)
    torch.save(encoder, folder / "models_t5_umt5-xxl-enc-bf16.pth")
    if index.get("boundary_ratio"):
        _save_transformer(source / "transformer", folder / "high_noise_model", shards)
        _save_transformer(source / "transformer_2", folder / "low_noise_model", shards)
    else:
        _save_transformer(source / "transformer", folder, shards)
    return folder


def _tensors(file, rules):
    return {renamed(name, rules): tensor for name, tensor in load_file(file).items()}


def _save_transformer(source, folder, shards):
    folder.mkdir(exist_ok=True)
    state = _tensors(source / f"{STEM}.safetensors", TRANSFORMER)
    if shards > 1:
        files = [f"{STEM}-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    else:
        files = [f"{STEM}.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(state)}
    for file in files:
        save_file({name: state[name] for name in state if places[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{STEM}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    theirs = json.loads((source / "config.json").read_text())
    config = {name: theirs[name] for name in ("eps", "ffn_dim", "freq_dim", "num_layers", "text_dim")}
    heads = theirs["num_attention_heads"]
    config |= {"dim": heads * theirs["attention_head_dim"], "num_heads": heads}
    config |= {"in_dim": theirs["in_channels"], "out_dim": theirs["out_channels"]}
    task = {16: "t2v", 36: "i2v", 48: "ti2v"}[theirs["in_channels"]]
    config |= {"_class_name": "WanModel", "model_type": task, "text_len": 512}
    if "vace_layers" in theirs:
        config |= {"_class_name": "VaceWanModel", "vace_layers": theirs["vace_layers"], "vace_in_dim": 96}
    (folder / "config.json").write_text(json.dumps(config))

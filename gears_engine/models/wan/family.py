"""Wan and the models built on it, with a `Family` for each pipeline that their folders name. Imports no torch."""

from dataclasses import replace

from gears_engine.core.types import Geometry
from gears_engine.models.spec import Family, ModelSpec
from gears_engine.models.wan import folders, vae_memory
from gears_engine.models.wan.folders import TEXT_TOKENS
from gears_engine.models.wan.layout import ORIGINAL_LAYOUT
from gears_engine.models.wan.tensor_names import WanNames
from gears_engine.weights import assets
from gears_engine.weights.stored_model import Networks

NEGATIVE_PROMPT = assets.Asset(
    title="Wan's negative prompt",
    url="https://raw.githubusercontent.com/Wan-Video/Wan2.1/9737cba9c1c3c4d04b33fcad41c111989865d315"
    "/wan/configs/shared_config.py",
    file_sha256="a942b6f0a1d1a4ec9a7893c17a6218651ce272953b90d012ce5cdd19d15e45f7",
    variable="wan_shared_cfg.sample_neg_prompt",
    text_sha256="ce96e0324e4b54ce4b6e867f669ca520952e1a34cc116543516b1897f0d3c47e",
    offline="pass its sample_neg_prompt, or your own, with --negative-prompt TEXT",
)


def _negative_prompt() -> str:
    return assets.published_text(NEGATIVE_PROMPT)


def _pass_flops(spec: ModelSpec, geometry: Geometry) -> int:
    tokens = spec.video_tokens(geometry)
    width = spec.width
    # Four projections of self-attention, two of cross-attention, and the feed-forward pair.
    video_linears = 2 * tokens * width * (6 * width + 2 * spec.ffn_width)
    text_keys_and_values = 4 * TEXT_TOKENS * width**2
    attention = 4 * tokens * (tokens + TEXT_TOKENS) * width
    flops = spec.blocks * (video_linears + text_keys_and_values + attention)
    if spec.control_layers:
        # Each control block projects its hint out, and the first also projects the control in.
        projections = len(spec.control_layers) + 1
        flops += projections * 2 * tokens * width**2
    return flops


def _block_parameters(spec: ModelSpec) -> int:
    attention = 8 * spec.width**2
    feed_forward = 2 * spec.width * spec.ffn_width
    return attention + feed_forward


def _work_values(spec: ModelSpec, geometry: Geometry) -> int:
    keys_and_values_of_a_prompt = spec.blocks * TEXT_TOKENS * 2 * spec.width
    prompts = 8 * spec.experts * keys_and_values_of_a_prompt
    return prompts + vae_memory.decode_values(spec, geometry)


WAN = Family(
    name="wan",
    title="Wan2.1 T2V, Wan2.2",
    pipeline="WanPipeline",
    read_spec=folders.read_spec,
    unsupported=folders.unsupported,
    networks=Networks(
        transformer="diffusers:WanTransformer3DModel",
        vae="diffusers:AutoencoderKLWan",
        text_encoder="transformers:UMT5EncoderModel",
        original_names=WanNames(),
    ),
    other_layouts=(ORIGINAL_LAYOUT,),
    backbone="gears_engine.models.wan.backbone:WanBackbone",
    decoder="gears_engine.models.wan.vae:Decoder",
    stock="gears_engine.models.wan.stock:WanStock",
    negative_prompt=_negative_prompt,
    pass_flops=_pass_flops,
    block_parameters=_block_parameters,
    work_values=_work_values,
)

VACE = replace(
    WAN,
    name="vace",
    title="Wan2.1 VACE",
    pipeline="WanVACEPipeline",
    networks=replace(WAN.networks, transformer="diffusers:WanVACETransformer3DModel"),
    stock="gears_engine.models.wan.stock:VaceStock",
)

WAN_FROM_IMAGE = replace(
    WAN,
    name="wan-i2v",
    title="Wan2.2 I2V",
    pipeline="WanImageToVideoPipeline",
    unsupported=folders.unsupported_from_image,
)

FASTWAN = replace(WAN, name="fastwan", title="FastWan", pipeline="WanDMDPipeline", read_spec=folders.read_fastwan)

ANYFLOW = replace(
    WAN,
    name="anyflow",
    title="AnyFlow",
    pipeline="AnyFlowPipeline",
    claims=folders.is_anyflow,
    read_spec=folders.read_anyflow,
    unsupported=folders.unsupported_anyflow,
    networks=replace(WAN.networks, transformer="diffusers:AnyFlowTransformer3DModel"),
    stock="gears_engine.models.wan.stock:AnyFlowStock",
)

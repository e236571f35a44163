"""The table of named models, and the way from whatever a user calls a model to its spec. Imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gears_engine.core.settings import TURBO, Settings
from gears_engine.models.cogvideox import family as cogvideox
from gears_engine.models.families import read_spec
from gears_engine.models.spec import Companions, ModelSpec
from gears_engine.models.wan import defaults as wan_defaults
from gears_engine.models.wan import family as wan
from gears_engine.sampling.growth import Spectrum
from gears_engine.weights import layouts
from gears_engine.weights.hub import fetch
from gears_engine.weights.stored_model import HubLora

_WAN_1_3B = ModelSpec(
    name="wan-1.3b",
    family=wan.WAN,
    source="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    revision="0fad780a534b6463e45facd96134c9f345acfa5b",
    heads=12,
    head_dim=128,
    ffn_width=8960,
    layers=30,
    text_tokens=wan.TEXT_TOKENS,
    tiny_decoder=wan_defaults.TINY_DECODER_2_1,
    defaults=wan_defaults.WAN_2_1,
)
_WAN_14B = replace(
    _WAN_1_3B,
    name="wan-14b",
    source="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    revision=None,
    heads=40,
    ffn_width=13824,
    layers=40,
)
_A14B = replace(
    _WAN_14B,
    name="wan2.2-a14b",
    source="Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    experts=2,
    defaults=wan_defaults.A14B,
)
_A14B_FROM_IMAGE = replace(
    _A14B,
    name="wan2.2-i2v-a14b",
    family=wan.WAN_FROM_IMAGE,
    source="Wan-AI/Wan2.2-I2V-A14B-Diffusers",
    image_use=wan_defaults.AS_CONDITION,
    defaults=wan_defaults.A14B_FROM_IMAGE,
)
_MINI = ModelSpec(
    name="mini",
    family=wan.WAN,
    source=str(Path(__file__).parents[1] / "mini" / "weights"),
    is_bundled=True,
    former_fingerprint="8da63f68c3bbfc47b36394245f62da5e5d097b99869c189526a4d99c857043fc",
    heads=2,
    head_dim=128,
    ffn_width=768,
    layers=4,
    text_tokens=wan.TEXT_TOKENS,
    image_use=replace(wan_defaults.AS_CLEAN_FRAME, size_rule=None),
    fps=8,
    defaults=Settings(
        size=(64, 64),
        frames=17,
        guidance=1.5,
        negative_prompt="",
        spectrum=Spectrum(power=0.46, exponent=1.48),  # As training/spectrum.py fits it.
        turbo_savings=tuple(TURBO),
    ),
    reward="mini",
    companions=Companions(
        diagnoser="gears_engine.mini:MiniDiagnoser",
        prompts="gears_engine.mini:PROMPTS",
        held_out_measure="gears_engine.mini:held_out",
    ),
)


def _in_four_steps(spec: ModelSpec, **differences: Any) -> ModelSpec:
    settings = wan_defaults.in_four_steps(spec.defaults)
    return replace(spec, name=f"{spec.name}-4step", defaults=settings, **differences)


def _lightning(folder: str) -> tuple[HubLora, HubLora]:
    repository = "lightx2v/Wan2.2-Lightning"
    revision = "18bccf8884ec0a078eed79785eb4ef13ea16ce1e"
    return (
        HubLora(repository, f"{folder}/high_noise_model.safetensors", expert=0, revision=revision),
        HubLora(repository, f"{folder}/low_noise_model.safetensors", expert=1, revision=revision),
    )


# A hub id stands for the first row that has it, so a distillation comes after the model that it starts from.
_ROWS = (
    _WAN_1_3B,
    _MINI,
    _WAN_14B,
    replace(
        _WAN_1_3B,
        name="vace-1.3b",
        family=wan.VACE,
        source="Wan-AI/Wan2.1-VACE-1.3B-diffusers",
        revision=None,
        control_layers=tuple(range(0, 30, 2)),
    ),
    ModelSpec(
        name="wan2.2-5b",
        family=wan.WAN,
        source="Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        heads=24,
        head_dim=128,
        ffn_width=14336,
        layers=30,
        text_tokens=wan.TEXT_TOKENS,
        latent_channels=48,
        image_use=wan_defaults.AS_CLEAN_FRAME,
        fps=wan_defaults.TI2V_5B_FPS,
        pixel_stride=32,
        tiny_decoder=wan_defaults.TINY_DECODER_2_2,
        defaults=wan_defaults.TI2V_5B,
    ),
    _A14B,
    _A14B_FROM_IMAGE,
    _in_four_steps(_A14B, loras=_lightning("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1")),
    _in_four_steps(_A14B_FROM_IMAGE, loras=_lightning("Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1")),
    _in_four_steps(
        _WAN_14B,
        loras=(HubLora("lightx2v/Wan2.1-Distill-Loras", "wan2.1_t2v_14b_lora_rank64_lightx2v_4step.safetensors"),),
    ),
    _in_four_steps(_MINI, transformer_folder="transformer_4step", former_fingerprint=None),
    replace(
        _WAN_1_3B,
        name="anyflow-1.3b",
        family=wan.ANYFLOW,
        source="nvidia/AnyFlow-Wan2.1-T2V-1.3B-Diffusers",
        revision=None,
        defaults=wan_defaults.as_anyflow(wan_defaults.WAN_2_1),
    ),
    ModelSpec(
        name="cogvideox-2b",
        family=cogvideox.COGVIDEOX,
        source="zai-org/CogVideoX-2b",
        heads=30,
        head_dim=64,
        ffn_width=7680,
        layers=30,
        text_tokens=226,
        fps=cogvideox.FPS,
        frame_stride=cogvideox.FRAME_STRIDE,
        defaults=cogvideox.DEFAULTS,
    ),
)
NAMED = {row.name: replace(row, is_named=True) for row in _ROWS}

_FORMER_SOURCES = {"THUDM/CogVideoX-2b": "cogvideox-2b"}
"""Hub ids that have moved, and the name of the model that each held."""


def describe(model: str) -> ModelSpec:
    """The spec of a named model, a folder or a hub id. Only the last needs the network."""
    current_name = _FORMER_SOURCES.get(model, model)
    for spec in NAMED.values():
        if current_name in (spec.name, spec.source):
            return spec
    snapshot = fetch(model, [*layouts.CONFIG_FILES, layouts.SCHEDULER_CONFIG])
    spec = read_spec(snapshot.folder)
    source = model if snapshot.revision else str(snapshot.folder.resolve())
    return replace(spec, name=model, source=source, revision=snapshot.revision)

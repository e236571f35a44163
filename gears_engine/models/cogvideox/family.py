"""CogVideoX-2B as a `Family`. Imports no torch."""

from pathlib import Path

from gears_engine.core.errors import CheckpointError
from gears_engine.core.settings import Settings
from gears_engine.core.types import Geometry
from gears_engine.models.cogvideox.schedule import SCHEDULER_CONFIG, CogVideoXSchedule
from gears_engine.models.spec import Configs, Family, ModelSpec
from gears_engine.models.variants import unsupported_patches
from gears_engine.weights.scheduler_config import read_scheduler_config
from gears_engine.weights.stored_model import Networks

DEFAULTS = Settings(
    size=(720, 480),
    frames=49,
    guidance=6,
    shift=1,
    negative_prompt="",
    schedule="cogvideox",
    make_schedule=CogVideoXSchedule,
)
FPS = 8
FRAME_STRIDE = 8
"""Its VAE decodes latent frames in pairs after the first."""

_TIME_EMBEDDING_WIDTH = 512


def _unsupported(configs: Configs) -> str | None:
    transformer = configs.transformer
    if transformer.get("in_channels") != transformer.get("out_channels"):
        return "a CogVideoX that takes an image"
    if transformer.get("use_rotary_positional_embeddings") or transformer.get("patch_size_t"):
        return "a later CogVideoX"
    return unsupported_patches(configs, patch_size=2)


def _read_spec(family: Family, configs: Configs) -> ModelSpec:
    transformer = configs.transformer
    heads = transformer["num_attention_heads"]
    head_dim = transformer["attention_head_dim"]
    _require_published_schedule(configs.scheduler_file)
    return ModelSpec(
        name=configs.folder.name,
        family=family,
        source=str(configs.folder),
        heads=heads,
        head_dim=head_dim,
        ffn_width=4 * heads * head_dim,
        layers=transformer["num_layers"],
        # Every stage of the VAE but the last halves the size, and so does cutting into patches.
        pixel_stride=2 ** len(configs.vae["block_out_channels"]),
        text_tokens=transformer["max_text_seq_length"],
        latent_channels=transformer["in_channels"],
        fps=FPS,
        frame_stride=FRAME_STRIDE,
        defaults=DEFAULTS,
    )


def _require_published_schedule(file: Path) -> None:
    """The engine has one noise schedule for CogVideoX, so a folder that states another would be sampled wrongly."""
    config = read_scheduler_config(file)
    for key, supported in SCHEDULER_CONFIG.items():
        stated = config.get(key, supported)
        if stated != supported:
            raise CheckpointError(f"{file} sets {key} to {stated!r}; only CogVideoX-2B's {supported!r} is supported")


def _pass_flops(spec: ModelSpec, geometry: Geometry) -> int:
    """Text and video go through every layer as one sequence."""
    tokens = spec.video_tokens(geometry) + spec.text_tokens
    linears = 2 * tokens * spec.width * (4 * spec.width + 2 * spec.ffn_width)
    attention = 4 * tokens**2 * spec.width
    return spec.blocks * (linears + attention)


def _block_parameters(spec: ModelSpec) -> int:
    attention = 4 * spec.width**2
    modulation = 12 * _TIME_EMBEDDING_WIDTH * spec.width
    feed_forward = 2 * spec.width * spec.ffn_width
    return attention + modulation + feed_forward


def _work_values(spec: ModelSpec, geometry: Geometry) -> int:
    """A decode's. The prompts are small beside it."""
    return 11_000 * geometry.width * geometry.height


COGVIDEOX = Family(
    name="cogvideox",
    title="CogVideoX-2B",
    pipeline="CogVideoXPipeline",
    read_spec=_read_spec,
    unsupported=_unsupported,
    networks=Networks(
        transformer="diffusers:CogVideoXTransformer3DModel",
        vae="diffusers:AutoencoderKLCogVideoX",
        text_encoder="transformers:T5EncoderModel",
        needs_pad_token=True,
    ),
    backbone="gears_engine.models.cogvideox.backbone:CogVideoXBackbone",
    decoder="gears_engine.models.cogvideox.vae:Decoder",
    stock="gears_engine.models.cogvideox.stock:CogVideoXStock",
    half_dtype="float16",
    has_shift=False,
    pass_flops=_pass_flops,
    block_parameters=_block_parameters,
    work_values=_work_values,
)

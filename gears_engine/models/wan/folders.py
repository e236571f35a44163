"""Tells from a folder's configs which kind of Wan model it holds. Imports no torch."""

from dataclasses import replace
from numbers import Real

from gears_engine.core.errors import CheckpointError, InputError
from gears_engine.core.settings import Settings
from gears_engine.models.image_use import ImageUse
from gears_engine.models.spec import Configs, Family, ModelSpec
from gears_engine.models.variants import unsupported_patches
from gears_engine.models.wan import defaults
from gears_engine.weights.scheduler_config import stated_shift

TEXT_TOKENS = 512
MASK_CHANNELS = 4
"""Of an image's condition: one for each of the frames that a latent frame stands for."""

_WAN_2_1_VAE_WIDTH = 96
_WAN_2_2_VAE_WIDTH = 160
_CONVERTERS_SHIFT = 3
"""diffusers' converter wrote this into the A14B folders on the hub. Wan's own code samples them otherwise."""


def unsupported(configs: Configs) -> str | None:
    transformer = configs.transformer
    if transformer.get("image_dim") or transformer.get("added_kv_proj_dim"):
        return "a model that reads its image through CLIP, as Wan2.1 I2V does"
    if _extra_channels(configs) and not _has_condition_channels(configs):
        return f"a model with {transformer['in_channels']} input channels"
    if "vace_layers" in transformer and (_has_two_experts(configs) or configs.index.get("expand_timesteps")):
        return "a VACE that is built on Wan2.2"
    return unsupported_patches(configs, patch_size=[1, 2, 2])


def unsupported_from_image(configs: Configs) -> str | None:
    variant = unsupported(configs)
    if variant is None and _image_use(configs) is None:
        return "an image-to-video pipeline whose transformer has no way to take an image"
    return variant


def is_anyflow(configs: Configs) -> bool:
    return "deltatime_type" in configs.transformer or "AnyFlow" in str(configs.index.get("_class_name"))


def unsupported_anyflow(configs: Configs) -> str | None:
    classes = (configs.index.get("_class_name"), configs.transformer.get("_class_name"))
    if any("FAR" in str(name) for name in classes):
        return "a causal (FAR) AnyFlow model, which makes a video piece by piece"
    delta_kind = configs.transformer.get("deltatime_type", "r")
    if delta_kind not in ("r", "t-r"):
        return f"an AnyFlow model with the deltatime_type {delta_kind!r}"
    return unsupported(configs)


def read_spec(family: Family, configs: Configs) -> ModelSpec:
    return _with_stated_shift(_undistilled(family, configs), configs)


def read_anyflow(family: Family, configs: Configs) -> ModelSpec:
    spec = read_spec(family, configs)
    return replace(spec, defaults=defaults.as_anyflow(spec.defaults))


def read_fastwan(family: Family, configs: Configs) -> ModelSpec:
    """Its scheduler config is that of the model which it was distilled from, and is not read."""
    spec = _undistilled(family, configs)
    return replace(spec, defaults=defaults.as_fastwan(spec.defaults))


def _undistilled(family: Family, configs: Configs) -> ModelSpec:
    transformer = configs.transformer
    frame_stride = 2 ** sum(configs.vae["temperal_downsample"])
    # Every stage of the VAE but the last halves the size, and so does cutting into patches.
    pixel_stride = 2 ** len(configs.vae["dim_mult"]) * (configs.vae.get("patch_size") or 1)
    spec = ModelSpec(
        name=configs.folder.name,
        family=family,
        source=str(configs.folder),
        heads=transformer["num_attention_heads"],
        head_dim=transformer["attention_head_dim"],
        layers=transformer["num_layers"],
        ffn_width=transformer["ffn_dim"],
        control_layers=tuple(sorted(transformer.get("vace_layers", ()))),
        text_tokens=TEXT_TOKENS,
        latent_channels=transformer.get("out_channels") or transformer["in_channels"],
        experts=2 if _has_two_experts(configs) else 1,
        image_use=_image_use(configs),
        tiny_decoder=_tiny_decoder(configs),
        pixel_stride=pixel_stride,
        frame_stride=frame_stride,
        frames_per_latent=frame_stride,
        defaults=replace(_defaults(configs), size_stride=pixel_stride),
    )
    return replace(spec, fps=defaults.TI2V_5B_FPS) if _has_wan_2_2_vae(configs) else spec


def _defaults(configs: Configs) -> Settings:
    if _has_two_experts(configs):
        settings = defaults.A14B_FROM_IMAGE if _has_condition_channels(configs) else defaults.A14B
        settings = replace(settings, boundary=_boundary(configs))
    else:
        settings = defaults.TI2V_5B if _has_wan_2_2_vae(configs) else defaults.WAN_2_1
    if _has_published_vae(configs):
        return settings
    # The spectrum and the tiny decoders were made for the published VAEs' latents.
    return replace(settings, spectrum=None, turbo_savings=Settings().turbo_savings)


def _image_use(configs: Configs) -> ImageUse | None:
    if _has_condition_channels(configs):
        return defaults.AS_CONDITION
    return defaults.AS_CLEAN_FRAME if configs.index.get("expand_timesteps") else None


def _tiny_decoder(configs: Configs) -> str | None:
    if not _has_published_vae(configs):
        return None
    return defaults.TINY_DECODER_2_2 if _has_wan_2_2_vae(configs) else defaults.TINY_DECODER_2_1


def _has_two_experts(configs: Configs) -> bool:
    return configs.index.get("boundary_ratio") is not None


def _boundary(configs: Configs) -> float:
    boundary = configs.index["boundary_ratio"]
    if not isinstance(boundary, Real) or not 0 < float(boundary) < 1:
        raise CheckpointError(f"boundary_ratio in {configs.folder} must lie between 0 and 1, and is {boundary!r}")
    return float(boundary)


def _extra_channels(configs: Configs) -> int:
    inputs = configs.transformer["in_channels"]
    return inputs - (configs.transformer.get("out_channels") or inputs)


def _has_condition_channels(configs: Configs) -> bool:
    """A mask and an encoded video, beside the noisy one."""
    return _extra_channels(configs) == MASK_CHANNELS + (configs.transformer.get("out_channels") or 0)


def _has_wan_2_2_vae(configs: Configs) -> bool:
    return bool(configs.vae.get("is_residual"))


def _has_published_vae(configs: Configs) -> bool:
    published_width = _WAN_2_2_VAE_WIDTH if _has_wan_2_2_vae(configs) else _WAN_2_1_VAE_WIDTH
    return configs.vae.get("base_dim", published_width) == published_width


def _with_stated_shift(spec: ModelSpec, configs: Configs) -> ModelSpec:
    stated = stated_shift(configs.scheduler_file)
    if stated is None:
        return spec
    key, shift = stated
    usual = spec.defaults.shift
    if shift == usual or (spec.experts == 2 and shift == _CONVERTERS_SHIFT):
        return spec
    source = f"{key} in {configs.scheduler_file}"
    try:
        settings = replace(spec.defaults, shift=shift)
    except InputError as error:
        raise CheckpointError(f"cannot use {source}: {error}") from None
    note = (
        f"Using shift {settings.shift:g}, from {source}. "
        f"The named Wan models of its kind use {usual:g}; --shift chooses another."
    )
    return replace(spec, defaults=settings, stated_shift_note=note)

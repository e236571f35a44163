"""The registry of model families, and how a folder is matched to one. Imports no torch."""

from dataclasses import replace
from pathlib import Path

from gears_engine.core.errors import CheckpointError
from gears_engine.models.cogvideox.family import COGVIDEOX
from gears_engine.models.spec import Configs, Family, ModelSpec
from gears_engine.models.wan.family import ANYFLOW, FASTWAN, VACE, WAN, WAN_FROM_IMAGE
from gears_engine.weights.layouts import DIFFUSERS_LAYOUT, Layout

FAMILIES: list[Family] = [WAN, WAN_FROM_IMAGE, VACE, FASTWAN, ANYFLOW, COGVIDEOX]


def layout_of(folder: Path) -> Layout:
    layouts = [DIFFUSERS_LAYOUT]
    for family in FAMILIES:
        layouts += [layout for layout in family.other_layouts if layout not in layouts]
    for layout in layouts:
        if layout.fits(folder):
            return layout
    markers = " nor ".join(layout.marker for layout in layouts)
    raise CheckpointError(f"{folder} has neither {markers}, so it is not a model folder")


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the model whose configs are in `folder`, as its family reads them."""
    layout = layout_of(folder)
    try:
        configs = Configs(
            folder=folder,
            index=layout.pipeline_index(folder),
            transformer=layout.transformer_config(folder),
            vae=layout.vae_config(folder),
        )
        family = _family_of(configs)
        spec = family.read_spec(family, configs)
    except KeyError as error:
        raise CheckpointError(f"the configs in {folder} lack {error}") from None
    return replace(spec, layout=layout)


def _family_of(configs: Configs) -> Family:
    pipeline = configs.index.get("_class_name")
    claiming = [family for family in FAMILIES if family.claims(configs)]
    named = [family for family in FAMILIES if family.pipeline == pipeline]
    if not claiming and not named:
        raise _refusal(configs.folder, f"a {pipeline}")
    family = (claiming or named)[0]
    variant = family.unsupported(configs)
    if variant:
        raise _refusal(configs.folder, variant)
    return family


def _refusal(folder: Path, what: str) -> CheckpointError:
    titles = [family.title for family in FAMILIES]
    supported = f"{', '.join(titles[:-1])} and {titles[-1]}"
    return CheckpointError(f"{folder} is {what}; only {supported} are supported")

"""Builds the backbone and puts it through the self-check, which may replace it with one on torch's own operations."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gears_engine.checks.self_check import self_check
from gears_engine.core.tuning import Tuning
from gears_engine.models.backbone import Backbone
from gears_engine.models.model_files import ModelFiles
from gears_engine.models.spec import ModelSpec
from gears_engine.startup import kernel_choice
from gears_engine.startup.environment import device_name, library_versions
from gears_engine.weights.checkpoint import Modules
from gears_kernels.ops import Ops

_EIGHT_BIT_OPS = ("attention_8bit", "linears_8bit", "quantise")
"""The self-check runs in 16 bits, so one verdict serves every tier."""


@dataclass(frozen=True)
class CheckedBackbone:
    backbone: Backbone
    tuning: Tuning
    """The switches that it runs with."""
    record: dict[str, Any]
    """The self-check's verdict, as JSON values."""


def build_backbone(spec: ModelSpec, modules: Modules, ops: Ops, tuning: Tuning) -> Backbone:
    backbone_class = spec.family.backbone_class()
    return backbone_class(spec, modules, ops, tuning)


def build_checked_backbone(files: ModelFiles, modules: Modules, ops: Ops, tuning: Tuning) -> CheckedBackbone:
    """A backbone that agrees with diffusers, unless `tuning` turns the check off. If none does, this raises."""
    backbone = build_backbone(files.spec, modules, ops, tuning)
    if not tuning.self_check:
        return CheckedBackbone(backbone, tuning, {"verdict": "skipped"})

    plain = tuning.plain()
    on_references = partial(_build_on_references, files.spec, modules, backbone.device, plain)
    verdict = self_check(files, modules, backbone, on_references, setup=_setup(backbone, ops, tuning))
    if verdict.needs_references:
        return CheckedBackbone(on_references(), plain, verdict.record)
    return CheckedBackbone(backbone, tuning, verdict.record)


def _build_on_references(spec: ModelSpec, modules: Modules, device: torch.device, plain: Tuning) -> Backbone:
    references, _ = kernel_choice.choose_kernels(spec, device, "exact", plain)
    return build_backbone(spec, modules, references, plain)


def _setup(backbone: Backbone, ops: Ops, tuning: Tuning) -> dict[str, Any]:
    """What the arithmetic depends on besides the weights. A verdict is cached under it."""
    return {
        "device": device_name(backbone.device),
        "dtype": str(backbone.dtype),
        "versions": library_versions(),
        "kernels": {name: kernel for name, kernel in ops.chosen.items() if name not in _EIGHT_BIT_OPS},
        "rearrangements": [tuning.fold_padding, tuning.fold_values, tuning.share_first_block],
    }

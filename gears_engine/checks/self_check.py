"""The check on first use of a checkpoint on a device: small guided passes and a small decode, beside diffusers'."""

import functools
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from gears_engine.checks.comparison import Expected, Finding
from gears_engine.checks.convolutions import convolutions_without_plans
from gears_engine.checks.probe import Probe, picture_for
from gears_engine.checks.reference import expected_by_stock, video_parts
from gears_engine.core.errors import GearsError
from gears_engine.core.types import Geometry
from gears_engine.models.backbone import Backbone
from gears_engine.models.model_files import ModelFiles
from gears_engine.weights.checkpoint import Modules
from gears_engine.weights.measurements import measured_once
from gears_kernels.rehearsal import rehearsal

log = logging.getLogger(__name__)

_CHECKED_PACKAGES = (
    "gears_engine.checks",
    "gears_engine.models",
    "gears_engine.weights",
    "gears_kernels",
    "gears_kernels.csrc",
)
_ROWS = 5
_COLUMNS = 7
"""Of tokens. They differ, so that swapped axes cannot pass."""
_SHORT_PROMPT_ROWS = 12
_LONG_PROMPT_ROWS = 137
"""The two take different paths through the engine's text attention."""


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    """With the kernels that were chosen for this device."""
    findings_on_references: list[Finding] | None = None
    """With the torch references in their place, if the kernels disagreed."""

    @property
    def needs_references(self) -> bool:
        return self.findings_on_references is not None

    @property
    def record(self) -> dict[str, Any]:
        verdict = "torch references" if self.needs_references else "agrees"
        return {"verdict": verdict, **asdict(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Verdict":
        findings = [Finding(**finding) for finding in record["findings"]]
        if record["findings_on_references"] is None:
            return cls(findings)
        on_references = [Finding(**finding) for finding in record["findings_on_references"]]
        return cls(findings, on_references)


def self_check(
    files: ModelFiles,
    modules: Modules,
    backbone: Backbone,
    on_references: Callable[[], Backbone],
    setup: dict[str, Any],
) -> Verdict:
    """Decide whether `backbone` can be trusted, or else the one that `on_references` builds. If neither, raise.

    `setup` holds whatever else the arithmetic depends on, as JSON values. The verdict is cached under it.
    """
    identity = [files.identity, code_digest(), setup]
    verdict = measured_once(
        "self-check",
        identity,
        measure=lambda: _measure(files, modules, backbone, on_references).record,
        parse=Verdict.from_record,
    )
    if verdict.needs_references:
        log.warning(
            "Running on torch's own operations, which are slower but agree with diffusers on these weights. "
            "With the engine's kernels, %s. Please report this, with the output of `gears verify`",
            _faults(verdict.findings),
        )
    return verdict


def _measure(files: ModelFiles, modules: Modules, backbone: Backbone, on_references: Callable[[], Backbone]) -> Verdict:
    started = time.perf_counter()
    probe = _small_probe(files, modules, backbone)
    with _compiling_for(probe, backbone):
        expected = _expected(files, probe, backbone)
    verdict = Verdict(expected.judge(probe.by_engine(backbone)))
    if _faults(verdict.findings):
        findings = expected.judge(probe.by_engine(on_references()))
        faults = _faults(findings)
        if faults:
            raise GearsError(
                f"the engine does not agree with diffusers on {files.spec.name}, even without its kernels: {faults}. "
                "Please report this, with the output of `gears verify` and the same flags"
            )
        verdict = replace(verdict, findings_on_references=findings)
    log.info("Checked these weights against diffusers in %.1f s; this is done once", time.perf_counter() - started)
    return verdict


def _small_probe(files: ModelFiles, modules: Modules, backbone: Backbone) -> Probe:
    """Texts are random rows at the scale of the encoder's last norm: an offloaded encoder would take seconds."""
    spec = files.spec
    shortest_with_motion = 1 + spec.frame_stride
    geometry = Geometry(
        width=_COLUMNS * spec.pixel_stride,
        height=_ROWS * spec.pixel_stride,
        frames=shortest_with_motion,
    )
    generator = torch.Generator().manual_seed(0)
    scale = modules.text_encoder.encoder.final_layer_norm.weight.cpu()

    def random_text(rows: int) -> torch.Tensor:
        if not spec.family.stock_class().pads_text_with_zeros or rows > spec.text_tokens:
            rows = spec.text_tokens
        text = torch.randn(rows, len(scale), generator=generator) * scale
        return text.to(backbone.dtype)

    texts = (random_text(_SHORT_PROMPT_ROWS), random_text(_LONG_PROMPT_ROWS))
    size = math.prod(backbone.latent_shape(geometry))
    noisy = torch.randn(size, generator=generator)
    clean = torch.randn(size, generator=generator)
    return Probe(spec, geometry, noisy=noisy, clean=clean, texts=texts, picture=picture_for(spec, geometry))


def _expected(files: ModelFiles, probe: Probe, backbone: Backbone) -> Expected:
    with convolutions_without_plans():
        return expected_by_stock(
            files,
            parts=video_parts(files.spec),
            compute=probe.by_stock,
            device=backbone.device,
            engine_dtype=backbone.dtype,
        )


@contextmanager
def _compiling_for(probe: Probe, backbone: Backbone) -> Iterator[None]:
    """The probe's kernels compile on other threads while the block runs. It must launch none of them."""
    if backbone.device.type != "cuda":
        yield
        return
    with rehearsal():
        probe.by_engine(backbone)
        yield


def _faults(findings: list[Finding]) -> str:
    return "; ".join(str(finding) for finding in findings if not finding.agrees)


@functools.cache
def code_digest() -> str:
    """Of the code that computes and checks a pass. A version number would miss an edited or unreleased copy."""
    digest = hashlib.sha256()
    for package in _CHECKED_PACKAGES:
        folder = Path(str(resources.files(package)))
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()

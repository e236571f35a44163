"""Decodes a run's kept latents to the frames that its searches scored. Of the model, only the VAE is loaded."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gears_engine.core.errors import InputError
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.block_stack import PATCH_SIZE
from gears_engine.models.catalog import describe
from gears_engine.models.latent_decoder import load_decoder
from gears_engine.models.spec import ModelSpec
from gears_engine.runs.layout import Record
from gears_engine.runs.manifest import identity_of
from gears_engine.runtime.decoder import Decoder
from gears_engine.startup import hardware
from gears_engine.startup.kernel_choice import choose_kernels
from gears_engine.weights import hub
from gears_engine.weights.experts import TRANSFORMER_PARTS
from gears_engine.weights.fingerprint import stored_fingerprint


class LatentReader:
    def __init__(self, manifest: Record, device: torch.device, model: str | None = None) -> None:
        """`model` says where the run's model is now, if it has moved."""
        self._spec, folder = _fetch_vae(manifest, model)
        ops, _ = choose_kernels(self._spec, device, manifest["settings"]["speed"], Tuning(int8=False))
        dtype = hardware.default_dtype(device, self._spec)
        with hardware.as_current(device):
            self._model = load_decoder(self._spec, folder, device, dtype, ops)
        self._decoders: dict[Geometry, Decoder] = {}
        self.fps = manifest["settings"].get("fps", self._spec.fps)

    @torch.inference_mode()
    def frames(self, latent: np.ndarray) -> Tensor:
        """`latent` is [channels, frames, height, width]. The frames are 8-bit, and stay on the device."""
        geometry = self._geometry_of(latent)
        with hardware.as_current(self._model.device):
            if geometry not in self._decoders:
                self._decoders = {geometry: Decoder(self._model, geometry)}
            pixels = torch.tensor(latent, device=self._model.device).movedim(0, -1)
            state = self._model.to_patches(pixels)[None]
            frames, _ = self._decoders[geometry].decode(state)
        return frames

    def _geometry_of(self, latent: np.ndarray) -> Geometry:
        spec = self._spec
        _, frames, height, width = latent.shape
        return Geometry(
            width=width // PATCH_SIZE * spec.pixel_stride,
            height=height // PATCH_SIZE * spec.pixel_stride,
            frames=(frames - 1) * spec.frames_per_latent + 1,
        )


def _fetch_vae(manifest: Record, model: str | None) -> tuple[ModelSpec, Path]:
    """Another VAE would decode the latents without any error, to the wrong frames."""
    settings = manifest["settings"]
    recorded = identity_of(manifest).source("model")
    name = model or settings["model"]
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"the run's model is not at {name}; say where it is with gears score --model")
    spec = describe(name)

    folder = Path(spec.source)
    if folder.is_dir():
        found = stored_fingerprint(spec, folder, replaced=_replaced_transformers(settings))
        if recorded.fingerprint and found != recorded.fingerprint:
            raise InputError(f"{name} is not the model that made the run, so it cannot decode the run's latents")
        return spec, folder

    if name != settings["model"]:
        raise InputError(f"--model must be a folder that holds the run's model, {settings['model']}")
    spec = replace(spec, revision=recorded.revision or spec.revision)
    layout = spec.layout
    patterns = [
        pattern
        for pattern in layout.shared_patterns()
        if not any(fnmatchcase(pattern, unused) for unused in layout.text_encoder_files)
    ]
    return spec, hub.fetch(spec.source, patterns, spec.revision).folder


def _replaced_transformers(settings: Record) -> list[str]:
    files = settings.get("transformer") or {}
    return [part for part, key in zip(TRANSFORMER_PARTS, ("sha256", "sha256_2"), strict=True) if key in files]

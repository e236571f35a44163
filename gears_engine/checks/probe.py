"""Guided passes and a decode of the same inputs, by the engine and by diffusers.

There is a pass for each expert, from text and from an image, as far as the model takes each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gears_engine.checks.comparison import Outputs
from gears_engine.core.pictures import Picture
from gears_engine.core.types import Geometry
from gears_engine.models.backbone import Backbone
from gears_engine.models.spec import ModelSpec
from gears_engine.models.stock import Extras, Stock, from_stock, to_stock

_BRANCHES = 2
_TIMESTEP = 500
"""Near pure noise, a model mostly echoes its input. On `mini`, a dropped bias shows up to four times less there."""
_FEW_STEP_TIMESTEP = 562.5
"""A distilled model's timesteps need not be whole, and then take another way to their embedding."""
_NEXT_TIMESTEP = 250
_EXPERTS = ("high-noise", "low-noise")
_IMAGE_ENCODING = "image encoding"


class _Pass(NamedTuple):
    expert: int
    has_image: bool
    label: str
    """What follows the name of each of its outputs."""


@dataclass(frozen=True)
class Probe:
    spec: ModelSpec
    geometry: Geometry
    noisy: Tensor
    """The passes' input, in the engine's order."""
    clean: Tensor
    """The decode's input, in the same order."""
    texts: tuple[Tensor, Tensor]
    """The text encoder's rows for the prompt and for the negative prompt."""
    picture: Picture | None
    """Of the video's size, for a model that takes one."""

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.spec.grid(self.geometry)

    @torch.inference_mode()
    def by_engine(self, backbone: Backbone) -> Outputs:
        device = backbone.device
        outputs = {}
        image = None
        if self.picture is not None:
            image = backbone.encode_image(self.picture, self.geometry)
            outputs[_IMAGE_ENCODING] = image.float()

        latents = self.noisy.to(device)[None]
        slots = torch.zeros(1, dtype=torch.long, device=device)
        for expert, has_image, label in self._passes():
            denoiser = backbone.denoiser(
                self.geometry, slots=1, branches=_BRANCHES, compiled=False, expert=expert, has_image=has_image
            )
            texts = [backbone.project_text(rows.to(device), expert) for rows in self.texts]
            variant = denoiser.assign(0, texts, image if has_image else None)
            time_rows = slots + denoiser.time_row(self._timestep, _NEXT_TIMESTEP)
            predictions = denoiser(latents, time_rows, slots, variant, _BRANCHES)
            outputs |= _pass_outputs(predictions[:, 0], label)
            del denoiser, texts  # Two at once might not fit.

        frames = backbone.decode(self.clean.to(device), self.geometry)
        return outputs | _decode_output(frames)

    def by_stock(self, stock: Stock) -> Outputs:
        device = stock.vae.device
        dtype = stock.vae.dtype
        outputs = {}
        image = None
        if self.picture is not None:
            image = stock.encode_image(self.picture.pil(), self.geometry)
            outputs[_IMAGE_ENCODING] = from_stock(image)

        noisy = to_stock(self.noisy.to(device, dtype), self.grid)
        texts = torch.cat([stock.padded(rows.to(device, dtype)) for rows in self.texts])
        timesteps = torch.full((_BRANCHES,), self._timestep, device=device)
        for expert, has_image, label in self._passes():
            extras = Extras(expert, _NEXT_TIMESTEP, image if has_image else None)
            predictions = stock.predict(torch.cat([noisy, noisy]), timesteps, texts, extras)
            flat_predictions = torch.stack([from_stock(row[None]) for row in predictions])
            outputs |= _pass_outputs(flat_predictions, label)

        video = stock.decode(to_stock(self.clean.to(device), self.grid))
        return outputs | _decode_output(video[0].movedim(0, -1))

    @property
    def _timestep(self) -> float:
        return _FEW_STEP_TIMESTEP if self.spec.defaults.is_few_step else _TIMESTEP

    def _passes(self) -> list[_Pass]:
        passes = []
        for expert in range(self.spec.experts):
            label = f" of the {_EXPERTS[expert]} expert" if self.spec.experts > 1 else ""
            passes.append(_Pass(expert, has_image=self.spec.takes_image == "required", label=label))
            if self.spec.takes_image == "optional":
                passes.append(_Pass(expert, has_image=True, label=f"{label} from an image"))
        return passes


def picture_for(spec: ModelSpec, geometry: Geometry) -> Picture | None:
    """A bright box on slopes of colour, which no flip leaves the same. None if the model takes no image."""
    if spec.takes_image == "never":
        return None
    height, width = geometry.height, geometry.width
    pixels = np.full((height, width, 3), 60, dtype=np.uint8)
    pixels[..., 0] = np.linspace(0, 200, width)
    pixels[..., 1] = np.linspace(0, 120, height)[:, None]
    pixels[height // 4 : height // 2, width // 8 : width // 2] = (250, 230, 40)
    return Picture.of(pixels)


def _pass_outputs(predictions: Tensor, label: str) -> Outputs:
    """Guidance magnifies the difference between the branches, so that is compared on its own too."""
    positive, negative = predictions.float()
    return {
        f"transformer pass{label}": predictions.float(),
        f"guidance difference{label}": positive - negative,
    }


def _decode_output(frames: Tensor) -> Outputs:
    return {"decode": frames.float().clamp(-1, 1)}

"""The ways in which a Wan transformer is given a first frame. Each holds one encoded image for each slot."""

import torch
from torch import Tensor

from gears_engine.models.block_stack import PATCH_SIZE
from gears_engine.models.wan.folders import MASK_CHANNELS
from gears_engine.models.wan.transformer import Transformer


class NoImage:
    """Text alone. The others extend this."""

    def put(self, slot: int, image: Tensor) -> None:
        raise ValueError("this denoiser was made for rollouts without an image")

    def with_image(self, latents: Tensor, slots: Tensor) -> Tensor:
        """The transformer's input, flat as `latents` are."""
        return latents

    def time_rows(self, rows: Tensor) -> Tensor:
        """The rows of the time table that a pass reads: one for each candidate, or for each of its frames."""
        return rows


class CleanFirstFrame(NoImage):
    """As in Wan2.2 5B: the image's own latent is the first latent frame, and has timestep 0."""

    def __init__(self, model: Transformer, grid: tuple[int, int, int], slots: int) -> None:
        frames, rows, columns = grid
        self._images = torch.zeros(slots, rows * columns * model.values_per_patch, device=model.device)
        self._is_noisy = torch.arange(frames, device=model.device) > 0

    def put(self, slot: int, image: Tensor) -> None:
        self._images[slot] = image

    def with_image(self, latents: Tensor, slots: Tensor) -> Tensor:
        frame_size = self._images.shape[1]
        return torch.cat((self._images[slots], latents[:, frame_size:]), dim=1)

    def time_rows(self, rows: Tensor) -> Tensor:
        return rows[:, None] * self._is_noisy  # Row 0 is that of timestep 0.


class ConditionChannels(NoImage):
    """As in Wan2.2 I2V: every pixel of the latent is joined by channels that `condition_of` made."""

    def __init__(self, model: Transformer, grid: tuple[int, int, int], slots: int) -> None:
        frames, rows, columns = grid
        pixels = frames * rows * columns * PATCH_SIZE**2
        channels = (model.input_values - model.values_per_patch) // PATCH_SIZE**2
        self._images = torch.zeros(slots, pixels, channels, dtype=model.dtype, device=model.device)

    def put(self, slot: int, image: Tensor) -> None:
        self._images[slot] = image.view_as(self._images[slot])

    def with_image(self, latents: Tensor, slots: Tensor) -> Tensor:
        pixels = self._images.shape[1]
        noisy = latents.unflatten(1, (pixels, -1)).to(self._images.dtype)
        return torch.cat((noisy, self._images[slots]), dim=2).flatten(1)


def condition_of(latent: Tensor) -> Tensor:
    """A mask that marks the first frame as given, then `latent`. Both are [frames, height, width, channels]."""
    mask = latent.new_zeros(*latent.shape[:-1], MASK_CHANNELS)
    mask[0] = 1
    return torch.cat((mask, latent), dim=-1)

"""Procedural clips of one moving shape, of uneven quality. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gears_engine.mini.shapes import BACKGROUND, coverage, heading, paint

SIZE, FRAMES = 64, 17
# Three colours, three shapes, four directions, and three grades each of speed, jitter and blur.
LABELS = (3, 3, 4, 3, 3, 3)


@dataclass
class Clips:
    """What to draw, one entry per clip. Speed, jitter and blur run from 0 to 1."""

    colour: Tensor
    shape: Tensor
    direction: Tensor
    speed: Tensor
    jitter: Tensor
    blur: Tensor

    @classmethod
    def random(cls, count: int, device: torch.device) -> "Clips":
        kinds = [torch.randint(choices, (count,), device=device) for choices in LABELS[:3]]
        return cls(*kinds, *torch.rand(3, count, device=device))

    def labels(self) -> Tensor:
        """Indices into a table of shape `LABELS`, as [clips, 6]."""
        grades = [(3 * level).long().clamp_max(2) for level in (self.speed, self.jitter, self.blur)]
        return torch.stack([self.colour, self.shape, self.direction, *grades], 1)

    def draw(self) -> Tensor:
        """Pixels in -1..1 as [clips, 3, frames, height, width], channels last. Size and place are random."""
        count, device = len(self.colour), self.colour.device
        radius = 8.5 + 2 * torch.rand(count, device=device)
        travel = heading(self.direction) * (4 + 32 * self.speed[:, None])
        room = SIZE / 2 - 13 - travel.abs() / 2
        middle = SIZE / 2 + room * (2 * torch.rand_like(room) - 1)
        path = middle[:, None] + travel[:, None] * torch.linspace(-0.5, 0.5, FRAMES, device=device)[:, None]
        path += 1.4 * self.jitter[:, None, None] ** 1.5 * torch.randn_like(path)

        pixel = torch.arange(SIZE, device=device)
        sigma = 0.2 + 1.8 * self.blur.view(-1, 1, 1, 1)
        gaussian = (-0.5 * ((pixel[:, None] - pixel) / sigma) ** 2).softmax(-1)
        mask = gaussian @ coverage(self.shape, radius, path, SIZE, SIZE) @ gaussian.mT
        rgb = BACKGROUND + mask[..., None] * paint(self.colour).view(-1, 1, 1, 1, 3)
        return (2 * rgb - 1).permute(0, 4, 1, 2, 3)


def to_frames(pixels: Tensor) -> Tensor:
    """From the VAE's range and layout to uint8 [clips, frames, height, width, 3]."""
    return (127.5 * (pixels.clamp(-1, 1) + 1)).round().byte().permute(0, 2, 3, 4, 1)

"""Procedural clips of one moving shape, of uneven quality. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gears_engine.mini.shapes import BACKGROUND, coverage, heading, paint

SIZE = 64
FRAMES = 17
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
        colour, shape, direction = (torch.randint(choices, (count,), device=device) for choices in LABELS[:3])
        speed, jitter, blur = torch.rand(3, count, device=device)
        return cls(colour, shape, direction, speed, jitter, blur)

    def labels(self) -> Tensor:
        """Indices into a table of shape `LABELS`, as [clips, 6]."""
        grades = [(3 * level).long().clamp_max(2) for level in (self.speed, self.jitter, self.blur)]
        return torch.stack([self.colour, self.shape, self.direction, *grades], 1)

    def draw(self) -> Tensor:
        """Pixels in -1..1 as [clips, 3, frames, height, width], channels last. Size and place are random."""
        count = len(self.colour)
        device = self.colour.device
        radius = 8.5 + 2 * torch.rand(count, device=device)
        travel = heading(self.direction) * (4 + 32 * self.speed[:, None])
        room = SIZE / 2 - 13 - travel.abs() / 2
        middle = SIZE / 2 + room * (2 * torch.rand_like(room) - 1)
        time = torch.linspace(-0.5, 0.5, FRAMES, device=device)[:, None]
        path = middle[:, None] + travel[:, None] * time
        shake = 1.4 * self.jitter[:, None, None] ** 1.5
        path += shake * torch.randn_like(path)

        # A Gaussian blur, as one matrix that is applied to the columns and to the rows.
        pixel = torch.arange(SIZE, device=device)
        sigma = 0.2 + 1.8 * self.blur.view(-1, 1, 1, 1)
        distance = (pixel[:, None] - pixel) / sigma
        gaussian = (-0.5 * distance**2).softmax(-1)
        mask = gaussian @ coverage(self.shape, radius, path, SIZE, SIZE) @ gaussian.mT
        rgb = BACKGROUND + mask[..., None] * paint(self.colour).view(-1, 1, 1, 1, 3)
        return (2 * rgb - 1).permute(0, 4, 1, 2, 3)


def at_half_size(pixels: Tensor) -> Tensor:
    """The same scenes at half height and width."""
    return torch.nn.functional.avg_pool3d(pixels, kernel_size=(1, 2, 2))


def to_frames(pixels: Tensor) -> Tensor:
    """From the VAE's range and layout to uint8 [clips, frames, height, width, 3]."""
    levels = 127.5 * (pixels.clamp(-1, 1) + 1)
    return levels.round().byte().permute(0, 2, 3, 4, 1)

"""The ideal picture: what `mini` was trained to draw. Indices follow the order of the vocabulary."""

import torch
from torch import Tensor

BACKGROUND = 0.08


def paint(colour: Tensor) -> Tensor:
    """RGB in 0..1, minus the background, as [..., 3]."""
    return 0.16 + 0.72 * (colour[..., None] == torch.arange(3, device=colour.device))


def heading(direction: Tensor) -> Tensor:
    """Unit (x, y) vectors as [..., 2]; y points down."""
    return (direction[..., None] // 2 == torch.arange(2, device=direction.device)) * (
        direction[..., None] % 2 * 2.0 - 1
    )


def coverage(shape: Tensor, radius: Tensor, centres: Tensor, height: int, width: int) -> Tensor:
    """Anti-aliased masks [clips, frames, height, width], from `centres` [clips, frames, 2] in pixels."""
    shape, radius = shape.view(-1, 1, 1, 1), radius.view(-1, 1, 1, 1)
    x = (torch.arange(width, device=centres.device) + 0.5 - centres[..., 0, None, None]).abs()
    y = torch.arange(height, device=centres.device)[:, None] + 0.5 - centres[..., 1, None, None]
    circle = radius - torch.hypot(x, y)
    square = 0.9 * radius - torch.maximum(x, y.abs())
    triangle = torch.minimum(1.05 * radius - y, 0.525 * radius + 0.5 * y - 0.866 * x)
    depth = torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))
    return (depth + 0.5).clamp(0, 1)

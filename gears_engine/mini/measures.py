"""What the pixels say about one bright shape on a dark background. Nothing here waits for the device."""

import math

import torch
from torch import Tensor

EPS = 1e-6


class Measures:
    """Of a uint8 video, [frames, height, width, 3]. Every method returns values in 0..1, and 0 for an empty video."""

    def __init__(self, video: Tensor) -> None:
        _, height, width, _ = video.shape
        rgb = video / 255
        self.light = (rgb - rgb.flatten(1, 2).median(1).values[:, None, None]).clamp_min(0)
        brightness = self.light.amax(3)
        self.alpha = brightness / brightness.amax((1, 2), keepdim=True).clamp_min(0.4)
        self.mask = (4 * self.alpha - 1.5).clamp(0, 1)
        self.area = self.mask.sum((1, 2))
        x, y = torch.arange(width, device=video.device), torch.arange(height, device=video.device)[:, None]
        centre_x, centre_y = self._mean(x), self._mean(y)
        self.x, self.y = x - centre_x[:, None, None], y - centre_y[:, None, None]
        self.squared_distance = self.x**2 + self.y**2
        self.path = torch.stack([centre_x / width, centre_y / height], 1)
        self.travel = self.path[-1] - self.path[0]

    def _mean(self, values: Tensor) -> Tensor:
        """Over the shape, per frame."""
        return (self.mask * values).sum((1, 2)) / (self.area + EPS)

    def sharpness(self) -> Tensor:
        """The brightness step per pixel across the outline."""
        steps = torch.cat([self.alpha.diff(dim=1).flatten(), self.alpha.diff(dim=2).flatten()]).abs()
        return steps.square().sum() / (steps.sum() + EPS)

    def solidity(self) -> Tensor:
        """High for one compact shape; holes, streaks and second shapes lower it."""
        of_a_disc = self.area / (2 * math.pi * self._mean(self.squared_distance) + 1)
        return (of_a_disc / 0.4 - 1).clamp(0, 1).mean()  # A triangle reaches just over 0.8.

    def cleanliness(self) -> Tensor:
        """The share of the light that lies on or near the shape."""
        near = self.squared_distance < 1.2 * self.area[:, None, None]
        return (self.alpha * near).sum() / (self.alpha.sum() + EPS)

    def speed(self) -> Tensor:
        return torch.tanh(self.travel.norm() / 0.45)

    def steadiness(self) -> Tensor:
        """High if the shape keeps its velocity and its size."""
        acceleration = self.path.diff(n=2, dim=0).norm(dim=1)
        shake = acceleration.sum() / max(len(acceleration), 1)
        flicker = self.area.std(correction=0) / (self.area.mean() + EPS)
        return self.area.mean().clamp_max(1) / (1 + 20 * shake + 2 * flicker)

    def colour(self) -> Tensor:
        """How red, green and blue the shape is."""
        light = (self.light * self.mask[..., None]).sum((0, 1, 2))
        return (light - light.min()) / ((light - light.min()).sum() + 0.1 * light.min() + EPS)

    def shape(self) -> Tensor:
        """How like a circle, a square and a triangle it is, from the outline's four- and three-fold symmetry."""
        x, y, r2 = self.x, self.y, self.squared_distance
        square = self._mean(8 * (x * y) ** 2 - r2**2) / (0.4 * self._mean(r2**2) + EPS)
        triangle = self._mean(3 * x**2 * y - y**3) / (0.6 * self._mean(r2**1.5) + EPS)
        likeness = torch.stack([1 - square.abs() - triangle.abs(), square, triangle]).clamp(0, 1)
        return (likeness * self.area.clamp_max(1)).mean(1)

    def direction(self) -> Tensor:
        """How clearly it travels left, right, up and down."""
        towards = torch.stack([-self.travel, self.travel], 1).flatten()
        return towards.clamp_min(0) / (self.travel.norm() + 0.01)

"""Applies a `Growth`. It is the only file here that needs torch, and no search imports it."""

import math

import torch
from torch import Tensor

from gears_engine.sampling.growth import Growth


def enlarge(small: Tensor, noise: Tensor, growth: Growth) -> Tensor:
    """Grow `small`, [..., h, w], to the shape of the standard normal `noise`, [..., H, W]. In fp32."""
    rows = _padding_matrix(small.shape[-2], noise.shape[-2], small.device)
    columns = _padding_matrix(small.shape[-1], noise.shape[-1], small.device)

    # Doubles, so that no TF32 setting of the process can change the result.
    white = noise.double()
    low_noise = rows.T @ white @ columns
    low = growth.keep * small.double() + (growth.low_std - growth.high_std) * low_noise
    grown = growth.high_std * white + rows @ low @ columns.T
    return grown.float()


def _padding_matrix(small: int, large: int, device: torch.device) -> Tensor:
    """[large, small]: takes a signal's cosine spectrum, pads it with zeros, and inverts it."""
    return _cosines(large, device)[:small].T @ _cosines(small, device)


def _cosines(size: int, device: torch.device) -> Tensor:
    """The orthonormal DCT-II, a frequency a row. It is built on the device, so nothing waits."""
    index = torch.arange(size, dtype=torch.float64, device=device)
    angles = torch.outer(index, index + 0.5) * (math.pi / size)
    cosines = angles.cos() * math.sqrt(2 / size)
    cosines[0] /= math.sqrt(2)
    return cosines

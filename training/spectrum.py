"""Fits the power law from which progressive resolution takes the noise level at which to grow."""

import numpy as np
import torch
from torch import Tensor


def fit_power_law(latents: Tensor) -> tuple[float, float]:
    """The scale and exponent of `scale * frequency ** -exponent`, for square latents [..., side, side].

    A frequency counts cycles across the picture, and unit noise has a power of 1 at each.
    """
    side = latents.shape[-1]
    spectra = torch.fft.fft2(latents.float().cpu(), norm="ortho")
    power = spectra.abs().square().reshape(-1, side, side).mean(0)
    cycles = torch.fft.fftfreq(side, d=1 / side)
    frequency = torch.hypot(cycles, cycles[:, None])
    is_fitted = (frequency > 0) & (frequency <= side / 2)
    slope, intercept = np.polyfit(frequency[is_fitted].log().numpy(), power[is_fitted].log().numpy(), deg=1)
    return float(np.exp(intercept)), float(-slope)

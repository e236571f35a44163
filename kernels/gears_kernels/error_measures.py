"""How far one tensor is from another."""

import math

import torch
from torch import Tensor


def length_ratio(part: Tensor, whole: Tensor) -> Tensor:
    """The length of `part` over that of `whole`.

    It stays on their device, so nothing waits for it.
    """
    part_length = torch.linalg.vector_norm(part, dtype=torch.float32)
    whole_length = torch.linalg.vector_norm(whole, dtype=torch.float32)
    return part_length / whole_length.clamp(min=1e-30)


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """The length of the difference over that of `wanted`.

    A mask's minus infinities count for nothing if they agree.
    """
    found = found.float()
    wanted = wanted.float()
    difference = torch.where(found == wanted, 0, found - wanted)
    return float(length_ratio(difference, wanted.nan_to_num(neginf=0)))


def psnr(found: Tensor, wanted: Tensor, value_range: float) -> float:
    """In dB, and infinite for equal values. `value_range` is 255 for bytes, and 2 for values in -1 .. 1."""
    # Slice by slice, since a whole video in fp32 can take over a gigabyte.
    errors = [(ours.float() - theirs).square().mean() for ours, theirs in zip(found, wanted, strict=True)]
    mean_square = float(torch.stack(errors).mean())
    return 10 * math.log10(value_range**2 / mean_square) if mean_square else math.inf

"""The files of the latents that `keep_latents` leaves in a run's folder."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from gears_engine.core.errors import InputError, first_line
from gears_engine.runs.layout import LATENT_PATH

_TENSOR = "latent"


def encode_latent(latent: np.ndarray) -> bytes:
    return save({_TENSOR: np.ascontiguousarray(latent, np.float32)})


def read_latent(folder: Path, path: str) -> np.ndarray:
    """The fp32 [channels, frames, height, width] that a record's `latent` names."""
    if not re.fullmatch(LATENT_PATH, path):  # A folder may come from someone else.
        raise InputError(f"{path!r} is not the path of a latent in {folder}")
    try:
        return load((folder / path).read_bytes())[_TENSOR]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot read the latent {folder / path}: {first_line(error)}") from error

"""On trained weights, a video starts on its image."""

from pathlib import Path

import numpy as np
import pytest
import torch

from gears_engine import Engine, Item
from gears_engine.models.catalog import NAMED
from gears_engine.models.latent_decoder import load_decoder


@pytest.fixture(scope="module")
def engine():
    with Engine.from_pretrained("mini-4step", device="cpu") as engine:
        yield engine


def test_every_candidate_of_a_search_starts_on_the_image(engine):
    prompt = "a red circle moving right"
    image, other = (engine.generate(prompt, seed=seed, method="base").video[0] for seed in (1, 2))
    result = engine.generate(Item(prompt, seed=2, image=image), keep_candidates=True)
    assert any(candidate.parent for candidate in result.candidates)

    def distance(frame):
        return np.abs(frame.astype(int) - image).mean()

    assert max(distance(candidate.video[0]) for candidate in result.candidates) < 0.25 * distance(other)


def test_the_decoder_alone_gives_the_backbones_frames(engine):
    spec = NAMED["mini-4step"]
    backbone = engine.executor.backbone
    geometry = spec.settings(size=(48, 32), frames=5).geometry
    pixels = torch.randn(2, 4, 6, spec.latent_channels, generator=torch.Generator().manual_seed(0))
    alone = load_decoder(spec, Path(spec.source), backbone.device, backbone.dtype, backbone.ops)
    latent = alone.to_patches(pixels)
    assert torch.equal(alone.to_pixels(latent, geometry), pixels)
    with torch.inference_mode():
        assert torch.equal(alone.decode(latent, geometry), backbone.decode(latent, geometry))

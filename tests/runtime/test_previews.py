"""Ranking on the tiny decoder, and the guard that falls back on the full one."""

import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save, save_file

from gears_engine import Engine
from gears_engine.core.errors import CheckpointError
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED
from gears_engine.models.latent_decoder import LatentDecoder
from gears_engine.models.tiny_decoder import files
from gears_engine.models.tiny_decoder.decoder import TinyDecoder
from gears_engine.models.tiny_decoder.network import TinyNetwork, TinyShape
from gears_engine.models.tiny_decoder.previews import Previews
from gears_engine.runtime.decoder import Decoder
from gears_engine.runtime.graphs import Graphs
from gears_kernels.kernel import Probe
from gears_kernels.rehearsal import rehearsal
from gears_kernels.selection import select
from tests.support.hub_server import HubServer
from tests.support.wan import randomise

SEARCH = {"method": "best-of-n", "population": 4, "steps": 2, "keep_candidates": True}


def tiny_state(grey=0.5, **shape):
    """A tiny decoder whose videos vary slightly around `grey`."""
    torch.manual_seed(0)
    network = randomise(TinyNetwork(TinyShape(**{"widths": (8, 8, 4, 4), **shape})))
    network.decoder[-1].weight.data *= 0.02
    network.decoder[-1].bias.data.fill_(grey)
    return network.state_dict()


@pytest.fixture(scope="module")
def nearly_grey_wan(tiny_wan, tmp_path_factory):
    folder = shutil.copytree(tiny_wan, tmp_path_factory.mktemp("previews") / "model")
    vae = AutoencoderKLWan.from_pretrained(tiny_wan / "vae")
    vae.decoder.conv_out.weight.data *= 0.1
    vae.decoder.conv_out.bias.data.zero_()
    vae.save_pretrained(folder / "vae")
    return folder


@pytest.fixture
def own_file(nearly_grey_wan):
    path = nearly_grey_wan / files.OWN_FILE
    yield path
    path.unlink(missing_ok=True)


def test_candidates_are_ranked_on_previews_and_the_winner_is_the_full_decoders(open_engine, nearly_grey_wan, own_file):
    save_file(tiny_state(), own_file)
    engine = open_engine(nearly_grey_wan, **SEARCH)
    plain = {candidate.id: candidate for candidate in engine.generate("a koala").candidates}
    result = engine.generate("a koala", tiny_decoder=True)

    assert not result.fallbacks
    assert sorted(candidate.is_preview for candidate in result.candidates) == [False, False, True, True]
    for candidate in result.candidates:
        assert candidate.preview_scores != plain[candidate.id].scores
        assert np.array_equal(candidate.video, plain[candidate.id].video) != candidate.is_preview
    assert np.array_equal(result.video, plain[result.winner].video)


def test_minis_own_tiny_decoder_passes_the_guard():
    with Engine.from_pretrained("mini-4step", device="cpu", method="best-of-n", population=3) as engine:
        result = engine.generate("a red circle moving right", tiny_decoder=True)
    assert not result.fallbacks and result.cost.preview_decodes == 3


FAULTY_FILES = {
    "its folder has no tiny_decoder.safetensors": None,
    "disagrees with the model's own: a PSNR of 1": lambda: save(tiny_state(grey=0.65)),
    "videos of another size": lambda: save(tiny_state(patch_size=2)),
    "latents of 48 channels, not 16": lambda: save(tiny_state(latent_channels=48)),
    "does not have the layers": lambda: save({"weight": torch.ones(2)}),
    "tiny_decoder.safetensors": lambda: save(tiny_state())[:-100],
}


@pytest.mark.parametrize("reason", FAULTY_FILES)
def test_a_missing_or_faulty_file_is_recorded_and_changes_nothing_else(open_engine, nearly_grey_wan, own_file, reason):
    if FAULTY_FILES[reason]:
        own_file.write_bytes(FAULTY_FILES[reason]())
    engine = open_engine(nearly_grey_wan, **{**SEARCH, "population": 2})
    plain = engine.generate("a koala")
    for _ in range(2):
        result = engine.generate("a koala", tiny_decoder=True)
        (fallback,) = result.fallbacks
        assert fallback.stage == "tiny_decoder" and reason in fallback.reason
        assert [candidate.scores for candidate in result.candidates] == [one.scores for one in plain.candidates]
        assert np.array_equal(result.video, plain.video)


def test_the_first_finite_latent_decides_for_good(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    ops = select(Probe(torch.device("cpu"), torch.float32, heads=1, head_dim=32))
    backbone = LatentDecoder(NAMED["wan-1.3b"], AutoencoderKLWan(base_dim=4, num_res_blocks=1), torch.float32, ops)
    geometry = Geometry(16, 16, 1)
    decoder = Decoder(backbone, geometry)
    state = torch.randn(2, 64)
    answers = [backbone.decode(state[0], geometry)]
    backbone.previews = Previews(lambda: lambda _: answers.pop(), identify=lambda: "weights")

    assert not decoder.may_preview(state * torch.nan)
    assert backbone.previews.refusal is None
    assert decoder.may_preview(state)
    assert decoder.may_preview(-state) and not answers


def test_only_an_agreement_is_remembered_and_only_for_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    grey = torch.full((1, 4, 4, 3), 128, dtype=torch.uint8)

    def is_trusted(weights, tiny_video):
        previews = Previews(identify=lambda: weights)
        previews.check(lambda: (tiny_video, grey))
        return previews.is_trusted

    assert not is_trusted("one", grey + 50)
    assert is_trusted("one", grey)
    assert is_trusted("one", grey + 50)
    assert not is_trusted("another", grey + 50)


@pytest.mark.gpu
def test_graphs_replay_both_decoders_to_the_same_bytes():
    ops = select(Probe(torch.device("cuda"), torch.bfloat16, heads=12, head_dim=128))
    vae = randomise(AutoencoderKLWan(num_res_blocks=1)).cuda()
    backbone = LatentDecoder(NAMED["wan-1.3b"], vae, torch.bfloat16, ops)
    tiny = TinyDecoder(randomise(TinyNetwork(TinyShape())).cuda(), torch.bfloat16, ops)
    backbone.previews = Previews(lambda: tiny, identify=lambda: "random weights")
    geometry = Geometry(64, 48, 13)
    plain, graphed = Decoder(backbone, geometry), Decoder(backbone, geometry)
    graphs = Graphs(enabled=True)
    with torch.inference_mode():
        for preview in (False, True):
            with rehearsal():
                graphed.rehearse(preview)
            graphed.capture(graphs, preview)
        assert graphs.enabled
        state = torch.randn(2, 4 * 6 * 8 * 16, device="cuda")
        for preview in (False, True):
            assert torch.equal(graphed.decode(state, preview)[0], plain.decode(state, preview)[0])
        assert not graphed.may_preview(state)
    assert "disagrees" in backbone.previews.refusal


def test_a_published_file_is_downloaded_once_and_only_with_its_pinned_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    server = HubServer({}, {"/taew2_1.safetensors": b"retrained"})
    spec = NAMED["wan-1.3b"]
    pinned = replace(
        files.PUBLISHED[spec.tiny_decoder],
        url=f"{server.url}/taew2_1.safetensors",
        file_sha256=hashlib.sha256(b"pinned").hexdigest(),
    )
    monkeypatch.setitem(files.PUBLISHED, spec.tiny_decoder, pinned)
    try:
        with pytest.raises(CheckpointError, match=r"(?s)cannot fetch the tiny decoder taew2_1.*does not match"):
            files.locate(spec, tmp_path)
        server.files["/taew2_1.safetensors"] = b"pinned"
        files.locate(spec, tmp_path)
    finally:
        server.stop()
    assert files.locate(spec, tmp_path).read_bytes() == b"pinned"
    assert files.identity(spec, tmp_path) == pinned.file_sha256


def test_every_named_models_tiny_decoder_is_pinned_to_a_commit():
    for name in {spec.tiny_decoder for spec in NAMED.values()} - {None}:
        assert f"/1f14a568f24bf8811e0a0ac601613e04fc1581e8/safetensors/{name}." in files.PUBLISHED[name].url

"""First frames, growing between sizes and kept latents, in the engine and across a resume."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.fft import dctn, idctn

from gears_engine import Engine, InputError, Item, Tuning
from gears_engine.core.journal import Journal
from gears_engine.core.pictures import Picture
from gears_engine.core.types import Geometry
from gears_engine.core.work import BatchKey, Conditioning, GuidedStep, Rollout
from gears_engine.models.stock import from_stock, to_stock
from gears_engine.runs import journal
from gears_engine.runtime.runner import Runner
from gears_engine.sampling.growth import Growth
from gears_engine.sampling.solvers import Step
from gears_kernels.solver_step import keyed_noise
from tests.support.plugins import Suffixer, same_result
from tests.support.wan import save_tiny_a14b, tiny_photo

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = "a red circle moving right"
QUICK = {"frames": 5, "steps": 6, "population": 2}


@pytest.fixture(scope="module")
def mini():
    with Engine.from_pretrained("mini", device="cpu", **QUICK) as engine:
        yield engine


@pytest.fixture(scope="module")
def from_image(tmp_path_factory):
    return save_tiny_a14b(tmp_path_factory.mktemp("a14b"), from_image=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_grows_by_its_cosine_spectrum_in_each_frame_and_channel(open_engine, device):
    engine = open_engine(device=device, size=(96, 64), frames=5, method="base", steps=1)
    engine.generate("a koala")  # It leaves its history in the slot.
    small = torch.randn(1, 16, 2, 4, 6, generator=torch.Generator().manual_seed(0))
    with_history = torch.stack([from_stock(small), from_stock(small) + 1]).to(device)
    # It keeps the latent, and would add any history that had survived.
    unchanged = Step(number=0, timestep=500, p=0.0, q=0.0, a=1.0, b=0.0, c=1.0, d=0.0)
    rollout = Rollout(
        name="c0",
        state=with_history,
        noisings=[],
        steps=[GuidedStep(unchanged, guidance=1.0, passes=0)],
        key=1,
        conditioning=Conditioning("a koala", "dull"),
        batch_key=BatchKey.of(engine.settings),
        growth=Growth(source=Geometry(48, 32, 5), keep=1.1, low_std=0.2, high_std=0.9, key=77),
    )

    async def grown():
        if device == "cuda":
            torch.cuda.synchronize()  # The engine has a stream of its own.
        state = await engine.executor.rollout(rollout)
        return await engine.executor.latent_of(state, rollout.batch_key)

    flat_noise = keyed_noise(torch.tensor([77]), torch.tensor([0]), 4 * small.numel())[0]
    noise = dctn(to_stock(flat_noise, (2, 4, 6))[0].numpy(), axes=(2, 3), norm="ortho")
    spectrum = 0.9 * noise
    spectrum[..., :4, :6] = 1.1 * dctn(small[0].numpy(), axes=(2, 3), norm="ortho") + 0.2 * noise[..., :4, :6]
    np.testing.assert_allclose(asyncio.run(grown()), idctn(spectrum, axes=(2, 3), norm="ortho"), atol=1e-4)


def test_small_passes_of_all_drafts_share_a_batch(open_engine, monkeypatch):
    engine = open_engine(size=(32, 32), frames=1, steps=20, progressive=True, grow_at=0.9, tuning=Tuning(max_batch=6))
    widest = {}
    step = Runner.step

    def recording_step(runner, rows):
        width = rows[0].rollout.batch_key.geometry.width
        widest[width] = max(widest.get(width, 0), len(rows))
        step(runner, rows)

    monkeypatch.setattr(Runner, "step", recording_step)
    result = engine.generate("a koala", method="best-of-n")
    assert widest == {16: 6, 32: 6}
    pace = engine.estimate().pace
    assert pace.small_pass_seconds > 0
    assert 0 < result.flops < result.nfe * engine.spec.pass_flops(engine.settings.geometry)


@pytest.mark.parametrize(
    "changes",
    [{"progressive": True, "tiny_decoder": True}, {"method": "dlbs", "steps": 2}, {"method": "evosearch"}],
    ids=["progressive previews", "look-aheads", "mutations"],
)
def test_every_candidate_has_the_clean_first_frame_which_is_encoded_once_a_size(mini, monkeypatch, changes):
    backbone = mini.executor.backbone
    encode_image = backbone.encode_image
    encoded = []

    def recording(picture, geometry):
        encoded.append((geometry, encode_image(picture, geometry)))
        return encoded[-1][1]

    monkeypatch.setattr(backbone, "encode_image", recording)
    photo = tiny_photo(64, 64, seed=len(str(changes)))
    result = mini.generate(PROMPT, image=photo, keep_latents=True, **changes)
    mini.generate("a blue square", image=photo, method="base", steps=1)

    sizes = [geometry.width for geometry, _ in encoded]
    assert sizes == ([32, 64] if "progressive" in changes else [64])
    first_frame = to_stock(encoded[-1][1], (1, 4, 4))[0, :, 0].numpy()
    assert len(result.candidates) > 2
    for candidate in result.candidates:
        assert np.array_equal(candidate.latent[:, 0], first_frame)
        assert not np.array_equal(candidate.latent[:, 1], first_frame)


def test_a_video_starts_on_its_image_and_the_file_may_change_once_it_is_submitted(mini, tmp_path):
    first_frames = [mini.generate(prompt, method="base").video[0] for prompt in (PROMPT, "a blue square")]
    path = tmp_path / "first.png"
    futures = []
    for frame in first_frames:
        Image.fromarray(frame).save(path)
        futures.append(mini.submit("moving left", image=path, method="base"))
    path.unlink()

    apart = np.abs(first_frames[0].astype(int) - first_frames[1]).mean()
    for future, frame in zip(futures, first_frames, strict=True):
        assert np.abs(future.result().video[0].astype(int) - frame).mean() < 0.3 * apart


def test_an_items_own_image_comes_first_and_gives_the_shape_unless_a_size_is_given(open_engine, from_image):
    wide, tall = Picture.of(tiny_photo(400, 100)), Picture.of(tiny_photo(100, 400))
    quick = {"method": "base", "steps": 1, "frames": 1}
    sized = open_engine(from_image, size=(64, 64), **quick)
    assert asyncio.run(sized.agenerate(PROMPT, image=wide)).as_dict()["size"] == [64, 64]
    with pytest.raises(InputError, match="starts from an image"):
        sized.submit(PROMPT)

    # The same engine, as if 64x64 were the model's own size.
    engine = Engine(replace(sized._session, size_is_given=False))
    results = list(engine.generate_many([Item(PROMPT, image=tall), PROMPT], image=wide))
    assert [result.item.image for result in results] == [tall, wide]
    assert [result.as_dict()["size"] for result in results] == [[32, 128], [128, 32]]
    assert results[1].as_dict()["image"]["digest"] == wide.digest
    assert engine.generate(PROMPT, image=wide, size=(48, 32)).as_dict()["size"] == [48, 32]
    assert engine.settings_for(image=tall).size == (32, 128)
    engine.close()


def test_the_winners_latent_decodes_to_its_video(mini):
    result = mini.generate(PROMPT, keep_latents=True)
    assert (result.latent.shape, result.latent.dtype) == ((16, 2, 8, 8), np.float32)
    state = from_stock(torch.from_numpy(result.latent)[None]).expand(2, -1)
    decoded = asyncio.run(mini.executor.decode(state, BatchKey.of(mini.settings)))
    assert np.array_equal(decoded.frames, result.video)
    assert mini.generate(PROMPT, method="base", steps=1).latent is None


def test_a_search_with_experts_an_image_and_two_sizes_resumes_from_any_point(open_engine, from_image, monkeypatch):
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)
    diagnoser = Suffixer()
    options = {"size": (32, 32), "frames": 5, "steps": 12, "population": 2, "progressive": True, "grow_at": 0.96}
    engine = open_engine(from_image, diagnoser=diagnoser, **options)
    lanes = []
    step = Runner.step

    def recording_step(runner, rows):
        lanes.append(rows[0].rollout.batch_key)
        step(runner, rows)

    monkeypatch.setattr(Runner, "step", recording_step)

    def search(entries, seed_of_photo=0):
        lanes.clear()
        diagnoser.cases.clear()
        kept = Journal(dict(entries), entries.__setitem__)
        result = engine.submit("a koala", image=tiny_photo(seed=seed_of_photo), journal=kept).result()
        return result, len(lanes), len(diagnoser.cases)

    entries = {}
    wanted, all_steps, all_calls = search(entries)
    assert {(key.geometry.width, key.expert) for key in lanes} == {(16, 0), (32, 0), (32, 1)}

    steps_left = []
    for count in range(1, len(entries) + 1, 3):
        result, steps, _ = search(dict(list(entries.items())[:count]))
        assert same_result(result, wanted)
        assert result.cost == wanted.cost
        steps_left.append(steps)
    assert all_steps > steps_left[0] > steps_left[1] > steps_left[-1]
    assert search(entries)[2] == 0
    assert search(entries, seed_of_photo=1)[1:] == (all_steps, all_calls)

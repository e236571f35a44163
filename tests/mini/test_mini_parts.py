import asyncio
import random

import pytest
import torch
from diffusers import WanPipeline
from torch.utils._python_dispatch import TorchDispatchMode

from gears_engine.core.types import Case, Scores
from gears_engine.mini import PROMPTS, MiniDiagnoser, MiniReward, held_out
from gears_engine.mini.vocabulary import MEANINGS, named
from training import captions, distil, examples, flow, spectrum, train_mini, vae
from training.clips import Clips, to_frames
from training.evaluate import summary
from training.fit import Muon

CPU = torch.device("cpu")
PROMPT = "a red circle moving right"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def clip(colour=0, shape=0, direction=1, speed=0.9, jitter=0.0, blur=0.0):
    torch.manual_seed(0)
    values = (colour, shape, direction, speed, jitter, blur)
    return to_frames(Clips(*(torch.tensor([value]) for value in values)).draw())[0]


def score(video, prompt=PROMPT):
    vq, mq, ta = MiniReward().score(video, prompt, 8).tolist()
    return Scores(vq, mq, ta, vq + mq + ta)


def diagnose(video, focus, prompt=PROMPT):
    case = Case(PROMPT, prompt, focus, score(video), video[[0, 5, 10, 16]].numpy(), 0)
    return asyncio.run(MiniDiagnoser().diagnose(case))


@pytest.mark.parametrize(("direction", "axis", "sign"), [(0, 1, -1), (1, 1, 1), (2, 0, -1), (3, 0, 1)])
def test_clips_travel_left_right_up_and_down_on_screen(direction, axis, sign):
    first, last = ((frame[..., 0] > 128).nonzero().float().mean(0) for frame in clip(direction=direction)[[0, -1]])
    assert sign * (last - first)[axis] == pytest.approx(32.8, abs=1)


def test_measures_recover_what_was_drawn():
    clips = Clips.random(60, CPU)
    clips.speed.clamp_(min=0.1)
    prompts = [PROMPTS[index] for index in 12 * clips.colour + 4 * clips.shape + clips.direction]
    assert summary(to_frames(clips.draw()), prompts).startswith("colour 100%  shape 100%  direction 100%")


@pytest.mark.parametrize(
    ("fault", "dimension"),
    [
        ({"blur": 0.6}, "vq"),
        ({"speed": 0.2}, "mq"),
        ({"jitter": 0.8}, "mq"),
        ({"colour": 1}, "ta"),
        ({"shape": 1}, "ta"),
        ({"direction": 0}, "ta"),
    ],
)
def test_a_fault_costs_most_in_its_own_dimension(fault, dimension):
    good, bad = score(clip()), score(clip(**fault))
    losses = {name: getattr(good, name) - getattr(bad, name) for name in ("vq", "mq", "ta")}
    assert losses.pop(dimension) > 0.2
    assert max(losses.values()) < 0.1


def test_a_second_shape_lowers_visual_quality():
    video = clip()
    assert score(torch.maximum(video, video.roll(32, 1))).vq < 0.3 * score(video).vq


def test_attributes_that_the_prompt_leaves_open_are_not_judged():
    video = clip(colour=2, shape=2)
    assert score(video).ta < 0.4
    assert score(video, "something moving right").ta > 0.95
    assert score(video, "a koala").ta == 1
    assert held_out(video.numpy(), "a koala") > 0.95


@pytest.mark.parametrize("size", [(17, 64, 64), (1, 64, 64), (2, 48, 80)])
@pytest.mark.parametrize("levels", [1, 256])
def test_black_and_noise_score_low(size, levels):
    video = torch.randint(levels, (*size, 3), dtype=torch.uint8)
    assert 0 <= score(video).total < 0.6
    assert 0 <= held_out(video.numpy(), PROMPT) < 0.3


def test_reward_and_drawing_never_involve_the_host():
    class OnDeviceOnly(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor)), function
            return function(*args, **(kwargs or {}))

    # Meta tensors have no values, so anything that would wait for a GPU raises.
    with OnDeviceOnly():
        video = to_frames(Clips.random(1, torch.device("meta")).draw())[0]
        assert MiniReward().score(video, PROMPT, 8).shape == (3,)


def test_held_out_is_near_one_only_for_the_ideal_clip():
    assert held_out(clip().numpy(), PROMPT) > 0.97
    for fault in ({"blur": 0.7}, {"jitter": 0.9}, {"colour": 1}, {"shape": 1}, {"direction": 0}):
        assert held_out(clip(**fault).numpy(), PROMPT) < 0.88, fault


@pytest.mark.parametrize(
    ("fault", "focus", "added"),
    [
        ({"speed": 0.1}, "mq", ", fast"),
        ({"speed": 1.0, "jitter": 0.8}, "mq", ", smoothly"),
        ({"speed": 0.3, "jitter": 0.8, "blur": 1.0}, "mq", ", fast, smoothly, sharp"),
        ({"speed": 0.1, "blur": 0.5}, "vq", ", sharp"),
    ],
)
def test_diagnoser_names_the_repair(fault, focus, added):
    assert diagnose(clip(**fault), focus).prompt == PROMPT + added


def test_diagnoser_does_not_overrule_the_prompt():
    diagnosis = diagnose(clip(speed=0.1), "mq", PROMPT + " slowly")
    assert diagnosis.prompt == PROMPT + " slowly"


def test_tokenizer_and_reward_read_prose_alike():
    text = "A RED ball, never blurry, glides from the left... left-to-right!" + " Ünknown 字 words." * 300 + " Crisp"
    tokenizer = captions.new_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)
    assert tokens == ["<unk>", "red", "ball", "<unk>", "right", "<unk>", "crisp", "</s>"]
    assert named(text) == dict(MEANINGS[token] for token in tokens if token in MEANINGS)


def test_captions_may_mistake_the_subject_but_not_the_quality():
    rng = random.Random(0)
    read = [named(captions.caption((0, 1, 2, 2, 1, 0), rng)) for _ in range(500)]
    assert 0.7 < sum(words.get("colour") == "red" for words in read) / len(read) < 0.9
    assert {words.get("colour") for words in read} == {"red", "green", "blue", None}
    qualities = {(name, words.get(name)) for words in read for name in ("speed", "steadiness", "sharpness")}
    assert {quality for quality in qualities if quality[1]} == {("speed", "fast"), ("sharpness", "sharp")}


@torch.no_grad()
def test_whole_clip_vae_matches_the_stock_loop():
    model, pixels, latents = vae.new_vae(), torch.randn(2, 3, 13, 16, 16), torch.randn(2, 16, 4, 2, 2)
    with vae.whole_clips(model):
        encoded, decoded = vae.encode(model, pixels), vae.decode(model, latents)
    torch.testing.assert_close(encoded, model.encode(pixels).latent_dist.mode())
    torch.testing.assert_close(decoded.clamp(-1, 1), model.decode(latents).sample)


@torch.no_grad()
def test_folded_padding_matches_512_rows():
    model = flow.new_transformer()
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    latents, timestep, text = torch.randn(2, 16, 2, 4, 4), torch.tensor([900, 300]), torch.randn(2, 512, 64)
    text[0, 1:], text[1, 20:] = 0, 0
    folded = flow.velocity(model, latents, timestep, text[:, :32])
    torch.testing.assert_close(folded, model(latents, timestep, text).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_steps_along_the_orthogonalised_gradient(shape):
    weights = [torch.zeros(shape) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.randn(shape)
    Muon(weights, torch.tensor(0.1)).step()
    for weight in weights:
        left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
        exact = -0.1 * max(1, shape[0] / shape[1]) ** 0.5 * left @ right
        assert (weight - exact).norm() < 0.3 * exact.norm()


def test_a_given_first_frame_stays_clean_at_timestep_zero_and_costs_no_loss():
    is_generated = torch.tensor([[0.0, 1, 1], [1, 1, 1]]).view(2, 1, 3, 1, 1)
    batch = examples.Batch(torch.zeros(2, 16, 3, 2, 4), text=None, is_generated=is_generated)
    level = torch.tensor([0.5, 0.25])
    noisy = batch.noised(level, torch.ones_like(batch.clean))
    assert noisy[:, 0, :, 0, 0].tolist() == [[0, 0.5, 0.5], [0.25] * 3]
    assert batch.timesteps(level).tolist() == [[0, 0, 500, 500, 500, 500], [250] * 6]
    assert batch.error(1 - is_generated.expand_as(noisy), batch.clean) == 0


def test_the_distillations_target_follows_a_gaussian_models_exact_path(monkeypatch):
    def spread(level):
        """Of a noised latent, if clean ones have a spread of 1."""
        return ((1 - level) ** 2 + level**2).sqrt().view(-1, 1, 1, 1, 1)

    def exact_velocity(teacher, batch, x, level):
        return x * (2 * level - 1).view(-1, 1, 1, 1, 1) / spread(level) ** 2

    monkeypatch.setattr(distil, "predict", exact_velocity)
    levels = torch.tensor(distil.LEVELS)
    start, end = levels[:-1], levels[1:]
    x = torch.ones(4, 1, 1, 1, 1)
    batch = examples.Batch(x, text=torch.zeros(4, 1, 1), is_generated=x)
    velocity = distil.mean_velocity(None, batch, batch.text[:1], x, start, end)
    landed = x + (end - start).view(x.shape) * velocity
    torch.testing.assert_close(landed, spread(end) / spread(start), rtol=0.02, atol=0)


def test_the_fitted_power_law_is_that_of_the_latents():
    cycles = torch.fft.fftfreq(16, d=1 / 16)
    frequency = torch.hypot(cycles, cycles[:, None]).clamp_min(1)
    noise = torch.randn(2000, 16, 16, generator=torch.Generator().manual_seed(0))
    latents = torch.fft.ifft2(torch.fft.fft2(noise) * (7 * frequency**-2.5).sqrt()).real
    assert spectrum.fit_power_law(latents) == pytest.approx((7, 2.5), rel=0.03)


def test_training_writes_a_small_stock_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr(vae, "MEASURED_BATCHES", 1)
    stages = ["vae", "flow", "distil", "tiny"]
    one_step_each = [f"--{stage}-{size}=1" for stage in stages for size in ("steps", "batch")]
    few_examples = ["--clips=2", "--captions=1", "--pairs=2"]
    train_mini.main([f"--out={tmp_path}", "--device=cpu", *one_step_each, *few_examples, "--stages", *stages])
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 24e6
    pipeline = WanPipeline.from_pretrained(tmp_path, dtype=torch.float32)
    stock = pipeline.encode_prompt([PROMPT, ""], do_classifier_free_guidance=False, max_sequence_length=512)[0]
    trained_on = captions.embed(captions.new_tokenizer(), pipeline.text_encoder, [PROMPT, ""])
    torch.testing.assert_close(stock, torch.nn.functional.pad(trained_on, (0, 0, 0, 480)))
    assert stock.any(-1).sum(1).tolist() == [6, 1]

"""The shipped model, end to end."""

import numpy as np
import pytest
import torch

from gears_engine import Engine, Item
from gears_engine.mini import PROMPTS, WEIGHTS
from gears_engine.mini.measures import Measures
from tests.support.chat_server import ChatServer

CHANNELS = {"red": 0, "green": 1, "blue": 2}
STEPS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


@pytest.fixture(scope="module")
def engine():
    with Engine.from_pretrained("mini", device="cpu", steps=12) as engine:
        yield engine


@pytest.fixture(scope="module")
def distilled():
    with Engine.from_pretrained("mini-4step", device="cpu", method="base") as engine:
        yield engine


def obeys(video, prompt):
    """Colour and direction, judged without the reward: by the brightest channel and the bright pixels' centre."""
    bright = video.max(-1) > 128
    if not bright.any((1, 2)).all():
        return False
    (top, left), (bottom, right) = (np.argwhere(frame).mean(0) for frame in bright[[0, -1]])
    moved = {name: x * (right - left) + y * (bottom - top) for name, (x, y) in STEPS.items()}
    words = prompt.replace(",", " ").split()
    colour = next(CHANNELS[word] for word in words if word in CHANNELS)
    return video[bright].mean(0).argmax() == colour and max(moved, key=moved.get) in words


def test_the_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS.rglob("*") if path.is_file()) <= 24e6


def test_single_samples_have_the_colour_and_direction_asked_for(engine):
    items = [Item(prompt, 5000 + seed) for seed, prompt in enumerate(PROMPTS[::3] + PROMPTS[1::9])]
    results = list(engine.generate_many(items, method="base"))
    assert np.mean([obeys(result.video, result.prompt) for result in results]) >= 0.8
    assert not obeys(results[0].video[::-1], results[0].prompt)


def test_it_follows_prompts_at_half_its_size(engine):
    results = engine.generate_many(PROMPTS[::5], seed=1, method="base", size=(32, 32), steps=25)
    assert np.mean([obeys(result.video, result.prompt) for result in results]) >= 0.8


def test_the_distillation_follows_prompts_in_four_passes(distilled):
    results = list(distilled.generate_many(PROMPTS[::3]))
    assert {result.cost.nfe for result in results} == {4}
    assert np.mean([obeys(result.video, result.prompt) for result in results]) >= 0.8


@pytest.mark.parametrize("model", ["engine", "distilled"])
def test_each_word_of_quality_moves_its_own_measure(request, model):
    def mean_measures(words):
        items = [Item(f"{prompt}, {words}", seed) for seed, prompt in enumerate(PROMPTS[::10])]
        results = request.getfixturevalue(model).generate_many(items, method="base")
        seen = [Measures(torch.tensor(result.video)) for result in results]
        return np.mean([[clip.speed(), clip.steadiness(), clip.sharpness()] for clip in seen], axis=0)

    gaps = mean_measures("fast, smoothly, sharp") - mean_measures("slowly, shaky, blurry")
    assert gaps.min() > 0.1


def test_unknown_words_do_no_harm(engine):
    prompt = "Cinematic 4K footage of a green square drifting down past \U0001f600 zorblax, award-winning"
    assert obeys(engine.generate(prompt, method="base").video, prompt)


def test_a_rewritten_prompt_repairs_motion(engine):
    def motion_gains(**changes):
        for seed in range(3):
            result = engine.generate(
                "a red circle moving right", seed=seed, checkpoints="1,0.6", population=1, steps=50, **changes
            )
            yield result.candidates[1].scores.mq - result.candidates[0].scores.mq

    assert sum(motion_gains()) > sum(motion_gains(diagnosis=False)) + 0.1


def test_a_chat_server_can_diagnose_for_it():
    rewrite = "A sharp blue triangle glides smoothly and quickly up on a plain, dark background."
    with ChatServer([rewrite]) as server, Engine.from_pretrained("mini", steps=12, mllm_url=server.url) as engine:
        result = engine.generate("a blue triangle moving up")
    assert (result.candidates[-1].prompt, result.fallbacks) == (rewrite, [])
    assert obeys(result.video, result.prompt)

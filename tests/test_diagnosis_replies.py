import json
import random

import numpy as np
import pytest

from gears_engine.diagnosis.replies import Reply, Unusable, read_prompt
from gears_engine.types import Case, Scores

PROMPT = "A koala plays the piano, its paws rippling over the keys."


def read(text, original="a koala playing piano", end="stop"):
    case = Case(original, original, "mq", Scores(0, 0, 0, 0), np.zeros((4, 2, 2, 3), np.uint8), 0)
    return read_prompt(Reply(text, end), case)


WRAPPINGS = [
    "{}",
    "\n  {}\n",
    '"{}"',
    "“{}”",
    "```\n{}\n```",
    "```text\n{}\n```\nThis adds movement.",
    "<answer>{}</answer>",
    "**New prompt:** {}",
    " The new prompt is: {}",
    'Sure! Here is the revised prompt:\n\n"{}"\n\nLet me know if you need more.',
    "The paws never move.\n\nPrompt: {}",
]
THOUGHTS = ["", "<think>{}</think>", "{}\n</think>\n\n", "<think></think><think>{}</think>", "[THINK]{}[/THINK]"]


def test_any_prompt_comes_back_whole_from_any_wrapping():
    rng = random.Random(0)
    words = ["koala", "考拉", "🐨", "3D", "close-up,", "keys:", "{x}", "50%", "AC/DC", "it's", "(slowly)", "\\n", "<b>"]
    for _ in range(1000):
        prompt = " ".join(["A", *rng.choices(words, k=rng.choice([1, 5, 40]))])
        answer = rng.choice(WRAPPINGS).format(prompt)
        if rng.random() < 0.2:
            data = {"diagnosis": "stiff", "original_prompt": "x", rng.choice(["prompt", "enhanced_prompt"]): prompt}
            answer = rng.choice(["{}", "```json\n{}\n```"]).format(json.dumps(data))
        thought = rng.choice(THOUGHTS).format("I need to look. Draft: ```a cat```\nPrompt: a dog")
        assert read(thought + answer) == prompt


def test_a_long_reply_is_not_cut():
    assert read("word " * 2000) == " ".join(["word"] * 2000)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" \n", "empty"),
        ("...", "empty"),
        ("<think>A koala that sways.</think>\n", "empty"),
        ("<think>A koala that sways", "reasoning"),
        ("<think>a</think>A koala <think>or", "reasoning"),
        ("Thinking Process:\n\n1. **Analyze** the frames.", "reasoning"),
        ("Okay, so the paws are still.", "reasoning"),
        ("The paws are still, so I need to add movement.", "reasoning"),
        ("I'm sorry, but I can't help with that.", "refusal"),
        ("Thanks for sharing. However, I can\N{RIGHT SINGLE QUOTATION MARK}t assist here.", "refusal"),
        ('"I am unable to view images."', "refusal"),
        ("I don't see any frames. Please attach them.", "refusal"),
        ("This request goes against the guidelines.", "refusal"),
        ("很抱歉。这个内容无法处理。", "refusal"),
        ("Original prompt: a koala playing piano", "comment"),
        ("A koala plays. Repair it by saying who moves, how, in which direction.", "instruction"),
        ('{"prompt": "A koala', "JSON"),
        ('{"prompt": null}', "JSON"),
        ('{"error": "overloaded"}', "JSON"),
        ('["A koala", "A cat"]', "JSON"),
    ],
)
def test_what_is_not_a_prompt(text, reason):
    with pytest.raises(Unusable, match=reason):
        read(text)


def test_a_fine_looking_reply_that_was_cut_off_is_not_used():
    with pytest.raises(Unusable, match="cut off"):
        read(PROMPT, end="length")


@pytest.mark.parametrize(
    ("text", "original"),
    [
        ("A koala lifts a sign that says \"I'm sorry, I can't play\".", "a koala with a sign"),
        ("I can't stop dancing, spinning under neon light.", "I can't stop dancing"),
        ("A sorry-looking dog, unable to reach its ball, sits thinking.", "a dog"),
        ('"Open" glows above a door marked "Bar"', "a neon sign"),
    ],
)
def test_scenes_that_only_resemble_a_refusal_pass(text, original):
    assert read(text, original) == text

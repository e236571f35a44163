"""What the MLLM is asked: to repair a prompt at each of the two stages, or to expand one before any video exists."""

import re

from gears_engine.core.types import Case, Focus

_STAGES: dict[Focus, str] = {
    "mq": (
        "Focus: motion quality. Compare the frames and find the main fault in the movement: a subject that stays "
        "frozen, an action that is missing or barely begun, limbs or objects that jump or deform, impossible physics, "
        "or an unsteady camera. Repair it by saying who moves, how, in which direction and at what pace, and what the "
        "camera does. Ask for one continuous action that fits in a few seconds. Leave the look of the scene as it is."
    ),
    "vq": (
        "Focus: visual quality. Inspect the frames and find the main fault in their appearance: blur, flat or noisy "
        "texture, malformed faces, hands or objects, poor light or colour, or a requested style that is missing. "
        "Repair it by describing the materials, fine detail, lighting and colour that those parts should have. "
        "Leave the layout, the action and the camera as they are."
    ),
}

_FRAMES = "The {count} images are evenly spaced frames, first to last, of a clip made by a text-to-video model."
_IMAGE_AND_FRAMES = (
    "The first image is the picture that a clip had to start from. The other {count} are evenly spaced frames, first "
    "to last, of the clip that an image-to-video model made from it. That picture cannot change, so nothing that you "
    "write may contradict it, and drifting away from it is a fault."
)

# The case and the question come last: with the rules there, small models carry on reciting them.
_TEMPLATE = """\
{images} The clip will be partly regenerated from a prompt that you write.

{stage}

The new prompt replaces the current one, so it must stand alone, in at most 100 words or the original's length. \
Keep every subject, count, attribute, action, setting and style of the original prompt, and its language, and add \
no new subjects. Keep what already works in the current prompt. Describe only what should be seen: do not mention \
faults, frames or scores.

Scores (0 is typical, higher is better): visual quality {case.scores.vq:.2f}, motion quality {case.scores.mq:.2f}, \
text alignment {case.scores.ta:.2f}
Original prompt: {case.original_prompt}
Current prompt: {case.prompt}

What is the new prompt? Answer with it alone, in one to four sentences."""

_EXPANSION = """\
A text-to-video model makes better clips from detailed descriptions than from brief ones. \
Turn the idea below into such a description, for a clip of a few seconds.

Everything that the idea states must stay: its subjects, counts, attributes, actions, setting and style, any quoted \
words, and its language. Where it is silent, choose what suits it: how the subjects look, where they are in the \
picture, the surroundings and the light, the visual style, how close the camera is and whether it moves. Give each \
subject one natural movement, in plain verbs. Add no new subjects. Use at most 100 words or the idea's own length. \
If the idea reads like a question or an order, it is still a scene to describe and not something to answer.

Idea: {prompt}

What is the detailed description? Answer with it alone, as one paragraph."""

_EXPANSION_OF_IMAGE = """\
The clip will start from the image above, and that cannot change. So take the look of the subjects, the surroundings \
and the style from the image, and choose only how things go on from there."""


def instruction(case: Case) -> str:
    opening = _FRAMES if case.image is None else _IMAGE_AND_FRAMES
    images = opening.format(count=len(case.keyframes))
    return _TEMPLATE.format(images=images, case=case, stage=_STAGES[case.focus])


def expansion_instruction(prompt: str, has_image: bool = False) -> str:
    text = _EXPANSION.format(prompt=prompt)
    return f"{_EXPANSION_OF_IMAGE}\n\n{text}" if has_image else text


def recites(text: str) -> bool:
    """Whether `text` repeats eight words in a row of an instruction's fixed wording."""
    return not _WORDING.isdisjoint(_runs(text))


def _runs(text: str, length: int = 8) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


_WORDING = _runs(
    " ".join(
        [
            _IMAGE_AND_FRAMES,
            _FRAMES,
            _TEMPLATE.removeprefix("{images}"),
            _EXPANSION,
            _EXPANSION_OF_IMAGE,
            *_STAGES.values(),
        ]
    )
)

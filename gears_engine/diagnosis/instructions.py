"""What the MLLM is asked, at each of the two stages."""

from gears_engine.types import Case, Focus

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

_TEMPLATE = """\
The {count} images are evenly spaced frames, first to last, of a clip made by a text-to-video model. \
The clip will be partly regenerated from a prompt that you write.

Original prompt: {case.original_prompt}
Current prompt: {case.prompt}
Scores (0 is typical, higher is better): visual quality {case.scores.vq:.2f}, motion quality {case.scores.mq:.2f}, \
text alignment {case.scores.ta:.2f}

{stage}

The new prompt replaces the current one, so it must stand alone. Keep every subject, count, attribute, action, setting \
and style of the original prompt, and its language, and add no new subjects. Keep what already works in the current \
prompt. Describe only what should be seen: do not mention faults, frames or scores. \
Reply with the new prompt alone, as one paragraph of at most 100 words."""

ECHOES = ("Original prompt:", "Current prompt:", "Focus: motion", "Focus: visual", "Reply with the new prompt")
"""A reply that holds one of these is reciting the instruction."""


def instruction(case: Case) -> str:
    return _TEMPLATE.format(count=len(case.keyframes), case=case, stage=_STAGES[case.focus])

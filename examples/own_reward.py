"""A reward of your own, and a second reward of weight 0 that shows what the search gave up for it.

Run this file to try it on `mini`, or name the reward in a command:

    gears generate "a red circle moving right" --model mini --out run \
        --reward examples/own_reward.py:liveliness --reward mini:0
"""

from torch import Tensor

from gears_engine import Engine


def liveliness(video: Tensor, prompt: str, fps: float) -> Tensor:
    """How much the pixels change in a second. `video` is uint8 RGB, as [frames, height, width, 3].

    Flicker scores as well as motion does, so this reward is easy to fool.
    """
    pixels = video / 255
    return pixels.diff(dim=0).abs().mean() * fps


if __name__ == "__main__":
    rewards = [liveliness, ("mini", 0)]
    with Engine.from_pretrained("mini", steps=10, method="best-of-n", population=4, reward=rewards) as engine:
        result = engine.generate("a red circle moving right")
    for candidate in result.candidates:
        named = candidate.scores.named
        print(f"{candidate.id:4} liveliness {named['liveliness']:.3f}  mini {named['mini']:.3f}")
    print(f"{result.winner} won, by liveliness alone")

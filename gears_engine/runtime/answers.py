"""Asks a reward for its scores, checks them, and brings them to the host without waiting."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gears_engine.core.errors import InputError
from gears_engine.core.scoring import ROLES, Answer, Combined
from gears_engine.core.types import Reward
from gears_engine.runtime.failures import blaming
from gears_engine.weights.transfer import download

_ALLOWED = "one number, three (VQ, MQ and TA), or a mapping from names to numbers"


@dataclass(frozen=True)
class PendingAnswer:
    """Scores on their way to the host. They are valid once the device has done the work queued so far."""

    tensors: Any

    def read(self) -> Answer:
        return _each_tensor(Tensor.tolist, self.tensors)


def launch_reward(reward: Reward, video: Tensor, prompt: str, fps: float) -> PendingAnswer:
    """It holds no tensor on the device."""
    return PendingAnswer(_each_tensor(download, _ask(reward, video, prompt, fps)))


def answer_now(reward: Reward, video: Tensor, prompt: str, fps: float) -> Answer:
    """For a caller that can wait for the device."""
    return _each_tensor(Tensor.tolist, _ask(reward, video, prompt, fps))


def _ask(reward: Reward, video: Tensor, prompt: str, fps: float) -> Any:
    """The answer, with its numbers as fp64 tensors on the device where the reward left them."""
    name = getattr(reward, "__name__", type(reward).__name__)
    with blaming(f"the reward {name}"):
        answer = reward.score(video, prompt, fps)
    return _checked(answer, culprit="a reward")


def _checked(answer: Any, culprit: str) -> Any:
    if isinstance(answer, Combined):
        shares = [replace(share, answer=_checked(share.answer, f"the reward {share.label}")) for share in answer.shares]
        return Combined(tuple(shares))
    if isinstance(answer, Mapping):
        return _checked_names(answer, culprit)

    scores = _as_tensor(answer)
    if scores is None:
        raise InputError(f"{culprit} must return {_ALLOWED}, not {reprlib.repr(answer)}")
    if scores.numel() == 1:
        return scores.reshape(())  # A network's output often keeps its batch dimension.
    if scores.shape != (len(ROLES),):
        raise InputError(f"{culprit} must return {_ALLOWED}, not values of shape {list(scores.shape)}")
    return scores


def _checked_names(answer: Mapping[Any, Any], culprit: str) -> dict[str, Tensor]:
    if not answer:
        raise InputError(f"{culprit} must return {_ALLOWED}, not an empty mapping")
    scores = {}
    for name, value in answer.items():
        score = _as_tensor(value)
        has_name = isinstance(name, str) and name.strip()
        if not has_name or score is None or score.numel() != 1:
            entry = f"{reprlib.repr(name)}: {reprlib.repr(value)}"
            raise InputError(f"{culprit} must return one number for each name, not {entry}")
        scores[name] = score.reshape(())
    return scores


def _as_tensor(value: Any) -> Tensor | None:
    try:
        return torch.as_tensor(value, dtype=torch.float64).detach()
    except (TypeError, ValueError, OverflowError):
        return None


def _each_tensor(convert: Callable[[Tensor], Any], answer: Any) -> Any:
    """An answer of the same form, with each tensor converted."""
    if isinstance(answer, Combined):
        shares = [replace(share, answer=_each_tensor(convert, share.answer)) for share in answer.shares]
        return Combined(tuple(shares))
    if isinstance(answer, Mapping):
        return {name: convert(score) for name, score in answer.items()}
    return convert(answer)

"""A user's own reward: a function or an object, given as it is or named as `MODULE:NAME`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from gears_engine.core.errors import InputError
from gears_engine.core.plugins import label_of, load_plugin
from gears_engine.core.types import Reward
from gears_engine.rewards.choice import can_score
from gears_engine.rewards.ready_made import ReadyMade
from gears_engine.rewards.source import Identity, digest_of

if TYPE_CHECKING:
    import torch

_SCORE_ARGUMENTS = ("video", "prompt", "fps")


class FunctionReward:
    """A function as an object with a `score` method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = _name_of(function)  # Errors name the function, and not this class.

    def score(self, video: torch.Tensor, prompt: str, fps: float) -> Any:
        return self._function(video, prompt, fps)

    def describe(self, *_: Any) -> dict[str, Any]:
        return {"function": self.__name__}


@dataclass(frozen=True)
class ObjectSource(ReadyMade):
    reward: Any

    def __post_init__(self) -> None:
        if not can_score(self.reward):
            _require_score_arguments(self.reward, self.name)

    @property
    def name(self) -> str:
        return _name_of(self.reward)

    @property
    def label(self) -> str:
        return self.name

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        return _as_reward(self.reward)


@dataclass(frozen=True)
class PluginSource(ReadyMade):
    """NAME is a function, an object with a `score` method, or a class of such objects."""

    reference: str

    @property
    def name(self) -> str:
        return label_of(self.reference)

    @property
    def label(self) -> str:
        return self.reference.rpartition(":")[2]

    def known_identity(self) -> Identity:
        self._checked_value()
        code = load_plugin(self.reference, "reward").fingerprint
        # One file may hold several rewards, so its code alone does not tell them apart.
        return {"fingerprint": digest_of([self.label, code])}

    def fetch(self) -> Self:
        self._checked_value()
        return self

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        from gears_engine.runtime.failures import blaming

        value = self._checked_value()
        if not isinstance(value, type):
            return _as_reward(value)
        with blaming(f"making the reward {self.name}", InputError):
            return value(**_constructor_keywords(value, device))

    def _checked_value(self) -> Any:
        """Whatever is plainly wrong shows here, before any model loads."""
        value = load_plugin(self.reference, "reward").value
        if isinstance(value, type):
            _require_reward_class(value, self.name)
        elif can_score(value):
            _require_score_arguments(value.score, self.name)
        elif callable(value):
            _require_score_arguments(value, self.name)
        else:
            raise InputError(
                f"the reward {self.name} must be a function, or a class or an object with a score method, "
                f"not of type {type(value).__name__}"
            )
        return value


def _as_reward(value: Any) -> Reward:
    return value if can_score(value) else FunctionReward(value)


def _name_of(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _constructor_keywords(reward_class: type, device: torch.device | None) -> dict[str, Any]:
    with suppress(ValueError):  # Some classes that are written in C have no signature.
        if "device" in inspect.signature(reward_class).parameters:
            return {"device": device}
    return {}


def _require_reward_class(reward_class: Any, name: str) -> None:
    if not can_score(reward_class):
        raise InputError(f"the reward {name} is a class without a score method")
    keywords = _constructor_keywords(reward_class, device=None)
    fault = _fault_in_call(reward_class, **keywords)
    if fault:
        raise InputError(f"the reward {name} is made with no argument but `device`, and {fault}")
    is_plain_method = inspect.isfunction(inspect.getattr_static(reward_class, "score", None))
    _require_score_arguments(reward_class.score, name, takes_self=is_plain_method)


def _require_score_arguments(function: Callable[..., Any], name: str, takes_self: bool = False) -> None:
    if inspect.iscoroutinefunction(function):
        raise InputError(f"the reward {name} must be a plain function, not an async one")
    arguments = ("self", *_SCORE_ARGUMENTS) if takes_self else _SCORE_ARGUMENTS
    fault = _fault_in_call(function, *arguments)
    if fault:
        raise InputError(f"the reward {name} is called with (video, prompt, fps), and {fault}")


def _fault_in_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> str | None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        return f"that fails: {error}"
    except ValueError:  # It has no signature to check.
        pass
    return None

"""The part of diagnosis that is the same wherever the model runs: ask, check the reply, ask again."""

import asyncio
import base64
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from gears_engine.core.arguments import require
from gears_engine.core.errors import EndpointError, InputError
from gears_engine.core.pictures import Picture
from gears_engine.core.types import Case, Diagnoser, Diagnosis, Frames
from gears_engine.core.video import to_jpeg
from gears_engine.diagnosis.instructions import expansion_instruction, instruction
from gears_engine.diagnosis.replies import Reply, Unusable, read_prompt

logger = logging.getLogger(__name__)

TEMPERATURE = 0.7
_FAILURES_IN_A_ROW = 8
_CASES_BEFORE_WARNING = 8
_LONGEST_IMAGE_SIDE = 832


@dataclass(frozen=True)
class Question:
    text: str
    images: list[str]
    """JPEG data URLs."""
    seed: int
    max_tokens: int


class RequestFailed(Exception):
    """One question got no reply, although the model may answer others."""


def data_urls(frames: Frames) -> list[str]:
    return [_data_url(to_jpeg(frame)) for frame in frames]


def _data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def _images_of(case: Case) -> list[str]:
    """A given first frame comes first, and is no larger than the keyframes."""
    keyframes = data_urls(case.keyframes)
    if case.image is None:
        return keyframes
    _, height, width, _ = case.keyframes.shape
    return [_data_url(case.image.jpeg(longest_side=max(height, width))), *keyframes]


def probe() -> Question:
    """A cheap question with as many images as a real one. The answer is red."""
    frames = np.full((4, 64, 64, 3), (255, 0, 0), np.uint8)
    return Question("What colour are these images? Answer in one word.", data_urls(frames), seed=0, max_tokens=16)


def require_counts(**settings: int) -> None:
    for name, value in settings.items():
        require(f"the MLLM's {name}", value, Integral, "a whole number")
    require_positive(**settings)


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        require(f"the MLLM's {name}", value, Real, "a number")
        if not value > 0:
            raise InputError(f"the MLLM's {name} must be above 0, not {value}")


class Rewriter(Diagnoser):
    def __init__(self, attempts: int, max_tokens: int) -> None:
        require_counts(attempts=attempts, max_tokens=max_tokens)
        self._attempts = attempts
        self._max_tokens = max_tokens
        self._cases = 0
        self._fallbacks = 0
        self._failures_in_a_row = 0
        self._warned = False

    @abstractmethod
    async def _ask(self, question: Question) -> Reply:
        """Raise `RequestFailed` or `EndpointError` if there is no reply."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """What a run should record about this diagnoser. It holds no secrets."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()})"

    async def diagnose(self, case: Case) -> Diagnosis:
        images = await asyncio.to_thread(_images_of, case)
        question = Question(instruction(case), images, case.seed, self._max_tokens)
        return await self._rewrite(question, prompts=[case.original_prompt, case.prompt])

    async def expand(self, prompt: str, seed: int) -> Diagnosis:
        question = Question(expansion_instruction(prompt), images=[], seed=seed, max_tokens=self._max_tokens)
        return await self._rewrite(question, prompts=[prompt])

    async def expand_with_image(self, prompt: str, seed: int, image: Picture) -> Diagnosis:
        jpeg = await asyncio.to_thread(image.jpeg, _LONGEST_IMAGE_SIDE)
        text = expansion_instruction(prompt, has_image=True)
        question = Question(text, images=[_data_url(jpeg)], seed=seed, max_tokens=self._max_tokens)
        return await self._rewrite(question, prompts=[prompt])

    def _reveals_secret(self, text: str, prompts: Sequence[str]) -> bool:
        """Whether `text` must not be stored."""
        return False

    async def _rewrite(self, question: Question, prompts: Sequence[str]) -> Diagnosis:
        """`prompts` are those of which the reply must be a rewrite."""
        prompt = None
        reason = ""
        replies = []
        for _ in range(self._attempts):
            try:
                reply = await self._ask(question)
            except RequestFailed as error:
                reason = str(error)
                self._count_failure(reason)
                break
            self._failures_in_a_row = 0
            replies.append(reply)
            try:
                prompt = self._read(reply, prompts)
                reason = ""
            except Unusable as error:
                reason = str(error)
            if prompt or reply.end == "moderation":
                break
            question = _next_attempt(question, reply)

        diagnosis = Diagnosis(
            prompt,
            reason,
            input_tokens=sum(reply.input_tokens for reply in replies),
            output_tokens=sum(reply.output_tokens for reply in replies),
        )
        self._warn_if_most_fail(diagnosis)
        return diagnosis

    def _count_failure(self, reason: str) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            raise EndpointError(f"the MLLM failed {self._failures_in_a_row} times in a row: {reason}") from None

    def _read(self, reply: Reply, prompts: Sequence[str]) -> str:
        prompt = read_prompt(reply, prompts)
        if self._reveals_secret(prompt, prompts):
            raise Unusable("the reply repeated part of the API key or password")
        return prompt

    def _warn_if_most_fail(self, latest: Diagnosis) -> None:
        self._cases += 1
        if latest.prompt is not None:
            return
        self._fallbacks += 1
        most_have_failed = 2 * self._fallbacks > self._cases
        if most_have_failed and self._cases >= _CASES_BEFORE_WARNING and not self._warned:
            self._warned = True
            logger.warning(
                f"{self._fallbacks} of {self._cases} MLLM calls gave no prompt, so most prompts stay as they are. "
                f"The latest cause: {latest.reason}"
            )


def _next_attempt(question: Question, unusable: Reply) -> Question:
    """The same seed would give the same reply, and a model that insists on thinking needs more room."""
    seed = (question.seed + 1) % 2**31
    max_tokens = 2 * question.max_tokens if unusable.end == "length" else question.max_tokens
    return replace(question, seed=seed, max_tokens=max_tokens)

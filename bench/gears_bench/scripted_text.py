"""Stand-ins for the texts of a search: prompts, and an MLLM's replies. Imports no torch.

Fewer tokens make cross-attention cheaper, so these are as long as real ones.
"""

import asyncio
import string

from gears_engine.core.types import Case, Diagnoser, Diagnosis

WORDS = [first + second for first in string.ascii_lowercase for second in ["", *string.ascii_lowercase]]
"""Every word of one or two letters."""
NEGATIVE_PROMPT = " ".join(WORDS[:136])
"""Wan's negative prompt has 137 characters."""
_ADDED_WORDS = 60
"""How many a scripted diagnosis adds to its prompt."""


class ScriptedDiagnoser(Diagnoser):
    """Answers after `expected_seconds`, with a longer prompt that differs from candidate to candidate."""

    def __init__(self, expected_seconds: float = 0) -> None:
        self.expected_seconds = expected_seconds

    async def diagnose(self, case: Case) -> Diagnosis:
        await asyncio.sleep(self.expected_seconds)
        start = case.seed % (len(WORDS) - _ADDED_WORDS)
        added_words = WORDS[start : start + _ADDED_WORDS]
        return Diagnosis(" ".join([case.original_prompt, *added_words]))

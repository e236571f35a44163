"""Every call into a diagnoser, which may be a user's, and what a run records of any plug-in.

What a diagnoser raises is given its name, and what it returns is checked.
"""

import numbers
import reprlib
from typing import Any

from gears_engine.core.errors import EndpointError, GearsError, InputError
from gears_engine.core.pictures import Picture
from gears_engine.core.types import Case, Diagnoser, Diagnosis
from gears_engine.runtime.failures import blaming

NO_DIAGNOSER = "this engine has no diagnoser: open it with one, or pass diagnosis=False"


async def start(diagnoser: Diagnoser) -> None:
    with blaming(f"starting {_name('diagnoser', diagnoser)}", EndpointError):
        await diagnoser.start()


async def diagnose(diagnoser: Diagnoser | None, case: Case) -> Diagnosis:
    if diagnoser is None:  # A method can ask for a diagnosis that its plan did not show.
        raise InputError(NO_DIAGNOSER)
    with blaming(_name("diagnoser", diagnoser)):
        return _checked(await diagnoser.diagnose(case))


async def expand(diagnoser: Diagnoser, prompt: str, seed: int, image: Picture | None = None) -> Diagnosis:
    with blaming(_name("diagnoser", diagnoser)):
        if image is not None:
            return _checked(await diagnoser.expand_with_image(prompt, seed, image))
        return _checked(await diagnoser.expand(prompt, seed))


async def close(diagnoser: Diagnoser) -> None:
    with blaming(f"closing {_name('diagnoser', diagnoser)}", GearsError):
        await diagnoser.close()


def require_expansion(diagnoser: Diagnoser | None) -> None:
    """Refuse a diagnoser that cannot serve `expand_prompt`."""
    if diagnoser is None:
        raise InputError("expand_prompt needs a diagnoser, and this engine has none: open it with expand_prompt=True")
    inherits_expand = getattr(diagnoser.expand, "__func__", None) is Diagnoser.expand
    if inherits_expand:
        raise InputError(
            f"expand_prompt needs a diagnoser that can expand prompts, "
            f"and {type(diagnoser).__name__} cannot: "
            "give it a method `async def expand(self, prompt, seed)` that returns a Diagnosis"
        )


def described(role: str, plugin: Any, *arguments: Any) -> dict[str, Any]:
    """What a run records of a plug-in: its class, and what any `describe` method returns."""
    record = {"class": type(plugin).__name__}
    if hasattr(plugin, "describe"):
        with blaming(f"describing {_name(role, plugin)}", InputError):
            record.update(plugin.describe(*arguments))
    return record


def _checked(answer: object) -> Diagnosis:
    if not isinstance(answer, Diagnosis):
        raise InputError(f"a diagnoser must return a Diagnosis, not {reprlib.repr(answer)}")
    has_texts = isinstance(answer.prompt, str | None) and isinstance(answer.reason, str | None)
    counts = (answer.input_tokens, answer.output_tokens)
    has_counts = all(isinstance(count, numbers.Real) for count in counts)
    if not (has_texts and has_counts):
        expected = "a prompt or None, a reason and two token counts"
        raise InputError(f"a Diagnosis holds {expected}, not {answer!r:.200}")
    return answer


def _name(role: str, plugin: object) -> str:
    return f"the {role} {type(plugin).__name__}"

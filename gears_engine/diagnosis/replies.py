"""Finds the prompt in an MLLM's reply, or says why there is none."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from gears_engine.diagnosis.instructions import recites
from gears_engine.types import Case

_THOUGHT = r"(?:think|thinking|thought|reasoning)"
_THOUGHT_START = re.compile(rf"<{_THOUGHT}>|\[think\]|◁think▷", re.I)
_THOUGHT_END = re.compile(rf"</{_THOUGHT}>|\[/think\]|◁/think▷", re.I)
_BLOCK = re.compile(r"```(?:\w*\n)?(.*?)```|<(?:answer|prompt)>(.*?)</(?:answer|prompt)>", re.S)
_LABEL = re.compile(
    r"^[#* ]*(?:(?:(?:the )?(?:new|final|revised|rewritten|enhanced|improved|updated) )?prompt(?: is)?"
    r"|(?:(?:sure|certainly|okay|of course)\W+)?here(?:'s| is) [^:\n]*prompt[^:\n]*)[* ]*:\**",
    re.I | re.M,
)
_QUOTED = re.compile(r'"[^"]*"|“[^”]*”')
# A video prompt describes a scene. These phrases mark a model that talks about itself or its task instead.
_SIGNS = {
    "a refusal": re.compile(
        r"^(?:sorry|unfortunately|apologies)\b|\bas an ai\b|\bI apologi[sz]e\b|\bI (?:must|have to) (?:\w+ )?decline\b"
        r"|\bI(?:'m| am) (?:\w+ )?(?:sorry|afraid|unable|not able|not comfortable)\b"
        r"|\bI (?:can't|cannot|can not|won't|will not|don't|do not)\b"
        r"|\b(?:this|your|that) request\b|\b(?:content|safety|usage) (?:polic|guidelin)"
        r"|抱歉|对不起|我(?:无法|不能)",
        re.I,
    ),
    "reasoning": re.compile(
        r"^\W*(?:(?:thinking|thought) process|(?:thinking|reasoning|analysis|diagnosis)\**:|(?:okay|alright|hmm),)"
        r"|\bthe user (?:wants|asks|asked|is asking)\b|\blet me\b|\bI(?: need to| should| will|'ll)\b"
        r"|用户(?:想|要求|希望)",
        re.I,
    ),
    "a comment on the prompt": re.compile(r"\b(?:original|current|new) prompt\b"),
}


@dataclass(frozen=True)
class Reply:
    text: str
    end: Literal["stop", "length", "refusal", "moderation"] = "stop"
    input_tokens: int = 0
    output_tokens: int = 0


class Unusable(Exception):
    """Says why a reply holds no prompt. It never quotes the reply."""


def read_prompt(reply: Reply, case: Case) -> str:
    if reply.end == "moderation":
        raise Unusable("the server's moderation blocked the request")
    if reply.end != "stop":
        raise Unusable("the reply was cut off" if reply.end == "length" else "the reply was a refusal")
    # Some chat templates open the thought themselves, so a closing tag can come alone.
    text = _THOUGHT_END.split(reply.text)[-1]
    if _THOUGHT_START.search(text):
        raise Unusable("the reply was unfinished reasoning")
    text = " ".join(_unwrap(text).split())
    if not any(map(str.isalpha, text)):
        raise Unusable("the reply was empty")
    if recites(text):
        raise Unusable("the reply was a copy of the instruction")
    # Words on a sign or in a speech bubble, and the user's own wording, are part of the scene.
    own, unquoted = _plain(f"{case.original_prompt}\n{case.prompt}"), _plain(_QUOTED.sub("", text))
    for kind, sign in _SIGNS.items():
        if any(phrase not in own for phrase in sign.findall(unquoted)):
            raise Unusable(f"the reply was {kind}")
    return text


def _unwrap(text: str) -> str:
    """Take off the code fence, JSON, label and quotes that models put around an answer."""
    if blocks := _BLOCK.findall(text):
        text = "".join(blocks[-1])
    text = text.strip()
    if re.match(r'\{|\[\s*["{]', text):
        try:
            (text,) = (
                value.strip()
                for key, value in json.loads(text).items()
                if re.fullmatch(r"(?!original|current|negative).*prompt", key, re.I)
            )
        except (ValueError, AttributeError):
            raise Unusable("the reply was JSON without one clear prompt") from None
    *before, text = _LABEL.split(text)
    text = text.strip()
    if before:
        text = text.partition("\n\n")[0]  # What follows a labelled prompt is commentary.
    text = text.lstrip("> ").strip("* ")
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def _plain(text: str) -> str:
    return text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")

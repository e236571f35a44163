"""Turns the fields of a request into an item and its settings.

No field may lead to a file, an address or code. So an image is only ever bytes, a method is only
ever a registered name, and `set`, whose values a user's method may read in any way, is left out.
"""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gears_engine.core import parsers
from gears_engine.core.declarations import Option, unknown_name
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import all_options
from gears_engine.models.spec import ModelSpec
from gears_engine.search import METHODS
from gears_engine.server.bodies import Fields
from gears_engine.server.refusals import Refusal, invalid

IMAGE = "input_reference"
OWN_FIELDS = {
    "prompt": "what the video should show",
    "model": "the server's model, as /v1/models names it",
    "seconds": "the video's length, which is rounded to frames that the model can make",
    IMAGE: "the first frame: an uploaded file, or a data: URL",
    "seed": "a whole number; without it, one follows from the prompt",
    "negative_prompt": "what to steer away from",
    "width": "with height, in place of size",
    "height": "with width, in place of size",
    "fps": "the model's own frame rate",
    "n": "1, since a job makes one video",
}
SYNONYMS = {
    "num_frames": "frames",
    "num_inference_steps": "steps",
    "guidance_scale": "guidance",
    "guidance_scale_2": "guidance_2",
    "flow_shift": "shift",
    "num_outputs_per_prompt": "n",
    f"{IMAGE}[image_url]": IMAGE,
}
"""The names that SGLang, vLLM-Omni and OpenAI's client have for our fields."""

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MOST_LIST_ENTRIES = 1000
_LONGEST_SETTING = 20_000
_LONGEST_SECONDS = 1000


def setting_options() -> dict[str, Option]:
    """The search settings that a request may choose."""
    left_out = {"set", *OWN_FIELDS}
    return {option.name: option for option in all_options() if option.name not in left_out}


def read_fields(fields: Fields, spec: ModelSpec, max_pixels: int) -> tuple[Item, dict[str, Any]]:
    """The item, which has its seed, and the settings that it changes, as JSON values."""
    options = setting_options()
    given = _by_our_names(fields, known=[*OWN_FIELDS, *options])
    _require_our_kind_of_video(given, spec)
    _add_size_and_frames(given, spec)
    settings = {name: _setting(options[name], value) for name, value in given.items() if name in options}
    return _item(given, spec, max_pixels), settings


def _by_our_names(fields: Fields, known: list[str]) -> Fields:
    given: Fields = {}
    for sent_name, value in fields.items():
        name = SYNONYMS.get(sent_name, sent_name)
        if name not in known:
            message = str(unknown_name("there is no field", sent_name[:100], [*known, *SYNONYMS]))
            raise Refusal(400, "unknown_parameter", message, param=sent_name)
        if isinstance(value, bytes) and name != IMAGE:
            raise invalid(f"{sent_name} must be a value, not a file", param=sent_name)
        if value is not None:
            _put(given, name, value, sent_name)
    return given


def _put(given: Fields, name: str, value: Any, sent_name: str) -> None:
    if name in given:
        raise invalid(f"{sent_name} sets {name}, which another field has set already", param=sent_name)
    given[name] = value


def _require_our_kind_of_video(given: Fields, spec: ModelSpec) -> None:
    if not spec.answers_to(given.get("model", spec.name)):
        message = f"this server has only the model {spec.name!r}, not {given['model']!r}"
        raise Refusal(404, "model_not_found", message, param="model")
    for name, only_value in {"fps": spec.fps, "n": 1}.items():
        try:
            parsers.number(only_value, only_value)(given.get(name, only_value))
        except ValueError:
            raise invalid(f"{name} must be {only_value:g} on this server, not {given[name]!r}", param=name) from None


def _add_size_and_frames(given: Fields, spec: ModelSpec) -> None:
    if ("width" in given) != ("height" in given):
        raise invalid("width and height must be given together", param="width")
    if "width" in given:
        _put(given, "size", [given["width"], given["height"]], sent_name="width")
    # Clients of other servers send both, and there the frames count.
    if "seconds" in given:
        option = Option("seconds", None, parsers.number(0.01, _LONGEST_SECONDS), summary="")
        strides = round(_setting(option, given["seconds"]) * spec.fps / spec.frame_stride)
        given.setdefault("frames", max(strides, 1) * spec.frame_stride + 1)


def _setting(option: Option, value: Any) -> Any:
    name = option.name
    is_switch = isinstance(option.default, bool)
    if is_switch and isinstance(value, str):
        value = _BOOLEANS.get(value.lower(), value)
    if isinstance(value, Mapping) or (isinstance(value, bool) and not is_switch):
        raise invalid(f"{name} cannot be {json.dumps(value)}", param=name)
    if _is_too_long(value):
        raise invalid(f"{name} is too long", param=name)
    try:
        checked = option.checked(value)
    except InputError as error:
        raise invalid(str(error), param=name) from None
    if name == "method" and checked not in METHODS:
        raise invalid(f"method must be one of {', '.join(METHODS)}, not {checked!r}", param=name)
    return list(checked) if isinstance(checked, tuple) else checked


def _is_too_long(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > _LONGEST_SETTING
    return isinstance(value, list) and len(value) > _MOST_LIST_ENTRIES


def _item(given: Fields, spec: ModelSpec, max_pixels: int) -> Item:
    if "prompt" not in given:
        raise Refusal(400, "missing_required_parameter", "a request needs a prompt", param="prompt")
    seed: Any = given.get("seed")
    if isinstance(seed, str):
        with suppress(ValueError):  # The item then says what a seed must be.
            seed = int(seed)
    image = _picture(given.get(IMAGE), spec, max_pixels)
    return Item(given["prompt"], seed, negative_prompt=given.get("negative_prompt"), image=image).seeded()


def _picture(value: Any, spec: ModelSpec, max_pixels: int) -> Picture | None:
    if value is None and spec.takes_image == "required":
        raise invalid(f"{spec.name} starts from an image, so it needs {IMAGE}", param=IMAGE)
    if value is None:
        return None
    try:
        spec.require_image_fits(has_image=True)
        return Picture.of(_image_bytes(value), max_pixels=max_pixels)
    except InputError as error:
        raise invalid(str(error), param=IMAGE) from None


def _image_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict) and value.keys() == {"image_url"}:
        value = value["image_url"]
    header, _, encoded = value.partition(",") if isinstance(value, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError(f"{IMAGE} must be an uploaded file or a base64 data: URL; the server opens no path or address")
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise InputError(f"{IMAGE} is not valid base64: {error}") from None

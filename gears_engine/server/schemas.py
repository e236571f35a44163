"""The shapes of requests and replies, for the OpenAPI description."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from gears_engine.core.declarations import Option
from gears_engine.server.fields import IMAGE, OWN_FIELDS, SYNONYMS, setting_options

_EXAMPLES: dict[str, list[Any]] = {"number": [1], "array": [[1, 1], [1, 1, 1], [1000]]}
"""A setting declares only its parser, so its JSON types are found by trying these."""
_TEXT_FIELDS = ("prompt", "model", "negative_prompt")


class Scores(BaseModel):
    vq: float = Field(description="visual quality")
    mq: float = Field(description="motion quality")
    ta: float = Field(description="text alignment")
    total: float
    named: dict[str, float | None] = Field({}, description="the scores that the reward named itself")


class Candidate(BaseModel):
    id: str
    parent: str | None = Field(description="the candidate that it was made from")
    round: int
    prompt: str
    scores: Scores | None
    route: str | None = Field(description="what the search did with it, once the job is completed")
    level: float | None = Field(description="the noise level at which its repair started")
    has_video: bool = Field(description="whether its video can be downloaded")
    is_preview: bool = Field(False, description="whether its scores are from the tiny decoder")
    preview_scores: Scores | None = None


class JobError(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    id: str
    object: Literal["video"]
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = Field(description="the percentage of the planned passes that are done")
    created_at: int = Field(description="in Unix seconds")
    completed_at: int | None
    expires_at: int | None
    prompt: str
    seconds: str = Field(description="the video's length")
    size: str = Field(description="WIDTHxHEIGHT")
    remixed_from_video_id: None
    error: JobError | None
    seed: int
    negative_prompt: str | None
    method: str
    frames: int
    fps: float
    settings: dict[str, Any] = Field(description="the search settings that the request gave")
    winner: str | None = Field(description="the id of the candidate that is the video")
    scores: Scores | None = Field(description="the winner's")
    expanded_prompt: str | None
    cut_short: bool | None = Field(description="whether time_limit ended the search")
    fallbacks: list[dict[str, Any]] | None = Field(description="whatever did not go as configured")
    nfe: int | None = Field(description="transformer passes")
    device_seconds: float | None
    candidates: list[Candidate] = Field(description="every video that has been scored so far")


class VideoList(BaseModel):
    object: Literal["list"]
    data: list[Video]
    first_id: str | None
    last_id: str | None = Field(description="give it as after for the next page")
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: Literal["video.deleted"]
    deleted: bool


class Error(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="the field at fault")
    code: str


class ErrorReply(BaseModel):
    error: Error


def request_body() -> dict[str, Any]:
    """It follows from the same tables that `read_fields` reads by."""
    fields = {name: {"description": summary, "type": ["number", "string"]} for name, summary in OWN_FIELDS.items()}
    for name in _TEXT_FIELDS:
        fields[name]["type"] = "string"
    fields[IMAGE]["type"] = ["string", "object"]
    for name, option in setting_options().items():
        fields[name] = {"description": option.summary, "type": _types_of(option)}
    for synonym, name in SYNONYMS.items():
        fields[synonym] = {**fields[name], "description": f"the same as {name}"}

    as_json = {"type": "object", "properties": fields, "required": ["prompt"], "additionalProperties": False}
    upload = {"description": OWN_FIELDS[IMAGE], "type": "string", "format": "binary"}
    as_form = {**as_json, "properties": {**fields, IMAGE: upload}}
    content = {"application/json": {"schema": as_json}, "multipart/form-data": {"schema": as_form}}
    return {"required": True, "content": content}


def _types_of(option: Option) -> str | list[str]:
    """A setting is given as its flag would be, or as the JSON value that this means."""
    if isinstance(option.default, bool):
        return "boolean"
    taken = [kind for kind, values in _EXAMPLES.items() if any(_takes(option, value) for value in values)]
    return [*taken, "string"]


def _takes(option: Option, value: Any) -> bool:
    try:
        option.parse(value)
    except ValueError:
        return False
    return True

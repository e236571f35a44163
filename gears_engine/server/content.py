"""The files of a job: its video, its candidates' videos, and pictures of them. All of it waits for the disk."""

from pathlib import Path
from typing import Literal

import numpy as np
from starlette.responses import FileResponse, Response

from gears_engine.core.video import keyframes, read_video, to_jpeg
from gears_engine.runs.kept import DamagedFileError, intact_content
from gears_engine.runs.layout import Record
from gears_engine.server.job import Search
from gears_engine.server.refusals import Refusal, damaged_file, invalid

Variant = Literal["video", "thumbnail", "spritesheet", "input_reference"]

_FRAMES_IN_A_SPRITESHEET = 8


def content_of(
    folder: Path, record: Record, search: Search | None, *, variant: Variant, candidate: str | None, wants_a_range: bool
) -> Response:
    if candidate is not None and variant != "video":
        raise invalid("a candidate has only the variant video", param="variant")
    if variant == "input_reference":
        return _first_frame(folder, record)
    if search and candidate in search.videos:
        return Response(search.videos[candidate], media_type="video/mp4")

    path = _video_path(record, candidate)
    content = _intact(folder, record["result"], path)
    if variant == "video":
        # The name holds nothing that a client wrote.
        name = {"Content-Disposition": f'attachment; filename="{record["id"]}.mp4"'}
        if wants_a_range:
            return FileResponse(folder / path, media_type="video/mp4", headers=name)
        # Read at once, it cannot be cut off by a deletion.
        return Response(content, media_type="video/mp4", headers={**name, "Accept-Ranges": "bytes"})
    frames, _ = read_video(folder / path)
    if variant == "thumbnail":
        picture = frames[len(frames) // 2]
    else:
        picture = np.concatenate(keyframes(frames, _FRAMES_IN_A_SPRITESHEET), axis=1)
    return Response(to_jpeg(picture), media_type="image/jpeg")


def _first_frame(folder: Path, record: Record) -> Response:
    """The folder's small copy, which has none of the upload's metadata."""
    image = record["item"].get("image")
    if image is None:
        raise Refusal(404, "no_such_content", "this job has no input_reference", param="variant")
    return Response(_intact(folder, record, image["preview"]), media_type="image/jpeg")


def _video_path(record: Record, candidate: str | None) -> str:
    result = record["result"]
    if record["error"]:
        raise Refusal(404, "video_failed", f"this job failed: {record['error']['message']}")
    if result is None:
        raise Refusal(404, "video_not_ready", "this video is not ready yet")
    if candidate is None:
        return result["video"]

    paths = {each["id"]: each["video"] for each in result["candidates"]}
    path = paths.get(candidate)
    if path is None:
        message = f"this job has no video of a candidate {candidate!r}; keep_candidates keeps them"
        raise Refusal(404, "no_such_content", message, param="candidate")
    return path


def _intact(folder: Path, record: Record, path: str) -> bytes:
    try:
        return intact_content(folder, record, path)
    except DamagedFileError:
        raise damaged_file() from None

"""The page at `/` and the one at `/docs`, with the routes that only they use."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from urllib.parse import urlencode

from fastapi import APIRouter, Response

from gears_engine.core.plugins import label_of
from gears_engine.core.settings import Settings
from gears_engine.runs.layout import Record
from gears_engine.runs.report.pages import ITEM_SCRIPTS, STYLE, joined_assets
from gears_engine.runs.report.views import item_view
from gears_engine.search import METHODS
from gears_engine.server.api import Api
from gears_engine.server.refusals import json_response

_FILES = {
    "/": ("text/html", (), ["studio.html"]),
    "/studio.js": ("text/javascript", ITEM_SCRIPTS, ["client.js", "watching.js", "studio.js"]),
    "/docs": ("text/html", (), ["docs.html"]),
    "/docs.js": ("text/javascript", ["elements.js"], ["docs.js"]),
    "/page.css": ("text/css", [STYLE], ["server.css"]),
}
"""For each path: its type, the report's assets that it starts with, and its own."""

STATIC_PATHS = frozenset(_FILES)


def page_router(api: Api, settings: Settings) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    own_assets = files(__package__) / "assets"
    for path, (media_type, shared, own) in _FILES.items():
        parts = [joined_assets(shared), *[(own_assets / name).read_text(encoding="utf-8") for name in own]]
        router.get(path)(_answering_with("\n".join(parts).lstrip(), media_type))

    @router.get("/page/setup")
    async def setup() -> Response:
        width, height = settings.size
        return json_response(
            {
                "model": api.spec.name,
                "size": f"{width}x{height}",
                "seconds": (settings.frames - 1) / api.spec.fps,
                "method": label_of(settings.method),
                "methods": list(METHODS),
                "takes_image": api.spec.takes_image,
                "examples": api.spec.sample_prompts()[:1],
            }
        )

    @router.get("/page/jobs/{video_id}")
    async def job(video_id: str) -> Response:
        record, search = await api.state_of(api.job(video_id))
        video = api.shown(record, search)
        shown = {name: video[name] for name in ("id", "status", "progress", "error")}
        return json_response({**shown, "view": _view(record, video)})

    return router


def _answering_with(content: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def answer() -> Response:
        return Response(content, media_type=media_type)

    return answer


def _view(record: Record, video: Record) -> Record:
    """As the report would show the job, with routes in place of the folder's paths."""

    def route(**query: str) -> str:
        return f"v1/videos/{record['id']}/content?{urlencode(query)}"

    def with_route(candidate: Record) -> Record:
        # The page fetches each route once, and a finalist's rough video is followed by a full one.
        rough = {"rough": "1"} if candidate.get("is_preview") else {}
        return {**candidate, "video": route(candidate=candidate["id"], **rough) if candidate["has_video"] else None}

    candidates = [with_route(each) for each in video["candidates"]]
    shown = {**record["item"], **(record["result"] or {}), "method": video["method"], "candidates": candidates}
    shown["id"] = None
    shown["video"] = route(variant="video") if record["result"] else None
    if shown.get("image"):
        shown["image"] = {"preview": route(variant="input_reference"), "name": None}
    return item_view(shown)

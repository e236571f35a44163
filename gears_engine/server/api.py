"""The routes under `/v1`. The OpenAPI description shows their docstrings."""

import asyncio
import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from gears_engine.models.spec import ModelSpec
from gears_engine.runs.layout import Record
from gears_engine.server import schemas
from gears_engine.server.bodies import Bodies, Fields
from gears_engine.server.content import Variant, content_of
from gears_engine.server.job import Job, Search
from gears_engine.server.job_files import is_job_id
from gears_engine.server.jobs import Jobs, no_such_job
from gears_engine.server.orders import Orders
from gears_engine.server.refusals import Refusal, invalid, json_response
from gears_engine.server.replies import video_object
from gears_engine.server.supervisor import Supervisor

_LONGEST_WAIT_SECONDS = 300
_HELD_POLL_SECONDS = 20
_POLL_AGAIN_SOON = {"openai-poll-after-ms": "100"}
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "a request with the key of an earlier one gets that one's job, and starts no other",
    "schema": {"type": "string"},
}


@dataclass(frozen=True, kw_only=True)
class Api:
    spec: ModelSpec
    jobs: Jobs
    orders: Orders
    bodies: Bodies
    supervisor: Supervisor
    intake: Executor
    """Its few threads check requests, which bounds the memory that decoding their images takes."""
    started_at: int

    def router(self) -> APIRouter:
        errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": schemas.ErrorReply}}
        router = APIRouter(prefix="/v1", responses=errors)
        creation = {"requestBody": schemas.request_body(), "parameters": [_KEY_HEADER]}
        files: dict[int | str, dict[str, Any]] = {200: {"content": {"video/mp4": {}, "image/jpeg": {}}}}
        router.post("/videos", response_model=schemas.Video, openapi_extra=creation)(self.create_video)
        router.get("/videos/{video_id}", response_model=schemas.Video)(self.retrieve_video)
        router.get("/videos/{video_id}/content", response_class=Response, responses=files)(self.download_content)
        router.get("/videos", response_model=schemas.VideoList)(self.list_videos)
        router.delete("/videos/{video_id}", response_model=schemas.Deleted)(self.delete_video)
        router.get("/models")(self.list_models)
        router.get("/models/{model:path}")(self.retrieve_model)
        return router

    async def create_video(self, request: Request) -> Response:
        """Queue a search. The job is on the disk before this answers."""
        key = _digest(request.headers.get("idempotency-key"))
        if not self.jobs.table.with_key(key):
            self.supervisor.require_engine()
        self.jobs.require_room(key)
        async with self.bodies.fields_of(request) as fields:
            return await asyncio.get_running_loop().run_in_executor(self.intake, self._accept, fields, key)

    async def retrieve_video(
        self,
        request: Request,
        video_id: str,
        wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT_SECONDS, description="seconds to wait for its end")] = 0,
    ) -> Response:
        """A job's status and progress, and the candidates that have been scored so far."""
        is_only_waiting = "x-stainless-poll-helper" in request.headers
        if is_only_waiting:
            wait = _seconds_to_hold(request)
        ending = await self._ending_within(wait, self.job(video_id)) if wait else None
        job = self.job(video_id)  # It may have been deleted meanwhile.
        record, search = (ending, None) if ending else await self.state_of(job)
        return json_response(self.shown(record, search), headers=_POLL_AGAIN_SOON if is_only_waiting else None)

    async def download_content(
        self,
        request: Request,
        video_id: str,
        variant: Annotated[Variant, Query(description="an MP4 for video, and otherwise a JPEG")] = "video",
        candidate: Annotated[str | None, Query(description="a candidate's id, with keep_candidates")] = None,
    ) -> Response:
        """The winning video, a picture of it, or a candidate's video."""
        job = self.job(video_id)

        def read() -> Response:
            search = job.search
            record = search.record if search else self.jobs.record_of(job)
            return content_of(
                self.jobs.folder,
                record,
                search,
                variant=variant,
                candidate=candidate,
                wants_a_range="range" in request.headers,
            )

        return await self._unless_deleted(video_id, read)

    async def list_videos(
        self,
        after: Annotated[str | None, Query(description="the last_id of the page before")] = None,
        limit: Annotated[int, Query(ge=1, le=100, description="jobs on a page")] = 20,
        order: Annotated[Literal["asc", "desc"], Query(description="desc is the newest first")] = "desc",
    ) -> Response:
        """A page of jobs."""
        if after is not None and not is_job_id(after):
            raise invalid(f"after must be the id of a video, not {after!r}", param="after")
        return json_response(await asyncio.to_thread(self._page, after, limit, newest_first=order == "desc"))

    async def delete_video(self, video_id: str) -> Response:
        """Cancel a job if it has not ended, and remove its files."""
        await asyncio.to_thread(self.jobs.delete, video_id)
        return json_response({"id": video_id, "object": "video.deleted", "deleted": True})

    async def list_models(self) -> Response:
        """The one model that this server has."""
        return json_response({"object": "list", "data": [self._model()]})

    async def retrieve_model(self, model: str) -> Response:
        """The same, by its name."""
        if not self.spec.answers_to(model):
            raise Refusal(404, "model_not_found", f"this server has only the model {self.spec.name!r}")
        return json_response(self._model())

    def job(self, video_id: str) -> Job:
        job = self.jobs.table.get(video_id)
        if job is None:
            raise no_such_job(video_id)
        return job

    async def state_of(self, job: Job) -> tuple[Record, Search | None]:
        search = job.search
        if search:
            return search.record, search
        return await asyncio.to_thread(self.jobs.record_of, job), None

    def shown(self, record: Record, search: Search | None) -> Record:
        return video_object(record, search, self.spec, self.jobs.expire_after)

    def _accept(self, fields: Fields, key: str | None) -> Response:
        record = self.jobs.accept(self.orders.read(fields), key)
        job = self.jobs.table.get(record["id"])
        return json_response(self.shown(record, job.search if job else None))

    async def _ending_within(self, seconds: float, job: Job) -> Record | None:
        """The job's last record, if it ends during this wait."""
        search = job.search
        if search is None:
            return None
        ended = asyncio.Event()
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, ended.set)
        search.waiters.add(wake)
        try:
            is_still_searching = job.search is not None and self.jobs.table.get(job.id) is job
            if is_still_searching:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await ended.wait()
        finally:
            search.waiters.discard(wake)
        return None if job.search else search.ending

    async def _unless_deleted(self, video_id: str, read: Callable[[], Response]) -> Response:
        try:
            return await asyncio.to_thread(read)
        except Exception:
            self.job(video_id)  # If it has just been deleted, that is why its file could not be read.
            raise

    def _page(self, after: str | None, limit: int, *, newest_first: bool) -> Record:
        shown: list[Record] = []
        has_more = True
        # OpenAI's client stops at an empty page, and all of a page's jobs may be deleted while it is read.
        while has_more and not shown:
            jobs, has_more = self.jobs.table.page(after=after, limit=limit, newest_first=newest_first)
            for job in jobs:
                after = job.id
                with suppress(Refusal):
                    shown.append(self.shown(self.jobs.record_of(job), job.search))
        return {
            "object": "list",
            "data": shown,
            "first_id": shown[0]["id"] if shown else None,
            "last_id": shown[-1]["id"] if shown else None,
            "has_more": has_more,
        }

    def _model(self) -> Record:
        return {"id": self.spec.name, "object": "model", "created": self.started_at, "owned_by": "gears-engine"}


def _seconds_to_hold(request: Request) -> float:
    """OpenAI's `poll` shows its caller nothing but the end, so it can be answered just then, well within its timeout.

    That is sooner than its own polling would be, and spares the device's thread a request every second.
    """
    try:
        timeout = float(request.headers.get("x-stainless-read-timeout", "inf"))
    except ValueError:
        return 0
    return min(_HELD_POLL_SECONDS, timeout / 4) if timeout > 0 else 0


def _digest(key: str | None) -> str | None:
    return hashlib.sha256(key.encode()).hexdigest() if key else None

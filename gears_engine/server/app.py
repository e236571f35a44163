"""Puts the routes together, behind the guard, with one form for every error."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from gears_engine.core.settings import Settings
from gears_engine.server.access import Guard
from gears_engine.server.api import Api
from gears_engine.server.pages import STATIC_PATHS, page_router
from gears_engine.server.refusals import Refusal, invalid, json_response

_OPEN_PATHS = STATIC_PATHS | {"/health", "/metrics", "/openapi.json"}


def make_app(api: Api, settings: Settings, key: str | None) -> ASGIApp:
    # FastAPI's own pages of docs load their scripts from other sites.
    app = FastAPI(title="gears serve", version="1", docs_url=None, redoc_url=None)
    app.include_router(api.router())
    app.include_router(page_router(api, settings))
    metrics = api.jobs.metrics
    metrics.healthy.set_function(lambda: api.supervisor.trouble() is None)

    @app.get("/health")
    async def health() -> Response:
        """200 while jobs are being finished, and otherwise 503."""
        trouble = api.supervisor.trouble()
        return trouble.response() if trouble else json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Counts of jobs, their times and the process's memory, in Prometheus's format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        metrics.refused.labels(refusal.code).inc()
        return refusal.response()

    for kind in (Refusal, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    if key is not None:
        _describe_the_key(app.openapi())
    return Guard(app, key, _OPEN_PATHS)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = str(first["loc"][-1])
        return invalid(f"{name}: {first['msg']}", param=name)
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"http_{error.status_code}", error.detail, headers=error.headers)
    return Refusal(500, "internal_error", "the server met an error; its log has the details")


def _describe_the_key(description: dict[str, Any]) -> None:
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        if path not in _OPEN_PATHS:
            for operation in operations.values():
                operation["security"] = [{"key": []}]

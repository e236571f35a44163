"""A running server: the threads that answer requests and do chores, around the jobs."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import uvicorn

from gears_engine.engine import Engine
from gears_engine.runs.folder import RunFolder
from gears_engine.server.address import url_of
from gears_engine.server.api import Api
from gears_engine.server.app import make_app
from gears_engine.server.bodies import Bodies
from gears_engine.server.jobs import Jobs
from gears_engine.server.limits import Limits
from gears_engine.server.orders import Orders
from gears_engine.server.supervisor import Supervisor

_INTAKE_THREADS = 3
_BACKLOG = 2048
_FAREWELL_SECONDS = 2
"""How long requests that are under way may go on once the server stops."""
_KEEP_ALIVE_SECONDS = 65
"""Longer than clients keep an idle connection, so that none posts on one just as it is closed."""


@dataclass(frozen=True)
class Service:
    url: str
    jobs: Jobs
    supervisor: Supervisor


@contextmanager
def serving(
    engine: Engine,
    folder: RunFolder,
    bound: socket.socket,
    *,
    key: str | None = None,
    limits: Limits | None = None,
    expire_after: float | None = None,
) -> Iterator[Service]:
    """Answer requests on `bound`. Jobs are searched while some thread is in `service.supervisor.work()`."""
    limits = limits or Limits()
    jobs = Jobs(engine, folder, max_queue=limits.queue, expire_after=expire_after)
    supervisor = Supervisor(jobs, device_fault=lambda: engine.fault)

    with ExitStack() as resources:
        api = Api(
            spec=engine.spec,
            jobs=jobs,
            orders=Orders(engine, limits),
            bodies=Bodies(limits),
            supervisor=supervisor,
            intake=resources.enter_context(ThreadPoolExecutor(_INTAKE_THREADS, "gears-intake")),
            started_at=int(time.time()),
        )
        config = uvicorn.Config(
            make_app(api, engine.settings, key),
            http="h11",  # With httptools, which uvicorn prefers if it is installed, headers may be of any size.
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
        )
        http = uvicorn.Server(config)
        service = Service(url_of(bound), jobs, supervisor)
        bound.listen(_BACKLOG)
        threads = [
            threading.Thread(target=http.run, args=([bound],), name="gears-http", daemon=True),
            threading.Thread(target=supervisor.do_chores, name="gears-chores", daemon=True),
        ]
        for thread in threads:
            thread.start()
            resources.callback(thread.join)
        try:
            yield service
        finally:
            http.should_exit = True
            supervisor.stop()
            for search in jobs.table.searches():
                search.wake_waiters()

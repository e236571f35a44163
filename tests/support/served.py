"""A real server on a free port of this machine, around a small `mini` whose searches can be held up or broken."""

import asyncio
import io
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from PIL import Image

from gears_bench.serving.client import Client
from gears_engine import EndpointError, Engine
from gears_engine.mini import MiniDiagnoser
from gears_engine.runs.folder import RunFolder
from gears_engine.server.address import bound_socket
from gears_engine.server.service import serving
from gears_engine.startup.background import in_background

PROMPT = "a red circle moving right"
SMALL = {"steps": 4, "frames": 5, "size": "32x32", "population": 2}
WAIT = 60


class Gate(MiniDiagnoser):
    """A search with "held" in its prompt stops at its diagnosis until `release`, and one with "broken" fails there."""

    def __init__(self):
        self._released = threading.Event()
        self.waiting = 0
        self.is_down = False

    def release(self):
        self._released.set()

    def reset(self):
        self._released.clear()
        self.is_down = False

    async def diagnose(self, case):
        if self.is_down:
            raise EndpointError("the MLLM server at http://inside.invalid does not answer")
        if "broken" in case.original_prompt:
            raise RuntimeError(f"cannot mend {case.original_prompt}")
        self.waiting += 1
        try:
            while "held" in case.original_prompt and not self._released.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        finally:
            self.waiting -= 1
        return await super().diagnose(case)


def small_engine(**options):
    return Engine.from_pretrained("mini", device="cpu", **{**SMALL, **options})


class Served(Client):
    def __init__(self, service, key):
        super().__init__(service.url, key)
        self.service = service
        self.folder = service.jobs.folder

    def start(self, prompt=PROMPT, **fields):
        return self.create({"prompt": prompt, **fields}).json()["id"]

    def make(self, prompt=PROMPT, **fields):
        return self.wait(self.start(prompt, **fields))

    def get(self, path, headers=None):
        return self.send("GET", path, headers=headers)

    def job(self, job_id):
        return self.get(f"/v1/videos/{job_id}").checked().json()


@contextmanager
def served(engine, out, port=0, **options):
    with ExitStack() as resources:
        folder = resources.enter_context(RunFolder(out))
        bound = resources.enter_context(bound_socket("127.0.0.1", port, has_key=False))
        service = resources.enter_context(serving(engine, folder, bound, **options))
        working = in_background(service.supervisor.work, "runner")
        resources.callback(working.result, WAIT)
        resources.callback(service.supervisor.stop)
        yield resources.enter_context(closing(Served(service, options.get("key"))))


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def png(colour=(200, 30, 30), size=(48, 32)):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[8:24, 8:24] = colour
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def job_files(folder):
    """All that a folder has of any job."""
    paths = [path.relative_to(folder) for path in folder.glob("*/**/*") if path.is_file()]
    of_the_run = (".locks", ".state")
    return sorted(path.as_posix() for path in paths if path.parts[0] not in of_the_run)

"""A real `gears serve` that can be killed and started again, and clients that outlast that."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPException
from pathlib import Path

import psutil

from gears_bench.serving.client import Client, Fields, Reply
from gears_engine.core.errors import GearsError
from gears_engine.server.address import KEY_VARIABLE

_LINES_KEPT = 20
_RETRY_SECONDS = 0.05


class ServerProcess:
    def __init__(self, out: Path, flags: list[str]) -> None:
        self._command = [sys.executable, "-m", "gears_engine", "serve", f"--out={out}", "--port=0", *flags]
        self._process: subprocess.Popen[str] | None = None
        self._url: str | None = None
        self._is_closed = False
        self._changed = threading.Condition()
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self.endings: list[str] = []
        """A job's id for each time that any of the processes said that it had ended."""

    def start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        self._process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, env=environment)
        lines = self._lines(self._process)
        for line in lines:
            announced = re.fullmatch(r"Serving .* at (http://\S+)", line)
            if announced:
                threading.Thread(target=deque, args=(lines, 0), daemon=True).start()  # It reads on, keeping nothing.
                self._move_to(announced[1])
                return
        raise self._death()

    def kill(self) -> None:
        self._move_to(None)
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self._is_closed = True
        self.kill()

    def require_alive(self) -> None:
        if self._process and self._process.poll() is not None:
            raise self._death()

    def resident_bytes(self) -> int:
        assert self._process
        return psutil.Process(self._process.pid).memory_info().rss

    def url(self) -> str:
        """It waits while the server is down."""
        with self._changed:
            self._changed.wait_for(lambda: self._url or self._is_closed)
            if self._url is None:
                raise GearsError("the server has been stopped")
            return self._url

    def send(self, method: str, path: str, fields: Fields | None = None, headers: Fields | None = None) -> Reply:
        """Send a request again and again, until a server answers it."""
        while True:
            try:
                with closing(Client(self.url())) as client:
                    return client.send(method, path, fields, headers)
            except (OSError, HTTPException):
                time.sleep(_RETRY_SECONDS)

    def _move_to(self, url: str | None) -> None:
        with self._changed:
            self._url = url
            self._changed.notify_all()

    def _lines(self, process: "subprocess.Popen[str]") -> Iterator[str]:
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                self._last_lines.append(line)
                self.endings += re.findall(r"^(video_\w+) (?:is completed|failed)", line)
                yield line.strip()

    def _death(self) -> GearsError:
        return GearsError(f"gears serve ended by itself:\n{''.join(self._last_lines)}")

"""Runs `gears` in processes of its own. They are forked from one that has done the slow imports."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import zlib
from pathlib import Path

from gears_engine.cli import main
from gears_engine.runs import journal
from gears_engine.runs.results import read_results
from gears_engine.runs.status import Outcome
from gears_engine.runs.videos import Videos

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["gears_engine.engine", "av", "openai", "pytest", "tests.support.wan"])

SMALL = ["--size=32x32", "--frames=5", "--steps=12", "--population=3", "--keep=2", "--negative-prompt=dull"]


def tiny_flags(checkpoint):
    return [f"--model={checkpoint}", "--reward=mini", "--device=cpu", *SMALL]


def rewrite(request):
    """A `ChatServer` script whose reply depends on the request alone."""
    return f"a koala sways at the piano, take {zlib.crc32(request.text.encode()) % 1000}"


def contents(folder):
    """Each item's record and video, without what may differ between equal runs. An item that is there twice fails."""
    records = list(read_results(folder))
    found = {
        r["video"]: ({**r, "seconds": 0, "device_seconds": 0, "environment": 0}, (folder / r["video"]).read_bytes())
        for r in records
    }
    assert len(found) == len(records)
    return found


def whole_results(folder):
    """The records whose videos, kept candidates included, are all there and undamaged."""
    videos = Videos(folder)
    return [record for record in read_results(folder) if videos.are_whole(Outcome.of(record).checksums)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def _child(arguments, log, environment, prepare):
    os.setsid()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    journal.WORTH_FLOPS = 0
    if prepare:
        prepare()
    sys.argv = ["gears", *map(str, arguments)]
    sys.exit(main())


class Run:
    """`prepare` is called in the child first."""

    def __init__(self, arguments, log, prepare=None, **environment):
        self._log, self._mark = log, f"GEARS_TEST_RUN={log}"
        log.write_text("")
        environment = {**environment, "GEARS_CACHE": os.environ["GEARS_CACHE"], "GEARS_TEST_RUN": str(log)}
        self._process = _FORKS.Process(target=_child, args=(arguments, log, environment, prepare))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait(self, seconds=300):
        """The exit status, or None if it is still running."""
        self._process.join(seconds)
        return self._process.exitcode

    def descendants(self):
        """The command line of each live process that the run started, by its id."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                inherited = self._mark.encode() in (process / "environ").read_bytes().split(b"\0")
                if (inherited or os.getsid(int(process.name)) == self.pid) and (process / "cmdline").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_text()
        return found

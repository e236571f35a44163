"""The real Ray worker around an engine that needs no torch, and does what the prompt says."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gears_engine import Candidate, DeviceError, EndpointError, InputError, Result, Scores
from gears_engine.cluster.worker import Worker
from gears_engine.core.estimate import Estimate, Pace
from gears_engine.core.result import Cost


def result(item, shade=0):
    scores = Scores(1, 2, 3, 6)
    candidates = [Candidate(f"c{number}", None, 0, item.prompt, scores) for number in range(10)]
    return Result(item, "gears", np.full((5, 16, 16, 3), shade, np.uint8), 8, "c0", scores, candidates, [], Cost(8), 1)


class StubEngine:
    """`notes` is a folder that the test and all workers share."""

    def __init__(self, device, notes, unloadable=0):
        self._notes, self._thread = Path(notes), ThreadPoolExecutor(1)
        self.executor = SimpleNamespace(listen=lambda listener: None)
        self.environment = {"device": "a stub", "dtype": "float32", "kernels": {"attention": "no"}}
        if any(self._is_first(f"load {number}") for number in range(unloadable)):
            raise InputError("the weights are damaged")

    def window(self):
        return 2

    def estimate(self):
        return Estimate(8, 1, Pace(0.1, 0.1))

    def submit(self, item, journal):
        return self._thread.submit(self._search, item, journal)

    def _is_first(self, name):
        try:
            (self._notes / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _search(self, item, journal):
        match item.prompt:
            case "poison":
                self._is_first(f"poisoned {os.getpid()}")
                os.kill(os.getpid(), signal.SIGKILL)
            case "bad":
                raise ValueError("no such colour")
            case "no server":
                raise EndpointError("the server is gone")
            case "device fault" if journal.entries != {"half": b"done"}:
                journal.write("half", b"done")
                raise DeviceError("the device failed")
            case "slow":
                while not (self._notes / "last").exists():
                    time.sleep(0.01)
            case "last":
                self._is_first("last")
        return result(item)


class StubWorker(Worker):
    def open(self, options, folder, code):
        sys.modules["gears_engine.engine"] = SimpleNamespace(Engine=SimpleNamespace(from_pretrained=StubEngine))
        return super().open(options, folder, code)

"""Time the server beside generate_many on one engine, and a one-sample request alone and behind six searches."""

from __future__ import annotations

import argparse
import hashlib
import logging
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from gears_bench import output, trials
from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item

if TYPE_CHECKING:
    from gears_engine.engine import Engine

_CHOSEN_BY_THE_WORKLOAD = ("prompts", "image", "lora", "transformer", "reward", "mllm_url", "mllm_model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="times that each side makes them all (2)")
    parser.add_argument("--clients", type=int, metavar="N", help="each has one job at a time (one for each search)")
    parser.add_argument("--samples", type=int, default=5, metavar="N", help="one-sample requests of each kind (5)")
    parser.add_argument(
        "--random-weights", action="store_true", help="use the models, prompts and MLLM of gears-bench search"
    )


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.runs.folder import RunFolder
    from gears_engine.server.address import bound_socket
    from gears_engine.server.limits import Limits
    from gears_engine.server.service import serving
    from gears_engine.startup.background import in_background

    clients = arguments.searches if arguments.clients is None else arguments.clients
    if min(arguments.searches, arguments.rounds, arguments.samples, clients) < 1:
        raise InputError("--searches, --rounds, --clients and --samples must be at least 1")
    logging.getLogger("gears_engine.server").setLevel(logging.WARNING)

    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        other_process = resources.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        engine, items = _with_random_weights(arguments) if arguments.random_weights else _as_the_server_would(arguments)
        resources.enter_context(engine)
        folder = resources.enter_context(RunFolder(scratch / "jobs"))
        bound = resources.enter_context(bound_socket("127.0.0.1", 0, has_key=False))
        limits = Limits(queue=max(Limits().queue, clients))
        service = resources.enter_context(serving(engine, folder, bound, limits=limits))
        working = in_background(service.supervisor.work, "gears-runner")
        resources.callback(working.result)
        resources.callback(service.supervisor.stop)

        bench = _Bench(engine, service.url, other_process, scratch / "saved")
        bench.warm_up(items[: engine.window()])
        figures = bench.throughput(items, rounds=arguments.rounds, clients=clients)
        figures |= bench.latency(items, arguments.samples)
    setup = {"model": arguments.model, "searches": len(items), "clients": clients, **engine.environment}
    setup["random_weights"] = arguments.random_weights
    output.show({"setup": setup, **figures}, arguments)


def _as_the_server_would(arguments: argparse.Namespace) -> tuple[Engine, list[Item]]:
    from gears_engine.cli.opening import open_engine

    items = trials.items(arguments)
    return open_engine(options.engine_from(arguments), items[0].image, hurried=False), items


def _with_random_weights(arguments: argparse.Namespace) -> tuple[Engine, list[Item]]:
    from gears_bench.workload import Workload

    for name in _CHOSEN_BY_THE_WORKLOAD:
        if getattr(arguments, name):
            raise InputError(f"--random-weights cannot be used with --{name.replace('_', '-')}")
    workload = Workload(arguments)
    return workload.engine(), workload.items(arguments.searches)


class _Bench:
    def __init__(self, engine: Engine, url: str, other_process: Executor, saved: Path) -> None:
        self._engine = engine
        self._url = url
        self._other_process = other_process
        self._saved = saved

    def warm_up(self, items: list[Item]) -> None:
        """Whichever side went first would otherwise pay for first uses, and for encoding prompts that both share."""
        self._with_the_server(items, clients=len(items))

    def throughput(self, items: list[Item], *, rounds: int, clients: int) -> output.Figures:
        sides = {
            "generate_many": lambda: self._with_generate_many(items),
            "server": lambda: self._with_the_server(items, clients),
        }
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        cpu_seconds = dict.fromkeys(sides, 0.0)
        digests = {}
        for number in range(rounds):
            # The sides take turns at going first, so that a drift in the machine's speed favours neither.
            for name in sorted(sides, reverse=number % 2 == 1):
                cpu_before = time.process_time()
                taken, digests[name] = sides[name]()
                seconds[name].append(taken)
                cpu_seconds[name] += time.process_time() - cpu_before
                say(f"Round {number + 1}, {name}: {taken:.2f} s")

        made = rounds * len(items)
        rows = {
            name: {
                "searches_per_second": made / sum(seconds[name]),
                "cpu_ms_per_search": 1000 * cpu_seconds[name] / made,
                "seconds": seconds[name],
            }
            for name in sides
        }
        pairs = zip(digests["server"], digests["generate_many"], strict=True)
        return {
            "throughput": rows,
            "server_percent": 100 * sum(seconds["generate_many"]) / sum(seconds["server"]),
            "identical_videos": f"{sum(ours == theirs for ours, theirs in pairs)} of {len(items)}",
        }

    def latency(self, items: list[Item], samples: int) -> output.Figures:
        from gears_bench.serving.client import fields_for
        from gears_bench.serving.loads import SEARCHES_AHEAD, time_one_sample

        sample = fields_for(items[0])
        searches = [fields_for(items[number % len(items)]) for number in range(1, SEARCHES_AHEAD + 1)]
        self._other_process.submit(time_one_sample, self._url, sample, []).result()  # Its plan is made only once.

        rows = {}
        for name, ahead in {"alone": [], "behind_six": searches}.items():
            timings = [
                self._other_process.submit(time_one_sample, self._url, sample, ahead).result() for _ in range(samples)
            ]
            seconds = [taken for taken, _ in timings]
            rows[name] = {
                "median_seconds": statistics.median(seconds),
                "longest_seconds": max(seconds),
                "fewest_overtaken": min(overtaken for _, overtaken in timings),
            }
        slowdown = rows["behind_six"]["median_seconds"] / rows["alone"]["median_seconds"]
        return {"one_sample": rows, "one_sample_slowdown": slowdown}

    def _with_generate_many(self, items: list[Item]) -> tuple[float, list[str]]:
        """The same work as the server's: each search, and its MP4 on the disk."""
        started = time.perf_counter()
        results = self._engine.generate_many(items, ordered=False)
        paths = {result.seed: result.save(self._saved / f"{result.seed}.mp4") for result in results}
        seconds = time.perf_counter() - started
        return seconds, [hashlib.sha256(paths[item.seed or 0].read_bytes()).hexdigest() for item in items]

    def _with_the_server(self, items: list[Item], clients: int) -> tuple[float, list[str]]:
        from gears_bench.serving.client import fields_for
        from gears_bench.serving.loads import make_all

        requests = [fields_for(item) for item in items]
        return self._other_process.submit(make_all, self._url, requests, clients).result()

"""Send gears serve jobs from many clients while some are cancelled and it is killed, and check how each one ended."""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gears_bench import output
from gears_engine.cli import main as gears
from gears_engine.cli import options
from gears_engine.cli.shell import FAILED
from gears_engine.core.errors import GearsError, InputError
from gears_engine.core.items import Item
from gears_engine.core.pictures import Picture
from gears_engine.models.catalog import describe

_EVERY_NTH_HAS_AN_IMAGE = 4
_IMAGES = 3
"""Few, so that jobs which are deleted share theirs with jobs that are not."""
_STRETCHES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=200, metavar="N", help="in all (200)")
    parser.add_argument("--clients", type=int, default=50, metavar="N", help="each has one job at a time (50)")
    parser.add_argument("--kills", type=int, default=5, metavar="N", help="with SIGKILL, each followed by a start (5)")
    parser.add_argument("--seed", type=int, default=0, help="decides which jobs are cancelled, and when (0)")
    output.add_arguments(parser)
    options.add_settings(parser, model="mini")
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    from gears_bench.serving.process import ServerProcess
    from gears_bench.serving.soak import Soak

    if min(arguments.jobs, arguments.clients) < 1 or arguments.kills < 0:
        raise InputError("--jobs and --clients must be at least 1, and --kills at least 0")
    flags = options.as_flags(arguments)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        items = _items(arguments, scratch)
        expected = _made_by_gears_generate(items, flags, scratch)

        started = time.perf_counter()
        server_flags = [*flags, f"--max-queue={arguments.jobs}"]
        with closing(ServerProcess(scratch / "jobs", server_flags)) as server:
            soak = Soak(server, items, arguments.seed)
            soak.run(clients=arguments.clients, kills=arguments.kills)
            faults = soak.faults(scratch / "jobs", expected)

    figures = {
        "setup": {"flags": flags, "clients": arguments.clients, "seed": arguments.seed},
        "seconds": time.perf_counter() - started,
        "accepted": len({story.job_id for story in soak.stories}),
        "cancelled": sum(story.cancel_after is not None for story in soak.stories),
        "downloaded": sum(story.sha256 is not None for story in soak.stories),
        "unfinished_at_each_kill": soak.unfinished_at_kills,
        "memory_mib_after_the_last_kill": _medians_of_stretches(soak.memory_mib),
        "faults": faults,
    }
    output.show(figures, arguments)
    return FAILED if faults else 0


def _items(arguments: argparse.Namespace, scratch: Path) -> list[Item]:
    from PIL import Image

    spec = describe(arguments.model)
    prompts = spec.sample_prompts() or ("a koala playing piano",)
    pictures = []
    for number in range(_IMAGES):
        path = scratch / f"{number}.png"
        Image.radial_gradient("L").rotate(0, translate=(40 * number, 0)).save(path)
        pictures.append(Picture.of(path))

    items = []
    for seed in range(arguments.jobs):
        item = Item(prompts[seed % len(prompts)], seed)
        may_have_one = spec.takes_image == "optional" and seed % _EVERY_NTH_HAS_AN_IMAGE == 0
        if may_have_one or spec.takes_image == "required":
            item = replace(item, image=pictures[seed % _IMAGES])
        items.append(item)
    return items


def _made_by_gears_generate(items: list[Item], flags: list[str], scratch: Path) -> dict[int, str]:
    """The SHA-256 of each item's video, by its seed."""
    from gears_engine.runs.results import read_results

    prompts = scratch / "prompts.jsonl"
    with prompts.open("w", encoding="utf-8") as file:
        for item in items:
            image = {"image": item.image.name} if item.image else {}
            print(json.dumps({"prompt": item.prompt, "seed": item.seed, **image}), file=file)
    out = scratch / "generated"
    if gears(["generate", f"--prompts={prompts}", f"--out={out}", *flags]):
        raise GearsError("gears generate failed")
    return {record["seed"]: record["sha256"][record["video"]] for record in read_results(out)}


def _medians_of_stretches(memory_mib: dict[int, float]) -> list[float]:
    readings = list(memory_mib.values())
    bounds = [len(readings) * number // _STRETCHES for number in range(_STRETCHES + 1)]
    stretches = [readings[bounds[number] : bounds[number + 1]] for number in range(_STRETCHES)]
    return [statistics.median(stretch) for stretch in stretches if stretch]

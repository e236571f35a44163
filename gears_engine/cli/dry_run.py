"""What `gears generate --dry-run` prints."""

import argparse
import json
import math
import shutil
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from gears_engine.cli import options
from gears_engine.cli.request import Request
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError
from gears_engine.core.estimate import in_words
from gears_engine.core.items import Item
from gears_engine.core.settings import Settings
from gears_engine.core.types import Geometry
from gears_engine.host.capacity import shown_size
from gears_engine.models.spec import ModelSpec
from gears_engine.runs import outlook
from gears_engine.runs.layout import item_name
from gears_engine.runs.packing import item_record
from gears_engine.search import settings_read
from gears_engine.search.planning import planned_cost
from gears_engine.startup import paces


@dataclass
class _Total:
    """The work of some items."""

    nfe: int = 0
    pflops: float = 0
    decodes: int = 0
    mllm_calls: int = 0
    disk_bytes: int = 0

    def __str__(self) -> str:
        work = f"{self.nfe:,} NFE, {self.pflops:,.4g} PFLOPs, {self.decodes:,} decodes"
        return f"{work}, {self.mllm_calls:,} MLLM calls"


@dataclass(frozen=True)
class _Forecast:
    items: list[Item]
    """Those that are still to be made."""
    done: int
    settings: Settings
    """Those of the most items."""
    sizes: Counter[tuple[int, int]]
    each: _Total
    total: _Total
    is_estimate: bool
    seconds: float | None
    """None until this device has been timed."""


def print_plan(request: Request) -> None:
    shift_note = request.spec.shift_note(request.arguments.shift)
    if shift_note:
        say(shift_note)
    forecast = _forecast(request)
    if request.arguments.json:
        _print_json(request.spec, forecast)
    else:
        _print_text(request.spec, forecast, request.arguments.out)


def _forecast(request: Request) -> _Forecast:
    shard = request.shard
    own_items = [item for item in request.items if shard.total == 1 or shard.owns(item_name(item))]
    items = own_items
    if request.arguments.out:
        items = outlook.unfinished(request.arguments.out, request.manifest, request.identity(), own_items, shard)

    counts = request.count_by_settings(items)
    usual_settings = max(counts, key=counts.__getitem__, default=request.settings)
    total = _total(request.spec, counts)
    total.disk_bytes += outlook.image_bytes(items)
    is_estimate = planned_cost(usual_settings).is_estimate
    return _Forecast(
        items=items,
        done=len(own_items) - len(items),
        settings=usual_settings,
        sizes=Counter({settings.size: count for settings, count in counts.items()}),
        each=_total(request.spec, Counter([usual_settings])),
        total=total,
        is_estimate=is_estimate,
        seconds=None if is_estimate else _seconds(request.spec, counts, request.arguments),
    )


def _total(spec: ModelSpec, counts: Counter[Settings]) -> _Total:
    total = _Total()
    for settings, count in counts.items():
        cost = planned_cost(settings)
        candidates = cost.preview_decodes or cost.decodes  # Finalists are decoded twice.
        total.nfe += count * cost.nfe
        total.pflops += count * spec.search_flops(cost, settings) / 1e15
        total.decodes += count * cost.decodes
        total.mllm_calls += count * cost.mllm_calls
        total.disk_bytes += count * outlook.item_bytes(spec, settings, candidates)
    return total


def _seconds(spec: ModelSpec, counts: Counter[Settings], arguments: argparse.Namespace) -> float | None:
    """The device's time, at the pace that it showed in an earlier run of such a model."""
    if not counts:
        return 0
    if arguments.ray_address or not paces.was_ever_timed(spec, arguments.speed):
        return None
    from gears_engine.startup.environment import device_name
    from gears_engine.startup.hardware import choose_device
    from gears_engine.startup.search_planner import SearchPlanner

    any_settings = next(iter(counts))
    try:
        device = choose_device(arguments.device, spec, any_settings)
    except InputError:  # Such as on a cluster's login node.
        return None
    timing = paces.recall(spec, arguments.speed, device_name(device))
    if timing is None:
        return None

    timed = Geometry(*timing.size, timing.frames)
    planner = SearchPlanner(spec, any_settings, diagnoser=None, pace=timing.pace, timed=timed)
    seconds = sum(count * planner.estimate(settings).seconds for settings, count in counts.items())
    rounds = math.ceil(counts.total() / (arguments.gpus or 1))
    return seconds * rounds / counts.total()


def _print_text(spec: ModelSpec, forecast: _Forecast, out: Path | None) -> None:
    print(f"{'model':17} {spec.name}")
    for name, value in _listed(forecast.settings).items():
        shown = "(the default)" if value is None else options.shown(name, value)
        print(f"{name:17} {shown}")
    if len(forecast.sizes) > 1:
        sizes = [f"{count:,} at {options.shown('size', size)}" for size, count in forecast.sizes.most_common()]
        print(f"The size follows each image: {', '.join(sizes)}")

    count = len(forecast.items)
    print(f"Each item: {forecast.each}")
    if forecast.done:
        print(f"Done already: {forecast.done:,}")
        print(f"The other {count:,}: {forecast.total}")
    else:
        print(f"All {count:,}: {forecast.total}")
    if forecast.is_estimate:
        print("This is an estimate: the method had not ended when planning stopped.")
    if not count:
        return

    free = f", and {shown_size(_free_bytes(out))} are free" if out else ""
    print(f"Disk: about {shown_size(forecast.total.disk_bytes)}{free}")
    if forecast.seconds is not None:
        print(f"Time: {in_words(forecast.seconds)}, without loading, scoring or waiting for the MLLM")
    elif not forecast.is_estimate:
        print("Time: not known until a run with such a model and this speed has timed this device")


def _print_json(spec: ModelSpec, forecast: _Forecast) -> None:
    each = forecast.each
    plan = {
        "model": spec.name,
        "settings": _listed(forecast.settings),
        "nfe": each.nfe,
        "pflops": _rounded(each.pflops),
        "decodes": each.decodes,
        "mllm_calls": each.mllm_calls,
        "estimate": forecast.is_estimate,
        "done_earlier": forecast.done,
        "total": {
            **asdict(forecast.total),
            "pflops": _rounded(forecast.total.pflops),
            "hours": None if forecast.seconds is None else _rounded(forecast.seconds / 3600),
        },
        "items": [_given_fields(item) for item in forecast.items],
    }
    print(json.dumps(plan))


def _listed(settings: Settings) -> dict[str, object]:
    """Every setting, with the defaults of a user's own method filled in."""
    return settings.as_dict() | settings_read(settings)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _free_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(nearest).free


def _given_fields(item: Item) -> dict[str, object]:
    return {name: value for name, value in item_record(item).items() if value not in (None, {})}

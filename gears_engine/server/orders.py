"""Checks a request against the engine and the limits, so that a job that is accepted can be made."""

import functools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gears_engine.core.errors import GearsError
from gears_engine.core.items import Item
from gears_engine.core.settings import Settings
from gears_engine.core.types import Geometry
from gears_engine.engine import Engine
from gears_engine.search.planning import ends_within, planned_cost
from gears_engine.search.sizes import sizes_of
from gears_engine.server.bodies import Fields
from gears_engine.server.fields import read_fields
from gears_engine.server.limits import MEGABYTE, Limits
from gears_engine.server.refusals import Refusal, invalid

_REMEMBERED_PLANS = 256
_SECONDS_WORTH_A_JOURNAL = 1.0
"""A quicker job that asks no MLLM is simply made again after a kill. Its journal would slow every such job."""


class Plan(NamedTuple):
    size: tuple[int, int]
    frames: int
    method: str
    keeps_candidates: bool
    seconds: float
    """The device time that it should take."""
    has_journal: bool = True


@dataclass(frozen=True)
class Order:
    """What a client has asked for."""

    item: Item
    settings: dict[str, Any]
    """Those that differ from the server's, as JSON values."""
    plan: Plan


class Orders:
    """Any thread may use it. Checking an image or new settings takes a moment."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._spec = engine.spec
        self._limits = limits
        self._own_estimate = engine.estimate()
        diagnoser = engine.executor.diagnoser
        self._has_mllm = diagnoser is not None and type(diagnoser) is not type(engine.spec.rule_diagnoser())
        # A request that only says again what the server does by default must pass.
        own_nfe = 0 if self._own_estimate.is_open_ended else self._own_estimate.nfe
        self._max_nfe = max(limits.nfe, own_nfe, engine.settings.budget or 0)
        self._plan = functools.lru_cache(_REMEMBERED_PLANS)(self._checked_plan)

    def read(self, fields: Fields) -> Order:
        try:
            item, changes = read_fields(fields, self._spec, self._limits.image_pixels)
            size = None if item.image is None else self._engine.settings_for(image=item.image, **changes).size
            plan = self._plan(json.dumps(changes, sort_keys=True), size)
        except GearsError as error:
            raise invalid(str(error)) from None
        return Order(item, changes, plan)

    def _checked_plan(self, changes_as_json: str, size_of_image: tuple[int, int] | None) -> Plan:
        changes = json.loads(changes_as_json)
        with_size = changes if size_of_image is None else changes | {"size": size_of_image}
        settings = self._engine.settings_for(**with_size)
        seconds = self._seconds_if_allowed(settings, with_size) if changes else self._own_estimate.seconds
        if settings.time_limit is not None:
            seconds = min(seconds, settings.time_limit)
        return Plan(
            size=settings.size,
            frames=settings.frames,
            method=settings.method,
            keeps_candidates=settings.keep_candidates,
            seconds=seconds,
            has_journal=self._has_mllm or seconds >= _SECONDS_WORTH_A_JOURNAL,
        )

    def _seconds_if_allowed(self, settings: Settings, changes: dict[str, Any]) -> float:
        self._require_allowed_size(settings.geometry)
        allowed_nfe = self._allowed_nfe(settings.geometry)
        too_costly = Refusal(400, "job_too_costly", f"a job of this size may take at most {allowed_nfe:,} NFE")
        population = sizes_of(settings).population
        self._require_room_for(population, settings.geometry)
        if self._own_estimate.is_open_ended and settings.method == self._engine.settings.method:
            # The server's own method has no plan to check. Only a budget can bound it.
            if (settings.budget or 0) > allowed_nfe:
                raise too_costly
            return self._own_estimate.seconds

        # The whole plan of a huge search would take minutes to make, so one that stops early comes first.
        if not ends_within(settings, allowed_nfe):
            raise too_costly
        if self._engine.executor.diagnoser is None and planned_cost(settings).mllm_calls:
            raise invalid("this server was started without a diagnoser, so this search needs diagnosis=false")
        estimate = self._engine.estimate(**changes)
        if settings.keep_candidates or settings.budget is not None:  # A budget may choose any population.
            self._require_room_for(estimate.decodes, settings.geometry)
        return estimate.seconds

    def _require_allowed_size(self, geometry: Geometry) -> None:
        allowed = int(self._limits.video_growth * _pixels(self._engine.settings.geometry))
        if _pixels(geometry) > allowed:
            asked = f"{geometry.frames} frames of {geometry.width}x{geometry.height}"
            message = f"{asked} are {_pixels(geometry):,} pixels; a video may have at most {allowed:,}"
            raise Refusal(400, "video_too_large", message, param="size")

    def _allowed_nfe(self, geometry: Geometry) -> int:
        growth = self._spec.pass_flops(geometry) / self._spec.pass_flops(self._engine.settings.geometry)
        return math.floor(self._max_nfe / max(growth, 1))

    def _require_room_for(self, videos: int, geometry: Geometry) -> None:
        needed = 3 * videos * _pixels(geometry)
        allowed = self._limits.held_video_bytes
        if needed > allowed:
            message = (
                f"this search would hold {videos:,} videos in memory, which is {needed / MEGABYTE:,.0f} MB; "
                f"a job may hold at most {allowed / MEGABYTE:,.0f} MB"
            )
            raise Refusal(400, "too_many_videos", message)


def _pixels(geometry: Geometry) -> int:
    return geometry.width * geometry.height * geometry.frames

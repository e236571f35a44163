"""Turns the settings of one call into a plan: sizes that fit its budget, its cost and its time."""

import functools
import logging
from dataclasses import replace
from typing import Any

from gears_engine.core.errors import InputError, SearchError
from gears_engine.core.estimate import Estimate, Pace
from gears_engine.core.settings import Settings
from gears_engine.core.types import Diagnoser, Geometry
from gears_engine.models.spec import ModelSpec
from gears_engine.runtime import plugins
from gears_engine.runtime.failures import blaming
from gears_engine.search import method_named, with_set_checked
from gears_engine.search.planning import PlannedCost, fitted, planned_cost

log = logging.getLogger(__name__)

_LONG_SECONDS = 600
"""A longer search is announced as a warning, which Python shows even to a program that has set up no logging."""


class SearchPlanner:
    """Planning runs the method on an executor that does nothing, which can take seconds. Only `checked` is quick."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        diagnoser: Diagnoser | None,
        pace: Pace,
        timed: Geometry | None = None,
    ) -> None:
        """Sizes that `settings` leave open stay so here, for a call that changes the method or the budget.

        `timed` is the size at which `pace` was measured, if not that of `settings`.
        """
        self._spec = spec
        self._settings = settings
        self._diagnoser = diagnoser
        self._pace = pace
        self._timed = timed or settings.geometry
        self._announced: set[Estimate] = set()
        self._remembered_plan = functools.lru_cache(maxsize=64)(self._plan)

    def checked(self, changes: dict[str, Any]) -> Settings:
        """The engine's settings with `changes`, unless they are plainly bad."""
        settings = self._spec.settings(self._settings, **changes)
        with_set_checked(settings)  # This refuses an unknown method too.
        if settings.expand_prompt:
            plugins.require_expansion(self._diagnoser)
        return settings

    def planned(self, settings: Settings) -> Settings:
        """`settings` with all filled in that they left open."""
        settings, _ = self.planned_with_estimate(settings)
        return settings

    def planned_with_estimate(self, settings: Settings) -> tuple[Settings, Estimate | None]:
        """There is no estimate for a method that fails on a plan's made-up scores."""
        # The method is part of the cache's key, because a user may register another under the same name.
        method_id = id(method_named(settings.method))
        return self._remembered_plan(settings, method_id)

    def estimate(self, settings: Settings) -> Estimate:
        return self._estimate_of(cost_of(settings), settings)

    def announce(self, estimate: Estimate) -> None:
        """Log the first estimate, and each later one that is long and new."""
        is_long = estimate.seconds >= _LONG_SECONDS
        is_first = not self._announced
        is_new = estimate not in self._announced
        if is_first or (is_long and is_new):
            self._announced.add(estimate)
            log.log(logging.WARNING if is_long else logging.INFO, "%s", estimate)

    def _plan(self, settings: Settings, method_id: int) -> tuple[Settings, Estimate | None]:
        settings = completed(self._spec, settings)
        try:
            cost = cost_of(settings)
        except SearchError:
            return settings, None  # If the method really fails, its search will say so.
        if self._diagnoser is None and cost.mllm_calls:
            raise InputError(plugins.NO_DIAGNOSER)
        estimate = self._estimate_of(cost, settings)
        self.announce(estimate)
        return settings, estimate

    def _estimate_of(self, cost: PlannedCost, settings: Settings) -> Estimate:
        return Estimate(
            nfe=cost.nfe,
            small_nfe=cost.small_nfe,
            decodes=cost.decodes,
            preview_decodes=cost.preview_decodes,
            pace=self._pace_at(settings),
            is_open_ended=cost.is_estimate,
        )

    def _pace_at(self, settings: Settings) -> Pace:
        """Only one size was timed. For another, passes scale by their FLOPs and decodes by pixels."""
        timed = self._timed
        wanted = settings.geometry
        flops_ratio = self._spec.pass_flops(wanted) / self._spec.pass_flops(timed)
        pixel_ratio = _pixels(wanted) / _pixels(timed)
        pace = self._pace
        return replace(
            pace,
            pass_seconds=pace.pass_seconds * flops_ratio,
            small_pass_seconds=pace.small_pass_seconds and pace.small_pass_seconds * flops_ratio,
            decode_seconds=pace.decode_seconds * pixel_ratio,
            preview_seconds=pace.preview_seconds and pace.preview_seconds * pixel_ratio,
        )


def _pixels(geometry: Geometry) -> int:
    return geometry.width * geometry.height * geometry.frames


def cost_of(settings: Settings) -> PlannedCost:
    with blaming(f"the method {settings.method}"):
        return planned_cost(settings)


def completed(spec: ModelSpec, settings: Settings) -> Settings:
    """`settings` with a negative prompt and every size."""
    settings = spec.with_negative_prompt(settings)
    with blaming(f"the method {settings.method}"):
        return fitted(settings)

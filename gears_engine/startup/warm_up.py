"""Compiles and captures what the first search needs, and finds the device's pace."""

import logging
from typing import NamedTuple

from gears_engine.core.errors import GearsError, first_line
from gears_engine.core.estimate import Pace
from gears_engine.core.settings import Settings
from gears_engine.core.stages import stage
from gears_engine.host import allocator
from gears_engine.models.spec import ModelSpec
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.startup import compile_cache, paces
from gears_engine.startup.environment import device_name, library_versions
from gears_engine.startup.load import Models

log = logging.getLogger(__name__)


class Warm(NamedTuple):
    uses_graphs: bool
    pace: Pace


def warm_up(
    executor: DeviceExecutor, models: Models, spec: ModelSpec, settings: Settings, *, has_image: bool, hurried: bool
) -> Warm:
    """If `hurried`, a pace that this device showed recently is not measured again."""

    def attempt() -> Warm:
        with stage("warming up"):
            uses_graphs = executor.warm_up(settings, has_image)
        allocator.log_usage("after warming up", models.backbone.device)
        speed = models.record.get("speed", "exact")
        device = device_name(models.backbone.device)
        conditions = _conditions(models, settings, uses_graphs)
        # Where memory is short, timing a decode also finds the way of decoding that fits.
        may_skip = hurried and not models.record.get("offloaded")
        timing = paces.recall(spec, speed, device) if may_skip else None
        if timing and timing.still_holds(settings, conditions):
            return Warm(uses_graphs, timing.pace)

        with stage("timing the device"):
            pace = executor.measure_pace(settings, has_image)
        allocator.log_usage("after a step and a decode", models.backbone.device)
        paces.remember(spec, speed, device, settings, pace, conditions)
        return Warm(uses_graphs, pace)

    try:
        return attempt()
    except GearsError:
        raise
    except Exception as error:  # A damaged entry of a compile cache can raise anything.
        log.warning("Warming up failed, so it starts again with empty compile caches: %s", first_line(error))
    compile_cache.use_empty_caches()
    return attempt()


def _conditions(models: Models, settings: Settings, uses_graphs: bool) -> str:
    return paces.digest_of(
        library_versions(),
        models.backbone.ops.chosen,
        models.record.get("offloaded"),
        models.tuning.max_batch,
        uses_graphs,
        settings.branches,
        settings.savings,
    )

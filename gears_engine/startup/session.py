"""Runs the three phases, starts the diagnoser at the right point between them, and warms the device up."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from gears_engine.core.errors import GearsError, first_line
from gears_engine.core.estimate import Pace
from gears_engine.core.settings import Settings
from gears_engine.core.types import Diagnoser
from gears_engine.models.spec import ModelSpec
from gears_engine.runtime import plugins
from gears_engine.runtime.event_loop import EventLoop, wait_for
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.startup import compile_cache
from gears_engine.startup.choices import Choices
from gears_engine.startup.environment import device_name, dtype_name, library_versions
from gears_engine.startup.fetch import fetch_all
from gears_engine.startup.load import Models, load_models
from gears_engine.startup.plan import make_plan
from gears_engine.startup.search_planner import SearchPlanner, completed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """A warm executor, and all else that an `Engine` is given."""

    spec: ModelSpec
    settings: Settings
    """With the negative prompt and every size filled in."""
    executor: DeviceExecutor
    loop: EventLoop
    """The diagnoser was started on it, so searches must run on it too."""
    planner: SearchPlanner
    environment: dict[str, Any]
    """What it runs on and with, as JSON values."""
    resources: ExitStack
    """Closing it stops the device, then the searches, then the diagnoser and the loop."""
    ready: Future[None]
    """Done once the reward and the diagnoser have loaded too. Only then is `environment` complete."""
    size_is_given: bool = False
    """Whether the user chose the size. If not, an item's image decides its shape."""


def open_session(choices: Choices) -> Session:
    plan = make_plan(choices)
    shift_note = plan.spec.shift_note(choices.changes.get("shift"))
    if shift_note:
        log.warning("%s", shift_note)  # A warning, so that Python shows it by default.

    with ExitStack() as resources:
        if plan.local_mllm:
            # It is a large model itself, so it waits until the others' files have passed their checks.
            fetched = fetch_all(plan)
            loop = resources.enter_context(_search_loop(plan.diagnoser))
        else:
            # Starting probes an endpoint, so a wrong address or key shows before any download.
            loop = resources.enter_context(_search_loop(plan.diagnoser))
            fetched = fetch_all(plan)
        models = load_models(plan, fetched)
        session = _warm_session(plan.spec, plan.settings, models, plan.diagnoser, loop, resources)
        return replace(session, size_is_given=choices.changes.get("size") is not None)


def open_session_on(models: Models, spec: ModelSpec, settings: Settings, diagnoser: Diagnoser | None) -> Session:
    """For models that the caller has built, as the benchmarks do with random weights."""
    with ExitStack() as resources:
        loop = resources.enter_context(_search_loop(diagnoser))
        return _warm_session(spec, settings, models, diagnoser, loop, resources)


@contextmanager
def _search_loop(diagnoser: Diagnoser | None) -> Iterator[EventLoop]:
    """An event loop on which the diagnoser has started. On the way out, searches stop before the diagnoser does."""
    with ExitStack() as resources:
        loop = resources.enter_context(closing(EventLoop()))
        if diagnoser is not None:
            # Entered before the start, because a diagnoser that fails to start may hold a process or a connection.
            resources.enter_context(_closing_diagnoser(diagnoser, loop))
            wait_for(loop.submit(plugins.start(diagnoser)))
        resources.callback(loop.cancel_all)
        yield loop


@contextmanager
def _closing_diagnoser(diagnoser: Diagnoser, loop: EventLoop) -> Iterator[None]:
    try:
        yield
    except BaseException:
        try:
            loop.submit(plugins.close(diagnoser)).result()
        except GearsError as error:
            log.warning("%s", error)  # It must not hide why the engine did not open.
        raise
    loop.submit(plugins.close(diagnoser)).result()


def _warm_session(
    spec: ModelSpec,
    settings: Settings,
    models: Models,
    diagnoser: Diagnoser | None,
    loop: EventLoop,
    resources: ExitStack,
) -> Session:
    """The session takes `resources` over. If this fails, they are still the caller's to close."""
    full_settings = completed(spec, settings)
    executor = DeviceExecutor(models.backbone, models.reward, diagnoser, models.tuning)
    resources.callback(executor.close)

    uses_graphs, pace = _warm_up(executor, settings, has_image=spec.takes_image == "required")
    environment = _environment(models, diagnoser, full_settings, uses_graphs=uses_graphs)
    planner = SearchPlanner(spec, spec.with_negative_prompt(settings), diagnoser, pace)
    planner.announce(planner.estimate(full_settings))
    ready: Future[None] = Future()
    ready.set_result(None)
    return Session(
        spec=spec,
        settings=full_settings,
        executor=executor,
        loop=loop,
        planner=planner,
        environment=environment,
        resources=resources.pop_all(),
        ready=ready,
    )


def _warm_up(executor: DeviceExecutor, settings: Settings, has_image: bool) -> tuple[bool, Pace]:
    """Returns whether steps run as CUDA graphs, and the device's pace."""
    try:
        return executor.warm_up(settings, has_image), executor.measure_pace(settings, has_image)
    except GearsError:
        raise
    except Exception as error:  # A damaged entry of a compile cache can raise anything.
        log.warning("Warming up failed, so it starts again with empty compile caches: %s", first_line(error))
    compile_cache.use_empty_caches()
    return executor.warm_up(settings, has_image), executor.measure_pace(settings, has_image)


def _environment(
    models: Models, diagnoser: Diagnoser | None, settings: Settings, *, uses_graphs: bool
) -> dict[str, Any]:
    backbone = models.backbone
    tuning = replace(models.tuning, graphs=uses_graphs)
    return {
        "device": device_name(backbone.device),
        "dtype": dtype_name(backbone.dtype),
        "versions": library_versions(),
        **models.record,
        "kernels": backbone.ops.chosen,
        "rejected_kernels": backbone.ops.rejected,
        "tuning": asdict(tuning),
        "negative_prompt": settings.negative_prompt,
        "reward": plugins.described("reward", models.reward, settings.geometry, backbone.fps),
        "diagnoser": None if diagnoser is None else plugins.described("diagnoser", diagnoser),
    }

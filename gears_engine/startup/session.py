"""Runs the three phases, starts the diagnoser at the right point between them, and warms the device up."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from gears_engine.core.errors import GearsError
from gears_engine.core.estimate import Estimate
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import Settings
from gears_engine.core.stages import stage
from gears_engine.core.types import Diagnoser, Reward
from gears_engine.models.spec import ModelSpec
from gears_engine.runtime import plugins
from gears_engine.runtime.event_loop import EventLoop, wait_for
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.startup import background, overlap
from gears_engine.startup.choices import Choices
from gears_engine.startup.environment import device_name, dtype_name, library_versions
from gears_engine.startup.fetch import fetch_all
from gears_engine.startup.load import Models, load_models
from gears_engine.startup.plan import make_plan
from gears_engine.startup.search_planner import SearchPlanner, completed
from gears_engine.startup.warm_up import warm_up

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
    """Done once the reward and the diagnoser have loaded too. Only then does `environment` describe the reward."""
    first_estimate: Estimate
    """Of the search that it is warm for."""
    size_is_given: bool = False
    """Whether the user chose the size. If not, an item's image decides its shape."""


@dataclass(frozen=True)
class _Parts:
    """What a session is made of, before it is warm."""

    spec: ModelSpec
    settings: Settings
    models: Models
    reward: Future[Reward]
    diagnoser: Diagnoser | None
    loop: EventLoop
    still_loading: Sequence[Future[Any]] = ()
    """Whatever else must end before the session is ready."""


def open_session(choices: Choices, *, first_image: Picture | None = None, hurried: bool = False) -> Session:
    """It is warm for an item with `first_image`.

    If `hurried`, it may return while the reward and a local MLLM still load. The caller must then watch `ready`.
    It also trusts earlier self-tests and timings, and leaves most graphs to be captured at their first use.
    """
    with stage("planning"):
        plan = make_plan(choices)
    shift_note = plan.spec.shift_note(choices.changes.get("shift"))
    if shift_note:
        log.warning("%s", shift_note)  # A warning, so that Python shows it by default.

    with ExitStack() as resources:
        mllm = plan.local_mllm
        if mllm:
            # It is a large model itself, so it waits until the others' files have passed their checks.
            with stage("kernels and files"):
                fetched = fetch_all(plan, hurried)
            if hurried:
                plan = overlap.with_room_for(mllm, plan, fetched.ops)
            loop, started = resources.enter_context(_search_loop(mllm))
            if plan.placement is None:
                wait_for(started)  # The memory plan must see what it has left.
        else:
            # Starting probes an endpoint, so a wrong address or key shows before any download.
            loop, started = resources.enter_context(_search_loop(plan.diagnoser))
            wait_for(started)
            with stage("kernels and files"):
                fetched = fetch_all(plan, hurried)

        defers_reward = hurried and overlap.can_defer(fetched.reward)
        with stage("loading the models"):
            models = load_models(plan, fetched, load_reward=not defers_reward)
        background.raise_if_failed([started])
        may_load: Future[None] = Future()
        resources.callback(may_load.cancel)  # If the warm-up fails, the reward is not loaded.
        reward = overlap.reward_of(models, plan, fetched, may_load)

        parts = _Parts(plan.spec, plan.settings, models, reward, plan.diagnoser, loop, still_loading=[started])
        size_is_given = choices.changes.get("size") is not None
        session = _warm_session(parts, resources, first_image=first_image, size_is_given=size_is_given, hurried=hurried)
        overlap.after_head_start(may_load, search_seconds=session.first_estimate.seconds)
        return session


def open_session_on(models: Models, spec: ModelSpec, settings: Settings, diagnoser: Diagnoser | None) -> Session:
    """For models that the caller has built, as the benchmarks do with random weights."""
    assert models.reward is not None
    with ExitStack() as resources:
        loop, started = resources.enter_context(_search_loop(diagnoser))
        wait_for(started)
        parts = _Parts(spec, settings, models, background.finished(models.reward), diagnoser, loop)
        return _warm_session(parts, resources)


@contextmanager
def _search_loop(diagnoser: Diagnoser | None) -> Iterator[tuple[EventLoop, Future[None]]]:
    """An event loop, and the diagnoser's start on it. On the way out, searches stop before the diagnoser does."""
    with ExitStack() as resources:
        loop = resources.enter_context(closing(EventLoop()))
        started = background.finished(None)
        if diagnoser is not None:
            # Entered before the start, because a diagnoser that fails to start may hold a process or a connection.
            resources.enter_context(_closing_diagnoser(diagnoser, loop))
            started = loop.submit(_start(diagnoser))
        resources.callback(loop.cancel_all)
        yield loop, started


async def _start(diagnoser: Diagnoser) -> None:
    with stage("starting the diagnoser"):
        await plugins.start(diagnoser)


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
    parts: _Parts,
    resources: ExitStack,
    *,
    first_image: Picture | None = None,
    size_is_given: bool = False,
    hurried: bool = False,
) -> Session:
    """The session takes `resources` over. If this fails, they are still the caller's to close."""
    spec = parts.spec
    models = parts.models
    full_settings = completed(spec, parts.settings)
    executor = DeviceExecutor(models.backbone, parts.reward, parts.diagnoser, models.tuning, graphs_on_demand=hurried)
    resources.callback(executor.close)

    first_settings = full_settings
    if first_image is not None and not size_is_given:
        size = spec.size_for_image(first_image.width, first_image.height, full_settings.size)
        first_settings = full_settings.changed(size=size)
    has_image = first_image is not None or spec.takes_image == "required"
    warm = warm_up(executor, models, spec, first_settings, has_image=has_image, hurried=hurried)

    environment = _environment(models, parts.diagnoser, full_settings, uses_graphs=warm.uses_graphs)
    ready = _describe_reward_when_ready(environment, parts, first_settings)
    background.raise_if_failed([ready])
    open_settings = spec.with_negative_prompt(parts.settings)
    planner = SearchPlanner(spec, open_settings, parts.diagnoser, warm.pace, timed=first_settings.geometry)
    first_estimate = planner.estimate(first_settings)
    planner.announce(first_estimate)
    return Session(
        spec=spec,
        settings=full_settings,
        executor=executor,
        loop=parts.loop,
        planner=planner,
        environment=environment,
        resources=resources.pop_all(),
        ready=ready,
        first_estimate=first_estimate,
        size_is_given=size_is_given,
    )


def _describe_reward_when_ready(environment: dict[str, Any], parts: _Parts, settings: Settings) -> Future[None]:
    reward = parts.reward  # Holding all of `parts` until then would keep the weights of a closed engine.
    fps = parts.spec.fps

    def describe() -> None:
        environment["reward"] = plugins.described("reward", reward.result(), settings.geometry, fps)

    return background.after_all([reward, *parts.still_loading], then=describe)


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
        "reward": None,
        "diagnoser": None if diagnoser is None else plugins.described("diagnoser", diagnoser),
    }

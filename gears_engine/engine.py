"""The public entry point: load once, search many times."""

from __future__ import annotations

import asyncio
import atexit
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, TypeAlias

import torch

from gears_engine.core import arguments
from gears_engine.core.errors import ClosedError, DeviceError, GearsError, InputError
from gears_engine.core.estimate import Estimate
from gears_engine.core.items import Item, checked_seed
from gears_engine.core.journal import Journal
from gears_engine.core.pictures import Picture
from gears_engine.core.result import Result
from gears_engine.core.settings import Settings
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Case, Diagnoser, Diagnosis, Reward
from gears_engine.runtime.delivery import Delivery
from gears_engine.runtime.event_loop import wait_for
from gears_engine.runtime.failures import blaming, drop_frames
from gears_engine.runtime.reporter import OnEvent, Reporter, on_this_loop
from gears_engine.runtime.streaming import OnError, Prompt, stream_results
from gears_engine.search_run import SearchRun, Submission
from gears_engine.search_run import log as search_log
from gears_engine.startup.choices import AnyPath, checked_choices
from gears_engine.startup.session import Session, open_session

ImageLike: TypeAlias = Any
"""A path, a file's bytes, a PIL image, an array of [height, width, channels] or a `Picture`."""

_PLANNING_THREADS = 4
"""More than one, so that a short plan need not wait for a long one."""


class Engine:
    """Runs searches on one device. Its methods may be called from any thread, and concurrent searches share passes."""

    def __init__(self, session: Session) -> None:
        """Use `from_pretrained`, unless you open the session yourself. Closing the engine closes it."""
        self.spec = session.spec
        self.settings = session.settings
        self.executor = session.executor
        self.environment = session.environment
        """What this engine runs on and with, as JSON values."""
        self.ready = session.ready
        """Done once the reward and the diagnoser have loaded too."""

        self._session = session
        self._loop = session.loop
        self._planner = session.planner
        self._own_estimate = session.planner.estimate(session.settings)
        self._planning_threads = ThreadPoolExecutor(_PLANNING_THREADS, "gears-planner")
        self._journal_writer = ThreadPoolExecutor(1, "gears-journal")
        self._arrivals = itertools.count()
        self._running = 0
        """The searches that have started and not ended. Only the event loop uses it."""
        self._delivery = Delivery()
        self._delivery.engine_threads = {self._loop.thread, self.executor.thread}
        # Re-entrant, because a signal handler may close the engine in the middle of `submit`.
        self._closing = threading.RLock()

        # They close in the opposite order: the device first, the callers' callbacks last.
        resources = ExitStack()
        resources.callback(self._delivery.close)
        resources.enter_context(self._journal_writer)
        resources.enter_context(self._planning_threads)
        resources.enter_context(session.resources)
        self._resources: ExitStack | None = resources
        atexit.register(self.close)

    @classmethod
    def from_pretrained(
        cls,
        model: AnyPath = "wan-1.3b",
        *,
        speed: str = "exact",
        lora: AnyPath | Iterable[AnyPath] | None = None,
        transformer: AnyPath | Iterable[AnyPath] | None = None,
        device: str | torch.device | None = None,
        reward: Reward | AnyPath | None = None,
        reward_template: AnyPath | None = None,
        diagnoser: Diagnoser | None = None,
        mllm_url: str | None = None,
        mllm_model: str | None = None,
        mllm_timeout: float | None = None,
        tuning: Tuning | None = None,
        **settings: Any,
    ) -> Self:
        """Load a named model, a diffusers folder or a hub id. `settings` are fields of `Settings`.

        `lora` is a `FILE[:SCALE]`, or several.
        """
        choices = checked_choices(
            model,
            speed=speed,
            lora=lora,
            transformer=transformer,
            device=device,
            reward=reward,
            reward_template=reward_template,
            diagnoser=diagnoser,
            mllm_url=mllm_url,
            mllm_model=mllm_model,
            mllm_timeout=mllm_timeout,
            tuning=tuning,
            **settings,
        )
        return cls(open_session(choices))

    @property
    def fault(self) -> DeviceError | None:
        """Why the device cannot be used any more, or None while it is sound."""
        return self.executor.worker.fault

    def submit(
        self,
        prompt: Prompt,
        *,
        seed: int | None = None,
        image: ImageLike | None = None,
        on_event: OnEvent | None = None,
        journal: Journal | None = None,
        **settings: Any,
    ) -> Future[Result]:
        """Start a search and return at once. `settings` change the engine's for this search only.

        What only planning can find, such as a budget that is too small, is raised by the future.
        """
        item = _as_item(prompt, seed, image)
        arguments.require("journal", journal, Journal | None, "a Journal")
        _require_listener(on_event)
        asked = self._asked(settings, item.image)
        self.spec.require_image_fits(has_image=item.image is not None)
        if item.image is not None:  # From now on the caller may overwrite its file.
            item = replace(item, image=item.image.in_memory())
        reporter = Reporter(on_event, item, self.spec.fps) if on_event else None

        # A search that reached the loop after `close` had emptied it would never end.
        with self._closing:
            self._require_open()
            submission = Submission(next(self._arrivals), item, journal, reporter)
            search = self._loop.submit(self._search(submission, asked))
            return self._delivery.future_of(search, reporter.thread if reporter else None)

    def window(self, **settings: Any) -> int:
        """How many searches at once keep the device busy."""
        self._require_open()
        return 2 * self.executor.slots(self._planner.checked(settings))

    def settings_for(self, *, image: ImageLike | None = None, **settings: Any) -> Settings:
        """What such a search would run with, before planning fills in what is left open."""
        picture = None if image is None else Picture.of(image)
        return self._asked(settings, picture) or self._planner.checked({})

    def estimate(self, *, image: ImageLike | None = None, **settings: Any) -> Estimate:
        """How long one search with `settings` should take, at the pace that this device showed while warming up."""
        picture = None if image is None else Picture.of(image)
        asked = self._asked(settings, picture)
        return self._own_estimate if asked is None else self._planner.estimate(asked)

    def generate(
        self,
        prompt: Prompt,
        *,
        seed: int | None = None,
        image: ImageLike | None = None,
        on_event: OnEvent | None = None,
        **settings: Any,
    ) -> Result:
        """Run one search, and wait for it."""
        self._delivery.forbid_on_engine_threads("wait for a search")
        return wait_for(self.submit(prompt, seed=seed, image=image, on_event=on_event, **settings))

    async def agenerate(
        self,
        prompt: Prompt,
        *,
        seed: int | None = None,
        image: ImageLike | None = None,
        on_event: OnEvent | None = None,
        **settings: Any,
    ) -> Result:
        """Run one search without blocking the caller's event loop. `on_event` runs on that loop."""
        arguments.require_function("on_event", on_event)
        listener = on_this_loop(on_event) if on_event else None
        # Checking a photo takes a tenth of a second.
        picture = None if image is None else await asyncio.to_thread(Picture.of, image)
        search = self.submit(prompt, seed=seed, image=picture, on_event=listener, **settings)
        return await asyncio.wrap_future(search)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        seed: int | None = None,
        image: ImageLike | None = None,
        ordered: bool = True,
        on_event: OnEvent | None = None,
        on_error: OnError | None = None,
        journals: Callable[[Item], Journal] | None = None,
        **settings: Any,
    ) -> Iterator[Result]:
        """Read `prompts` only as far ahead as keeps the device busy, and yield results in order or as they finish.

        A failed item does not stop the others. It goes to `on_error` or, without one, is raised after the last result.
        """
        self._delivery.forbid_on_engine_threads("wait for a search")
        if isinstance(prompts, str | Item):
            raise InputError("generate_many takes a collection of prompts; for a single one use generate")
        remaining = arguments.iterator("prompts", prompts)
        arguments.require("ordered", ordered, int, "True or False")
        arguments.require_function("on_error", on_error)
        arguments.require_function("journals", journals)
        _require_listener(on_event)
        checked_seed(seed)
        picture = None if image is None else Picture.of(image).in_memory()
        window = self.window(**settings)

        def submit(prompt: Prompt) -> Future[Result]:
            item = _as_item(prompt, seed, picture)
            with blaming("journals", GearsError):
                journal = journals(item) if journals else None
            return self.submit(item, on_event=on_event, journal=journal, **settings)

        def results() -> Iterator[Result]:
            if settings:  # Settings that cannot be planned are one error, and not one for each prompt.
                self._planner.planned(self._planner.checked(settings))
            yield from stream_results(remaining, submit, window=window, ordered=ordered, on_error=on_error)

        return results()

    def diagnose(self, case: Case) -> Diagnosis:
        """Ask the engine's diagnoser about one case, outside any search."""
        self._delivery.forbid_on_engine_threads("wait for a diagnosis")
        with self._closing:
            self._require_open()
            asking = self._loop.submit(self.executor.diagnose(case))
            diagnosis = self._delivery.future_of(asking)
        return wait_for(diagnosis)

    def close(self) -> None:
        """Stop all searches and free the models."""
        self._delivery.forbid_on_engine_threads("close the engine")
        with self._closing:
            resources = self._resources
            self._resources = None
        if resources:
            atexit.unregister(self.close)
            resources.close()

    async def aclose(self) -> None:
        """`close`, without blocking the caller's event loop."""
        self._delivery.forbid_on_engine_threads("close the engine")
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _require_open(self) -> None:
        if self._resources is None:
            raise ClosedError()

    def _asked(self, changes: dict[str, Any], image: Picture | None) -> Settings | None:
        """The settings of one search, or None if they are the engine's own."""
        size_is_open = not self._session.size_is_given and changes.get("size") is None
        if image is not None and size_is_open:
            size = self.spec.size_for_image(image.width, image.height, self.settings.size)
            if size != self.settings.size:
                changes = {**changes, "size": size}
        return self._planner.checked(changes) if changes else None

    async def _search(self, submission: Submission, asked: Settings | None) -> Result:
        self._running += 1
        try:
            settings, estimate = await self._planned(asked)
            search = SearchRun(self._session, submission, settings, estimate, self._has_one_search)
            with blaming(f"the search with the method {settings.method}"):
                return await search.run(self._journal_writer)
        except GearsError as error:
            drop_frames(error)
            search_log.info("Search %d fails: %s", submission.number, str(error))
            raise
        except asyncio.CancelledError:
            search_log.info("Search %d is cancelled", submission.number)
            raise
        finally:
            self._running -= 1

    def _has_one_search(self) -> bool:
        return self._running == 1

    async def _planned(self, asked: Settings | None) -> tuple[Settings, Estimate]:
        if asked is None:
            return self.settings, self._own_estimate
        with blaming("planning the search"):
            planning = self._planning_threads.submit(self._planner.planned_with_estimate, asked)
            settings, estimate = await asyncio.wrap_future(planning)
        # A method that fails on a plan's made-up scores takes its turn like a usual search.
        return settings, estimate or replace(self._own_estimate, is_open_ended=True)


def _as_item(prompt: Prompt, seed: int | None, image: ImageLike | None) -> Item:
    """An item's own seed and image come before those of the call."""
    item = prompt if isinstance(prompt, Item) else Item(prompt)
    if item.image is None and image is not None:
        item = replace(item, image=Picture.of(image))
    return item.seeded(checked_seed(seed))


def _require_listener(on_event: OnEvent | None) -> None:
    arguments.require_function("on_event", on_event)
    if inspect.iscoroutinefunction(on_event):
        raise InputError("on_event can be an async function only in agenerate; give a plain function")

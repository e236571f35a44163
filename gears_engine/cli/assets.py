"""The files that a run needs, for the commands that fetch and check them."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError

from gears_engine import loading
from gears_engine.diagnosis import worker
from gears_engine.models import assets, videoalign
from gears_engine.models.catalog import ModelSpec
from gears_engine.models.hub import fetch
from gears_engine.settings import Settings

Fetch = Callable[[], object]
"""Finds or downloads an asset, and returns where it is."""


def needed(
    spec: ModelSpec, settings: Settings, arguments: argparse.Namespace, diagnosers: Sequence[str]
) -> Iterator[tuple[str, Fetch]]:
    """`diagnosers` are the local models among which the run will choose."""

    def negative_prompt() -> str:
        return f"{len(assets.wan_negative_prompt())} characters"

    if settings.lacks_negative_prompt:
        yield "negative prompt", negative_prompt
    reward = arguments.reward or loading.default_reward(spec)
    if reward != "mini":
        template = Path(arguments.reward_template) if arguments.reward_template else None
        yield "reward and template", lambda: videoalign.locate_videoalign(reward, template).checkpoint
    yield "model", lambda: loading.download_model(spec).folder
    for name in diagnosers:
        yield "local diagnoser", functools.partial(lambda name: fetch(name, worker.FILES).folder, name)


def is_absent(error: Exception) -> bool:
    """Whether `error` is that of an asset that `offline` did not let in."""
    return isinstance(error.__cause__, LocalEntryNotFoundError)


@contextmanager
def offline() -> Iterator[None]:
    """Inside, an asset that is not in a cache is an error."""
    import pooch

    def refuse(*_: Any) -> None:
        raise LocalEntryNotFoundError("it is not in the cache")

    with (
        patch.multiple(constants, HF_HUB_OFFLINE=True),
        patch.object(pooch.HTTPDownloader, "__call__", refuse),
    ):
        yield

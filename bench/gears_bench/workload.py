"""The job that speed is measured on: one set of weights, prompts and MLLM replies for the engine and all baselines."""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from gears_bench.random_backbone import is_published, random_modules
from gears_bench.random_reward import random_videoalign
from gears_bench.random_tiny_decoder import random_tiny_network
from gears_bench.random_weights import random_picture
from gears_bench.scripted_text import NEGATIVE_PROMPT, WORDS, ScriptedDiagnoser
from gears_engine import Engine, Item, Reward, Tuning, mini
from gears_engine.cli.options import settings_from
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import at_speed
from gears_engine.host.allocator import free_garbage
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder import files as tiny_files
from gears_engine.models.tiny_decoder.decoder import TinyDecoder
from gears_engine.models.tiny_decoder.network import TinyNetwork
from gears_engine.models.tiny_decoder.previews import Previews
from gears_engine.startup.checked_backbone import build_backbone
from gears_engine.startup.hardware import choose_device, default_dtype
from gears_engine.startup.kernel_choice import choose_kernels
from gears_engine.startup.load import Models, set_speed
from gears_engine.startup.needs import download_model
from gears_engine.startup.session import open_session_on
from gears_engine.weights.checkpoint import load_modules
from gears_engine.weights.tensors import read_file
from gears_kernels import attention
from gears_kernels.kernel import Probe
from gears_kernels.verification import verify

_FILLER_STARTS = 300
"""Each item is lengthened from another place in `WORDS`, up to this many."""
_FIRST_SEED = 42
_PROMPTS = (
    "a koala playing piano",
    "a rabbit in a purple robe walking through a fantasy landscape",
    "waves on a beach at sunset, in cyberpunk style",
    "a red tram turning a corner in the rain",
)


T = TypeVar("T")


class Job(NamedTuple):
    items: Sequence[Item]
    changes: dict[str, Any]
    """To the workload's settings."""


def _with_one_expert(spec: ModelSpec) -> ModelSpec:
    """Both have one shape, and two would not fit beside the baselines' copies. `gears-bench command` runs both."""
    if spec.experts == 1:
        return spec
    defaults = replace(spec.defaults, boundary=None, guidance_2=None)
    return replace(spec, experts=1, defaults=defaults)


class Workload:
    """The published models get random weights at the published shapes. Any other model is loaded as it is."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        spec = _with_one_expert(describe(arguments.model))
        self.spec = spec
        self._asked = settings_from(arguments)
        self.settings = spec.settings(**self._asked)
        if self.settings.negative_prompt is None:
            self.settings = replace(self.settings, negative_prompt=NEGATIVE_PROMPT)
        self.device = choose_device(arguments.device, spec, self.settings)
        self.tuning = Tuning(attention=arguments.attention, max_batch=arguments.max_batch)
        self.speed: str = arguments.speed
        self.diagnoser = ScriptedDiagnoser()
        self.is_random = is_published(spec)

        started = time.perf_counter()
        dtype = default_dtype(self.device, spec)
        self.reward: Reward
        if self.is_random:
            self.modules = random_modules(spec, self.device, dtype)
            self.reward = random_videoalign(self.device, default_dtype(self.device))
        else:
            folder = download_model(spec).folder
            self.modules = load_modules(spec, folder, self.device, dtype)
            self.reward = mini.MiniReward()
        self.synchronize()
        self.weights_seconds = time.perf_counter() - started

    @functools.cached_property
    def library(self) -> str:
        """The best attention that can be had without this engine, if need be by handing it bf16 in place of fp16."""
        if self.device.type != "cuda":
            return "sdpa"
        probe = Probe(self.device, default_dtype(self.device), self.spec.heads, self.spec.head_dim)
        for name in attention.BACKENDS:
            if name == "hopper":  # This engine's own.
                continue
            with contextlib.suppress(Exception):
                verify(attention.kernel(name), probe)
                return name
        return "sdpa"

    @functools.cached_property
    def tiny_network(self) -> TinyNetwork:
        if self.is_random:
            return random_tiny_network(self.spec, self.device)
        file = tiny_files.locate(self.spec, download_model(self.spec).folder)
        return TinyNetwork.from_tensors(read_file(file)).to(self.device)

    def items(self, count: int, words: int = 0, has_image: bool = False) -> list[Item]:
        """No two prompts of a published model are alike, so each is encoded. Each has at least `words`."""
        prompts = self.spec.sample_prompts() or _PROMPTS
        needs_image = has_image or self.spec.takes_image == "required"
        image = Picture.of(random_picture(self.settings.size)) if needs_image else None
        items = []
        for number in range(count):
            own_words = prompts[number % len(prompts)].split()
            would_repeat = self.is_random and number >= len(prompts)
            fewest_added = 1 if would_repeat else 0
            added_count = max(words - len(own_words), fewest_added)
            start = number % _FILLER_STARTS
            added_words = WORDS[start : start + added_count]
            prompt = " ".join([*own_words, *added_words])
            items.append(Item(prompt, seed=_FIRST_SEED + number, image=image))
        return items

    def engine(self, tuning: Tuning | None = None, speed: str | None = None) -> Engine:
        """On the workload's weights, which are loaded once for all contenders. It has no self-check."""
        speed = speed or self.speed
        ops, tuning = choose_kernels(self.spec, self.device, speed, tuning or self.tuning, self.settings.geometry)
        backbone = build_backbone(self.spec, self.modules, ops, tuning)
        dtype = backbone.dtype
        # Random weights agree with nothing, so the tiny decoder's guard is left out.
        backbone.previews = Previews(lambda: TinyDecoder(self.tiny_network, dtype, ops), is_trusted=True)
        speed_record = set_speed(backbone, speed, self.settings)
        models = Models(backbone, self.reward, tuning, record=speed_record)
        settings = self.settings.changed(**self.savings(speed))
        return Engine(open_session_on(models, self.spec, settings, self.diagnoser))

    def savings(self, speed: str) -> dict[str, Any]:
        """The settings that a tier adds to those that were asked for."""
        in_tier = at_speed(speed, self._asked, self.spec.defaults)
        return {name: value for name, value in in_tier.items() if value != self._asked[name]}

    def release_memory(self) -> None:
        """Free what an earlier contender left behind, so that it does not count towards the next one's peak."""
        free_garbage()

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        self.synchronize()
        started = time.perf_counter()
        outcome = work()
        self.synchronize()
        return time.perf_counter() - started, outcome

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

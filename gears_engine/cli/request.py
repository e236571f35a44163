"""What the flags of `gears generate` ask for, checked as far as it can be before any model loads."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gears_engine.cli import options
from gears_engine.cli.shell import say
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import Settings
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec
from gears_engine.prompts import ImageRules, items_from_texts, read_items, unique
from gears_engine.runs.identity import Identity, identify
from gears_engine.runs.layout import Record
from gears_engine.runs.locks import Shard
from gears_engine.runs.manifest import find_manifest


@dataclass(frozen=True)
class Request:
    arguments: argparse.Namespace
    """With the defaults of the folder, if it has begun."""
    manifest: Record | None
    shard: Shard
    items: list[Item]
    """Those of all shards."""
    spec: ModelSpec
    settings: Settings
    engine_options: dict[str, Any]

    def identity(self) -> Identity:
        has_images = any(item.image is not None for item in self.items)
        identity = identity_from(self.arguments, self.spec, self.settings, has_images=has_images)
        asks_the_server = self.arguments.mllm_url and not self.arguments.mllm_model
        if self.manifest and asks_the_server and not self.arguments.dry_run:
            import asyncio

            # Asked before anything loads, so that a change is refused at once. A finished run needs no answer.
            served_model = asyncio.run(self.engine_options["diagnoser"].served_model())
            identity = identity.with_mllm_named(served_model)
        return identity

    def count_by_settings(self, items: Iterable[Item]) -> Counter[Settings]:
        """How many of `items` run with which settings. They differ where the size follows each item's image."""
        follows_image = self.arguments.size is None
        shapes = Counter(item.image.size if item.image and follows_image else None for item in items)
        counts: Counter[Settings] = Counter()
        for shape, count in shapes.items():
            size = self.spec.size_for_image(*shape, self.settings.size) if shape else None
            counts[self.settings.changed(size=size)] += count
        return counts


def read_request(arguments: argparse.Namespace) -> Request:
    shard = _shard(arguments.shard)
    manifest = find_manifest(arguments.out) if arguments.out else None
    arguments = with_the_folders_defaults(arguments, manifest)
    if not arguments.prompt and arguments.prompts is None:
        raise InputError("give a prompt, or a file of them with --prompts FILE")

    spec = describe(arguments.model)
    settings = options.settings_for(spec, arguments)
    items = _items(arguments, _image_rules(arguments.image, spec, manifest))
    return Request(arguments, manifest, shard, items, spec, settings, options.engine_from(arguments))


def with_the_folders_defaults(arguments: argparse.Namespace, manifest: Record | None) -> argparse.Namespace:
    """A folder keeps the defaults of the release that began it, so that the same command still means the same."""
    if manifest is None:
        return arguments
    defaults = {"seed": manifest["default_seed"], **manifest["former_defaults"]}
    if arguments.mllm_url is None:
        defaults["mllm_model"] = _chosen_local_mllm(manifest)
    values = dict(vars(arguments))
    for name, default in defaults.items():
        if values.get(name) is None:
            values[name] = default
    return argparse.Namespace(**values)


def _chosen_local_mllm(manifest: Record) -> str | None:
    """The one that an earlier command ran on a GPU. Left to itself, another GPU or release may choose differently."""
    from gears_engine.diagnosis.local import MODELS

    if not manifest["environments"]:
        return None
    diagnoser = manifest["environments"][-1].get("diagnoser") or {}
    # A named model always runs on the GPU, so one that had no room there is left to be chosen again.
    was_on_a_gpu = diagnoser.get("kind") == "local" and diagnoser.get("device") != "cpu"
    return diagnoser["model"] if was_on_a_gpu and diagnoser.get("model") in MODELS else None


def identity_from(
    arguments: argparse.Namespace, spec: ModelSpec, settings: Settings, *, has_images: bool = False
) -> Identity:
    """For the flags of `options.add_settings` and `options.add_engine`."""
    return identify(
        spec,
        settings,
        speed=arguments.speed,
        loras=arguments.lora,
        transformer=arguments.transformer,
        reward=arguments.reward,
        reward_template=arguments.reward_template,
        mllm_model=arguments.mllm_model,
        mllm_server=arguments.mllm_url is not None,
        size_follows_image=arguments.size is None if has_images else None,
    )


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if match:
        index = int(match[1])
        total = int(match[2])
        if index < total:
            return Shard(index, total)
    raise InputError(f"--shard must be I/N with I from 0 to N - 1, such as 0/8, not {text!r}")


def _image_rules(image: str | None, spec: ModelSpec, manifest: Record | None) -> ImageRules:
    if image is not None:
        spec.require_image_fits(True)
    takes_images = spec.takes_image != "never"
    had_no_image_column = manifest is not None and not manifest["image_column"]
    return ImageRules(
        default=None if image is None else Picture.of(image),
        is_read=takes_images,
        refuses_column=not takes_images and not had_no_image_column,
        require_fit=spec.require_image_fits,
    )


def _items(arguments: argparse.Namespace, images: ImageRules) -> list[Item]:
    given: list[Item] = []
    if arguments.prompt:
        given += items_from_texts(arguments.prompt, arguments.seed, arguments.videos_per_prompt, images)
    if arguments.prompts is not None:
        given += read_items(arguments.prompts, arguments.seed, arguments.videos_per_prompt, images)
    items = unique(given)
    repeats = len(given) - len(items)
    if repeats:
        say(f"{repeats} items repeat an earlier one exactly, and are made once.")
    return items

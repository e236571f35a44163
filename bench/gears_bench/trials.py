"""The prompts and seeds of a comparison of quality."""

import argparse
import itertools
from dataclasses import replace

from gears_bench import output
from gears_engine.cli import options
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item
from gears_engine.core.pictures import Picture
from gears_engine.models.catalog import NAMED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", metavar="FILE", help="as for gears generate (mini's own 36)")
    parser.add_argument("--image", metavar="FILE", help="the first frame for prompts that have none of their own")
    parser.add_argument("--searches", type=int, default=144, metavar="N", help="prompts repeat with new seeds (144)")
    parser.add_argument("--seed", type=int, default=100_000, help="of the first search (100000)")
    output.add_arguments(parser)
    options.add_settings(parser, model="mini")
    options.add_engine(parser)


def items(arguments: argparse.Namespace) -> list[Item]:
    if arguments.searches < 2:
        raise InputError("a confidence interval needs at least 2 searches")
    prompts = _prompts(arguments)
    if arguments.image:
        image = Picture.of(arguments.image)
        prompts = [replace(item, image=item.image or image) for item in prompts]
    # Every search has a seed of its own, since searches that shared one would share their noise.
    seeds = range(arguments.seed, arguments.seed + arguments.searches)
    return [replace(item, seed=seed) for seed, item in zip(seeds, itertools.cycle(prompts), strict=False)]


def _prompts(arguments: argparse.Namespace) -> list[Item]:
    from gears_engine.prompts import read_items

    if arguments.prompts:
        return list(read_items(arguments.prompts, 0))
    named = NAMED.get(arguments.model)
    own_prompts = named.sample_prompts() if named else ()
    if not own_prompts:
        raise InputError("name a file of prompts with --prompts")
    return [Item(prompt) for prompt in own_prompts]

"""Compares search settings on the same items, with the statistics of `gears compare`."""

import math
import multiprocessing
import os
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from gears_bench.output import Figures
from gears_engine import Engine, Item, Result, Scores, Settings
from gears_engine.core.errors import InputError
from gears_engine.core.scoring import ROLES
from gears_engine.runs.compare.intervals import mean_by_prompt, paired_by_prompt

_VIDEOS_WORTH_PROCESSES = 100
_MOST_PROCESSES = 8


class Prices(NamedTuple):
    """What other work counts as, in full-size passes. Each includes the scoring."""

    decode: float
    preview: float


class _Search(NamedTuple):
    """What was measured of one search."""

    costs: dict[str, float]
    parts: dict[str, float]
    """The scores of which the total is made."""
    qualities: dict[str, float | None]
    """The measures on which rows are compared."""


def held_out_pool(videos: int) -> Executor:
    """Where to take the held-out measure, which keeps a core busy for longer than a GPU needs for the search."""
    if videos < _VIDEOS_WORTH_PROCESSES:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(
        max_workers=min(_MOST_PROCESSES, os.cpu_count() or 1),
        mp_context=multiprocessing.get_context("spawn"),  # A fork would inherit the engine's threads and CUDA state.
        initializer=torch.set_num_threads,
        initargs=(1,),
    )


class Comparison:
    """Gathers the rows as they run, and gives the figures of those that have."""

    def __init__(self, items: Sequence[Item], rows: Sequence[str], references: Sequence[str], prices: Prices) -> None:
        self._items = items
        self._prompts = [item.prompt for item in items]
        self._rows = rows
        self._references = references
        self._prices = prices
        self._searches: dict[str, list[_Search]] = {}

    def run_row(
        self, name: str, engine: Engine, changes: Mapping[str, Any], settings: Settings, pool: Executor
    ) -> None:
        """`settings` are the engine's with `changes`."""
        spec = engine.spec
        small_geometry = settings.small_geometry or settings.geometry
        small_pass_price = spec.pass_flops(small_geometry) / spec.pass_flops(settings.geometry)
        held_out_measure = spec.held_out_measure()
        searches = []
        held_out = []
        for result in engine.generate_many(self._items, **changes):
            scores = result.scores
            total = _total_under(engine.settings.reward_weights, scores, own_weights=settings.reward_weights)
            named = {f"named.{score_name}": score for score_name, score in scores.named.items()}
            search = _Search(
                costs=self._costs(result, small_pass_price),
                parts={role: getattr(scores, role) for role in ROLES},
                qualities={"total": total, **named},
            )
            searches.append(search)
            if held_out_measure:
                held_out.append((search, pool.submit(held_out_measure, result.video, result.prompt)))
        for search, measuring in held_out:
            search.qualities["held_out"] = measuring.result()
        self._searches[name] = searches

    def figures(self) -> Figures:
        finished = [name for name in self._rows if name in self._searches]
        against, *further_references = self._references
        prices = self._prices
        figures = {
            "searches": len(self._items),
            "prompts": len(set(self._prompts)),
            "against": against,
            "note": "pairs are a mean and the half-width of its 95% interval, both over the prompts' means",
            "cost": (
                f"pass_equivalents is nfe + {prices.decode:g} * decodes, scoring included; MLLM calls are not in it. "
                f"A half-size pass counts by its FLOPs, and a tiny decode as its scoring, {prices.preview:.2g}"
            ),
            "quality": {name: self._means(name) | self._gains(name, against) for name in finished},
        }
        for reference in further_references:
            figures[f"against {reference}"] = {name: self._gains(name, reference) for name in finished}
        if len(finished) < len(self._rows):
            figures["unfinished"] = [name for name in self._rows if name not in finished]
        return figures

    def _costs(self, result: Result, small_pass_price: float) -> dict[str, float]:
        cost = result.cost
        passes = cost.nfe - cost.small_nfe + small_pass_price * cost.small_nfe
        full_decodes = cost.decodes - cost.preview_decodes
        decoding = self._prices.decode * full_decodes + self._prices.preview * cost.preview_decodes
        return {
            "nfe": cost.nfe,
            "small_nfe": cost.small_nfe,
            "decodes": cost.decodes,
            "preview_decodes": cost.preview_decodes,
            "pass_equivalents": passes + decoding,
            "mllm_calls": cost.mllm_calls,
            "fallbacks": len(result.fallbacks),
        }

    def _means(self, row: str) -> Figures:
        searches = self._searches[row]
        figures: Figures = {}
        for name in searches[0].costs:
            figures[name] = statistics.fmean(search.costs[name] for search in searches)
        for role in ROLES:
            figures[role] = mean_by_prompt([search.parts[role] for search in searches], self._prompts).mean
        for name in searches[0].qualities:
            figures[name] = mean_by_prompt(self._values(row, name), self._prompts)
        return figures

    def _gains(self, row: str, reference: str) -> Figures:
        """The paired differences in quality, and the wins, ties and losses."""
        if reference not in self._searches:
            return {}
        figures: Figures = {}
        for name in self._searches[row][0].qualities:
            paired = paired_by_prompt(self._values(row, name), self._values(reference, name), self._prompts)
            figures[f"{name}_gain"] = paired.difference
            figures[f"{name}_win_tie_loss"] = (paired.wins, paired.ties, paired.losses)
        return figures

    def _values(self, row: str, quality: str) -> list[float | None]:
        return [search.qualities.get(quality) for search in self._searches[row]]


def _total_under(weights: Sequence[float], scores: Scores, own_weights: Sequence[float]) -> float:
    """A row may search under weights of its own, but totals under different weights cannot be compared."""

    def weighted_by(chosen: Sequence[float]) -> float:
        return sum(weight * getattr(scores, role) for weight, role in zip(chosen, ROLES, strict=True))

    if weights == own_weights:
        return scores.total
    if not math.isclose(weighted_by(own_weights), scores.total, abs_tol=1e-9):
        raise InputError("a row can have reward_weights of its own only if the reward gives VQ, MQ and TA")
    return weighted_by(weights)

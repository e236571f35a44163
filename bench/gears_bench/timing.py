"""Times searches, on the engine and on the baselines."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from gears_bench.baseline_executor import WARM_UP_CALLS, Baseline
from gears_bench.compiles import count_compiles
from gears_bench.output import Figures
from gears_bench.workload import Job, Workload
from gears_engine import Engine, Item, Settings, Tuning
from gears_engine.core.pictures import Picture
from gears_engine.search.planning import planned_cost

_SUSTAINED_FLOPS = 1.4e15
"""About two seconds in 16 bits: long enough for the card to settle at its power limit."""

_STEPS_WITH_EVERY_FORM = 4
"""Enough for a step at half size, one at full size, and one that reuses its guidance."""

_StageSeconds = Mapping[str, float]


def short_steps(workload: Workload, settings: Settings) -> int:
    """For one sample that shows the time of a pass."""
    if settings.timesteps:
        return settings.steps
    pass_flops = workload.spec.pass_flops(settings.geometry)
    steps = round(_SUSTAINED_FLOPS / settings.branches / pass_flops)
    return min(settings.steps, max(2, steps))


def time_engine(workload: Workload, engine: Engine, job: Job) -> Figures:
    """Idle time is the wall time in which the device had no stage to work on."""
    settings = workload.settings.changed(**job.changes)
    engine.generate(_warm_up_item(job), **(job.changes | _warm_up_changes(settings)))
    before = engine.executor.stage_seconds()

    def work() -> _StageSeconds:
        # One result at a time, as the command line takes them, so that no video is held.
        for _ in engine.generate_many(job.items, **job.changes):
            pass
        after = engine.executor.stage_seconds()
        return {stage: seconds - before.get(stage, 0) for stage, seconds in after.items()}

    with count_compiles() as compiles:
        figures, stages = _timed(workload, settings, len(job.items), work)

    figures["attention"] = engine.environment["kernels"]["attention"]
    precision = engine.environment.get("precision")
    if precision:
        kept_layers = precision["kept_in_16_bits"].values()
        figures["layers_kept_in_16_bits"] = sum(len(layers) for layers in kept_layers)
    idle_seconds = figures["seconds"] - sum(stages.values())
    figures["idle_seconds"] = idle_seconds
    figures["idle_percent"] = 100 * idle_seconds / figures["seconds"]
    figures["compiles_after_warm_up"] = compiles.total()
    return figures


def time_baseline(workload: Workload, baseline: Baseline, job: Job) -> Figures:
    settings = workload.settings.changed(**job.changes)
    one_sample = settings.changed(**_warm_up_changes(settings))

    def warm_up() -> None:
        sample = baseline.search(_warm_up_item(job), one_sample)
        clean_latent, _ = sample.latent.state
        for _ in range(WARM_UP_CALLS - 1):
            baseline.decode_latent(clean_latent)

    warm_up_seconds, _ = workload.timed(warm_up)
    baseline.stages.clear()

    def work() -> _StageSeconds:
        for item in job.items:
            baseline.search(item, settings)
        return baseline.stages

    with count_compiles() as compiles:
        figures, _ = _timed(workload, settings, len(job.items), work)
    figures["attention"] = baseline.attention
    figures["warm_up_seconds"] = warm_up_seconds
    figures["compiles_after_warm_up"] = compiles.total()
    return figures


def time_by_parts(workload: Workload, baseline: Baseline, job: Job) -> Figures:
    """One of the job's searches, scaled up from a sample of a few steps."""
    settings = workload.settings.changed(**job.changes)
    few_steps = {"method": "base", "steps": short_steps(workload, settings)}
    sample = time_baseline(workload, baseline, Job(job.items[:1], few_steps))

    search_seconds = sum_of_parts(sample, settings)
    figures: Figures = {"timed": "sum of parts", **_rates(workload, settings, search_seconds)}
    for name in ("ms_per_pass", "ms_per_decode", "attention", "warm_up_seconds"):
        figures[name] = sample[name]
    return figures


def sum_of_parts(sample: Figures, settings: Settings) -> float:
    """Seconds for a search with `settings`, from the timing of one sample."""
    cost = planned_cost(settings)
    denoising = cost.nfe * sample["ms_per_pass"] / 1000
    evaluating = cost.decodes * (sample["decode_seconds"] + sample["score_seconds"])
    prompts = 1 + cost.mllm_calls  # Each reply of the MLLM is a new prompt to encode.
    encoding = prompts * sample["text_seconds"]
    return denoising + evaluating + encoding


def ablation(workload: Workload) -> dict[str, Figures]:
    """Time per pass as the optimisations are switched on one after another."""
    switches: dict[str, dict[str, Any]] = {
        "torch references, SDPA": {},
        "fused kernels": {"fused_kernels": True},
        "the best attention": {"attention": workload.tuning.attention},
        "padding folded into one key": {"fold_padding": True},
        "output projection folded into values": {"fold_values": True},
        "first block shared by the branches": {"share_first_block": True},
        "torch.compile": {"compile": True},
        "CUDA graphs": {"graphs": True},
    }
    tuning = Tuning(max_batch=workload.tuning.max_batch, graphs=False).plain()
    few_steps = {"method": "base", "steps": short_steps(workload, workload.settings)}
    job = Job(workload.items(1), few_steps)

    rows: dict[str, Figures] = {}
    for label, switch in switches.items():
        tuning = replace(tuning, **switch)
        with workload.engine(tuning, "exact") as engine:
            figures = time_engine(workload, engine, job)
        rows[label] = {"ms_per_pass": figures["ms_per_pass"]}
    _add_shares_of_saving(list(rows.values()))
    return rows


def _add_shares_of_saving(rows: list[Figures]) -> None:
    whole_saving = rows[0]["ms_per_pass"] - rows[-1]["ms_per_pass"]
    for before, after in pairwise(rows):
        saving = before["ms_per_pass"] - after["ms_per_pass"]
        after["share_of_saving_percent"] = 100 * saving / whole_saving


def _warm_up_changes(settings: Settings) -> dict[str, Any]:
    """For the shortest search that meets every form of pass and decode that `settings` need."""
    changes: dict[str, Any] = {"method": "base"}
    if settings.tiny_decoder:
        changes = {"method": "best-of-n", "population": 3}  # With fewer, all are finalists.
    if settings.timesteps is None:
        has_other_passes = settings.reuses_guidance or settings.progressive
        changes["steps"] = _STEPS_WITH_EVERY_FORM if has_other_passes else 1
    return changes


def _warm_up_item(job: Job) -> Item:
    """As long as the job's first prompt, but another, so that no timed prompt or image is in the cache."""
    first = job.items[0]
    backwards = " ".join(reversed(first.prompt.split()))
    upside_down = None if first.image is None else Picture.of(first.image.pil().rotate(180))
    return Item(f"{len(job.items)} {backwards}", image=upside_down)


def _timed(
    workload: Workload,
    settings: Settings,
    searches: int,
    work: Callable[[], _StageSeconds],
) -> tuple[Figures, _StageSeconds]:
    """`work` runs that many `searches`, and returns the seconds of each stage."""
    on_gpu = workload.device.type == "cuda"
    cost = planned_cost(settings)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(workload.device)
    seconds, stages = workload.timed(work)

    figures: Figures = {
        "timed": "whole",
        "searches": searches,
        "nfe": cost.nfe,
        "small_nfe": cost.small_nfe,
        "decodes": cost.decodes,
        "preview_decodes": cost.preview_decodes,
        "seconds": seconds,
        **_rates(workload, settings, seconds / searches),
        "ms_per_pass": 1000 * stages["denoise"] / searches / cost.nfe,
        "ms_per_decode": 1000 * stages["decode"] / searches / cost.decodes,
    }
    for stage in ("denoise", "decode", "score", "text"):
        figures[f"{stage}_seconds"] = stages.get(stage, 0) / searches
    if on_gpu:
        figures["peak_gib"] = torch.cuda.max_memory_reserved(workload.device) / 2**30
    return figures, stages


def _rates(workload: Workload, settings: Settings, seconds: float) -> Figures:
    """TFLOP/s counts the transformer as the paper does, over the whole search."""
    flops = workload.spec.search_flops(planned_cost(settings), settings)
    return {
        "seconds_per_search": seconds,
        "videos_per_hour": 3600 / seconds,
        "tflops": flops / seconds / 1e12,
    }

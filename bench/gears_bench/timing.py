"""Times searches, on the engine and on the baselines."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from gears_bench.baselines import baseline
from gears_bench.compiles import count_compiles
from gears_bench.output import Figures
from gears_bench.workload import Workload
from gears_engine import Engine, Item, Tuning
from gears_engine.search import Context
from gears_engine.search.planning import planned_cost

_SHORT_STEPS = 10
"""At Wan's size, over two seconds: long enough for the card to settle at its power limit."""
_STAGES = ("denoise", "decode", "score", "text", "noise")


def time_engine(workload: Workload, engine: Engine, count: int) -> Figures:
    """`count` whole searches. Idle time is the wall time in which the device had no stage to work on."""
    before = engine.executor.stage_seconds()
    passes: list[int] = []
    with count_compiles() as compiles:
        # One result at a time, as the command line takes them, so that no video is held.
        figures = _timed(
            workload, count, lambda: passes.extend(r.nfe for r in engine.generate_many(workload.items(count)))
        )
    stages = {stage: seconds - before.get(stage, 0) for stage, seconds in engine.executor.stage_seconds().items()}
    precision = engine.environment.get("precision")
    idle = figures["seconds"] - sum(stages.values())
    return {
        **figures,
        "attention": engine.environment["kernels"]["attention"],
        **({"layers_kept_in_16_bits": sum(map(len, precision["kept_in_16_bits"].values()))} if precision else {}),
        "ms_per_pass": 1000 * stages["denoise"] / sum(passes),
        **{f"{stage}_seconds": stages[stage] / count for stage in _STAGES},
        "idle_seconds": idle,
        "idle_percent": 100 * idle / figures["seconds"],
        "compiles_after_warm_up": compiles.total(),
    }


def time_baseline(workload: Workload, name: str, count: int, whole: bool) -> Figures:
    """`count` whole searches or, unless `whole`, one search's time as the sum of its parts."""
    settings, (item,) = workload.settings, workload.items(1)
    started = time.perf_counter()
    with baseline(name, workload) as runner:
        runner.search(item, replace(settings, method="base", steps=1))
        warm_up = time.perf_counter() - started

        ctx = Context(runner, item, replace(settings, steps=_SHORT_STEPS))
        latents = []
        rollout = _seconds(workload, lambda: latents.append(asyncio.run(ctx.rollout(ctx.noise("timed")))))
        decode = _seconds(workload, lambda: runner.decode(latents[0].state[0]))
        parts = {
            "ms_per_pass": 1000 * rollout / ctx.cost.nfe,
            "decode_seconds": decode * planned_cost(settings).decodes,
        }
        if whole:
            runner.embed.cache_clear()
            figures = _timed(
                workload, count, lambda: [runner.search(item, settings).valid for item in workload.items(count)]
            )
        else:
            cost = planned_cost(settings)
            evaluation = _seconds(workload, lambda: asyncio.run(ctx.score(latents[0])))
            text = _seconds(workload, lambda: runner.embed("another prompt"))
            total = cost.nfe * rollout / ctx.cost.nfe + cost.decodes * evaluation + (1 + cost.mllm_calls) * text
            figures = {"timed": "sum of parts", **_rates(workload, total)}
    return {
        **figures,
        **parts,
        "attention": "sdpa" if name == "stock" else workload.library,
        "warm_up_seconds": warm_up,
    }


def ablation(workload: Workload) -> dict[str, Figures]:
    """Time per pass as the optimisations are switched on one after another."""
    full = workload.tuning
    switches: dict[str, dict[str, object]] = {
        "torch references, SDPA": {},
        "fused kernels": {"fused_kernels": True},
        "the best attention": {"attention": full.attention},
        "padding folded into one key": {"fold_padding": True},
        "output projection folded into values": {"fold_values": True},
        "first block shared by the branches": {"share_first_block": True},
        "torch.compile": {"compile": True},
        "CUDA graphs": {"graphs": True},
    }
    tuning = Tuning("sdpa", full.max_batch, False, False, False, False, False, False)
    rows: dict[str, Figures] = {}
    for label, change in switches.items():
        tuning = replace(tuning, **change)  # type: ignore[arg-type]
        with workload.engine(tuning, "exact") as engine:
            rows[label] = {"ms_per_pass": _ms_per_pass(engine, *workload.items(1))}
    times = [row["ms_per_pass"] for row in rows.values()]
    for row, before in zip(list(rows.values())[1:], times, strict=False):
        row["share_of_saving_percent"] = 100 * (before - row["ms_per_pass"]) / (times[0] - times[-1])
    return rows


def _ms_per_pass(engine: Engine, item: Item) -> float:
    nfe = engine.generate(item, method="base", steps=_SHORT_STEPS).nfe
    return 1000 * engine.executor.stage_seconds()["denoise"] / nfe


def _seconds(workload: Workload, work: Callable[[], object]) -> float:
    workload.synchronize()
    started = time.perf_counter()
    work()
    workload.synchronize()
    return time.perf_counter() - started


def _timed(workload: Workload, count: int, work: Callable[[], object]) -> Figures:
    on_gpu = workload.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(workload.device)
    seconds = _seconds(workload, work)
    figures = {"timed": "whole", "searches": count, "seconds": seconds, **_rates(workload, seconds / count)}
    if on_gpu:
        figures["peak_gib"] = torch.cuda.max_memory_reserved(workload.device) / 2**30
    return figures


def _rates(workload: Workload, seconds: float) -> Figures:
    """TFLOP/s counts the transformer as the paper does, over the whole search."""
    flops = planned_cost(workload.settings).nfe * workload.spec.pass_flops(workload.settings.geometry)
    return {"seconds_per_search": seconds, "videos_per_hour": 3600 / seconds, "tflops": flops / seconds / 1e12}

"""The steps of `gears verify`. A step that fails becomes a row of the report, and the others still run."""

import resource
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from gears_engine.checks import thorough
from gears_engine.checks.comparison import Finding
from gears_engine.checks.probe import picture_for
from gears_engine.cli.shell import explain, say
from gears_engine.cli.verification.report import Report
from gears_engine.core.items import Item
from gears_engine.core.result import Result
from gears_engine.core.types import Case
from gears_engine.core.video import keyframes
from gears_engine.engine import Engine
from gears_engine.host.allocator import free_garbage
from gears_engine.rewards.videoalign import FetchedVideoAlign
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.startup.choices import Choices
from gears_engine.startup.environment import device_name, library_versions
from gears_engine.startup.fetch import Fetched, fetch_all
from gears_engine.startup.load import load_models
from gears_engine.startup.plan import Plan, make_plan
from gears_engine.startup.search_planner import completed
from gears_engine.startup.session import open_session

_GIB = 2**30
_REPLY_CHARACTERS_SHOWN = 120


def verify(choices: Choices) -> Report:
    report = Report()
    _compare_with_libraries(choices, report)
    free_garbage()
    with _step("search", report), Engine(open_session(choices)) as engine:
        _note_start_up(engine, report)
        result = _time_search(engine, report)
        with _step("MLLM reply", report):
            _ask_mllm(engine, result, report)
    return report


@contextmanager
def _step(check: str, report: Report) -> Iterator[None]:
    say(f"Verifying: {check}")
    try:
        yield
    except torch.OutOfMemoryError:
        advice = "the GPU ran out of memory; verify at a smaller --size or with fewer --frames"
        report.add(check, passed=False, detail=advice)
    except Exception as error:
        report.add(check, passed=False, detail=explain(error))


def _compare_with_libraries(choices: Choices, report: Report) -> None:
    plan = _plan_comparison(choices)
    fetched = fetch_all(plan)
    _note_setup(choices, plan, fetched, report)

    models = load_models(plan, fetched)
    seen = None
    assert models.reward is not None
    scorer = models.reward if isinstance(fetched.reward, FetchedVideoAlign) else None
    executor = DeviceExecutor(models.backbone, models.reward, None, models.tuning)
    with _step("the engine's outputs", report), closing(executor):
        seen = thorough.observe(plan.spec, executor, scorer, plan.settings)
    del models, executor, scorer  # The libraries' own modules need the memory.
    if seen is None:
        return

    free_garbage()
    with _step("text encoder", report):
        _note_findings(thorough.judge_text_encoder(fetched.model, seen), report)

    free_garbage()
    with _step("pass, decode and rollout", report):
        _note_findings(thorough.judge_video_model(fetched.model, seen), report)

    if not isinstance(fetched.reward, FetchedVideoAlign):
        report.skip("reward", "only VideoAlign has a reference to compare it with")
        return
    free_garbage()
    with _step("reward", report):
        _note_findings(thorough.judge_reward(fetched.reward.files, seen, plan.spec.fps), report)


def _plan_comparison(choices: Choices) -> Plan:
    """In 16 bits, with no diagnoser, and without the self-check, which would hide the faults that are sought."""
    unchecked = replace(choices.tuning, self_check=False)
    plan = make_plan(replace(choices, speed="exact", tuning=unchecked))
    return replace(plan, settings=completed(plan.spec, plan.settings), diagnoser=None)


def _note_setup(choices: Choices, plan: Plan, fetched: Fetched, report: Report) -> None:
    width, height = plan.settings.size
    report.setup |= {
        "model": plan.spec.name,
        "LoRAs": len(choices.loras),
        "video": f"{width}x{height}, {plan.settings.frames} frames",
        "speed": choices.speed,
        "device": device_name(plan.device),
        "versions": library_versions(),
        "kernels": fetched.ops.chosen,
        "rejected kernels": fetched.ops.rejected,
    }


def _note_findings(findings: list[Finding], report: Report) -> None:
    for finding in findings:
        library = "transformers" if finding.part in ("text encoder", "reward") else "diffusers"
        detail = f"error {finding.error:.2g}; {library} in 16 bits {finding.library_error:.2g}"
        figures = {"error": finding.error, "library_error": finding.library_error}
        if finding.agrees and not finding.is_conclusive:
            report.add_inconclusive(finding.part, detail=detail, **figures)
        else:
            report.add(finding.part, passed=finding.agrees, detail=detail, **figures)


def _note_start_up(engine: Engine, report: Report) -> None:
    environment = engine.environment
    report.setup["dtype"] = environment["dtype"]
    report.setup["offloaded"] = environment["offloaded"]

    verdict = environment["self_check"]["verdict"]
    if verdict == "skipped":
        report.skip("self-check", "it is turned off")
    else:
        report.add("self-check", passed=verdict == "agrees", detail=verdict)

    report.precision = environment.get("precision")
    if report.precision:
        kept = report.precision["kept_in_16_bits"]
        counts = [f"{part} of {len(blocks)} blocks kept in 16 bits" for part, blocks in kept.items()]
        detail = "; ".join(counts) or "this GPU has no 8-bit kernels"
        report.add("precision guard", passed=True, detail=detail)


def _time_search(engine: Engine, report: Report) -> Result:
    device = engine.executor.backbone.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    picture = picture_for(engine.spec, engine.settings.geometry) if engine.spec.takes_image == "required" else None
    result = engine.generate(Item(thorough.PROMPT, seed=0, image=picture))
    peak_gib = _peak_bytes(device) / _GIB

    memory_kind = "GPU" if device.type == "cuda" else "host"
    cost = f"{result.seconds:.1f} s for {result.nfe} passes; peak {memory_kind} memory {peak_gib:.1f} GiB"
    score_faults = sorted({fallback.reason for fallback in result.fallbacks if fallback.stage == "score"})
    report.add(
        "search",
        passed=not score_faults,
        detail="; ".join([cost, *score_faults]),
        seconds=round(result.seconds, 2),
        nfe=result.nfe,
        peak_gib=round(peak_gib, 2),
    )
    return result


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * peak_kib


def _ask_mllm(engine: Engine, result: Result, report: Report) -> None:
    if engine.environment["diagnoser"] is None:
        report.skip("MLLM reply", "these settings use no MLLM")
        return
    case = Case(
        original_prompt=result.prompt,
        prompt=result.prompt,
        focus="vq",
        scores=result.scores,
        keyframes=keyframes(result.video),
        seed=0,
    )
    diagnosis = engine.diagnose(case)
    reply = (diagnosis.prompt or "").strip()
    detail = reply[:_REPLY_CHARACTERS_SHOWN] or diagnosis.reason
    report.add("MLLM reply", passed=bool(reply), detail=detail)

"""Times short jobs on one stack, which stays open from one to the next."""

import contextlib
import functools
import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from gears_bench import timing
from gears_bench.baselines import baseline
from gears_bench.output import Figures
from gears_bench.workload import Job, Workload
from gears_engine import Engine, cli
from gears_engine.cli import opening
from gears_engine.cli.options import as_flag
from gears_engine.core.settings import SPEEDS

_ABOUT_PROMPTS = ("prompts", "words", "has_image")
"""The keys of a case that are no settings: how many prompts, of how many words, and whether with a first frame."""


def time_cases(workload: Workload, stack: str, cases: Mapping[str, dict[str, Any]]) -> Iterator[tuple[str, Figures]]:
    """A case that names a method is timed whole. Any other is timed for a few steps, and scaled to a search."""
    if stack == "turbo":  # A few steps say nothing of its schedule.
        cases = {name: case for name, case in cases.items() if "method" in case}
    if not cases:
        return
    opening = workload.engine(speed=stack) if stack in SPEEDS else baseline(stack, workload)
    with opening as runner:
        for name, case in cases.items():
            yield name, _time_case(workload, stack, runner, case)


def _time_case(workload: Workload, stack: str, runner: Any, case: dict[str, Any]) -> Figures:
    is_shortened = "method" not in case
    changes = {key: value for key, value in case.items() if key not in _ABOUT_PROMPTS}
    whole_search = workload.spec.settings(workload.settings, **changes)
    if is_shortened:
        changes["method"] = "base"
        changes["steps"] = timing.short_steps(workload, whole_search)
    if stack in SPEEDS:
        changes |= workload.savings(stack)
    items = workload.items(
        count=case.get("prompts", 1), words=case.get("words", 0), has_image=case.get("has_image", False)
    )
    job = Job(items, changes)

    if isinstance(runner, Engine):
        row = timing.time_engine(workload, runner, job)
        row["cli_seconds"] = _through_cli(workload, runner, job)
    else:
        row = timing.time_baseline(workload, runner, job)

    if is_shortened:
        row["default_search_seconds"] = timing.sum_of_parts(row, whole_search)
    return row


def _through_cli(workload: Workload, engine: Engine, job: Job) -> float:
    """All of `gears generate` but start-up: the open engine stands in for the one that it would load."""
    flags = [as_flag(name, value) for name, value in job.changes.items()]
    flags.append(f"--speed={engine.environment['speed']}")
    flags.append(f"--model={workload.spec.name}")

    stand_in = mock.Mock(wraps=engine, environment=engine.environment, executor=engine.executor, ready=engine.ready)
    stand_in.submit = functools.partial(engine.submit, **job.changes)
    left_open = contextlib.nullcontext(stand_in)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(opening, "open_engine", return_value=left_open),
        contextlib.redirect_stderr(io.StringIO()) as messages,
    ):
        prompts = Path(folder, "prompts.jsonl")
        lines = [json.dumps({"prompt": item.prompt, "seed": item.seed}) + "\n" for item in job.items]
        prompts.write_text("".join(lines))
        command = ["generate", f"--prompts={prompts}", f"--out={folder}/run", *flags]
        image = job.items[0].image
        if image is not None:
            image.pil().save(Path(folder, "image.png"))
            command.append(f"--image={folder}/image.png")
        seconds, status = workload.timed(lambda: cli.main(command))
    engine.executor.listen(None)  # The command's progress bar must not hear of later cases.
    if status:
        raise RuntimeError(messages.getvalue())
    return seconds

"""`gears generate` in a few milliseconds: the real command, folder, journal and search around a scripted device.

A scripted video depends on the weights' bytes and on every request that led to it, so mixing anything up shows.
"""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file, save_file

from gears_engine import Diagnosis, Result, SearchError
from gears_engine.cli import main
from gears_engine.core.estimate import Estimate, Pace
from gears_engine.core.settings import all_options
from gears_engine.core.work import Decoded, Evaluation
from gears_engine.diagnosis import ChatDiagnoser
from gears_engine.models.catalog import describe
from gears_engine.runs import journal
from gears_engine.search import Context, method_named
from gears_engine.search.planning import fitted
from gears_engine.weights.fingerprint import stored_fingerprint
from gears_engine.weights.identities import fine_tune_paths

MINI = Path(describe("mini").source)
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def save_model(folder, version=0):
    """A folder with mini's configs and one tensor."""
    shutil.copytree(MINI, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    save_file({"weight": np.full(4, version, np.float32)}, folder / WEIGHTS)
    return folder


def files_in(folder):
    """The content of every file but the locks."""
    paths = [path for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def numbers_from(*causes):
    return np.frombuffer(hashlib.sha256(repr(causes).encode()).digest(), np.uint8).astype(np.float32)


class World:
    """What a command meets, and what it did. `refusal` gives the reason why the MLLM fails a request, or None."""

    token_limit = 512

    def __init__(self, home):
        self.home = home
        self.model = save_model(home / "model")
        self.out = home / "run"
        self.served_model = "mock-vlm"
        self.refusal = lambda prompt, seed: None
        self.failing_prompts = set()
        self.revision = None
        self.load_error = None
        self.before_search = lambda item: None

    def generate(self, *arguments, out=None):
        """Returns the exit status. `messages`, `searched`, `rollouts` and `questions` then say what happened."""
        self.searched, self.rollouts, self.questions = [], 0, 0
        flags = [f"--model={self.model}", "--steps=20", "--population=2", "--mllm-url=http://never-asked.invalid/v1"]

        async def served_model(diagnoser):
            return self.served_model

        with (
            patch("gears_engine.cli.opening.open_engine", lambda options, first_image: self._open(**options)),
            patch.object(ChatDiagnoser, "served_model", served_model),
            patch.object(journal, "WORTH_FLOPS", 0),
            contextlib.redirect_stderr(io.StringIO()) as stderr,
        ):
            status = main(["generate", f"--out={out or self.out}", *flags, *map(str, arguments)])
        self.messages = stderr.getvalue()
        return status

    def generate_until_killed(self, writes, *arguments):
        """Leave the folder as it was on the disk just before its `writes`-th change. Returns whether there was one."""
        image = self.home / "killed"
        left = [writes]

        def counted(function):
            def change(*given, **keywords):
                left[0] -= 1
                if left[0] == -1:
                    shutil.copytree(self.out, image)
                    is_syncing_a_line = function is fsync and os.path.samestat(os.fstat(given[0]), results_status())
                    if is_syncing_a_line and writes % 2:
                        os.truncate(image / "results.jsonl", results_status().st_size - 30)
                return function(*given, **keywords)

            return change

        def results_status():
            results = self.out / "results.jsonl"
            return (results if results.exists() else self.out).stat()

        fsync = os.fsync
        with patch.multiple(os, fsync=counted(fsync), replace=counted(os.replace), unlink=counted(os.unlink)):
            self.status = self.generate(*arguments)
        if not image.exists():
            return False
        shutil.rmtree(self.out)
        image.rename(self.out)
        return True

    def records(self, out=None):
        """The last whole line of each item, by its video, read without the engine's help."""
        results = (out or self.out) / "results.jsonl"
        lines = results.read_text().split("\n")[:-1] if results.exists() else []
        return {record["video"]: record for record in map(json.loads, lines)}

    @contextlib.contextmanager
    def _open(self, model, diagnoser, speed, **options):
        if self.load_error:
            raise self.load_error
        self._spec = describe(model)
        chosen = {option.name: options[option.name] for option in all_options()}
        self._settings = fitted(self._spec.settings(**chosen))
        self._weights = load_file(Path(model) / WEIGHTS)["weight"].tolist()
        replaced = fine_tune_paths(self._spec, options["transformer"])
        fingerprint = stored_fingerprint(self._spec, Path(model), replaced)
        self._environment = {
            "device": "a script",
            "dtype": "float32",
            "kernels": {"attention": "no"},
            "speed": speed,
            "revisions": {"model": None, "reward": self.revision},
            "fingerprints": {"model": fingerprint},
            "diagnoser": {"model": diagnoser.model or self.served_model or "unlisted-vlm"},
        }
        yield SimpleNamespace(
            environment=self._environment,
            executor=SimpleNamespace(listen=lambda listener: None),
            ready=self.submit(lambda: None),
            window=lambda: 1,
            submit=self._submit_search,
            estimate=lambda image: Estimate(100, 4, Pace(1, 5)),
        )

    def _submit_search(self, item, journal):
        self.before_search(item)
        self.searched.append(item.prompt)
        search = Future()
        if item.prompt in self.failing_prompts:
            search.set_exception(SearchError(f"no candidate of {item.prompt} is usable"))
        else:
            search.set_result(asyncio.run(self._search(item, journal)))
        return search

    async def _search(self, item, entries):
        settings = self._settings
        executor = journal.JournaledExecutor(
            self, entries, self, spec=self._spec, environment=self._environment, item=item, settings=settings
        )
        ctx = Context(executor, item, settings)
        winner = await ctx.run(method_named(settings.method))
        found = (winner.frames, 8, winner.candidate.id, winner.scores, ctx.candidates, ctx.fallbacks, ctx.cost)
        return Result(item, settings.method, *found, seconds=1.0, expanded_prompt=ctx.expanded_prompt)

    # The journal's writer, which here writes at once.

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    # The device and the MLLM.

    def count_tokens(self, prompt):
        return len(prompt.split())

    async def rollout(self, rollout, keep):
        self.rollouts += 1
        parent = None if rollout.state is None else rollout.state.tolist()
        steps = [step.solver for step in rollout.steps]
        state = numbers_from(self._weights, parent, rollout.noisings, steps, rollout.key, rollout.conditioning.text)
        if keep:
            keep(state)
        return state

    async def restore(self, values, passes):
        return values

    async def evaluate(self, state, batch_key, prompt, preview=False):
        frames = np.broadcast_to(state[:16, None, None].astype(np.uint8), (2, 16, 16, 3)).copy()
        return Evaluation(Decoded(frames), state[-3:].tolist())

    async def diagnose(self, case):
        return await self.expand(case.original_prompt, case.seed)

    async def expand(self, prompt, seed, image=None):
        self.questions += 1
        if reason := self.refusal(prompt, seed):
            return Diagnosis(None, reason)
        return Diagnosis(f"{prompt}, take {seed % 1000} by {self._environment['diagnoser']['model']}")

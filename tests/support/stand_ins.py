"""Runs the commands of the docs in this process, with `mini` and small files in place of what they name."""

import contextlib
import importlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import gears_bench.cli
import gears_engine.cli
from gears_engine.core.video import write_mp4
from gears_engine.models.catalog import NAMED
from gears_engine.weights.experts import split_prefix
from training import train_mini

ROOT = Path(__file__).parents[2]
MINI = NAMED["mini"]
PROMPT = "a red circle moving right"
SERVER_IN_THE_DOCS = "localhost:8000"
CLIS = {"gears": gears_engine.cli, "gears-bench": gears_bench.cli}

_TINY = ["--model=mini", "--device=cpu", "--steps=2", "--frames=5", "--size=32x32"]
_TOO_LARGE = ("--budget", "--mllm-model", "--reward", "--reward-template", "--population")
_NEEDS_A_CLUSTER = ("--gpus", "--ray-address")
_REAL_RUNS_PER_PAGE = 3
_PROMPT_FILES = {".txt": PROMPT, ".csv": f"prompt\n{PROMPT}", ".jsonl": json.dumps({"prompt": PROMPT})}


class Programs:
    """Stands in for the programs of one page. Each command goes through its real parser, and runs if it can."""

    def __init__(self, mllm_url, server_url=None):
        """`server_url()` gives the address of a real `gears serve`, which stands in for the one in the docs."""
        self._mllm_url = mllm_url
        self._server_url = server_url
        self._runs = Counter()

    def __call__(self, words, standard_input=""):
        """Returns what the command printed."""
        program, *arguments = words
        if any(word.startswith("examples/") for word in arguments):
            shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
        if program in CLIS:
            return self._ours(program, arguments, standard_input)
        if program == "curl":
            return _curl(arguments, self._server_url())
        if program == "jq":
            return _output_of(words, standard_input)
        others = {"pip": _pip, "python": _python, "make": self._make, "uv": _uv}
        assert program in others, f"{shlex.join(words)}: nothing stands in for {program}"
        others[program](arguments)
        return ""

    def _ours(self, program, arguments, standard_input):
        command = arguments[0]
        if command.startswith("-") or "--help" in arguments:
            return call(program, arguments)

        parsed = _parse(program, arguments)
        arguments = self._with_inputs(arguments, parsed)
        if command == "generate":
            # The example's own folder may hold another example's run, made small.
            plan = call(program, [*arguments, "--dry-run", "--out=not-begun"], standard_input)
            if parsed.dry_run:
                return plan
        small = self._small(program, arguments, parsed)
        # A page of recipes repeats one command dozens of times, with other settings.
        kind = (command, getattr(parsed, "prompts", None))
        if small is None or self._runs[kind] == _REAL_RUNS_PER_PAGE:
            return ""
        self._runs[kind] += 1
        if command == "generate":
            shutil.rmtree(parsed.out, ignore_errors=True)  # Examples that have nothing in common share this name.
        return call(program, small, standard_input)

    def _with_inputs(self, arguments, parsed):
        """Make the files that the command reads, and keep it from naming anything on a network."""
        for entry in getattr(parsed, "lora", ()):
            _write_lora(split_prefix(entry)[1].partition(":")[0])
        for video in getattr(parsed, "videos", ()):
            if Path(video).suffix:  # Anything else is a run.
                write_mp4(np.zeros((5, 32, 32, 3), np.uint8), Path(video), 8)
        for entry in getattr(parsed, "transformer", ()):
            shutil.copy(next(Path(MINI.source, "transformer").glob("*.safetensors")), split_prefix(entry)[1])
        if getattr(parsed, "image", None):
            Image.new("RGB", (48, 32), "red").save(parsed.image)
        prompts = getattr(parsed, "prompts", None)
        if prompts not in (None, "-") and not Path(prompts).exists():
            stand_in = Path(prompts) if Path(prompts).suffix in _PROMPT_FILES else Path("prompts.txt")
            stand_in.write_text(_PROMPT_FILES[stand_in.suffix])
            arguments = [*arguments, f"--prompts={stand_in}"]
        model = getattr(parsed, "model", None) or "mini"
        if model not in NAMED and not Path(model).is_dir():
            arguments = [*arguments, "--model=mini"]
        if getattr(parsed, "mllm_url", None):
            arguments = [*arguments, f"--mllm-url={self._mllm_url}"]
        return arguments

    def _small(self, program, arguments, parsed):
        """The arguments for a run that takes a moment on a CPU, or None if there can be none."""
        small = _without(arguments, _TOO_LARGE)
        small = [split_prefix(word)[1] for word in small]  # `mini` has one transformer, so it takes one file for it.
        if getattr(parsed, "transformer", None):
            small = [*_without(small, ["--transformer"]), f"--transformer={split_prefix(parsed.transformer[0])[1]}"]
        match program, arguments[0]:
            case "gears", "generate" | "verify" | "doctor":
                needs_a_cluster = small != _without(small, _NEEDS_A_CLUSTER)
                tiny = [flag for flag in _TINY if not (parsed.timesteps and flag.startswith("--steps"))]
                return None if needs_a_cluster else [*small, *tiny]
            case "gears", "serve":
                return None  # It never ends. The examples that call it get another.
            case "gears", "download":
                return [*small, "--model=mini"]
            case "gears", "score":
                return [*small, "--reward=mini", "--device=cpu"]
            case "gears", "compare":
                return [*small, "--reward=mini", "--device=cpu"] if parsed.reward else arguments
            case "gears", "report" | "export-vbench":
                return arguments if parsed.folder.exists() else None
            case ("gears", _) | ("gears-bench", "flops"):
                return arguments
            case "gears-bench", "fidelity":
                return [*small, *_TINY, "--searches=2"]
            case "gears-bench", "quality" if not (parsed.vbench or parsed.turbo):
                rows = [] if parsed.row else ["--row", "one", "method=base", "--row", "two", "population=2"]
                return [*small, *_TINY, "--searches=2", *rows]
        return None  # The other benchmarks need a GPU, or take minutes.

    def _make(self, targets):
        recipe = subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True, text=True)
        assert recipe.returncode == 0, recipe.stderr
        for arguments in re.findall(r"^\S*/gears (.*)", recipe.stdout, re.MULTILINE):
            self(["gears", *shlex.split(arguments)])


def _parse(program, arguments):
    """What the program's own parser makes of `arguments`. The command is not run."""
    module = command_module(program, arguments[0])
    with mock.patch.object(module, "run", return_value=0) as run:
        call(program, arguments)
    return run.call_args.args[0]


def command_module(program, command):
    package = CLIS[program].commands.__name__
    module = command.replace("-", "_")
    return importlib.import_module(f"{package}.{module}")


def call(program, arguments, standard_input=""):
    """What a command of ours prints. It must succeed."""
    output = io.StringIO()
    messages = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(messages),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(standard_input.encode()))),
    ):
        try:
            status = CLIS[program].main(arguments)
        except SystemExit as ending:
            status = ending.code
    last_printed = output.getvalue()[-1000:] + messages.getvalue()[-1000:]
    assert status == 0, f"{program} {shlex.join(arguments)}\n{last_printed}"
    return output.getvalue()


def _without(arguments, flags):
    """Each of `flags` takes one value."""
    kept = []
    words = iter(arguments)
    for word in words:
        if word in flags:
            next(words)
        elif word.partition("=")[0] not in flags:
            kept.append(word)
    return kept


def _write_lora(path):
    layer = "transformer.blocks.0.attn1.to_q"
    down = torch.full((1, MINI.width), 0.01)
    up = torch.full((MINI.width, 1), 0.01)
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, path)


def _curl(arguments, server_url):
    """The real curl, which may ask only our own server. It must be answered without an error."""
    (address,) = [word for word in arguments if "/v1/" in word or word.endswith(("/health", "/metrics"))]
    assert address.startswith(f"{SERVER_IN_THE_DOCS}/"), address
    ours = server_url + address.removeprefix(SERVER_IN_THE_DOCS)
    arguments = [ours if word == address else word for word in arguments]
    return _output_of(["curl", "--disable", "--noproxy", "*", "--fail-with-body", *arguments])


def _output_of(words, standard_input=""):
    if not shutil.which(words[0]):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{words[0]} is not on PATH")
    ran = subprocess.run(words, input=standard_input, capture_output=True, text=True)
    assert ran.returncode == 0, f"{shlex.join(words)}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


def _pip(arguments):
    """Nothing is installed, but the extras must exist."""
    for named in re.findall(r"(?:\.|gears-engine)\[(.*?)\]", " ".join(arguments)):
        assert set(named.split(",")) <= _extras()


def _uv(arguments):
    """As for pip. An extra may also follow a flag."""
    _pip(arguments)
    named = re.findall(r"--extra[ =](\S+)", " ".join(arguments))
    assert set(named) <= _extras()


def _extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return set(project["optional-dependencies"])


def _python(arguments):
    match arguments:
        case ["-m", "training.train_mini", *options]:
            shutil.copytree(MINI.source, train_mini.parse(options).out)
        case ["-m", "pip", *options]:
            _pip(options)
        case [script, *_]:
            assert script.startswith("VBench/"), f"nothing stands in for python {script}"

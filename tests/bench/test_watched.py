"""The wrapper in which `gears-bench command` runs `gears`."""

import json
import subprocess
import sys

from gears_engine.runs.manifest import read_manifest


def test_a_run_that_names_no_mllm_gets_the_scripted_one_and_leaves_notes(tmp_path):
    small = ["--model=mini", "--device=cpu", "--size=32x32", "--frames=5", "--steps=2", "--population=2"]
    command = ["generate", "a red circle", f"--out={tmp_path / 'run'}", *small]
    subprocess.run([sys.executable, "-m", "gears_bench.watched", tmp_path / "notes.json", "0", *command], check=True)
    (environment,) = read_manifest(tmp_path / "run")["environments"]
    assert environment["diagnoser"]["class"] == "ScriptedDiagnoser"
    assert json.loads((tmp_path / "notes.json").read_bytes())["denoise_seconds"] > 0

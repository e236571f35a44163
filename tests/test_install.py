"""The package as users get it: installed outside the checkout, with no compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, without anything that is ignored."""
    copy = tmp_path_factory.mktemp("repository")
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "snapshot"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_search(repository, tmp_path, source):
    pip = [sys.executable, "-m", "pip", "-q"]
    environment = {**os.environ, "CC": "false", "CXX": "false", "PYTHONPATH": str(tmp_path / "site")}
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, repository], env=environment, check=True)
        (requirement,) = tmp_path.glob("*-py3-none-any.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], env=environment, check=True
    )

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    # With -S the checkout's editable install is out of reach, so it cannot supply a file that the package lacks.
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    environment["PYTHONPATH"] += os.pathsep + libraries
    python, scripts = (sys.executable, "-S"), tmp_path / "site" / "bin"
    run(*python, scripts / "gears", "generate", "a red circle moving right", "--model=mini", "--steps=6", "--out=run")
    record = json.loads((tmp_path / "run" / "results.jsonl").read_text())
    assert len(record["candidates"]) == 10
    assert (tmp_path / "run" / record["video"]).stat().st_size > 0
    assert (tmp_path / "run" / "report.html").exists()
    assert json.loads(run(*python, scripts / "gears-bench", "flops", "--json"))["torch_pflops_blocks"] == 51.92
    assert (tmp_path / "site" / "gears_kernels" / "csrc").is_dir()

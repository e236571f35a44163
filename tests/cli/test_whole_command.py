"""The command line in a new process, from a checkpoint on disk and an MLLM server to a video."""

import subprocess
import sys

import torch

from gears_bench import random_backbone
from gears_engine.core.video import read_video
from gears_engine.models.catalog import NAMED
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.results import read_results
from tests.support.chat_server import ChatServer
from tests.support.small_shapes import small_config
from tests.support.videoalign import save_tiny_videoalign


def test_the_default_search_writes_a_video(tmp_path, monkeypatch):
    monkeypatch.setattr(random_backbone, "published_config", small_config)
    cpu = torch.device("cpu")
    random_backbone.save_random_pipeline(tmp_path / "wan", NAMED["wan-1.3b"], cpu, torch.float32, tmp_path / "store")
    reward, template = save_tiny_videoalign(tmp_path / "reward")

    with ChatServer(["a koala sways at the piano"]) as server:
        flags = ["--model", tmp_path / "wan", "--reward", reward, "--reward-template", template, "--device", "cpu"]
        flags += ["--negative-prompt", "dull", "--mllm-url", server.url, "--size", "48x32"]
        command = [sys.executable, "-m", "gears_engine", "generate", "a koala playing piano", "--out", tmp_path / "run"]
        subprocess.run([*command, *flags], check=True)

    (record,) = read_results(tmp_path / "run")
    (environment,) = read_manifest(tmp_path / "run")["environments"]
    frames, fps = read_video(tmp_path / "run" / record["video"])
    assert (record["nfe"], record["fallbacks"], environment["rejected_kernels"]) == (712, [], {})
    assert [environment["tuning"][name] for name in ("compile", "graphs")] == [False, False]
    assert (frames.shape, fps) == ((33, 32, 48, 3), 16)
    assert frames.std() > 5

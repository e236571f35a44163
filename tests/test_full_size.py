"""The command line, from a checkpoint on disk to a video. At the published size it needs 15 GB of disk and minutes."""

import subprocess
import sys

import pytest
import torch
from diffusers import WanPipeline

from gears_bench import random_backbone
from gears_engine.loading import default_dtype
from gears_engine.models.catalog import NAMED
from gears_engine.run_folder import read_manifest, read_results
from gears_engine.video import read_video
from tests.support.chat_server import ChatServer
from tests.support.small_shapes import small_config
from tests.support.videoalign import save_tiny_videoalign
from tests.support.wan import flow_scheduler


def save_random_wan(folder, device):
    spec = NAMED["wan-1.3b"]
    parts = random_backbone.random_modules(spec, device, default_dtype(device, spec))
    WanPipeline(parts.tokenizer, parts.text_encoder, parts.vae, flow_scheduler(), parts.transformer).save_pretrained(
        folder
    )


@pytest.mark.parametrize("size", ["small", pytest.param("published", marks=pytest.mark.gpu)])
def test_the_default_search_writes_a_video(size, tmp_path, monkeypatch):
    published = size == "published"
    device = torch.device("cuda" if published else "cpu")
    if not published:
        monkeypatch.setattr(random_backbone, "published_config", small_config)
    save_random_wan(tmp_path / "wan", device)
    torch.cuda.empty_cache()
    reward, template = save_tiny_videoalign(tmp_path / "reward")

    with ChatServer(["a koala sways at the piano"]) as server:
        flags = [
            "--model",
            tmp_path / "wan",
            "--reward",
            reward,
            "--reward-template",
            template,
            "--device",
            device.type,
        ]
        flags += ["--negative-prompt", "dull", "--mllm-url", server.url, *([] if published else ["--size", "48x32"])]
        command = [sys.executable, "-m", "gears_engine", "generate", "a koala playing piano", "--out", tmp_path / "run"]
        subprocess.run([*command, *flags], check=True)

    (record,) = read_results(tmp_path / "run")
    (environment,) = read_manifest(tmp_path / "run")["environments"]
    frames, fps = read_video(tmp_path / "run" / record["video"])
    assert (record["nfe"], record["fallbacks"], environment["rejected_kernels"]) == (712, [], {})
    assert [environment["tuning"][name] for name in ("compile", "graphs")] == [published, published]
    assert (frames.shape, fps) == ((33, 480, 832, 3) if published else (33, 32, 48, 3), 16)
    assert frames.std() > 5

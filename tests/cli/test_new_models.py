"""The whole command on tiny checkpoints of Wan2.2: with images, killed and resumed, and on Ray."""

import importlib.util
import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest

from gears_engine import Engine
from gears_engine.cli import main
from gears_engine.core.video import encode_video
from gears_engine.models import catalog
from gears_engine.runs.latents import read_latent
from gears_engine.runs.results import read_results
from gears_engine.weights.hub import cache_only
from tests.support.chat_server import HANG, ChatServer
from tests.support.hub_server import serving
from tests.support.own_code import forget_code, save_own_code
from tests.support.runs import Run, contents, rewrite, until
from tests.support.wan import save_tiny_5b, save_tiny_a14b, tiny_photo

SMALL = ["--frames=5", "--steps=8", "--negative-prompt=dull", "--device=cpu", "--no-self-check"]
ROWS = "prompt,image\na koala,wide.png\na kite,tall.jpg\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("new-models")
    save_tiny_a14b(home / "i2v", from_image=True)
    save_tiny_5b(home / "5b")
    tiny_photo(90, 30).save(home / "wide.png")
    tiny_photo(30, 90).save(home / "tall.jpg")
    (home / "prompts.csv").write_text(ROWS)
    return home


def test_two_experts_with_images_resume_after_a_kill_to_the_same_bytes(home, tmp_path):
    command = ["generate", f"--prompts={home}/prompts.csv", f"--model={home}/i2v", "--reward=mini", *SMALL]
    command += ["--size=32x32", "--population=2", "--keep=2", "--guidance-2=2", "--keep-latents", "--expand-prompt"]
    with ChatServer(rewrite) as server:
        assert main([*command, f"--out={tmp_path}/whole", f"--mllm-url={server.url}"]) == 0
    # An expansion sees the first frame, and a diagnosis sees it before the four keyframes.
    assert {len(request.images) for request in server.requests} == {1, 5}
    assert all("start from" in request.text for request in server.requests)

    out = tmp_path / "resumed"
    with (
        ChatServer(lambda request: HANG if len(request.images) == 5 else rewrite(request)) as server,
        Run([*command, f"--out={out}", f"--mllm-url={server.url}"], tmp_path / "log") as run,
    ):
        until(lambda: not run.alive or len(list(out.glob(".journal/*/[!.]*"))) > 5)
        assert run.alive, run.output
    assert run.wait() == -signal.SIGKILL
    with ChatServer(rewrite) as server:
        assert main([*command, f"--out={out}", f"--mllm-url={server.url}"]) == 0
    assert {len(request.images) for request in server.requests} == {5}
    assert contents(out) == contents(tmp_path / "whole")

    record = next(read_results(out))
    assert read_latent(out, record["latent"]).shape == (16, 2, 4, 4)
    (out / record["candidates"][0]["latent"]).write_bytes(b"damaged")
    with ChatServer(rewrite) as server:
        assert main([*command, f"--out={out}", f"--mllm-url={server.url}"]) == 0
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_a_ray_worker_gets_the_images_and_the_users_code_and_makes_what_the_api_does(home, tmp_path):
    for name in ("prompts.csv", "wide.png", "tall.jpg"):
        shutil.copy(home / name, tmp_path)
    command = ["generate", f"--prompts={tmp_path}/prompts.csv", f"--model={home}/5b", *SMALL, "--size=64x32"]
    command += [*save_own_code(tmp_path / "code"), "--set=drafts=3", "--keep-latents", "--gpus=1"]
    out = tmp_path / "run"
    with Run([*command, f"--out={out}"], tmp_path / "log") as run:
        until(lambda: not run.alive or (out / "run.json").exists())
        shutil.rmtree(tmp_path / "code")  # As on a node that does not share the driver's disk.
        assert run.wait() == 0, run.output

    save_own_code(tmp_path / "code")
    own = {"method": f"{tmp_path}/code/method.py:few", "reward": f"{tmp_path}/code/reward.py:colours"}
    small = {"frames": 5, "steps": 8, "negative_prompt": "dull", "device": "cpu", "size": (64, 32)}
    records = {record["prompt"]: record for record in read_results(out)}
    with Engine.from_pretrained(home / "5b", **own, **small, set={"drafts": 3}, keep_latents=True) as engine:
        for prompt, image in [("a koala", "wide.png"), ("a kite", "tall.jpg")]:
            result = engine.generate(prompt, image=home / image)
            record = records[prompt]
            assert (out / record["video"]).read_bytes() == encode_video(result.video, result.fps, "mp4")
            assert np.array_equal(read_latent(out, record["latent"]), result.latent)
            assert record["scores"]["named"] == result.scores.named != {}
            assert record["flops"] == result.nfe * engine.spec.pass_flops(engine.settings.geometry)
    forget_code(tmp_path)


def test_without_a_size_each_video_has_its_images_shape(home, tmp_path, capsys, monkeypatch):

    def with_a_small_default(folder):
        spec = read_spec(folder)
        return replace(spec, defaults=spec.defaults.changed(size=(128, 96)))

    read_spec = catalog.read_spec
    monkeypatch.setattr(catalog, "read_spec", with_a_small_default)
    command = ["generate", "text alone", f"--prompts={home}/prompts.csv", f"--model={home}/5b", "--reward=mini", *SMALL]
    command += ["--method=best-of-n", "--population=2", "--steps=2", "--keep-latents", "--json"]
    assert main([*command, "--dry-run"]) == 0
    planned = json.loads(capsys.readouterr().out)["total"]
    assert main([*command, f"--out={tmp_path}"]) == 0
    spent = json.loads(capsys.readouterr().out)["cost"]

    sizes = {record["prompt"]: record["size"] for record in read_results(tmp_path)}
    assert sizes == {"text alone": [128, 96], "a koala": [192, 64], "a kite": [64, 192]}
    assert planned["pflops"] == pytest.approx(spent["flops"] / 1e15, rel=1e-3)
    kept = [*tmp_path.glob("videos/*"), *tmp_path.glob("latents/*/*"), *tmp_path.glob("images/*")]
    assert planned["disk_bytes"] == pytest.approx(sum(path.stat().st_size for path in kept), rel=0.5)
    assert main([*command, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["total"]["hours"] > 0


def test_a_time_limit_ends_a_search_with_a_video_that_counts_as_done(home, tmp_path, capsys):
    command = ["generate", "a koala", f"--model={home}/5b", "--reward=mini", *SMALL, "--size=32x32", "--json"]
    command += ["--method=best-of-n", "--timesteps=1000,833", "--steps=2", "--time-limit=0", f"--out={tmp_path}"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["cut_short"] == 1
    (record,) = read_results(tmp_path)
    assert record["cut_short"]
    assert len(record["candidates"]) < 6
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["done_earlier"] == 1


@pytest.mark.parametrize(("folder", "video"), [("i2v", "1088x352"), ("5b", "1632x544")])
def test_download_fetches_all_that_doctor_and_an_offline_run_need(home, tmp_path, monkeypatch, capsys, folder, video):
    flags = ["--model=tiny/model", "--reward=mini", "--no-diagnosis", *SMALL]
    image = f"--image={home}/wide.png"
    with serving({"tiny/model": home / folder}, tmp_path, monkeypatch):
        assert main(["doctor", *flags]) == 1
        assert main(["download", *flags]) == 0
        assert main(["doctor", *flags, image]) == 0
        assert f"90x30, for a video of {video}" in capsys.readouterr().out
        assert main(["doctor", *flags, f"--image={home}/prompts.csv"]) == 1
        with cache_only():
            small = ["--size=32x32", "--method=base", "--steps=2"]
            assert main(["generate", "a koala", *flags, image, *small, f"--out={tmp_path}/run"]) == 0

"""Sizes, disk and host memory, for full-size checkpoints whose files take no disk."""

import json
import logging
import math
import os
from functools import partial
from importlib import resources
from types import SimpleNamespace

import psutil
import pytest
import torch
from huggingface_hub import constants

from gears_engine.core.errors import InputError
from gears_engine.diagnosis import LocalDiagnoser
from gears_engine.host import capacity
from gears_engine.models import videoalign
from gears_engine.models.catalog import NAMED
from gears_engine.rewards import resolve_reward
from gears_engine.startup import preflight
from gears_engine.startup.needs import Needs
from gears_engine.weights import checkpoint, hub, memory
from tests.support.hub_server import serving, sparse_files

WAN = NAMED["wan-1.3b"]
MLLM = "Qwen/Qwen3.5-9B"
GPU, CPU = torch.device("cuda"), torch.device("cpu")


@pytest.fixture(scope="module")
def parameters():
    """How many each part of Wan2.1-1.3B has, counted on the libraries' own modules."""
    counts = {}
    for part in checkpoint.PARTS:
        file = resources.files("gears_bench") / "configs" / "Wan2.1-T2V-1.3B-Diffusers" / f"{part}.json"
        module = checkpoint.empty_module(WAN, part, json.loads(file.read_text()))
        tensors = module.state_dict()
        tensors.pop("encoder.embed_tokens.weight", None)  # The embedding's second name.
        counts[part] = sum(tensor.numel() for tensor in tensors.values())
    return counts


def wan_files(folder, parameters, itemsize):
    sizes = {f"{part}/model.safetensors": itemsize * count for part, count in parameters.items()}
    return sparse_files(folder, {**sizes, "assets/unused.mp4": 9e9})


@pytest.fixture
def server(parameters, tmp_path, monkeypatch):
    repositories = {
        WAN.source: wan_files(tmp_path / "wan", parameters, 4),
        videoalign.DEFAULT_SOURCE: sparse_files(tmp_path / "reward", {"checkpoint-11352/model.pth": 5_031_072_529}),
        MLLM: sparse_files(tmp_path / "mllm", {"model.safetensors": 19.3e9}),
        "some/small": sparse_files(tmp_path / "small", {"a.bin": 3_000_000, "b.bin": 5_000_000}),
    }
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 100e9)
    with serving(repositories, tmp_path, monkeypatch) as server:
        yield server


def check(
    monkeypatch, free_memory, gpu_bytes, device=GPU, dtype=torch.bfloat16, mllm=None, reward=None, transformer=None
):
    def plan(held_back):
        return memory.plan(WAN, WAN.defaults.geometry, dtype.itemsize, gpu_bytes - held_back, memory.REWARD_BYTES)

    monkeypatch.setattr(capacity, "free_memory_bytes", lambda: free_memory)
    local_mllms = [mllm.model] if mllm else []
    needs = Needs(WAN, WAN.defaults, resolve_reward(reward), transformer=transformer, local_mllms=local_mllms)
    preflight.require_room(needs, device, dtype, plan_memory=plan, mllm=mllm)


def test_each_size_and_the_total_are_shown_and_nothing_is_downloaded(server, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "gears_engine"):
        check(monkeypatch, free_memory=1e6, gpu_bytes=80e9, mllm=LocalDiagnoser(MLLM))
    total, *lines = caplog.messages[-1].splitlines()
    assert "53.2 GB to download" in total and "100.0 GB is free" in total
    assert [line.split()[0] for line in lines] == ["28.9", "5.0", "19.3"]
    assert server.downloaded() == []


def test_downloads_that_fit_one_by_one_but_not_together_are_refused(server, monkeypatch):
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 50e9)
    with pytest.raises(InputError, match=r"53\.2 GB must be downloaded.*only 50\.0 GB"):
        check(monkeypatch, math.inf, 80e9, mllm=LocalDiagnoser(MLLM))
    fine_tune = sparse_files(server.repositories[MLLM].parent, {"own.safetensors": 2.8e9}) / "own.safetensors"
    check(monkeypatch, math.inf, 80e9, mllm=LocalDiagnoser(MLLM), transformer=fine_tune)


def test_cached_files_count_also_under_another_commit_and_a_full_cache_asks_nothing(server, monkeypatch):
    hub.fetch("some/small", ["a.bin"])
    server.commit = "d1" * 20
    assert hub.list_files("some/small", ["*.bin"]).missing_bytes == 5_000_000
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 4_999_999)
    with pytest.raises(InputError, match="too little disk"):
        hub.fetch("some/small", ["*.bin"])
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 5_000_000)
    hub.fetch("some/small", ["*.bin"])

    server.requests.clear()
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 0)
    listing = hub.list_files("some/small", ["*.bin"])
    assert (listing.total_bytes, listing.missing_bytes, server.requests) == (8_000_000, 0, [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (hub.fetch("some/small", ["*.bin"]).folder / "b.bin").stat().st_size == 5_000_000
    assert hub.list_files(MLLM, ["*"]) is None
    assert server.requests == []


def test_what_another_process_is_downloading_counts_but_an_abandoned_part_does_not(server, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "free_disk_bytes", lambda _: 10e9)
    part = "models--Qwen--Qwen3.5-9B/blobs/abc.123.incomplete"
    sparse_files(tmp_path / "hub", {part: 12e9})
    listings = [hub.list_files(MLLM, ["*"])]
    hub.require_disk(listings)
    os.utime(tmp_path / "hub" / part, (0, 0))
    with pytest.raises(InputError, match="too little disk"):
        hub.require_disk(listings)


@pytest.mark.parametrize("gpu_bytes", [8e9, 9e9])
def test_the_host_memory_asked_for_is_that_of_the_blocks_that_the_loader_converts(server, monkeypatch, gpu_bytes):
    plan = memory.plan(WAN, WAN.defaults.geometry, 2, gpu_bytes, 0)
    file = resources.files("gears_bench") / "configs" / "Wan2.1-T2V-1.3B-Diffusers" / "transformer.json"
    tensors = checkpoint.empty_module(WAN, "transformer", json.loads(file.read_text())).state_dict()
    prefixes = checkpoint._block_prefixes(tensors, plan.loaded_places.on_host)
    converted = sum(2 * tensor.numel() for name, tensor in tensors.items() if name.startswith(prefixes))

    def require(free_memory):
        monkeypatch.setattr(capacity, "free_memory_bytes", lambda: free_memory)
        needs = Needs(WAN, WAN.defaults, resolve_reward("mini"))
        preflight.require_room(needs, GPU, torch.bfloat16, plan_memory=lambda _: plan, mllm=None)

    require(1.01 * converted)
    with pytest.raises(InputError, match=r"too little host memory.*for the transformer"):
        require(0.99 * converted)


def test_a_16_gb_host_with_a_12_gb_card_can_load_the_hubs_fp32_files(server, monkeypatch):
    check(monkeypatch, free_memory=8e9, gpu_bytes=11.5e9)


def test_a_local_mllm_pushes_the_reward_to_the_host(server, monkeypatch):
    gpu_bytes = memory.needed_bytes(WAN, WAN.defaults.geometry, 2, memory.REWARD_BYTES) + 19.3e9
    check(monkeypatch, free_memory=1e9, gpu_bytes=gpu_bytes)
    with pytest.raises(InputError, match=r"GB for the reward model.*--mllm-url"):
        check(monkeypatch, free_memory=1e9, gpu_bytes=gpu_bytes, mllm=LocalDiagnoser(MLLM))


def test_weights_that_stay_mapped_from_their_files_take_no_memory(server, parameters, tmp_path, monkeypatch):
    on_cpu = partial(check, monkeypatch, 1e9, math.inf, CPU, torch.float32, reward="mini")
    on_cpu()
    server.repositories[WAN.source] = wan_files(tmp_path / "16-bit", parameters, 2)
    check(monkeypatch, free_memory=1e9, gpu_bytes=24e9)
    with pytest.raises(InputError, match=r"5\.6 GB for the transformer, 22\.7 GB for the text encoder"):
        on_cpu()


def test_offloaded_blocks_in_8_bits_cannot_stay_mapped(server, parameters, tmp_path, monkeypatch):
    server.repositories[WAN.source] = wan_files(tmp_path / "16-bit", parameters, 2)
    monkeypatch.setattr(capacity, "free_memory_bytes", lambda: 1e9)

    def require(eight_bit):
        plan = memory.plan(WAN, WAN.defaults.geometry, 2, free=0, reward_bytes=0, eight_bit=eight_bit)
        needs = Needs(WAN, WAN.defaults, resolve_reward("mini"))
        preflight.require_room(needs, GPU, torch.bfloat16, plan_memory=lambda _: plan, mllm=None)

    require(eight_bit=False)
    with pytest.raises(InputError, match=r"1\.4 GB for the transformer"):
        require(eight_bit=True)


def test_scoring_alone_is_refused_before_its_download_too(server, monkeypatch):
    monkeypatch.setattr(capacity, "free_memory_bytes", lambda: 8e9)
    with pytest.raises(InputError, match=r"9\.0 GB for the reward model"):
        videoalign.load_videoalign(videoalign.DEFAULT_SOURCE, CPU, torch.float32)
    assert server.downloaded() == []


VERSION_1 = {
    "memory/memory.limit_in_bytes": 800,
    "memory/memory.usage_in_bytes": 700,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 50",
}
JOB = {
    "job/step/memory.max": "max",
    "job/step/memory.current": 300,
    "job/memory.max": 800,
    "job/memory.current": 700,
    "job/memory.stat": "anon 450\nactive_file 50\ninactive_file 200",
}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {}, 5040),
        ("0::/job/step", JOB, 390),
        ("0::/job/step", {**JOB, "job/memory.swap.max": 0, "job/memory.swap.current": 0}, 350),
        ("0::/", {"memory.max": 9000, "memory.current": 10}, 5040),
        ("5:cpu:/a\n4:memory:/docker/a", VERSION_1, 390),
        (
            "4:memory:/docker/a",
            {**VERSION_1, "memory/memory.memsw.limit_in_bytes": 810, "memory/memory.memsw.usage_in_bytes": 700},
            360,
        ),
    ],
)
def test_free_memory_is_within_the_limits_of_containers_and_jobs(tmp_path, monkeypatch, membership, files, free):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(capacity, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=40))
    assert capacity.free_memory_bytes() == free


def test_a_cache_that_is_not_made_yet_has_the_room_of_its_disk(tmp_path):
    disk = os.statvfs(tmp_path)
    assert capacity.free_disk_bytes(tmp_path / "not" / "yet") == pytest.approx(disk.f_bavail * disk.f_frsize, abs=2e9)

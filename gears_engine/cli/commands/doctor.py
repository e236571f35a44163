"""Say what a run with these flags would use and what it lacks. Loads no weights and downloads nothing."""

from __future__ import annotations

import argparse
import importlib.metadata
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gears_engine.cli import options
from gears_engine.cli.shell import FAILED, explain
from gears_engine.errors import InputError
from gears_engine.models.catalog import ModelSpec, describe
from gears_engine.settings import Tuning
from gears_engine.types import Diagnoser

if TYPE_CHECKING:
    import torch

    from gears_engine.models.memory import Plan
    from gears_kernels.selection import Ops

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_engine(parser)
    options.add_cluster(parser)


class _Findings:
    def __init__(self) -> None:
        self.problems: list[Exception] = []

    def check(self, title: str, find: Callable[[], T], show: Callable[[T], object] = str) -> T | None:
        from gears_engine.cli.assets import is_absent

        try:
            found = find()
            print(f"ok       {title:20} {show(found)}", flush=True)
            return found
        except Exception as error:
            self.problems.append(error)
            cause = "not downloaded" if is_absent(error) else " ".join(explain(error).split())
            print(f"PROBLEM  {title:20} {cause}", flush=True)
            return None


def run(arguments: argparse.Namespace) -> int:
    from gears_engine.cli.assets import is_absent, offline

    findings = _Findings()
    with offline():
        _examine(arguments, findings)
    if not findings.problems:
        print("A run would work, with nothing to download.")
        return 0
    if any(map(is_absent, findings.problems)):
        print("`gears download` with the same flags fetches missing files. So does a run, if it has a network.")
    return FAILED


def _examine(arguments: argparse.Namespace, findings: _Findings) -> None:
    from gears_engine import compile_cache, loading
    from gears_engine.cli.assets import needed
    from gears_engine.diagnosis import LocalDiagnoser
    from gears_engine.engine import wants_diagnoser
    from gears_engine.models.checkpoint import read_loras

    check, chosen, on_ray = findings.check, options.engine_from(arguments), options.uses_ray(arguments)
    check("libraries", loading.library_versions, lambda found: ", ".join(map(" ".join, found.items())))
    check("video encoder", _encode_video)
    check("compile caches", compile_cache.place_caches, lambda folders: ", ".join(map(str, folders)))
    if on_ray:
        check("ray", lambda: _ray(arguments))
    if not (spec := check("configuration", lambda: describe(arguments.model), lambda spec: spec.source)):
        return
    settings = options.settings_for(spec, arguments)
    diagnoser: Diagnoser | None = chosen["diagnoser"]
    if device := check(
        "device", lambda: loading.choose_device(arguments.device, spec, settings), partial(_device, spec)
    ):
        check("kernels", lambda: loading.choose_kernels(spec, device, arguments.speed, chosen["tuning"]), _kernels)
        if device.type == "cuda":
            scored = (arguments.reward or loading.default_reward(spec)) != "mini"
            check("memory", lambda: loading.plan_memory(spec, settings, device, scored), partial(_memory, spec))
        if not diagnoser and wants_diagnoser(spec, settings, arguments.mllm_model):
            diagnoser = loading.default_diagnoser(spec, settings, device, None, arguments.mllm_model)
    if diagnoser:
        check("diagnoser", lambda: _diagnoser(diagnoser))
    local = [diagnoser.model] if isinstance(diagnoser, LocalDiagnoser) else []
    for title, find in needed(spec, settings, arguments, local):
        check(title, find)
    if arguments.lora:
        check("lora", lambda: ", ".join(lora.record["file"] for lora in read_loras(spec, arguments.lora)))


def _device(spec: ModelSpec, device: torch.device) -> str:
    import torch

    from gears_engine.loading import default_dtype

    where = str(device)
    if device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        where += f", {torch.cuda.get_device_name(device)}, {free:.1f} of {total:.1f} GiB free"
    return f"{where}, in {str(default_dtype(device, spec)).removeprefix('torch.')}"


def _memory(spec: ModelSpec, plan: Plan) -> str:
    reward = ", the reward model is offloaded" * plan.reward_on_host
    return (
        f"{spec.blocks - plan.host_blocks} of {spec.blocks} transformer blocks stay on the GPU{reward}, "
        f"and {plan.text_encoder_bytes / 2**30:.1f} GiB are left for the text encoder and a local MLLM"
    )


def _kernels(found: tuple[Ops, Tuning]) -> str:
    ops, tuning = found
    switches = {name: "on" if getattr(tuning, name) else "off" for name in ("compile", "graphs")}
    return ", ".join(f"{name}: {choice}" for name, choice in {**ops.chosen, **switches}.items())


def _diagnoser(diagnoser: Diagnoser) -> str:
    """A server gets the same small test request as at the start of a run."""
    import asyncio

    from gears_engine.diagnosis import ChatDiagnoser, LocalDiagnoser

    async def probe() -> None:
        try:
            await diagnoser.start()
        finally:
            await diagnoser.close()

    if isinstance(diagnoser, ChatDiagnoser):
        asyncio.run(probe())
        return "{model} at {url}".format(**diagnoser.describe())
    return f"{diagnoser.model} on {diagnoser.device}" if isinstance(diagnoser, LocalDiagnoser) else "mini's rules"


def _encode_video() -> str:
    import numpy as np

    from gears_engine.video import write_mp4

    with tempfile.TemporaryDirectory() as folder:
        write_mp4(np.zeros((1, 16, 16, 3), np.uint8), Path(folder, "test.mp4"), 16)
    return f"H.264 by PyAV {importlib.metadata.version('av')}"


def _ray(arguments: argparse.Namespace) -> str:
    import torch

    from gears_engine.cluster import require_ray

    require_ray(arguments.ray_address)
    version = importlib.metadata.version("ray")
    if arguments.ray_address:
        return f"{version}, at {arguments.ray_address}; the other lines are about this machine only"
    if arguments.device != "cpu" and arguments.gpus > torch.cuda.device_count():
        raise InputError(f"--gpus is {arguments.gpus}, but torch sees {torch.cuda.device_count()} CUDA GPUs")
    return f"{version}, with {arguments.gpus} workers on this machine"

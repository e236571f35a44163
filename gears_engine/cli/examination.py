"""The checks of `gears doctor`. They are start-up's own steps, but each prints a line and a failure stops no other."""

import argparse
import asyncio
import importlib.metadata
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from gears_engine.cli import options
from gears_engine.cluster import require_ray
from gears_engine.core.errors import explain
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import Settings
from gears_engine.core.types import Diagnoser
from gears_engine.core.video import write_mp4
from gears_engine.diagnosis import ChatDiagnoser, LocalDiagnoser
from gears_engine.host.devices import require_gpus
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec
from gears_engine.startup import compile_cache, hardware, kernel_choice, preflight
from gears_engine.startup.choices import Choices
from gears_engine.startup.diagnoser_choice import as_local_mllm, choose_diagnoser
from gears_engine.startup.environment import device_name, dtype_name, library_versions
from gears_engine.startup.needs import Needs, check_own_files
from gears_engine.startup.plan import choose_reward
from gears_engine.weights import memory
from gears_engine.weights.hub import NotDownloadedError
from gears_engine.weights.identities import fine_tune_paths

_GIB = 2**30


class _Line:
    """What a check that passes has to say."""

    text: object = ""


class _Findings:
    def __init__(self) -> None:
        self.problems: list[Exception] = []

    @contextmanager
    def check(self, title: str) -> Iterator[_Line]:
        """Print the line that the block fills in, or else what it raises, which then goes no further."""
        line = _Line()
        try:
            yield line
        except Exception as error:
            self.problems.append(error)
            print(f"PROBLEM  {title:20} {_cause(error)}", flush=True)
        else:
            print(f"ok       {title:20} {line.text}", flush=True)


def examine(arguments: argparse.Namespace) -> list[Exception]:
    """Print a line for each check, and return the problems."""
    choices = options.choices_from(arguments)
    findings = _Findings()
    _examine_installation(arguments, findings)

    spec = None
    with findings.check("configuration") as line:
        spec = describe(choices.model)
        line.text = spec.source
    if spec is None:
        return findings.problems
    settings = options.settings_for(spec, arguments)
    if arguments.image is not None:
        with findings.check("image") as line:
            spec.require_image_fits(True)
            picture = Picture.of(arguments.image)
            if arguments.size is None:
                settings = settings.changed(size=spec.size_for_image(picture.width, picture.height, settings.size))
            line.text = f"{picture.width}x{picture.height}, for a video of {options.shown('size', settings.size)}"
    _examine_run(choices, spec, settings, findings)
    return findings.problems


def _examine_installation(arguments: argparse.Namespace, findings: _Findings) -> None:
    on_ray = options.uses_ray(arguments)
    with findings.check("libraries") as line:
        line.text = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    with findings.check("video encoder") as line:
        line.text = _try_video_encoder()
    with findings.check("compile caches") as line:
        line.text = ", ".join(str(folder) for folder in compile_cache.place_caches())
    if on_ray:
        with findings.check("ray") as line:
            line.text = _try_ray(arguments)


def _examine_run(choices: Choices, spec: ModelSpec, settings: Settings, findings: _Findings) -> None:
    reward = choose_reward(choices, spec)
    diagnoser = choices.diagnoser

    device = None
    with findings.check("device") as line:
        device = hardware.choose_device(choices.device, spec, settings)
        line.text = _device_in_words(device, spec)
    if device is not None:
        with findings.check("kernels") as line:
            line.text = _try_kernels(choices, spec, settings, device)
        if device.type == "cuda":
            with findings.check("memory") as line:
                placement = hardware.plan_memory(spec, settings, device, reward, eight_bit=choices.speed != "exact")
                line.text = _placement_in_words(placement, spec)
        diagnoser = choose_diagnoser(choices, spec, settings, device)
    if diagnoser is not None:
        with findings.check("diagnoser") as line:
            line.text = _try_diagnoser(diagnoser)

    mllm = as_local_mllm(diagnoser)
    local_mllms = [mllm.model] if mllm else []
    needs = Needs(spec, settings, reward, transformer=choices.transformer, local_mllms=local_mllms)
    if _examine_own_files(needs, choices, findings):
        for download in needs.downloads():
            with findings.check(download.title) as line:
                line.text = download.fetch()
        _examine_room(needs, device, mllm, findings)


def _examine_own_files(needs: Needs, choices: Choices, findings: _Findings) -> bool:
    """Returns whether the user's transformer files are all there. What else is needed depends on them."""
    check = partial(check_own_files, needs.spec, needs.settings, asked=choices.changes)
    if choices.loras:
        with findings.check("lora") as line:
            line.text = ", ".join(lora.record["file"] for lora in check(loras=choices.loras).loras)
    paths = None
    if choices.transformer:
        with findings.check("transformer") as line:
            paths = fine_tune_paths(needs.spec, choices.transformer)
            check(transformer=choices.transformer)
            line.text = ", ".join(str(path) for path in paths.values())
    return paths is not None or not choices.transformer


def _examine_room(needs: Needs, device: torch.device | None, mllm: LocalDiagnoser | None, findings: _Findings) -> None:
    """The checks that a run makes before it downloads."""
    inventory = preflight.take_inventory(needs)
    if inventory.unlisted:
        sources = ", ".join(inventory.unlisted)
        print(f"The hub gave no sizes for {sources}, so the next lines leave those files out.")

    download_lines = []
    with findings.check("disk") as line:
        line.text = preflight.require_disk(inventory)
        download_lines = preflight.download_lines(inventory)
    for download_line in download_lines:
        print(download_line)

    if device is None:
        return
    dtype = hardware.default_dtype(device, needs.spec)
    plan_memory = partial(hardware.plan_memory, needs.spec, needs.settings, device, needs.reward)
    with findings.check("host memory") as line:
        line.text = preflight.require_memory(inventory, device, dtype, plan_memory=plan_memory, mllm=mllm)


def _cause(error: Exception) -> str:
    if isinstance(error, NotDownloadedError):
        return "not downloaded"
    return " ".join(explain(error).split())


def _device_in_words(device: torch.device, spec: ModelSpec) -> str:
    parts = [str(device)]
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        parts.append(device_name(device))
        parts.append(f"{free / _GIB:.1f} of {total / _GIB:.1f} GiB free")
    parts.append(f"in {dtype_name(hardware.default_dtype(device, spec))}")
    return ", ".join(parts)


def _placement_in_words(placement: memory.Plan, spec: ModelSpec) -> str:
    places = placement.expected_places
    parts = [f"{spec.blocks - len(places.streamed)} of {spec.blocks} transformer blocks stay on the GPU"]
    if places.swapped:
        parts.append(f"the experts take turns in {len(places.swapped)} of them")
    if placement.reward_on_host:
        parts.append("the reward model is offloaded")
    left_gib = placement.text_encoder_bytes / _GIB
    parts.append(f"and {left_gib:.1f} GiB are left for the text encoder and a local MLLM")
    return ", ".join(parts)


def _try_kernels(choices: Choices, spec: ModelSpec, settings: Settings, device: torch.device) -> str:
    ops, tuning = kernel_choice.choose_kernels(spec, device, choices.speed, choices.tuning, settings.geometry)
    chosen = dict(ops.chosen)
    chosen["compile"] = "on" if tuning.compile else "off"
    chosen["graphs"] = "on" if tuning.graphs else "off"
    return ", ".join(f"{name}: {choice}" for name, choice in chosen.items())


def _try_diagnoser(diagnoser: Diagnoser) -> str:
    """A server gets the same small test request as at the start of a run."""
    if isinstance(diagnoser, ChatDiagnoser):
        asyncio.run(_start_and_close(diagnoser))
        server = diagnoser.describe()
        return f"{server['model']} at {server['url']}"
    if isinstance(diagnoser, LocalDiagnoser):
        return f"{diagnoser.model} on {diagnoser.device}"
    return "mini's rules"


async def _start_and_close(diagnoser: Diagnoser) -> None:
    try:
        await diagnoser.start()
    finally:
        await diagnoser.close()


def _try_video_encoder() -> str:
    one_black_frame = np.zeros((1, 16, 16, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        write_mp4(one_black_frame, Path(folder, "test.mp4"), 16)
    return f"H.264 by PyAV {importlib.metadata.version('av')}"


def _try_ray(arguments: argparse.Namespace) -> str:
    require_ray(arguments.ray_address)
    version = importlib.metadata.version("ray")
    if arguments.ray_address:
        return f"{version}, at {arguments.ray_address}; the other lines are about this machine only"
    if arguments.device != "cpu":
        require_gpus(arguments.gpus, asked=f"--gpus is {arguments.gpus}")
    return f"{version}, with {arguments.gpus} workers on this machine"

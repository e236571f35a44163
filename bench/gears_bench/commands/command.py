"""Time `gears generate` in a new process, from checkpoints on disk to a video, and perhaps as on a smaller GPU."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gears_bench import output
from gears_engine.cli import options
from gears_engine.core.errors import GearsError, InputError
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec

if TYPE_CHECKING:
    import psutil
    import torch

_GIB = 2**30
_CONTEXT_GIB = 1
"""What a process takes of the card outside torch's allocator."""
_SAMPLE_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder", type=Path, required=True, metavar="DIR", help="for the random checkpoints, which are written once"
    )
    parser.add_argument(
        "--cap",
        type=float,
        metavar="GIB",
        help=f"cap torch's allocator, and fill all of the GPU but {_CONTEXT_GIB} GiB more",
    )
    parser.add_argument("--local-mllm", action="store_true", help="diagnose with Qwen3.5-0.8B's shapes, not by script")
    parser.add_argument("--fp32", action="store_true", help="store the video model in fp32, as Wan's hub folders do")
    parser.add_argument("--with-image", action="store_true", help="start from a first frame")
    output.add_arguments(parser)
    options.add_settings(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    from gears_bench.random_backbone import is_published
    from gears_bench.random_weights import random_picture
    from gears_bench.scripted_text import NEGATIVE_PROMPT
    from gears_engine.core.video import read_video
    from gears_engine.host.allocator import free_garbage
    from gears_engine.runs.manifest import read_manifest
    from gears_engine.runs.results import read_results
    from gears_engine.startup.hardware import choose_device

    spec = describe(arguments.model)
    settings = options.settings_for(spec, arguments)
    device = choose_device(arguments.device, spec, settings)
    if not is_published(spec) or (arguments.cap and device.type != "cuda"):
        raise InputError("--model must be a published model's name, and --cap needs a GPU")
    flags = [f"--negative-prompt={NEGATIVE_PROMPT}", *options.as_flags(arguments)]
    if spec.is_named and spec.defaults.timesteps:
        raise InputError("name the model that this one is distilled from, and give its --timesteps")
    flags += save_checkpoints(arguments.folder, spec, device, local_mllm=arguments.local_mllm, fp32=arguments.fp32)
    free_garbage()  # What writing the checkpoints left behind would be missing from the command's plan.
    ballast = _fill_all_but(arguments.cap, device) if arguments.cap else None

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        notes = Path(folder, "notes.json")
        command = [sys.executable, "-m", "gears_bench.watched", str(notes), str(arguments.cap or 0)]
        command += ["generate", "a koala playing piano", "--out", str(out), *flags]
        if arguments.with_image or spec.takes_image == "required":
            image = Path(folder, "image.png")
            random_picture(settings.size).save(image)
            command.append(f"--image={image}")
        figures = _watch(command, device)
        figures |= json.loads(notes.read_bytes())

        (record,) = read_results(out)
        (environment,) = read_manifest(out)["environments"]
        frames, _ = read_video(out / record["video"])
        video_sha256 = hashlib.sha256(frames.tobytes()).hexdigest()
    del ballast

    figures |= {
        "video": list(frames.shape),
        "search_seconds": record["seconds"],
        "offloaded": environment["offloaded"],
        "nfe": record["nfe"],
        "video_sha256": video_sha256,
        "mllm_output_tokens": record["mllm_output_tokens"],
        "fallbacks": record["fallbacks"],
    }
    setup = {"model": spec.name, "cap_gib": arguments.cap, **environment}
    output.show({"setup": setup, **figures}, arguments)


def _fill_all_but(cap_gib: float, device: torch.device) -> torch.Tensor:
    """While the tensor lives, another process finds the GPU as small as the cap and its own context."""
    import torch

    excess_bytes = _free_bytes(device) - (cap_gib + _CONTEXT_GIB) * _GIB
    return torch.empty(max(0, int(excess_bytes)), dtype=torch.uint8, device=device)


def save_checkpoints(folder: Path, spec: ModelSpec, device: torch.device, local_mllm: bool, fp32: bool) -> list[str]:
    """Write those that are missing, and return the flags that name them."""
    import torch

    from gears_bench.random_backbone import save_random_pipeline
    from gears_bench.random_mllm import save_random_mllm
    from gears_bench.random_reward import save_random_videoalign
    from gears_bench.random_weights import save_once
    from gears_engine.startup.hardware import default_dtype

    model = folder / (f"{spec.name}-fp32" if fp32 else spec.name)
    dtype = torch.float32 if fp32 else default_dtype(device, spec)
    save_once(model, partial(save_random_pipeline, spec=spec, device=device, dtype=dtype, store=folder / "parts"))

    reward = folder / "reward"
    save_once(reward, partial(save_random_videoalign, device=device, dtype=default_dtype(device)))

    flags = [f"--model={model}", f"--reward={reward}", f"--reward-template={reward / 'template.txt'}"]
    if local_mllm:
        mllm = folder / "mllm"
        save_once(mllm, partial(save_random_mllm, device=device))
        flags.append(f"--mllm-model={mllm}")
    return flags


def _watch(command: list[str], device: torch.device) -> output.Figures:
    """Run `command`, and sample the peaks of its memory."""
    import psutil

    free_at_start = _free_bytes(device)
    least_free = free_at_start
    peak_host_bytes = 0
    started = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # A child may end while it is being read.
                peak_host_bytes = max(peak_host_bytes, _host_bytes(process))
            least_free = min(least_free, _free_bytes(device))
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise GearsError(f"gears generate ended with status {process.returncode}")
    return {
        "wall_seconds": time.perf_counter() - started,
        "peak_host_gib": peak_host_bytes / _GIB,
        "peak_device_gib": (free_at_start - least_free) / _GIB,
    }


def _host_bytes(process: psutil.Process) -> int:
    """Of the process and its children, without mapped files."""
    processes = [process, *process.children(recursive=True)]
    usages = [each.memory_info() for each in processes]
    return sum(usage.rss - usage.shared for usage in usages)


def _free_bytes(device: torch.device) -> int:
    import torch

    if device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return free

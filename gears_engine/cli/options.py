"""The flags that describe an engine, for every command that opens one."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from gears_engine import rewards
from gears_engine.core.errors import InputError
from gears_engine.core.settings import SAVINGS, SPEEDS, TURBO, Settings, all_options, at_speed
from gears_engine.core.tuning import Tuning
from gears_engine.models.catalog import NAMED
from gears_engine.models.spec import ModelSpec
from gears_engine.weights.experts import LORA_HELP, TRANSFORMER_HELP

if TYPE_CHECKING:
    from gears_engine.diagnosis import ChatDiagnoser
    from gears_engine.startup.choices import Choices


def add_settings(parser: argparse.ArgumentParser, model: str = "wan-1.3b") -> None:
    """`--model`, whose default is `model`, and a flag for each search setting."""
    bundled_last = sorted(NAMED.values(), key=lambda spec: spec.is_bundled)
    names = ", ".join(spec.name for spec in bundled_last)
    parser.add_argument("--model", default=model, help=f"{names}, a folder or a hub id ({model})")

    search = parser.add_argument_group("search", "Defaults are Wan's. --dry-run shows those of another model.")
    savings = parser.add_argument_group("skipping work", "These go with any --speed. 0 or --no-... turns one off.")
    # Each flag is None unless it is given, so that the model's own default applies.
    for option in all_options():
        flag = _flag(option.name)
        if option.name == "set":
            search.add_argument(flag, action="append", metavar="NAME=VALUE", help=option.summary)
        elif option.name == "grow_at":
            savings.add_argument(flag, help=option.summary)
        elif option.name in SAVINGS and option.default is False:
            summary = f"{option.summary} (in turbo, if it suits the model)"
            savings.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        elif option.name in SAVINGS:
            savings.add_argument(flag, help=f"{option.summary} ({TURBO[option.name]} in turbo, else 0)")
        elif option.default is True:
            search.add_argument(
                _flag(f"no_{option.name}"),
                dest=option.name,
                action="store_false",
                default=None,
                help=f"do not {option.summary}",
            )
        elif option.default is False:
            search.add_argument(flag, action="store_true", default=None, help=option.summary)
        elif option.default is None:
            search.add_argument(flag, help=option.summary)
        else:
            search.add_argument(flag, help=f"{option.summary} ({shown(option.name, option.default)})")


def add_image(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", metavar="FILE", help="the first frame, for prompts without their own; it sets the shape of the video"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument(
        "--speed",
        default="exact",
        choices=SPEEDS,
        help="16 bits (exact), 8 bits (fast), or fast with work skipped (turbo)",
    )
    group.add_argument("--device", help="cuda, cuda:N or cpu (a GPU if there is one)")
    group.add_argument(
        "--attention", default="auto", help="hopper, flash-attn-3, cudnn, flash-attn-2, xformers or sdpa (the best)"
    )
    group.add_argument("--max-batch", type=int, metavar="N", help="candidates per step (as many as fill the GPU)")


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", action="append", default=[], metavar="FILE[:SCALE]", help=LORA_HELP)
    parser.add_argument("--transformer", action="append", default=[], metavar="FILE", help=TRANSFORMER_HELP)
    parser.add_argument(
        "--no-self-check",
        dest="self_check",
        action="store_false",
        help="do not compare the engine with diffusers on first use of these weights",
    )
    add_device(parser)
    group = parser.add_argument_group("reward and diagnosis")
    group.add_argument("--reward", action="append", metavar="SOURCE[:WEIGHT]", help=rewards.HELP)
    group.add_argument("--reward-template", metavar="FILE", help="VideoAlign's prompt template, for offline use")
    group.add_argument("--mllm-url", metavar="URL", help="an OpenAI-compatible server; its key is OPENAI_API_KEY")
    group.add_argument("--mllm-model", metavar="NAME", help="the model on that server or, without one, on this machine")
    group.add_argument(
        "--mllm-concurrency", type=int, default=8, metavar="N", help="requests to the server at once (8)"
    )
    group.add_argument(
        "--mllm-timeout", type=float, metavar="SECONDS", help="for one reply (120 from a server, 600 from this machine)"
    )


def add_cluster(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several GPUs")
    group.add_argument("--gpus", type=int, metavar="N", help="run N engines on Ray; with --device cpu, on CPUs")
    group.add_argument("--ray-address", metavar="HOST:PORT", help="join this Ray cluster, or auto, and use its GPUs")


def uses_ray(arguments: argparse.Namespace) -> bool:
    """Whether the flags ask for Ray. Those that do not go with it are refused."""
    if arguments.gpus is None and arguments.ray_address is None:
        return False
    if arguments.gpus is not None and arguments.gpus < 1:
        raise InputError(f"--gpus must be at least 1, not {arguments.gpus}")
    if arguments.device not in (None, "cuda", "cpu"):
        raise InputError("on Ray, --device must be cuda or cpu; choose among GPUs with CUDA_VISIBLE_DEVICES")
    return True


def settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Every search setting, with None for those that were not given."""
    return {option.name: getattr(arguments, option.name) for option in all_options()}


def settings_for(spec: ModelSpec, arguments: argparse.Namespace) -> Settings:
    """The settings that an engine opened with these flags would have."""
    from gears_engine.search.planning import fitted

    changes = at_speed(arguments.speed, settings_from(arguments), spec.defaults)
    return fitted(spec.settings(**changes))


def engine_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine.from_pretrained`."""
    diagnoser = _chat_diagnoser(arguments)
    tuning = Tuning(attention=arguments.attention, max_batch=arguments.max_batch, self_check=arguments.self_check)
    return {
        "model": arguments.model,
        "speed": arguments.speed,
        "lora": arguments.lora,
        "transformer": arguments.transformer,
        "device": arguments.device,
        "reward": arguments.reward,
        "reward_template": arguments.reward_template,
        "mllm_model": arguments.mllm_model,
        "diagnoser": diagnoser,
        "mllm_timeout": None if diagnoser else arguments.mllm_timeout,
        "tuning": tuning,
        **settings_from(arguments),
    }


def _chat_diagnoser(arguments: argparse.Namespace) -> ChatDiagnoser | None:
    """Built here, since `--mllm-concurrency` is no keyword of the engine's, and so that a bad URL shows at once."""
    from gears_engine.diagnosis import ChatDiagnoser

    if arguments.mllm_url is None:
        return None
    if arguments.diagnosis is False and not arguments.expand_prompt:
        raise InputError("--mllm-url and --no-diagnosis contradict each other")
    limits = {"concurrency": arguments.mllm_concurrency}
    if arguments.mllm_timeout is not None:
        limits["timeout"] = arguments.mllm_timeout
    return ChatDiagnoser(arguments.mllm_url, arguments.mllm_model, **limits)


def choices_from(arguments: argparse.Namespace) -> Choices:
    """For the commands that run start-up's phases themselves. Unlike `engine_from`, this imports torch."""
    from gears_engine.startup.choices import checked_choices

    return checked_choices(**engine_from(arguments))


def as_flags(arguments: argparse.Namespace) -> list[str]:
    """The settings and device flags again, for a child process."""
    values = {name: getattr(arguments, name) for name in ("model", "speed", "device", "attention", "max_batch")}
    values |= settings_from(arguments)

    flags = []
    for name, value in values.items():
        entries = value if isinstance(value, list) else [value]
        flags += [as_flag(name, entry) for entry in entries if entry is not None]
    return flags


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return _flag(name if value else f"no_{name}")
    return f"{_flag(name)}={shown(name, value) if isinstance(value, tuple) else value}"


def shown(name: str, value: Any) -> str:
    """A setting as it is typed."""
    if isinstance(value, tuple):
        separator = "x" if name == "size" else ","
        return separator.join(shown(name, part) for part in value)
    if isinstance(value, dict):
        return " ".join(f"{key}={entry!r}" for key, entry in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

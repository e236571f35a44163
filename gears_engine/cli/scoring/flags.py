"""The flags that choose a reward, for the commands that open no engine."""

import argparse
from pathlib import Path

from gears_engine import rewards
from gears_engine.core.errors import InputError
from gears_engine.core.settings import Settings


def add_reward_flags(parser: argparse.ArgumentParser, title: str, description: str | None = None) -> None:
    group = parser.add_argument_group(title, description)
    group.add_argument("--reward", action="append", metavar="SOURCE[:WEIGHT]", help=rewards.HELP)
    group.add_argument("--reward-template", type=Path, metavar="FILE", help="VideoAlign's prompt template")
    group.add_argument("--reward-weights", metavar="VQ,MQ,TA", help="their weights in the total")
    group.add_argument("--device", help="cuda, cuda:N or cpu (a GPU if there is one)")


def reward_from(arguments: argparse.Namespace, default: str | None = None) -> rewards.RewardSource:
    source = rewards.resolve_reward(arguments.reward, template=arguments.reward_template, default=default)
    if arguments.reward_template and not source.reads_template:
        raise InputError(f"--reward-template is for VideoAlign, not for {source.name}")
    return source


def weights_from(arguments: argparse.Namespace, default: object = None) -> tuple[float, float, float]:
    return Settings().changed(reward_weights=arguments.reward_weights or default).reward_weights

"""Decides when the reward and a local MLLM may load beside other work, and starts the reward."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import torch

from gears_engine.core.stages import stage
from gears_engine.core.types import Reward
from gears_engine.diagnosis import LocalDiagnoser
from gears_engine.rewards import FetchedReward
from gears_engine.rewards.videoalign import FetchedVideoAlign
from gears_engine.runtime.worker import resolve
from gears_engine.startup import background, hardware
from gears_engine.startup.fetch import Fetched
from gears_engine.startup.load import Models
from gears_engine.startup.plan import Plan
from gears_kernels.ops import LINEARS, Ops

_HEAD_START_SECONDS = 2
_HEAD_START_SHARE = 0.2
"""Of a search, so that a short one is not left waiting for its reward."""


def with_room_for(mllm: LocalDiagnoser, plan: Plan, ops: Ops) -> Plan:
    """`plan` with its placement fixed, so that the MLLM may load meanwhile, unless memory is too short for that.

    The MLLM's files are fetched and looked at first, so that a bad one shows before any weights load.
    """
    expected_bytes = mllm.fetch()
    placement = plan.plan_memory(held_back=expected_bytes, eight_bit=LINEARS in ops.eight_bit)
    is_tight = bool(placement.expected_places.on_host) or placement.reward_on_host
    if is_tight and expected_bytes > 0:  # An estimate that is too high would then cost speed for the whole run.
        return plan
    return replace(plan, placement=placement)


def can_defer(reward: FetchedReward) -> bool:
    """Only a loader of ours can share the process with a search.

    transformers' changes torch's default type for all threads, and a user's own may break a graph's capture.
    """
    return isinstance(reward, FetchedVideoAlign)


def reward_of(models: Models, plan: Plan, fetched: Fetched, may_load: Future[None]) -> Future[Reward]:
    """The reward of `models` or, if that was left for later, one that loads once `may_load` is done."""
    if models.reward is not None:
        return background.finished(models.reward)
    device = plan.device
    on_host = models.reward_on_host

    def load() -> Reward:
        with stage("loading the reward"), hardware.as_current(device):
            reward = fetched.reward.load(device, hardware.default_dtype(device), on_host=on_host)
            if device.type == "cuda":
                # Searches use another stream. Waiting for the whole device would break a graph's capture.
                torch.cuda.current_stream(device).synchronize()
        return reward

    def load_in_turn() -> Reward:
        may_load.result()
        return load()

    if models.record["offloaded"]:  # There is no room for loading's own needs beside a search's.
        return background.finished(load())
    return background.in_background(load_in_turn, name="gears-reward")


def after_head_start(may_load: Future[None], search_seconds: float) -> None:
    """The first draft encodes its prompts and captures its graphs, which needs the interpreter as much as loading does.

    Later drafts hardly need it, so the reward loads beside those.
    """
    seconds = min(_HEAD_START_SECONDS, _HEAD_START_SHARE * search_seconds)
    timer = threading.Timer(seconds, resolve, args=(may_load, None))
    timer.daemon = True
    timer.start()

"""Phase 2: get all that loading needs onto this machine, which is kernels that work and the files of the models."""

from dataclasses import dataclass
from functools import partial

from gears_engine.core.stages import stage
from gears_engine.core.tuning import Tuning
from gears_engine.models.model_files import ModelFiles
from gears_engine.rewards import FetchedReward
from gears_engine.startup import kernel_choice, preflight
from gears_engine.startup.needs import Needs, check_own_files, fetch_model
from gears_engine.startup.plan import Plan
from gears_kernels.ops import LINEARS, Ops


@dataclass(frozen=True)
class Fetched:
    ops: Ops
    tuning: Tuning
    """The switches that these kernels can honour."""
    model: ModelFiles
    reward: FetchedReward


def fetch_all(plan: Plan, hurried: bool = False) -> Fetched:
    """Whatever can fail without a large download comes first. A local MLLM fetches its own files when it starts."""
    spec = plan.spec
    choices = plan.choices

    spec.with_negative_prompt(plan.settings)  # This puts it in the cache, if it is the model's own.
    with stage("kernel self-tests"):
        ops, tuning = kernel_choice.choose_kernels(
            spec, plan.device, choices.speed, choices.tuning, plan.settings.geometry, hurried
        )
    own = check_own_files(
        spec, plan.settings, loras=choices.loras, transformer=choices.transformer, asked=choices.changes
    )
    _require_room(plan, ops)

    reward = plan.reward.fetch()
    return Fetched(ops=ops, tuning=tuning, model=fetch_model(spec, own), reward=reward)


def _require_room(plan: Plan, ops: Ops) -> None:
    mllm = plan.local_mllm
    needs = Needs(
        plan.spec,
        plan.settings,
        plan.reward,
        transformer=plan.choices.transformer,
        local_mllms=[mllm.model] if mllm else [],
    )
    plan_memory = partial(plan.plan_memory, eight_bit=LINEARS in ops.eight_bit)
    preflight.require_room(needs, plan.device, plan.dtype, plan_memory=plan_memory, mllm=mllm)

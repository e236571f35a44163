"""Stage three: a copy of the transformer that needs four steps and no guidance.

For each step, the student learns the mean velocity of the teacher's guided path between the step's
two noise levels. One Euler step along that velocity then lands where the teacher would.
"""

import copy
import math
from dataclasses import dataclass

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from training.examples import Batch, BothSizes, Examples
from training.fit import Budget, fit
from training.flow import HALF_SIZE_WEIGHT, predict

LEVELS = (1.0, 15 / 16, 5 / 6, 5 / 8, 0.0)
"""Four even steps at shift 5, as the distillations of Wan have."""
STEP_CHANCES = (1.0, 1.0, 1.0, 2.0)
"""The last step is by far the longest, and so gets the most practice."""
GUIDANCE = 1.5
TEACHER_STEPS = 8
_PAIRS_AT_ONCE = 2048


@dataclass
class Pairs:
    """Where steps start, and the teacher's mean velocity from there."""

    batch: Batch
    noisy: Tensor
    level: Tensor
    target: Tensor

    def loss(self, student: WanTransformer3DModel, count: int) -> Tensor:
        rows = torch.randint(len(self.level), (count,), device=self.level.device)
        batch = Batch(self.batch.clean[rows], self.batch.text[rows], self.batch.is_generated[rows])
        prediction = predict(student, batch, self.noisy[rows], self.level[rows])
        return batch.error(prediction, self.target[rows])


@torch.no_grad()
def mean_velocity(
    teacher: WanTransformer3DModel, batch: Batch, empty_text: Tensor, noisy: Tensor, start: Tensor, end: Tensor
) -> Tensor:
    """Follows the teacher from the levels `start` to `end`, by the two-step Adams-Bashforth rule."""
    unprompted = Batch(batch.clean, empty_text.expand_as(batch.text), batch.is_generated)
    stride = (end - start) / TEACHER_STEPS
    total = torch.zeros_like(noisy)
    previous = None
    for step in range(TEACHER_STEPS):
        x = noisy + stride.view(-1, 1, 1, 1, 1) * total
        level = start + step * stride
        positive = predict(teacher, batch, x, level).float()
        negative = predict(teacher, unprompted, x, level).float()
        guided = negative.lerp(positive, GUIDANCE) * batch.is_generated
        total += guided if previous is None else 1.5 * guided - 0.5 * previous
        previous = guided
    return total / TEACHER_STEPS


def make_pairs(teacher: WanTransformer3DModel, examples: Examples, empty_text: Tensor, count: int) -> Pairs:
    """Steps start from noised clips, as repairs do too."""
    device = empty_text.device
    batch = examples.draw(count)
    levels = torch.tensor(LEVELS, device=device)
    steps = torch.multinomial(torch.tensor(STEP_CHANCES, device=device), count, replacement=True)
    start = levels[steps]
    end = levels[steps + 1]
    noisy = batch.noised(start, torch.randn_like(batch.clean))

    targets = []
    for number in range(math.ceil(count / _PAIRS_AT_ONCE)):
        rows = slice(number * _PAIRS_AT_ONCE, (number + 1) * _PAIRS_AT_ONCE)
        part = Batch(batch.clean[rows], batch.text[rows], batch.is_generated[rows])
        targets.append(mean_velocity(teacher, part, empty_text, noisy[rows], start[rows], end[rows]))
    return Pairs(batch, noisy, start, torch.cat(targets))


def distil(
    teacher: WanTransformer3DModel, examples: BothSizes, empty_text: Tensor, pairs: int, budget: Budget
) -> WanTransformer3DModel:
    full = make_pairs(teacher, examples.full, empty_text, pairs)
    half = make_pairs(teacher, examples.half, empty_text, math.ceil(pairs / 2))
    student = copy.deepcopy(teacher)

    def loss() -> Tensor:
        return full.loss(student, budget.batch) + HALF_SIZE_WEIGHT * half.loss(student, budget.half_size_batch)

    fit(student, loss, budget, matrix_rate=0.002, vector_rate=0.0005)
    return student

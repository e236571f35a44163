"""The training loop of every stage. On a GPU each step, with its data, is one replay of a CUDA graph."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

WARMUP_STEPS = 40
STEPS_PER_SYNC = 10


@dataclass(frozen=True)
class Budget:
    """A stage ends after `steps` or `seconds`, whichever comes first."""

    steps: int
    batch: int
    seconds: float = math.inf

    @property
    def half_size_batch(self) -> int:
        """The clips at half height and width that a step sees as well."""
        return math.ceil(self.batch / 2)


def prefers_bfloat16(device: torch.device) -> bool:
    """Many CPUs only emulate it, which is several times slower than float32."""
    return device.type == "cuda"


def mixed_precision(device: torch.device) -> torch.autocast:
    # A cached cast would be captured once and then go stale.
    return torch.autocast(device.type, torch.bfloat16, enabled=prefers_bfloat16(device), cache_enabled=False)


class Muon:
    """Orthogonalised momentum (Jordan et al., 2024), batched over matrices of one shape.

    `torch.optim.Muon` takes no convolutions and reads its learning rate on the host, which a graph cannot do.
    """

    def __init__(self, weights: list[Tensor], rate: Tensor) -> None:
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.shape].append(weight)
        self.groups = list(groups.values())
        self.momenta = [torch.zeros_like(torch.stack(group).flatten(2)) for group in self.groups]
        self.rate = rate

    @torch.no_grad()
    def step(self) -> None:
        for weights, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2)  # type: ignore[misc]
            momentum.lerp_(gradient, 0.07)
            direction = gradient.lerp(momentum, 0.93)  # Nesterov's look-ahead.

            rows, columns = gradient.shape[1:]
            is_tall = rows > columns
            if is_tall:
                direction = _orthogonalised(direction.mT).mT * math.sqrt(rows / columns)
            else:
                direction = _orthogonalised(direction)
            updates = direction.float().contiguous() * self.rate
            torch._foreach_sub_(weights, updates.view(-1, *weights[0].shape).unbind())


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring each singular value of wide matrices near 1."""
    x = nn.functional.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    if prefers_bfloat16(x.device):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def captured(step: Callable[[], None]) -> Callable[[], None]:
    # Eager steps first: they create the optimiser's state and let cuDNN choose its algorithms.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def fit(model: nn.Module, loss: Callable[[], Tensor], budget: Budget, matrix_rate: float, vector_rate: float) -> None:
    """Minimise `loss`, which draws its own batch. The rates fall linearly to zero, so no averaging is needed."""
    started = time.monotonic()
    device = next(model.parameters()).device
    is_cuda = device.type == "cuda"
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d)]
    matrices: list[Tensor] = [layer.weight for layer in layers]
    matrix_ids = {id(matrix) for matrix in matrices}
    vectors = [parameter for parameter in model.parameters() if id(parameter) not in matrix_ids]

    # These change from step to step, so a graph must find them on the device.
    muon_rate = torch.zeros((), device=device)
    adam_rate = torch.zeros((), device=device)
    total = torch.zeros((), device=device)  # Of the loss, since the last report.
    muon = Muon(matrices, muon_rate)
    adam = torch.optim.AdamW(vectors, lr=adam_rate, betas=(0.9, 0.98), weight_decay=0, fused=True, capturable=is_cuda)

    def step() -> None:
        model.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        muon.step()
        adam.step()
        total.add_(value.detach())

    run = captured(step) if is_cuda else step
    total.zero_()
    ready = time.monotonic()
    seconds = max(budget.seconds - (ready - started), budget.seconds / 2)
    done = 0
    reported = 0
    progress = 0.0
    while progress < 1:
        warm_up = min(1, (done + 1) / WARMUP_STEPS)
        scale = warm_up * (1 - progress)
        muon_rate.fill_(matrix_rate * scale)
        adam_rate.fill_(vector_rate * scale)
        run()
        done += 1
        # The read also keeps the host's clock from running ahead of the device.
        if done % STEPS_PER_SYNC == 0 and not math.isfinite(total.item()):
            raise FloatingPointError(f"the loss diverged by step {done}")
        elapsed = time.monotonic() - ready
        tenths_before = int(10 * progress)
        progress = max(done / budget.steps, elapsed / seconds)
        if int(10 * progress) > tenths_before:
            mean_loss = total.item() / (done - reported)
            print(f"  step {done:6d}  {elapsed:6.1f} s  loss {mean_loss:.5f}", flush=True)
            total.zero_()
            reported = done
    print(f"  did {done} steps of {budget.batch} clips, after {ready - started:.1f} s of set-up", flush=True)
    model.zero_grad()

"""The training loop of both stages. On a GPU each step, with its data, is one replay of a CUDA graph."""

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


def mixed_precision(device: torch.device) -> torch.autocast:
    # A cached cast would be captured once and then go stale.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


class Muon:
    """Orthogonalised momentum (Jordan et al., 2024), batched over matrices of one shape.

    `torch.optim.Muon` takes no convolutions and reads its learning rate on the host, which a graph cannot do.
    """

    def __init__(self, weights: list[Tensor], rate: Tensor) -> None:
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.shape].append(weight)
        self.groups = [(group, torch.zeros_like(torch.stack(group).flatten(2))) for group in groups.values()]
        self.rate = rate

    @torch.no_grad()
    def step(self) -> None:
        for weights, momentum in self.groups:
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2)  # type: ignore[misc]
            rows, columns = gradient.shape[1:]
            x = gradient.lerp(momentum.lerp_(gradient, 0.07), 0.93)
            x = nn.functional.normalize(x.mT if rows > columns else x, dim=(1, 2)).bfloat16()  # type: ignore[arg-type]
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            update = (x.mT * math.sqrt(rows / columns) if rows > columns else x).float().contiguous() * self.rate
            torch._foreach_sub_(weights, update.view(-1, *weights[0].shape).unbind())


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
    matrices: list[Tensor] = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Conv3d)]
    vectors = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    muon_rate, adam_rate, total = (torch.zeros((), device=device) for _ in range(3))
    muon = Muon(matrices, muon_rate)
    adam = torch.optim.AdamW(vectors, adam_rate, (0.9, 0.98), weight_decay=0, fused=True, capturable=total.is_cuda)

    def step() -> None:
        model.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        muon.step()
        adam.step()
        total.add_(value.detach())

    run = captured(step) if total.is_cuda else step
    total.zero_()
    ready = time.monotonic()
    seconds = max(budget.seconds - (ready - started), budget.seconds / 2)
    done, reported, progress = 0, 0, 0.0
    while progress < 1:
        scale = min(1, (done + 1) / WARMUP_STEPS) * (1 - progress)
        muon_rate.fill_(matrix_rate * scale)
        adam_rate.fill_(vector_rate * scale)
        run()
        done += 1
        # The read also keeps the host's clock from running ahead of the device.
        if done % STEPS_PER_SYNC == 0 and not math.isfinite(total.item()):
            raise FloatingPointError(f"the loss diverged by step {done}")
        elapsed = time.monotonic() - ready
        before, progress = progress, max(done / budget.steps, elapsed / seconds)
        if int(10 * progress) > int(10 * before):
            print(f"  step {done:6d}  {elapsed:6.1f} s  loss {total.item() / (done - reported):.5f}", flush=True)
            total.zero_()
            reported = done
    print(f"  did {done} steps of {budget.batch} clips, after {ready - started:.1f} s of set-up", flush=True)
    model.zero_grad()

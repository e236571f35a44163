"""The time embedding as a table. A pass only looks rows up, so its rounding does not depend on the batch."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.weights.transfer import upload
from gears_kernels.linear import Layer

_WHOLE_TIMESTEPS = 1001
"""From 0 to 1000, which is pure noise."""
SPARE_ROWS = 256
"""For timesteps that are not whole. The row that was used longest ago makes way for a new one."""

_BLOCK_PARTS = 6
"""A shift, a scale and a gate, for the self-attention and for the feed-forward."""


class TimeTable:
    """Its tensors never move, so that a CUDA graph can read rows that are filled in later."""

    def __init__(self, module: Any, output_modulation: Tensor) -> None:
        """`module` is diffusers' transformer, and `output_modulation` its [shift or scale, width]."""
        embedder = module.condition_embedder
        device = output_modulation.device
        sinusoids = embedder.timesteps_proj(torch.arange(_WHOLE_TIMESTEPS, device=device))
        time = embedder.time_embedder(sinusoids).detach()
        self.for_blocks = _with_spare_rows(_for_blocks(time, _layer(embedder.time_proj, device)))
        """[row, 6, width], which every block adds to its own modulation."""
        self.for_output = _with_spare_rows(output_modulation + time[:, None])
        """[row, shift or scale, width], for the last norm."""

        self._output_modulation = output_modulation
        self._embedding = _EmbeddingOnHost(module)
        self._spare_rows: OrderedDict[tuple[float, float], int] = OrderedDict()

    def row(self, timestep: float, next_timestep: float) -> int:
        """The row for a step between the two. It stays valid until `SPARE_ROWS` others are asked for."""
        if not self._embedding.reads_next_timestep:
            if timestep == int(timestep):
                return int(timestep)
            next_timestep = 0
        step = (timestep, next_timestep)
        if step not in self._spare_rows:
            row = self._free_row()
            self._fill(row, timestep, next_timestep)
            self._spare_rows[step] = row
        self._spare_rows.move_to_end(step)
        return self._spare_rows[step]

    @property
    def is_full(self) -> bool:
        return len(self._spare_rows) == SPARE_ROWS

    def _free_row(self) -> int:
        if not self.is_full:
            return _WHOLE_TIMESTEPS + len(self._spare_rows)
        _, row = self._spare_rows.popitem(last=False)
        return row

    @torch.inference_mode()
    def _fill(self, row: int, timestep: float, next_timestep: float) -> None:
        device = self.for_blocks.device
        time = self._embedding.time(timestep, next_timestep)
        for_blocks = _for_blocks(time, self._embedding.projection)
        self.for_blocks[row] = upload(for_blocks[0], torch.float32, device)
        self.for_output[row] = self._output_modulation + upload(time, torch.float32, device)


class _EmbeddingOnHost:
    """A search needs a few rows once, which is not worth 0.4 GB of the GPU for a 14B model's layers."""

    def __init__(self, module: Any) -> None:
        embedder = module.condition_embedder
        self.projection = _layer(embedder.time_proj, "cpu")
        self._sinusoids = embedder.timesteps_proj
        self._time_layers = _both_layers(embedder.time_embedder)

        # AnyFlow jumps to any level, and so is also told where the step ends.
        self.reads_next_timestep = hasattr(embedder, "delta_embedder")
        if self.reads_next_timestep:
            self._delta_layers = _both_layers(embedder.delta_embedder)
            self._delta_share = module.config.gate_value
            self._delta_is_length = module.config.deltatime_type == "t-r"

    def time(self, timestep: float, next_timestep: float) -> Tensor:
        """[1, width]"""
        time = self._embed(timestep, self._time_layers)
        if not self.reads_next_timestep:
            return time
        delta = timestep - next_timestep if self._delta_is_length else next_timestep
        return time.lerp(self._embed(delta, self._delta_layers), self._delta_share)

    def _embed(self, timestep: float, layers: tuple[Layer, Layer]) -> Tensor:
        first, second = layers
        sinusoids = self._sinusoids(torch.tensor([timestep], dtype=torch.float32))
        return _in_fp32(second, F.silu(_in_fp32(first, sinusoids)))


def _with_spare_rows(table: Tensor) -> Tensor:
    return torch.cat((table, table.new_zeros(SPARE_ROWS, *table.shape[1:])))


def _for_blocks(time: Tensor, projection: Layer) -> Tensor:
    return _in_fp32(projection, F.silu(time)).unflatten(1, (_BLOCK_PARTS, -1))


def _in_fp32(layer: Layer, x: Tensor) -> Tensor:
    assert layer.bias is not None
    return F.linear(x, layer.weight.float(), layer.bias.float())


def _layer(linear: Any, device: torch.device | str) -> Layer:
    return Layer(linear.weight.data.to(device), linear.bias.data.to(device))


def _both_layers(embedder: Any) -> tuple[Layer, Layer]:
    return _layer(embedder.linear_1, "cpu"), _layer(embedder.linear_2, "cpu")

"""Launches `csrc/linear.cu`, for the calls of `linear` and for one more that adds its output to the residual stream."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8, head_norm, linear, nvrtc
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.linear import Layer

_TOKENS = 128
_SHARED_BYTES = 227 * 1024
_CACHED_BYTES = 16 * 2**20
"""Weights up to this size stay in the L2 cache while all tokens pass."""


class Epilogue(IntEnum):
    STORE = 0
    GELU = 1
    ADD = 2
    MEASURE = 3
    HEAD_NORM = 4


class Layout(NamedTuple):
    columns: int
    alternate: bool
    panels: int


SPLIT, ALTERNATE = LAYOUTS = Layout(256, False, 1), Layout(192, True, 3)


Problem = nvrtc.structure(
    "bias weight_scales token_sizes reach out_sizes gate norm",
    int64="gate_stride",
    float="eps",
    int="rows tokens outputs depth_steps tiles_per_row weights_per_row band "
    "across channel_steps taps_x taps_y padding_x padding_y",
)


def layout_for(depth: int, outputs: int) -> Layout:
    """A deep product hides its epilogue anyway, and the wider tile then reads less: 3% at 8,960, but -3% at 5,120.

    A partial one costs more than that: -5% at CogVideoX's 1,920 outputs.
    """
    return SPLIT if depth > 5120 and outputs % SPLIT.columns == 0 else ALTERNATE


def defines(
    bits: int, epilogue: Epilogue, layout: Layout, dtype: torch.dtype, convolve: bool = False
) -> dict[str, int]:
    scratch = 8 * (layout.panels * 16 * 64 * (1 if (bits, epilogue) == (8, Epilogue.GELU) else 2) + 8 * layout.columns)
    slots = (_SHARED_BYTES - scratch) // (128 * (_TOKENS + layout.columns) + 16)
    shape = {"COLUMNS": layout.columns, "ALTERNATE": layout.alternate, "PANELS": layout.panels, "SLOTS": slots}
    return {"BITS": bits, "FP16": dtype == torch.float16, "EPILOGUE": epilogue, "CONVOLVE": convolve, **shape}


def _run(
    epilogue: Epilogue,
    out: Tensor,
    x: Tensor,
    sizes: Tensor | None,
    layer: Layer,
    gate: Tensor | None = None,
    out_sizes: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0,
) -> None:
    weight, bias, scale, reach = layer
    like = out if bias is None else bias
    nvrtc.require_hopper(like)
    (rows, tokens, depth), outputs, size = x.shape, weight.shape[-2], x.element_size()
    if outputs % 64 or depth * size % 16:
        raise NotImplementedError("it needs outputs in multiples of 64 and inputs in multiples of 16 bytes")
    if not out[0].is_contiguous():
        raise ValueError("each row of the output must be contiguous")
    layout, own_weights = layout_for(depth, outputs), weight.ndim == 3
    # A cluster's blocks share their weights, so with own weights no cluster may span two rows.
    span = nvrtc.CLUSTER if own_weights else 1
    tiles_per_row, across = -(-tokens // (_TOKENS * span)) * span, -(-outputs // layout.columns)
    gate = None if gate is None else nvrtc.aligned(gate).expand(rows, outputs)
    problem = Problem(
        *nvrtc.addresses(bias, scale, sizes, reach, out_sizes, gate, norm),
        gate_stride=0 if gate is None else gate.stride(0),
        eps=eps,
        rows=rows,
        tokens=tokens,
        outputs=outputs,
        tiles_per_row=tiles_per_row,
        weights_per_row=outputs * own_weights,
        band=8 if across > 12 and weight.nbytes > _CACHED_BYTES else 1,
    )
    x = nvrtc.aligned(x)
    token_map = nvrtc.tensor_map(x, (_TOKENS, 128 // size))
    launch(problem, token_map, weight, out, defines(8 * size, epilogue, layout, like.dtype))


def launch(problem: Any, token_map: Any, weight: Tensor, out: Tensor, chosen: dict[str, int]) -> None:
    depth, size, columns = weight.shape[-1], weight.element_size(), chosen["COLUMNS"]
    problem.depth_steps = -(-depth * size // 128)
    # A thread's accumulators are 2 of every 8 columns. Fetching each 32 rows in this order makes them 8 in a run.
    permuted = weight.contiguous().view(-1, 4, 4, 2, depth).transpose(1, 2)
    weight_map = nvrtc.tensor_map(permuted, (columns // 32 // nvrtc.CLUSTER, 4, 4, 2, 128 // size))
    clusters = -(-problem.rows * problem.tiles_per_row // nvrtc.CLUSTER) * -(-problem.outputs // columns)
    maps = token_map, weight_map, nvrtc.tensor_map(out, (16, 64))
    nvrtc.launch("linear", chosen, nvrtc.persistent_grid(clusters), 384, _SHARED_BYTES, *maps, problem)


def fused(
    x: Tensor,
    sizes: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
    parts: int,
) -> tuple[Tensor, Tensor]:
    outputs = weight.shape[-2]
    if parts and outputs % (64 * parts):
        raise NotImplementedError("it needs parts in multiples of 64")
    out = (x if bias is None else bias).new_empty(*x.shape[:2], outputs)
    squares = x.new_empty((*x.shape[:2], parts, outputs // parts // 64) if parts else (0, 0), dtype=torch.float32)
    _run(
        Epilogue.MEASURE if parts else Epilogue.STORE,
        out,
        x,
        sizes,
        Layer(weight, bias, scale, reach),
        out_sizes=squares,
    )
    return out, squares.sum(-1)


def gelu_reference(
    x: Tensor, sizes: Tensor | None, weight: Tensor, bias: Tensor, scale: Tensor | None, reach: Tensor | None
) -> tuple[Tensor, Tensor]:
    """In FP8, each token's scale comes from a bound, since no tile of the product sees a whole token."""
    if sizes is None or reach is None:
        return linear.gelu_reference(x, sizes, weight, bias, scale, reach)
    out = F.gelu(linear.product(x, sizes, weight, bias.float(), scale), approximate="tanh")
    return fp8.within(out, (sizes[1] * reach[0] + reach[1] + 1e-12) / 448)


def gelu_fused(
    x: Tensor, sizes: Tensor | None, weight: Tensor, bias: Tensor, scale: Tensor | None, reach: Tensor | None
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(*x.shape[:2], len(weight))
    out_sizes = x.new_empty((0,) if sizes is None else (1, *x.shape[:2]), dtype=torch.float32)
    _run(Epilogue.GELU, out, x, sizes, Layer(weight, bias, scale, reach), out_sizes=out_sizes)
    return out, out_sizes


def head_norm_fused(
    video: Tensor,
    video_sizes: Tensor | None,
    text: Tensor,
    text_sizes: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
    norm: Tensor,
    eps: float,
) -> Tensor:
    if norm.shape[-1] != 64:
        raise NotImplementedError("it needs a head size of 64")
    out, layer = head_norm.empty_output(video, text, bias, norm), Layer(weight, bias, scale, reach)
    parts = out.flatten(2).tensor_split([video.shape[1]], 1)
    for part, tokens in zip(parts, ((video, video_sizes), (text, text_sizes)), strict=True):
        _run(Epilogue.HEAD_NORM, part, *tokens, layer, norm=norm.contiguous(), eps=eps)
    return out


def add_reference(
    stream: Tensor, first_row: int, gate: Tensor | None, x: Tensor, sizes: Tensor | None, *layer: Any
) -> None:
    """Add the output times `gate`, fp32 [rows, outputs], to the rows of `stream` from `first_row` on."""
    out = linear.product(x, sizes, *layer[:3])
    stream[first_row : first_row + len(x)] += out if gate is None else out * gate[:, None]


def add_fused(
    stream: Tensor,
    first_row: int,
    gate: Tensor | None,
    x: Tensor,
    sizes: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
) -> None:
    _run(Epilogue.ADD, stream[first_row : first_row + len(x)], x, sizes, Layer(weight, bias, scale, reach), gate)


def _add_example(probe: Probe) -> tuple[Any, ...]:
    stream = probe.values(probe.rows + 1, probe.tokens, 3 * probe.width)
    return stream, 1, probe.floats(probe.rows, 3 * probe.width), *linear.example(probe)


KERNEL = Kernel("linear", opaque("hopper_linear", fused, linear.reference), linear.reference, linear.KERNEL.example)
GELU = Kernel("linear_gelu", opaque("hopper_linear_gelu", gelu_fused, gelu_reference), gelu_reference, linear.example)
HEAD_NORM = replace(head_norm.KERNEL, fused=opaque("hopper_linear_head_norm", head_norm_fused, head_norm.reference))
ADD = Kernel(
    "add_linear", opaque("add_linear", add_fused, lambda *_: None, mutates="stream"), add_reference, _add_example
)

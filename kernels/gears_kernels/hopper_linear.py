"""Launches `csrc/linear.cu`, for the calls of `linear` and for one more that adds its output to the residual stream."""

from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import clusters, fp8, head_norm, linear, nvrtc
from gears_kernels.clusters import PAIR, Cluster
from gears_kernels.kernel import Kernel, Probe, ceil_div, opaque
from gears_kernels.linear import Layer
from gears_kernels.short_sums import short_sums

_TILE_TOKENS = 128
_PANEL_TOKENS = 16
_PANEL_OUTPUTS = 64
"""A panel is the part of a tile that a warp stores at a time."""
_CONSUMER_WARPS = 8
_THREADS = 3 * nvrtc.WARPGROUP
"""One warpgroup fetches, and two compute."""
_SHARED_BYTES = 227 * 1024
_CACHED_BYTES = 16 * 2**20
"""Weights up to this size stay in the L2 cache while all tokens pass."""
_BAND_TILES = 16
"""Tiles of tokens that pass over larger weights together. Twice as many are no faster."""
_WIDE_CLUSTERS = (Cluster(down=2, across=2), Cluster(down=4))
"""For large FP8 weights, best first. The first is about 2% faster than pairs at the power limit."""


class Epilogue(IntEnum):
    """What the kernel does with a tile of outputs on its way out."""

    STORE = 0
    GELU = 1
    ADD = 2
    MEASURE = 3
    """Stores it, and each token's sum of squares in each panel."""
    HEAD_NORM = 4
    RESIDUAL = 5
    """For convolutions: adds a residual, if there is one, and may apply a ReLU."""


class Layout(NamedTuple):
    columns: int
    """Outputs per tile."""
    alternate: bool
    """Whether the two computing warpgroups take turns at whole tiles, or split each tile."""
    panels: int
    """How many a warp can have on their way out."""
    stack: int = 1
    """For convolutions: how many taps, one above the other, a step takes from one fetch of pixels."""


SPLIT = Layout(columns=256, alternate=False, panels=1)
ALTERNATE = Layout(columns=192, alternate=True, panels=3)
LAYOUTS = (SPLIT, ALTERNATE)


class Problem(nvrtc.Parameters):
    """`Problem` of `csrc/linear.cu`, which explains the fields. Those left out are zero."""

    __slots__ = ()
    _fields_ = (
        ("bias", c_void_p),
        ("weight_scales", c_void_p),
        ("token_sizes", c_void_p),
        ("reach", c_void_p),
        ("out_sizes", c_void_p),
        ("gate", c_void_p),
        ("norm", c_void_p),
        ("residual", c_void_p),
        ("gate_stride", c_int64),
        ("eps", c_float),
        ("floor", c_float),
        ("rows", c_int),
        ("tokens", c_int),
        ("outputs", c_int),
        ("depth_steps", c_int),
        ("tiles_per_row", c_int),
        ("rows_per_weights", c_int),
        ("band", c_int),
        ("across", c_int),
        ("channel_steps", c_int),
        ("taps_x", c_int),
        ("taps_y", c_int),
        ("padding_x", c_int),
        ("padding_y", c_int),
        ("height", c_int),
        ("width", c_int),
    )


def layout_for(depth: int, outputs: int) -> Layout:
    """The wider tile for a deep product, which hides its epilogue anyway and then reads less.

    That gains 3% at a depth of 8,960, but loses 3% at 5,120. A partial tile costs more than the
    gain: 5% at CogVideoX's 1,920 outputs.
    """
    if depth > 5120 and outputs % SPLIT.columns == 0:
        return SPLIT
    return ALTERNATE


def defines(
    bits: int, epilogue: Epilogue, layout: Layout, dtype: torch.dtype, convolve: bool = False
) -> dict[str, int]:
    return {
        "BITS": bits,
        "FP16": dtype == torch.float16,
        "EPILOGUE": epilogue,
        "CONVOLVE": convolve,
        "STACK": layout.stack,
        "COLUMNS": layout.columns,
        "ALTERNATE": layout.alternate,
        "PANELS": layout.panels,
        "SLOTS": _ring_slots(bits, epilogue, layout),
    }


def _ring_slots(bits: int, epilogue: Epilogue, layout: Layout) -> int:
    """How many steps' tokens and weights fit in the shared memory that the epilogue leaves."""
    out_is_fp8 = bits == 8 and epilogue == Epilogue.GELU
    panel_bytes = _PANEL_TOKENS * _PANEL_OUTPUTS * (1 if out_is_fp8 else 2)
    column_bytes = 8 * layout.columns  # An fp32 factor and offset for each.
    scratch_bytes = _CONSUMER_WARPS * (layout.panels * panel_bytes + column_bytes)
    tokens = _TILE_TOKENS + (layout.stack - 1) * _PANEL_TOKENS
    slot_bytes = nvrtc.SWIZZLE_BYTES * (tokens + layout.stack * layout.columns) + nvrtc.BARRIER_BYTES
    return (_SHARED_BYTES - scratch_bytes) // slot_bytes


def _run(
    epilogue: Epilogue,
    x: Tensor,
    token_scales: Tensor | None,
    layer: Layer,
    *,
    out: Tensor,
    per_token_out: Tensor | None = None,
    gate: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0,
) -> None:
    """Apply `layer` to `x`.

    `per_token_out` gets the token scales of GELU, or the sums of MEASURE.
    """
    # The tokens, the weights and the output may be FP8, but only in a layer with a bias.
    in_16_bits = out if layer.bias is None else layer.bias
    nvrtc.require_hopper(in_16_bits)
    rows, tokens, depth = x.shape
    outputs = layer.weight.shape[-2]
    element_bytes = x.element_size()
    if outputs % _PANEL_OUTPUTS or depth * element_bytes % 16:
        raise NotImplementedError("it needs outputs in multiples of 64 and inputs in multiples of 16 bytes")
    if not out[0].is_contiguous():
        raise ValueError("each row of the output must be contiguous")

    layout = layout_for(depth, outputs)
    tiles_per_row = ceil_div(tokens, _TILE_TOKENS)
    rows_have_own_weights = layer.weight.ndim == 3
    if rows_have_own_weights:
        # A cluster's blocks share their weights, so no cluster may span two rows.
        tiles_per_row = ceil_div(tiles_per_row, PAIR.down) * PAIR.down
    output_tiles = ceil_div(outputs, layout.columns)
    weights_outgrow_cache = output_tiles > 12 and layer.weight.nbytes > _CACHED_BYTES
    may_widen = element_bytes == 1 and not rows_have_own_weights and layer.weight.nbytes > _CACHED_BYTES
    widest = clusters.choose(
        _WIDE_CLUSTERS if may_widen else (),
        tiles_for=lambda cluster: cluster.cover(rows * tiles_per_row, output_tiles),
    )
    if gate is not None:
        gate = nvrtc.aligned(gate).expand(rows, outputs)
    problem = Problem(
        bias=nvrtc.address(layer.bias),
        weight_scales=nvrtc.address(layer.scale),
        token_sizes=nvrtc.address(token_scales),
        reach=nvrtc.address(layer.reach),
        out_sizes=nvrtc.address(per_token_out),
        gate=nvrtc.address(gate),
        norm=nvrtc.address(norm),
        gate_stride=0 if gate is None else gate.stride(0),
        eps=eps,
        rows=rows,
        tokens=tokens,
        outputs=outputs,
        tiles_per_row=tiles_per_row,
        rows_per_weights=1 if rows_have_own_weights else rows,
        band=_BAND_TILES // widest.down if weights_outgrow_cache else 1,
    )

    x = nvrtc.aligned(x)  # A copy has to live until the launch.

    def token_map_for(cluster: Cluster) -> Any:
        return nvrtc.tensor_map(x, box=(_TILE_TOKENS // cluster.across, nvrtc.SWIZZLE_BYTES // element_bytes))

    variant = defines(bits=8 * element_bytes, epilogue=epilogue, layout=layout, dtype=in_16_bits.dtype)
    launch(problem, token_map_for, layer.weight, out, variant, widest)


def launch(
    problem: Problem,
    token_map_for: Callable[[Cluster], Any],
    weight: Tensor,
    out: Tensor,
    variant: dict[str, int],
    widest: Cluster = PAIR,
) -> None:
    """Describe the weights and the output, and launch the `variant` that `defines` gave."""
    depth = weight.shape[-1]
    step_depth = nvrtc.SWIZZLE_BYTES // weight.element_size()
    problem.depth_steps = ceil_div(depth, step_depth) // variant["STACK"]

    # A thread's accumulators are 2 of every 8 columns. Fetching each 32 rows in this order
    # makes them 8 in a run.
    permuted = weight.contiguous().view(-1, 4, 4, 2, depth).transpose(1, 2)
    columns = variant["COLUMNS"]
    out_map = nvrtc.tensor_map(out, box=(_PANEL_TOKENS, _PANEL_OUTPUTS))

    def arguments_for(cluster: Cluster) -> tuple[Any, ...]:
        groups_per_block = ceil_div(columns // 32, cluster.down)
        weight_map = nvrtc.tensor_map(permuted, box=(groups_per_block, 4, 4, 2, step_depth))
        return token_map_for(cluster), weight_map, out_map, problem

    clusters.launch(
        "linear",
        defines=variant,
        widest=widest,
        tiles=widest.cover(problem.rows * problem.tiles_per_row, ceil_div(problem.outputs, columns)),
        threads=_THREADS,
        shared_bytes=_SHARED_BYTES,
        arguments_for=arguments_for,
    )


def fused(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
    parts: int,
) -> tuple[Tensor, Tensor]:
    rows, tokens = x.shape[:2]
    outputs = weight.shape[-2]
    if parts and outputs % (_PANEL_OUTPUTS * parts):
        raise NotImplementedError("it needs parts in multiples of 64")
    in_16_bits = x if bias is None else bias
    out = in_16_bits.new_empty(rows, tokens, outputs)
    if parts:
        epilogue = Epilogue.MEASURE
        panels_per_part = outputs // parts // _PANEL_OUTPUTS
        panel_squares = x.new_empty((rows, tokens, parts, panels_per_part), dtype=torch.float32)
    else:
        epilogue = Epilogue.STORE
        panel_squares = x.new_empty((0, 0), dtype=torch.float32)
    layer = Layer(weight, bias, scale, reach)
    _run(epilogue, x, token_scales, layer, out=out, per_token_out=panel_squares)
    return out, short_sums(panel_squares)


def gelu_reference(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """In FP8, each token's scale comes from a bound, since no tile of the product sees a whole token."""
    if token_scales is None or reach is None:
        return linear.gelu_reference(x, token_scales, weight, bias, scale, reach)
    out = F.gelu(linear.product(x, token_scales, weight, bias.float(), scale), approximate="tanh")
    token_lengths = token_scales[1]
    bound = token_lengths * reach[0] + reach[1] + 1e-12
    return fp8.at_scale(out, bound / fp8.E4M3_MAX)


def gelu_fused(
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, tokens = x.shape[:2]
    out = x.new_empty(rows, tokens, len(weight))
    scales_shape = (0,) if token_scales is None else (1, rows, tokens)
    out_scales = x.new_empty(scales_shape, dtype=torch.float32)
    layer = Layer(weight, bias, scale, reach)
    _run(Epilogue.GELU, x, token_scales, layer, out=out, per_token_out=out_scales)
    return out, out_scales


def head_norm_fused(
    video: Tensor,
    video_scales: Tensor | None,
    text: Tensor,
    text_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
    norm: Tensor,
    eps: float,
) -> Tensor:
    if norm.shape[-1] != 64:
        raise NotImplementedError("it needs a head size of 64")
    out = head_norm.empty_output(video, text, bias, norm)
    layer = Layer(weight, bias, scale, reach)
    video_out, text_out = out.flatten(2).tensor_split([video.shape[1]], 1)
    norm = norm.contiguous()
    _run(Epilogue.HEAD_NORM, video, video_scales, layer, out=video_out, norm=norm, eps=eps)
    _run(Epilogue.HEAD_NORM, text, text_scales, layer, out=text_out, norm=norm, eps=eps)
    return out


def add_reference(
    stream: Tensor,
    first_row: int,
    gate: Tensor | None,
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
) -> None:
    """Add the output times `gate`, fp32 [rows, outputs], to the rows of `stream` from `first_row` on."""
    out = linear.product(x, token_scales, weight, bias, scale)
    if gate is not None:
        out = out * gate[:, None]
    stream[first_row : first_row + len(x)] += out


def add_fused(
    stream: Tensor,
    first_row: int,
    gate: Tensor | None,
    x: Tensor,
    token_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    reach: Tensor | None,
) -> None:
    layer = Layer(weight, bias, scale, reach)
    rows = stream[first_row : first_row + len(x)]
    _run(Epilogue.ADD, x, token_scales, layer, out=rows, gate=gate)


def _add_example(probe: Probe) -> tuple[Any, ...]:
    outputs = 3 * probe.width
    first_row = 1
    stream = probe.values(first_row + probe.rows, probe.tokens, outputs)
    gate = probe.floats(probe.rows, outputs)
    return stream, first_row, gate, *linear.example(probe)


KERNEL = Kernel(
    name="linear",
    fused=opaque("hopper_linear", fused, shapes=linear.reference),
    reference=linear.reference,
    example=linear.example_with_parts,
)
GELU = Kernel(
    name="linear_gelu",
    fused=opaque("hopper_linear_gelu", gelu_fused, shapes=gelu_reference),
    reference=gelu_reference,
    example=linear.example,
)
HEAD_NORM = replace(
    head_norm.KERNEL,
    fused=opaque("hopper_linear_head_norm", head_norm_fused, shapes=head_norm.reference),
)
ADD = Kernel(
    name="add_linear",
    fused=opaque("add_linear", add_fused, shapes=lambda *_: None, mutates="stream"),
    reference=add_reference,
    example=_add_example,
)

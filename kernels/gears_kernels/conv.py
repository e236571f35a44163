"""Convolution of a channels-last video: cuDNN's, and ours as a product in `csrc/linear.cu`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import hopper_linear, nvrtc
from gears_kernels.hopper_linear import Epilogue, Layout
from gears_kernels.kernel import Kernel, Probe, ceil_div

_TILE_LINES = 8
_TILE_PIXELS = 16
"""Together they make up the linear kernel's 128 tokens. A warp stores one line."""
CHANNEL_MULTIPLE = 64
"""Our kernel fetches and stores this many channels at a time."""


def reference(
    x: Tensor,
    weight: Tensor,
    padding: tuple[int, int],
    stride: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
    origin: tuple[int, int] = (0, 0),
) -> Tensor:
    """`x` is [frames, height, width, channels], and `weight` [outputs, frames, height, width, channels].

    Height and width are padded with zeros, and `stride` is along the width. Several weights of one
    frame each may be stacked in a leading dimension, and then each takes an equal run of the frames.

    `bias` and `residual` are added before the ReLU. `out` may be a strided view. It gets as much of
    the result as it holds, from the row and column `origin` on.
    """
    convolve = _convolve_runs if weight.ndim == 6 else _convolve
    result = convolve(x, weight, padding, stride)

    if out is not None:
        top, left = origin
        _, height, width, _ = out.shape
        result = result[:, top : top + height, left : left + width]
    if bias is not None:
        result += bias
    if residual is not None:
        result += residual
    if relu:
        result.relu_()
    return result if out is None else out.copy_(result)


def _convolve_runs(x: Tensor, weights: Tensor, padding: tuple[int, int], stride: int) -> Tensor:
    runs = x.unflatten(0, (len(weights), -1))
    first = _convolve(runs[0], weights[0], padding, stride)
    result = first.new_empty(len(weights), *first.shape)
    result[0] = first
    del first
    for index in range(1, len(weights)):
        result[index] = _convolve(runs[index], weights[index], padding, stride)
    return result.flatten(0, 1)


def _convolve(x: Tensor, weight: Tensor, padding: tuple[int, int], stride: int) -> Tensor:
    if weight.shape[1] == 1:
        images = x.movedim(-1, 1)
        kernel = weight[:, 0].movedim(-1, 1)
        out = F.conv2d(images, kernel, stride=(1, stride), padding=padding)
        return out.movedim(1, -1).contiguous()

    video = x[None].movedim(-1, 1)
    kernel = weight.movedim(-1, 1)
    stride_3d = (1, 1, stride)
    padding_3d = (0, *padding)
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # For one small video, torch would choose its slowest CPU kernel.
        out = torch.mkldnn_convolution(
            video, kernel, bias=None, padding=padding_3d, stride=stride_3d, dilation=(1, 1, 1), groups=1
        )
    else:
        out = F.conv3d(video, kernel, stride=stride_3d, padding=padding_3d)
    return out[0].movedim(0, -1).contiguous()


def fused(
    x: Tensor,
    weight: Tensor,
    padding: tuple[int, int],
    stride: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
    origin: tuple[int, int] = (0, 0),
) -> Tensor:
    """Ours for multiples of 192 outputs, where it is up to 1.2x as fast as cuDNN.

    At other multiples of 64 the two are about equal, so ours runs only where it saves a pass over the output.
    """
    nvrtc.require_hopper(x)
    outputs, taps_t, taps_y, taps_x, channels = weight.shape[-5:]
    epilogue = Epilogue.RESIDUAL if relu or residual is not None else Epilogue.STORE
    layout = layout_for(outputs, taps_y, epilogue)
    is_plain = epilogue == Epilogue.STORE and bias is None and out is None and weight.ndim == 5
    is_faster = layout == hopper_linear.ALTERNATE or not is_plain
    if layout is None or not is_faster or channels % CHANNEL_MULTIPLE or stride != 1:
        return reference(x, weight, padding, stride, bias, residual, relu, out, origin)

    padding_y, padding_x = padding
    if out is None:
        out = x.new_empty(
            x.shape[0] - taps_t + 1,
            x.shape[1] + 2 * padding_y - taps_y + 1,
            x.shape[2] + 2 * padding_x - taps_x + 1,
            outputs,
        )
    frames, height, width, _ = out.shape
    # A copy has to live until the launch.
    x = nvrtc.aligned(x)
    if residual is not None:
        residual = nvrtc.aligned(residual.contiguous())

    weight_sets = len(weight) if weight.ndim == 6 else 1
    tiles_across = ceil_div(width, _TILE_PIXELS)
    tiles_per_frame = ceil_div(height, _TILE_LINES) * tiles_across
    if weight_sets > 1:
        # A cluster's blocks share their weights, so no cluster may span two frames.
        tiles_per_frame = ceil_div(tiles_per_frame, nvrtc.CLUSTER) * nvrtc.CLUSTER
    top, left = origin
    problem = hopper_linear.Problem(
        bias=nvrtc.address(bias),
        residual=nvrtc.address(residual),
        floor=0 if relu else -math.inf,
        rows=frames,
        outputs=outputs,
        tiles_per_row=tiles_per_frame,
        rows_per_weights=frames // weight_sets,
        band=1,
        across=tiles_across,
        channel_steps=channels // CHANNEL_MULTIPLE,
        taps_x=taps_x,
        taps_y=taps_y,
        padding_x=padding_x - left,
        padding_y=padding_y - top,
        height=height,
        width=width,
    )
    lines = _TILE_LINES + layout.stack - 1
    pixel_map = nvrtc.tensor_map(x, box=(lines, _TILE_PIXELS, CHANNEL_MULTIPLE))
    variant = hopper_linear.defines(bits=16, epilogue=epilogue, layout=layout, dtype=x.dtype, convolve=True)
    hopper_linear.launch(problem, lambda _: pixel_map, weight.flatten(-4), out, variant)
    return out


def layout_for(outputs: int, taps_y: int, epilogue: Epilogue) -> Layout | None:
    """The widest tile that divides the outputs."""
    if outputs % CHANNEL_MULTIPLE:
        return None
    # That layout has no registers to spare for a residual.
    if outputs % hopper_linear.ALTERNATE.columns == 0 and epilogue == Epilogue.STORE:
        return hopper_linear.ALTERNATE
    if outputs % hopper_linear.SPLIT.columns == 0:
        return hopper_linear.SPLIT
    if outputs % 128 == 0:
        return Layout(columns=128, alternate=True, panels=2)
    # So narrow a tile does few products for each pixel that it fetches, so it fetches them less often.
    return Layout(columns=64, alternate=True, panels=2, stack=taps_y if taps_y <= 3 else 1)


def _example(probe: Probe) -> tuple[Any, ...]:
    frames = probe.rows + 2
    width = min(probe.tokens, 37)
    channels = 128
    x = probe.values(frames, 11, width, channels)
    weight = probe.values(192, 3, 3, 2, channels, std=0.02)
    padding = (1, 1)
    return x, weight, padding


KERNEL = Kernel(name="conv", fused=fused, reference=reference, example=_example)

"""What lies between two causal convolutions that run as Winograd's F(4, 3) along time.

Three taps in time make a group of four frames from six, with twelve 2D convolutions. Six are enough
if the frames and the taps are first mixed: the six frames into six *mixtures*, each of which meets its
own mixture of the taps. Four sums of those six *products* are the group's frames.

The mixing is among the frames at one pixel, so it shares a pass over memory with what `norm_silu` does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gears_kernels import norm_silu
from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, ceil_div
from gears_kernels.rehearsal import Launchable

GROUP = 4
"""Frames that are made together."""
HISTORY = 2
"""Earlier frames that a group sees."""
PRODUCTS = GROUP + HISTORY

_NEAR = 2 / 3
_FAR = 3 / 2
"""The method evaluates polynomials at 0, plus and minus these two, and infinity.

These amplify rounding errors about half as much as the usual 1 and 2.
"""
_TILE_VALUES = 1024


def _evaluation(terms: int) -> Tensor:
    """[points, terms]: takes a polynomial's coefficients to its value at each point."""
    points = torch.tensor([0, _NEAR, -_NEAR, _FAR, -_FAR], dtype=torch.float64)
    at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
    return torch.cat((torch.vander(points, terms, increasing=True), at_infinity))


def _matrices() -> tuple[Tensor, Tensor, Tensor]:
    interpolation = torch.linalg.inv(_evaluation(PRODUCTS)).T
    # A factor can move freely between a mixture of frames and its taps. Each row's last term becomes 1.
    factors = torch.cat((interpolation[:-1, -2], interpolation[-1:, -1]))[:, None]
    return interpolation / factors, _evaluation(HISTORY + 1) * factors, _evaluation(GROUP).T


FRAME_MIXING, TAP_MIXING, PRODUCT_SUMS = (matrix.tolist() for matrix in _matrices())
"""[mixtures, frames], [mixtures, taps] and [frames, products]. The last mixture of taps is the last tap."""


def reference(
    x: Tensor,
    scale: float,
    bias: Tensor | None,
    residual: Tensor | None,
    total: Tensor | None,
    gain: Tensor | None = None,
    history: Tensor | None = None,
    mixtures: Tensor | None = None,
) -> None:
    """Add up `scale * x + bias + residual`, write that to `total`, and mix its activation into `mixtures`.

    `x` is frames, [frames, height, width, channels], or products, [6, groups, height, width, channels].
    `mixtures` has the products' shape, and needs `gain`, as in `norm_silu`, and `history`. That holds
    the two activations before the first frame, and gets the last two. All tensors are contiguous.
    """
    groups = x.shape[1] if x.ndim == 5 else len(x) // GROUP
    for group in range(groups):
        frames = slice(group * GROUP, (group + 1) * GROUP)
        summed = mix(PRODUCT_SUMS, x[:, group]) if x.ndim == 5 else x[frames].float()
        summed = summed * scale
        if bias is not None:
            summed += bias
        if residual is not None:
            summed += residual[frames]
        if total is not None:
            total[frames] = summed
        if mixtures is not None and history is not None and gain is not None:
            activation = norm_silu.activation(summed, gain)
            mixtures[:, group] = mix(FRAME_MIXING, torch.cat((history, activation)))
            history.copy_(activation[-HISTORY:])


def mix(matrix: list[list[float]], frames: Tensor) -> Tensor:
    """`matrix @ frames` in fp32, with no upload of the matrix, which a CUDA graph could not hold."""
    mixed = frames.new_zeros((len(matrix), *frames.shape[1:]), dtype=torch.float32)
    for out, row in zip(mixed, matrix, strict=True):
        for frame, factor in zip(frames, row, strict=True):
            out.add_(frame, alpha=factor)
    return mixed


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _activation(total: tl.tensor, gain: tl.tensor) -> tl.tensor:
    normed = total * tl.rsqrt(tl.maximum(tl.sum(total * total, 1, keep_dims=True), 1e-24)) * gain
    return normed * tl.sigmoid(normed)


@Launchable
def _winograd_norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    gain: tl.tensor,
    history: tl.tensor,
    mixtures: tl.tensor,
    scale: float,
    pixels: int,
    last_frame: int,
    has_bias: tl.int1,
    has_residual: tl.int1,
    keeps_total: tl.int1,
    FROM_PRODUCTS: tl.constexpr,
    MIXES: tl.constexpr,
    NEAR: tl.constexpr,
    FAR: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program takes PIXELS pixels through all frames. The sums are the matrices', with NEAR * FAR = 1."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (channel < CHANNELS) & (pixel < pixels)
    in_frame = pixel.to(tl.int64) * CHANNELS + channel
    frame = tl.cast(pixels, tl.int64) * CHANNELS  # Strides, from one frame or product to the next.
    groups = (last_frame + 1) // 4
    product = frame * groups

    offsets = _load(bias + channel, (channel < CHANNELS) & has_bias)
    if MIXES:
        gains = _load(gain + channel, channel < CHANNELS)
        older = tl.load(history + in_frame, mask=inside, other=0.0)
        newer = tl.load(history + frame + in_frame, mask=inside, other=0.0)

    for group in range(groups):
        in_frames = in_frame + 4 * group * frame
        in_products = in_frame + group * frame
        y0 = _load(residual + in_frames, inside & has_residual)
        y1 = _load(residual + in_frames + frame, inside & has_residual)
        y2 = _load(residual + in_frames + 2 * frame, inside & has_residual)
        y3 = _load(residual + in_frames + 3 * frame, inside & has_residual)
        if FROM_PRODUCTS:
            at_zero = _load(x + in_products, inside)
            at_near = _load(x + in_products + product, inside)
            at_minus_near = _load(x + in_products + 2 * product, inside)
            at_far = _load(x + in_products + 3 * product, inside)
            at_minus_far = _load(x + in_products + 4 * product, inside)
            at_infinity = _load(x + in_products + 5 * product, inside)
            near_even = at_near + at_minus_near
            far_even = at_far + at_minus_far
            near_odd = NEAR * (at_near - at_minus_near)
            far_odd = FAR * (at_far - at_minus_far)
            x0 = at_zero + near_even + far_even
            x1 = near_odd + far_odd
            x2 = NEAR * NEAR * near_even + FAR * FAR * far_even
            x3 = NEAR * NEAR * near_odd + FAR * FAR * far_odd + at_infinity
        else:
            x0 = _load(x + in_frames, inside)
            x1 = _load(x + in_frames + frame, inside)
            x2 = _load(x + in_frames + 2 * frame, inside)
            x3 = _load(x + in_frames + 3 * frame, inside)
        y0 += scale * x0 + offsets
        y1 += scale * x1 + offsets
        y2 += scale * x2 + offsets
        y3 += scale * x3 + offsets
        tl.store(total + in_frames, y0, inside & keeps_total)
        tl.store(total + in_frames + frame, y1, inside & keeps_total)
        tl.store(total + in_frames + 2 * frame, y2, inside & keeps_total)
        tl.store(total + in_frames + 3 * frame, y3, inside & keeps_total)

        if MIXES:
            d0 = older.to(tl.float32)
            d1 = newer.to(tl.float32)
            d2 = _activation(y0, gains)
            d3 = _activation(y1, gains)
            d4 = _activation(y2, gains)
            d5 = _activation(y3, gains)
            squares = NEAR * NEAR + FAR * FAR
            near_even = d4 - FAR * FAR * d2
            far_even = d4 - NEAR * NEAR * d2
            near_odd = NEAR * d3 - FAR * d1
            far_odd = FAR * d3 - NEAR * d1
            tl.store(mixtures + in_products, d0 - squares * d2 + d4, inside)
            tl.store(mixtures + in_products + product, near_even + near_odd, inside)
            tl.store(mixtures + in_products + 2 * product, near_even - near_odd, inside)
            tl.store(mixtures + in_products + 3 * product, far_even + far_odd, inside)
            tl.store(mixtures + in_products + 4 * product, far_even - far_odd, inside)
            tl.store(mixtures + in_products + 5 * product, d1 - squares * d3 + d5, inside)
            # Rounded as if stored, so that it does not matter where one call ends and the next begins.
            older = d4.to(history.dtype.element_ty)
            newer = d5.to(history.dtype.element_ty)

    if MIXES:
        tl.store(history + in_frame, older, inside)
        tl.store(history + frame + in_frame, newer, inside)


def fused(
    x: Tensor,
    scale: float,
    bias: Tensor | None,
    residual: Tensor | None,
    total: Tensor | None,
    gain: Tensor | None = None,
    history: Tensor | None = None,
    mixtures: Tensor | None = None,
) -> None:
    if not all(tensor is None or tensor.is_contiguous() for tensor in (x, residual, total, history, mixtures)):
        raise ValueError("winograd_norm_silu works on contiguous tensors")
    height, width, channels = x.shape[-3:]
    from_products = x.ndim == 5
    frames = GROUP * x.shape[1] if from_products else len(x)
    block = triton.next_power_of_2(channels)
    tile_pixels = max(1, _TILE_VALUES // block)

    # None would compile another variant, so a tensor of the usual type stands in, and is never read.
    some_frames = next(tensor for tensor in (total, residual, x) if tensor is not None)
    some_vector = gain if bias is None else bias
    _winograd_norm_silu[(ceil_div(height * width, tile_pixels),)](
        x=x,
        bias=x if some_vector is None else some_vector,
        residual=some_frames if residual is None else residual,
        total=some_frames if total is None else total,
        gain=gain,
        history=history,
        mixtures=mixtures,
        scale=float(scale),
        pixels=height * width,
        last_frame=frames - 1,  # Triton would compile another variant for a count that 16 divides.
        has_bias=bias is not None,
        has_residual=residual is not None,
        keeps_total=total is not None,
        FROM_PRODUCTS=from_products,
        MIXES=mixtures is not None,
        NEAR=_NEAR,
        FAR=_FAR,
        CHANNELS=channels,
        BLOCK=block,
        PIXELS=tile_pixels,
    )


def _example(probe: Probe) -> tuple[Any, ...]:
    groups = 2
    channels = 192
    frame_shape = (probe.rows, min(probe.tokens, 37), channels)
    products, mixtures = probe.values(2, PRODUCTS, groups, *frame_shape)
    residual, total = probe.values(2, groups * GROUP, *frame_shape)
    history = probe.values(HISTORY, *frame_shape)
    scale = 0.5
    bias = probe.floats(channels)
    gain = 10 * probe.floats(channels)
    return products, scale, bias, residual, total, gain, history, mixtures


KERNEL = Kernel(name="winograd_norm_silu", fused=fused, reference=reference, example=_example)

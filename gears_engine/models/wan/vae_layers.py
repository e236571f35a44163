"""The layers of the Wan VAEs' decoders. `models/decoding.py` explains their conventions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.decoding import (
    CausalConv,
    DecodeState,
    DirectDoublingConv,
    DoublingConv,
    PendingSum,
    PointwiseConv,
    fast_contiguous,
)
from gears_kernels.ops import Ops


def gain_of(norm: Any) -> Tensor:
    """What one of Wan's RMSNorms multiplies a pixel's unit vector by."""
    return norm.gamma.data.flatten().float() * norm.scale


class NormConv:
    """RMSNorm over the channels, SiLU, and a causal convolution."""

    def __init__(self, norm: Any, conv: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._gain = gain_of(norm)
        self._no_bias = torch.zeros_like(self._gain)
        self._conv = CausalConv(conv, dtype, ops)
        self._ops = ops

    def __call__(self, source: PendingSum, state: DecodeState, keep_sum: bool = False) -> PendingSum:
        buffer = self._conv.new_input(like=source.x)
        bias = self._no_bias if source.bias is None else source.bias
        self._ops.norm_silu(source.x, bias, source.residual, self._gain, buffer.frames, keep_sum)
        return PendingSum(self._conv.convolve(buffer, state), self._conv.bias)


class FrameAttention:
    """Self-attention with one head, among the pixels of each frame."""

    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._ops = ops
        self._gain = gain_of(block.norm)
        self._qkv = PointwiseConv.of(block.to_qkv, dtype)
        self._out_weight = PointwiseConv.of(block.proj, dtype).weight
        self._out_bias = block.proj.bias.data.float()

    def __call__(self, source: PendingSum, state: DecodeState) -> PendingSum:
        x = source.add_up(self._ops)
        normed = F.normalize(x.float(), dim=-1) * self._gain
        normed = normed.to(x.dtype)
        qkv = self._qkv(normed).flatten(1, 2)[:, None]  # [frames, 1 head, pixels, 3 * channels]
        query, key, value = qkv.chunk(3, -1)
        attended = F.scaled_dot_product_attention(query, key, value)
        change = F.linear(attended, self._out_weight).view(x.shape)
        return PendingSum(change, self._out_bias, residual=x)


class _TimeDoubling:
    """Makes two frames of each. The video's first frame stays single, and the convolution never sees it."""

    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._conv = CausalConv(block.time_conv, dtype, ops) if block.mode == "upsample3d" else None
        self._ops = ops
        self.growth = 1 if self._conv is None else 2

    def single_frames(self, x: Tensor, state: DecodeState) -> int:
        """How many of the leading frames stay as they are."""
        if self._conv is None:
            return len(x)
        return 1 if state.is_first_chunk else 0

    def pairs(self, x: Tensor, state: DecodeState) -> Tensor:
        """The other frames, as a view of [frames, 2, height, width, channels]."""
        assert self._conv is not None
        # The convolution's channels hold two frames, side by side.
        pairs = PendingSum(self._conv(x, state), self._conv.bias).add_up(self._ops)
        return pairs.unflatten(-1, (2, -1)).movedim(-2, 1)


class Upsample:
    """Wan2.1's: doubles time, if it has a time convolution, then height and width."""

    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._time = _TimeDoubling(block, dtype, ops)
        self.frame_growth = self._time.growth
        _, space_conv = block.resample
        self._space_conv = DoublingConv(space_conv, dtype, ops)

    def __call__(self, x: Tensor, state: DecodeState) -> PendingSum:
        single, rest = x.tensor_split([self._time.single_frames(x, state)])
        if len(rest):
            x = fast_contiguous(self._time.pairs(rest, state)).flatten(0, 1)
            x = torch.cat((single, x)) if len(single) else x
        return self._space_conv(x)


class ShortcutUpsample:
    """Wan2.2's: the same, plus a shortcut without weights from the input of the stage that it ends.

    The shortcut repeats that input's channels, and deals them out to the frames and pixels that each
    pixel becomes. Here it is never built: each of those places reads the input itself.
    """

    def __init__(self, block: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._time = _TimeDoubling(block, dtype, ops)
        self.frame_growth = self._time.growth
        _, conv = block.resample
        self._outputs = conv.out_channels
        self._space_conv = DirectDoublingConv(conv.weight.data, conv.bias.data, dtype, ops)

    def __call__(self, x: Tensor, state: DecodeState, stage_input: Tensor) -> PendingSum:
        frames, height, width, _ = x.shape
        singles = self._time.single_frames(x, state)
        out = x.new_empty(2 * frames - singles, 2 * height, 2 * width, self._outputs)
        shortcuts = self._shortcuts(stage_input)

        if singles:
            # A frame that stays single counts as the later of two.
            self._space_conv(x[:singles], out[:singles], [shortcut[:singles] for shortcut in shortcuts[-4:]])
        if singles < frames:
            pairs = self._time.pairs(x[singles:], state)
            for half in range(2):
                residuals = [shortcut[singles:] for shortcut in shortcuts[4 * half : 4 * half + 4]]
                self._space_conv(pairs[:, half], out[singles + half :: 2], residuals)
        return PendingSum(out)

    def _shortcuts(self, stage_input: Tensor) -> list[Tensor]:
        """What each place adds, in the order of frame, row and column."""
        places = 4 * self.frame_growth
        inputs = stage_input.shape[-1]
        repeats = places * self._outputs // inputs
        if inputs % self._outputs:
            repeated = stage_input.repeat_interleave(repeats, -1)
            return list(repeated.unflatten(-1, (-1, places)).unbind(-1))
        # Output channel o adds one of the input's o-th run of channels. Most runs are one channel long.
        by_place_in_run = stage_input.unflatten(-1, (self._outputs, -1)).movedim(-1, 0).contiguous()
        return [by_place_in_run[place // repeats] for place in range(places)]

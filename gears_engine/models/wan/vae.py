"""The decoder of the Wan2.1 and Wan2.2 VAEs, a few frames at a time.

It works in stages, each at twice the height and width of the one before. A stage takes as many frames
at once as suits its size, and each chunk goes through all later stages before the next begins.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_engine.models.backbone import DecodeMode
from gears_engine.models.decoding import CausalConv, DecoderLayer, DecodeState, PendingSum, PointwiseConv, ResidualBlock
from gears_engine.models.wan import vae_winograd
from gears_engine.models.wan.vae_layers import FrameAttention, NormConv, ShortcutUpsample, Upsample
from gears_engine.models.wan.vae_memory import chunk_frames
from gears_kernels.ops import Ops


class _Chunk(NamedTuple):
    """Some frames between two stages."""

    x: Tensor
    stage_input: Tensor | None = None
    """The same frames at the start of the stage that made them, for Wan2.2's shortcut."""

    def part(self, start: int, stop: int) -> "_Chunk":
        return _Chunk(self.x[start:stop], None if self.stage_input is None else self.stage_input[start:stop])


class _Middle:
    """What comes before the first stage's blocks."""

    frame_growth = 1

    def __init__(self, decoder: Any, dtype: torch.dtype, ops: Ops) -> None:
        self._conv_in = CausalConv(decoder.conv_in, dtype, ops)
        before, after = decoder.mid_block.resnets
        (attention,) = decoder.mid_block.attentions
        self._layers: list[DecoderLayer] = [
            *_block_layers([before], dtype, ops),
            FrameAttention(attention, dtype, ops),
            *_block_layers([after], dtype, ops),
        ]

    def __call__(self, latent: Tensor, state: DecodeState) -> PendingSum:
        hidden = PendingSum(self._conv_in(latent, state), self._conv_in.bias)
        for layer in self._layers:
            hidden = layer(hidden, state)
        return hidden


class _Stage:
    """Brings frames to its size, and runs its residual blocks. The last stage also makes the pixels."""

    def __init__(self, decoder: Any, index: int, dtype: torch.dtype, ops: Ops) -> None:
        block = decoder.up_blocks[index]
        self._ops = ops
        self._entry = _entry(decoder, index, dtype, ops)
        self._is_last = index == len(decoder.up_blocks) - 1
        self._keeps_input = getattr(block, "avg_shortcut", None) is not None
        ending = (decoder.norm_out, decoder.conv_out) if self._is_last else None
        self._layers = _block_layers(block.resnets, dtype, ops, ending)

        self.frame_growth: int = self._entry.frame_growth
        first_conv = block.resnets[0].conv1
        self.values_per_latent_pixel = 4**index * max(first_conv.in_channels, first_conv.out_channels)

    def __call__(self, chunk: _Chunk, state: DecodeState) -> _Chunk:
        if chunk.stage_input is None:
            hidden = self._entry(chunk.x, state)
        else:
            hidden = self._entry(chunk.x, state, chunk.stage_input)
        stage_input = None
        if self._keeps_input:
            stage_input = hidden.add_up(self._ops)
            hidden = PendingSum(stage_input)
        for layer in self._layers:
            hidden = layer(hidden, state)
        return _Chunk(hidden.as_output() if self._is_last else hidden.add_up(self._ops), stage_input)


def _entry(decoder: Any, index: int, dtype: torch.dtype, ops: Ops) -> Any:
    """A stage begins with the upsampling of the one before, so that only one chunk is enlarged at a time."""
    if index == 0:
        return _Middle(decoder, dtype, ops)
    block = decoder.up_blocks[index - 1]
    if hasattr(block, "avg_shortcut"):
        return ShortcutUpsample(block.upsampler, dtype, ops)
    (upsampler,) = block.upsamplers
    return Upsample(upsampler, dtype, ops)


def _block_layers(
    blocks: Sequence[Any], dtype: torch.dtype, ops: Ops, ending: tuple[Any, Any] | None = None
) -> list[DecoderLayer]:
    """Residual blocks, and then the norm and convolution of `ending`."""
    if vae_winograd.suits(blocks, ops):
        return [vae_winograd.WinogradBlocks(blocks, ending, dtype, ops)]
    layers: list[DecoderLayer] = [ResidualBlock(block, NormConv, dtype, ops) for block in blocks]
    if ending is not None:
        layers.append(NormConv(*ending, dtype, ops))
    return layers


class Decoder:
    def __init__(self, vae: Any, dtype: torch.dtype, ops: Ops) -> None:
        decoder = vae.decoder
        self._latent_in = _latent_layer(vae)
        self._stages = [_Stage(decoder, index, dtype, ops) for index in range(len(decoder.up_blocks))]
        self._patch_size = vae.config.patch_size or 1
        self._frame_stride = 2 ** sum(vae.config.temperal_downsample)  # The config spells it so.
        # Winograd's groups of frames start after the first. Elsewhere, an extra chunk only costs launches.
        self._first_frame_is_alone = vae_winograd.suits(decoder.mid_block.resnets, ops)

    def __call__(self, latent: Tensor, decode_mode: DecodeMode) -> Tensor:
        """From a normalised latent, [frames, height, width, channels], to fp32 frames, not yet clamped."""
        latent = self._latent_in(latent)
        frames, height, width, _ = latent.shape
        pixel_stride = 2 ** (len(self._stages) - 1) * self._patch_size
        video = latent.new_empty(1 + (frames - 1) * self._frame_stride, pixel_stride * height, pixel_stride * width, 3)

        is_smallest = decode_mode >= DecodeMode.SMALLEST_CHUNKS
        plan = []
        for stage in self._stages:
            frames_made = chunk_frames(height * width * stage.values_per_latent_pixel, is_smallest)
            plan.append((stage, frames_made // stage.frame_growth))

        state = DecodeState.at_start(latent, decode_mode)
        unwritten = video
        for part in latent.tensor_split([1] if self._first_frame_is_alone else []):
            unwritten = self._decode(_Chunk(part), plan, state, unwritten)
        return video

    def _decode(self, chunk: _Chunk, plan: list[tuple[_Stage, int]], state: DecodeState, unwritten: Tensor) -> Tensor:
        """Take `chunk` through the stages of `plan` into the first frames of `unwritten`, and return the rest.

        The plan gives each stage the most frames that it takes at once.
        """
        if not plan:
            state.is_first_chunk = False
            self._write(chunk.x, unwritten[: len(chunk.x)])
            return unwritten[len(chunk.x) :]
        stage, step = plan[0]
        for start in range(0, len(chunk.x), step):
            unwritten = self._decode(stage(chunk.part(start, start + step), state), plan[1:], state, unwritten)
        return unwritten

    def _write(self, patches: Tensor, out: Tensor) -> None:
        frames, height, width, _ = patches.shape
        size = self._patch_size
        # A patch's channels go by colour, then column, then row.
        by_place = patches.unflatten(-1, (3, size, size)).permute(0, 1, 5, 2, 4, 3)
        out.view(frames, height, size, width, size, 3).copy_(by_place)


def _latent_layer(vae: Any) -> PointwiseConv:
    """The VAE's first layer, with `latent * std + mean` folded into it."""
    conv = PointwiseConv.of(vae.post_quant_conv, torch.float32)
    mean = conv.weight.new_tensor(vae.config.latents_mean)
    std = conv.weight.new_tensor(vae.config.latents_std)
    return PointwiseConv(weight=conv.weight * std, bias=conv.bias + conv.weight @ mean)

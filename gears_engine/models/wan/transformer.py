"""The Wan transformer's weights, arranged for inference, with its tables of timesteps and positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_engine.models.arithmetic import apply_layer, layer_of
from gears_engine.models.block_stack import BlockStack
from gears_engine.models.wan.time_table import TimeTable
from gears_kernels.attention import query_gain
from gears_kernels.linear import Layer
from gears_kernels.ops import Ops

_ROPE_BASE = 10000.0

_BLOCK_MODULATION = ("shift", "scale", "gate", "shift", "scale", "gate")
"""The rows of a block's table: three for the self-attention, then three for the feed-forward."""
_OUTPUT_MODULATION = ("shift", "scale")
_QUERY = 0


class Block(NamedTuple):
    modulation: Tensor
    """[6, width], to which the time embedding is added. The scales include their 1."""
    qkv: Layer
    qk_norm: Tensor
    """[query or key, heads, head_dim]: the RMSNorms' weights. The query's include `query_gain`."""
    attention_out: Layer
    text_norm: Tensor
    """[weight or bias, width]: the LayerNorm before the cross-attention."""
    text_query: Layer
    text_key_value: Layer
    text_key_gain: Tensor
    """[width]: the weights of both RMSNorms and the softmax scale, which can all move onto the keys."""
    text_out: Layer
    up: Layer
    down: Layer


class Hint(NamedTuple):
    """What VACE adds to the output of a main block."""

    control_block: int
    """The index in `blocks` of the control block that makes the hint."""
    layer: Layer
    """From that block's output to the hint."""


class Transformer(BlockStack):
    """`blocks` holds the main blocks, then any control blocks of VACE."""

    fp8_layers = ("qkv", "attention_out", "text_query", "text_out", "up", "down")

    def __init__(self, module: Any, ops: Ops) -> None:
        """`module` is diffusers' transformer. Its weights are shared, not copied."""
        config = module.config
        self.heads = config.num_attention_heads
        self.head_dim = config.attention_head_dim
        self.eps = config.eps
        self.main_block_count = len(module.blocks)

        control_blocks = list(getattr(module, "vace_blocks", ()))
        blocks = [self._block(block) for block in (*module.blocks, *control_blocks)]
        super().__init__(blocks, module.patch_embedding, layer_of(module.proj_out), ops)

        self.hints: dict[int, Hint] = {}  # By the index of the main block.
        for number, main_block in enumerate(sorted(config.get("vace_layers", ()))):
            hint_layer = layer_of(control_blocks[number].proj_out.to(self.device))
            self.hints[main_block] = Hint(self.main_block_count + number, hint_layer)

        embedder = module.condition_embedder
        self.text_in = layer_of(embedder.text_embedder.linear_1)
        self.text_mid = layer_of(embedder.text_embedder.linear_2)

        self.time = TimeTable(module, _modulation(module.scale_shift_table, _OUTPUT_MODULATION))
        self.input_values = self.patch_in.weight.shape[1]
        """Per token. There are more than come out if an image's channels join the latent's."""

    def embed(self, latents: Tensor) -> Tensor:
        patches = latents.unflatten(1, (-1, self.input_values))
        return apply_layer(self.patch_in, patches.to(self.dtype))

    def _block(self, block: Any) -> Block:
        video = block.attn1
        text = block.attn2
        qk_norm = torch.stack([video.norm_q.weight.data, video.norm_k.weight.data]).float()
        qk_norm[_QUERY] *= query_gain(self.head_dim)
        softmax_scale = self.head_dim**-0.5
        return Block(
            modulation=_modulation(block.scale_shift_table, _BLOCK_MODULATION),
            qkv=layer_of(video.to_q, video.to_k, video.to_v),
            qk_norm=qk_norm.view(2, self.heads, self.head_dim),
            attention_out=layer_of(video.to_out[0]),
            text_norm=torch.stack([block.norm2.weight.data, block.norm2.bias.data]).float(),
            text_query=layer_of(text.to_q),
            text_key_value=layer_of(text.to_k, text.to_v),
            text_key_gain=text.norm_q.weight.data.float() * text.norm_k.weight.data.float() * softmax_scale,
            text_out=layer_of(text.to_out[0]),
            up=layer_of(block.ffn.net[0].proj),
            down=layer_of(block.ffn.net[2]),
        )

    def rope(self, grid: tuple[int, int, int]) -> Tensor:
        """The rotary positions as [tokens, head_dim]: the cosine and sine of each channel pair's angle."""
        # Height and width each rotate a third of the pairs, and time the rest.
        spatial_pairs = self.head_dim // 6
        time_pairs = self.head_dim // 2 - 2 * spatial_pairs
        pairs_by_axis = (time_pairs, spatial_pairs, spatial_pairs)

        axes = [torch.arange(length, dtype=torch.float64) for length in grid]
        positions = torch.cartesian_prod(*axes)  # [tokens, frame or row or column]
        angles_by_axis = []
        for position, pairs in zip(positions.T, pairs_by_axis, strict=True):
            column = position[:, None]
            frequencies = _ROPE_BASE ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
            angles_by_axis.append(column * frequencies)

        angles = torch.cat(angles_by_axis, 1)
        table = torch.stack((angles.cos(), angles.sin()), -1).flatten(1)
        return table.to(self.device, torch.float32)


def _modulation(table: Tensor, row_names: tuple[str, ...]) -> Tensor:
    """A checkpoint's table in fp32. Wan multiplies by `1 + scale`, and the 1 is added here, once."""
    table = table.data[0].to(torch.float32, copy=True)
    scale_rows = [row for row, name in enumerate(row_names) if name == "scale"]
    table[scale_rows] += 1
    return table

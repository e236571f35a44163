"""One Wan block: self-attention, cross-attention to the prompt, and a feed-forward.

It is written in two halves, which are compiled separately. No prompt enters the first half, so in the
first block all guidance branches can share it.
"""

from typing import NamedTuple

from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Projection, Prompts, Stream
from gears_engine.models.wan import modulated
from gears_engine.models.wan.transformer import Block

# The rows of `Block.modulation` and of the time embedding. Each part has a shift, a scale and a gate.
_SELF_ATTENTION = slice(None, 3)
_FEED_FORWARD = slice(3, None)

# The rows of `Block.text_norm`.
_WEIGHT = 0
_BIAS = 1


class BlockText(NamedTuple):
    """The prompts of a pass, as one block reads them."""

    prompts: Prompts
    folded_values: Tensor
    """[slots, width, heads * FOLDED_KEYS]: see `Text.folded_values`."""
    folded_slots: Tensor
    """The slots of the first rows, if these use folded values. Otherwise it is empty."""


def before_text(
    arithmetic: Arithmetic, block: Block, stream: Stream, time: Tensor, rope: Tensor, eps: float
) -> Projection:
    """Add the self-attention to `stream.x` in place, and return the cross-attention's query.

    `time` is the time embedding, [rows, 6, width] or [rows, frames, 6, width].
    """
    modulation = block.modulation[_SELF_ATTENTION] + time[..., _SELF_ATTENTION, :]
    shift, scale, gate = modulation.unbind(-2)
    tokens = modulated.norm(arithmetic, stream, scale, shift, eps)
    tokens = arithmetic.attend(tokens, block.qkv, block.qk_norm, rope, eps)
    stream = modulated.add_linear(arithmetic, stream.x, gate, tokens, block.attention_out)

    tokens = arithmetic.norm(stream, block.text_norm[_WEIGHT], block.text_norm[_BIAS], eps)
    return arithmetic.linear(tokens, block.text_query, norm_parts=1)


def from_text(
    arithmetic: Arithmetic, block: Block, x: Tensor, query: Projection, time: Tensor, text: BlockText, eps: float
) -> Stream:
    """Add the cross-attention and the feed-forward to `x`."""
    modulation = block.modulation[_FEED_FORWARD] + time[..., _FEED_FORWARD, :]
    shift, scale, gate = modulation.unbind(-2)

    folded_values = text.folded_values.index_select(0, text.folded_slots)
    stream = arithmetic.add_text(x, query, text.prompts, folded_values, block.text_out, eps)

    tokens = modulated.norm(arithmetic, stream, scale, shift, eps)
    return modulated.add_feed_forward(arithmetic, x, gate, tokens, block.up, block.down)

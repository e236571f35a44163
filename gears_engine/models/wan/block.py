"""One Wan block, in the two halves that are compiled: before any prompt enters, and from there on."""

from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Prompts, Stream
from gears_engine.models.wan.transformer import Block


def before_text(
    way: Arithmetic, block: Block, stream: Stream, time: Tensor, rope: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Self-attention and the text query: the part of a block that no prompt enters. It updates `stream.x` in place."""
    shift, scale, gate = (block.modulation[:3] + time[:, :3]).unbind(1)
    attended = way.attend(way.norm(stream, scale, shift, eps), block.qkv, block.qk_norm, rope, eps)
    stream = way.add_linear(stream.x, gate, attended, block.attention_out)
    return way.linear(way.norm(stream, block.text_norm[0], block.text_norm[1], eps), block.text_query, parts=1)


def from_text(
    way: Arithmetic,
    block: Block,
    x: Tensor,
    query: tuple[Tensor, ...],
    time: Tensor,
    text: Prompts,
    folded: Tensor,
    folded_slots: Tensor,
    eps: float,
) -> Stream:
    """Cross-attention and the feed-forward."""
    shift, scale, gate = (block.modulation[3:] + time[:, 3:]).unbind(1)
    stream = way.add_text(x, query, text, folded[folded_slots], block.text_out, eps)
    return way.add_feed_forward(x, gate, way.norm(stream, scale, shift, eps), block.up, block.down)

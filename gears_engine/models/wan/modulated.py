"""The operations of a block that the timestep enters, for one timestep a row or one a latent frame.

A scale, a shift or a gate is [rows, width]. If the first frame is a clean image, which has timestep 0, it
is [rows, frames, width], and all frames after the first are alike. The kernels take one vector a row, so
they are then given views of the tokens whose rows each have one.
"""

from collections.abc import Iterator

from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Stream, Tokens
from gears_kernels.linear import Layer


def norm(arithmetic: Arithmetic, stream: Stream, scale: Tensor, shift: Tensor, eps: float) -> Tokens:
    if not _is_by_frame(scale):
        return arithmetic.norm(stream, scale, shift, eps)
    rows, frames, width = scale.shape
    # The stream has no gate here, because the functions below leave no gated update pending.
    x = stream.x.view(rows * frames, -1, width)
    update = None if stream.update is None else stream.update.reshape(x.shape)
    normed = arithmetic.norm(Stream(x, update), scale.flatten(0, 1), shift.flatten(0, 1), eps)

    values = normed.values.view(stream.x.shape)
    if normed.scales is None:
        return Tokens(values)
    return Tokens(values, normed.scales.view(len(normed.scales), rows, -1))


def add_linear(arithmetic: Arithmetic, x: Tensor, gate: Tensor, tokens: Tokens, layer: Layer) -> Stream:
    if not _is_by_frame(gate):
        return arithmetic.add_linear(x, gate, tokens, layer)
    for part, part_gate, part_tokens in _first_frame_and_rest(x, gate, tokens):
        arithmetic.add_linear(part, part_gate, part_tokens, layer).add_up()
    return Stream(x)


def add_feed_forward(arithmetic: Arithmetic, x: Tensor, gate: Tensor, tokens: Tokens, up: Layer, down: Layer) -> Stream:
    if not _is_by_frame(gate):
        return arithmetic.add_feed_forward(x, gate, tokens, up, down)
    for part, part_gate, part_tokens in _first_frame_and_rest(x, gate, tokens):
        arithmetic.add_feed_forward(part, part_gate, part_tokens, up, down).add_up()
    return Stream(x)


def _is_by_frame(vectors: Tensor) -> bool:
    return vectors.ndim == 3


def _first_frame_and_rest(x: Tensor, gate: Tensor, tokens: Tokens) -> Iterator[tuple[Tensor, Tensor, Tokens]]:
    """Two parts and not one a frame, because a matrix product pads each row to whole tiles."""
    frames = gate.shape[1]
    frame_tokens = x.shape[1] // frames
    first, rest = tokens.split([frame_tokens, x.shape[1] - frame_tokens])
    yield x[:, :frame_tokens], gate[:, 0], first
    if frames > 1:
        yield x[:, frame_tokens:], gate[:, 1], rest

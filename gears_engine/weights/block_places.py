"""Decides which transformer blocks have memory of their own on the device. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

_GOLDEN_SECTION = (5**0.5 - 1) / 2
_STREAMING_BUFFERS = 2


@dataclass(frozen=True)
class Places:
    """Blocks by their index, which is the same in every expert. Those not named stay on the device."""

    swapped: frozenset[int] = frozenset()
    """The experts share one place for each of these, and it holds the block of the expert that is in use."""
    streamed: frozenset[int] = frozenset()
    """These are copied to the device for every pass."""

    @property
    def on_host(self) -> frozenset[int]:
        return self.swapped | self.streamed


def leaving_order(blocks: int) -> list[int]:
    """The order in which blocks give up their place.

    However many leave, they are spread about evenly, so that the work of the blocks between them hides their copies.
    Block 0 is the last, since no work comes before it.
    """
    return sorted(range(blocks), key=lambda index: index * _GOLDEN_SECTION % 1, reverse=True)


def choose_places(sizes: Sequence[Sequence[int]], budget: float) -> Places:
    """The fewest copies that fit `budget` bytes. `sizes` has each expert's bytes for each block."""
    order = leaving_order(len(sizes[0]))
    has_experts = len(sizes) > 1
    candidates = [Places()]
    if has_experts:
        candidates += [Places(swapped=frozenset(order[:count])) for count in range(1, len(order) + 1)]
    for count in range(1, len(order) + 1):
        swapped = order[count:] if has_experts else ()
        candidates.append(Places(swapped=frozenset(swapped), streamed=frozenset(order[:count])))
    fitting = (places for places in candidates if device_bytes(sizes, places) <= budget)
    return next(fitting, candidates[-1])


def device_bytes(sizes: Sequence[Sequence[int]], places: Places) -> int:
    by_block = list(zip(*sizes, strict=True))
    own = sum(sum(experts) for index, experts in enumerate(by_block) if index not in places.on_host)
    shared = sum(max(by_block[index]) for index in places.swapped)
    largest_streamed = max((max(by_block[index]) for index in places.streamed), default=0)
    return own + shared + _STREAMING_BUFFERS * largest_streamed

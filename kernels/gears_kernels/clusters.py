"""Launches a persistent kernel in clusters wider than a pair, and still uses every multiprocessor.

The blocks of a cluster share their loads, which saves power. But a cluster must fit in one part of
the chip, so in fours, 12 multiprocessors of an H100 would idle. A second launch fills those with pairs.
"""

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int
from typing import Any, NamedTuple

import torch

from gears_kernels import nvrtc
from gears_kernels.kernel import ceil_div
from gears_kernels.rehearsal import is_rehearsal

_FEWEST_ROUNDS = 16
"""A shorter kernel would not make up for a second launch."""
_MOST_EXTRA_ROUNDS = 0.015
"""The share of rounds that padding to wider clusters may add. Beyond it, little of their gain is left."""


class Cluster(NamedTuple):
    down: int
    """Blocks that take different tokens, and share weights or keys."""
    across: int = 1
    """Blocks that take different outputs, and share tokens."""

    @property
    def blocks(self) -> int:
        return self.down * self.across

    def cover(self, down: int, across: int) -> int:
        """The tiles in whole clusters that cover `down` by `across` tiles."""
        return ceil_div(down, self.down) * ceil_div(across, self.across) * self.blocks


PAIR = Cluster(down=nvrtc.CLUSTER)


class Share(nvrtc.Parameters):
    """`Share` of `csrc/share.cuh`."""

    __slots__ = ()
    _fields_ = (
        ("blocks", c_int),
        ("first_even", c_int),
        ("first_odd", c_int),
        ("down", c_int),
    )


class Part(NamedTuple):
    """One launch."""

    cluster: Cluster
    blocks: int
    share: Share


def choose(wide: Sequence[Cluster], tiles_for: Callable[[Cluster], int]) -> Cluster:
    """The first of `wide`, clusters of four, that pays for this much work. Otherwise a pair.

    The choice does not change any result.
    """

    def rounds(cluster: Cluster) -> int:
        return ceil_div(tiles_for(cluster), _resident_blocks())

    if rounds(PAIR) < _FEWEST_ROUNDS:
        return PAIR
    most_rounds = rounds(PAIR) * (1 + _MOST_EXTRA_ROUNDS)
    return next((cluster for cluster in wide if rounds(cluster) <= most_rounds), PAIR)


def _resident_blocks() -> int:
    """One on each multiprocessor, in whole pairs."""
    return torch.cuda.get_device_properties().multi_processor_count // PAIR.blocks * PAIR.blocks


def divide(widest: Cluster, wide_blocks: int, all_blocks: int) -> list[Part]:
    """The launch of `wide_blocks` in clusters of `widest`, and that of the rest in pairs.

    A cluster's first tile must be a multiple of its size. So the pairs' tiles come last in even
    rounds and first in odd ones, where together they make up whole clusters.
    """
    spare_blocks = all_blocks - wide_blocks

    def part(cluster: Cluster, blocks: int, first_even: int, first_odd: int) -> Part:
        return Part(cluster, blocks, Share(all_blocks, first_even, first_odd, widest.down))

    wide = part(widest, wide_blocks, first_even=0, first_odd=spare_blocks)
    pairs = part(PAIR, spare_blocks, first_even=wide_blocks, first_odd=0)
    return [launch for launch in (wide, pairs) if launch.blocks > 0]


def launch(
    name: str,
    defines: Mapping[str, int],
    widest: Cluster,
    tiles: int,
    threads: int,
    shared_bytes: int,
    arguments_for: Callable[[Cluster], Sequence[Any]],
) -> None:
    """Work through `tiles`, a multiple of `widest`, with one block on each multiprocessor."""

    def defines_for(cluster: Cluster) -> dict[str, int]:
        return {
            **defines,
            "CLUSTER": cluster.blocks,
            "ACROSS": cluster.across,
            "WIDEST_DOWN": widest.down,
            "WIDEST_ACROSS": widest.across,
        }

    all_blocks = min(tiles, _resident_blocks())
    if widest == PAIR:
        wide_blocks = all_blocks
    elif is_rehearsal():
        wide_blocks = widest.blocks  # Nothing is loaded yet, and any division compiles both kernels.
    else:
        resident = nvrtc.resident_clusters(name, defines_for(widest), threads, shared_bytes)
        wide_blocks = min(resident, all_blocks // widest.blocks) * widest.blocks

    for position, part in enumerate(divide(widest, wide_blocks, all_blocks)):
        nvrtc.launch(
            name,
            defines=defines_for(part.cluster),
            grid=(part.blocks, 1, 1),
            threads=threads,
            shared_bytes=shared_bytes,
            arguments=(*arguments_for(part.cluster), part.share),
            beside_last=position > 0,
        )

"""A lane is all that the rollouts of one `BatchKey` need: slots, buffers and graphs."""

from collections.abc import Iterable, Iterator

import torch

from gears_engine.core.stages import stage
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.core.work import BatchKey
from gears_engine.models.backbone import Backbone
from gears_engine.runtime.batcher import Batcher
from gears_engine.runtime.decoder import Decoder
from gears_engine.runtime.graphs import Graphs
from gears_engine.runtime.runner import Runner
from gears_engine.runtime.slots import slot_count
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.timeline import Timeline
from gears_kernels.rehearsal import rehearsal

_RECOMPILE_LIMITS = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}
"""Dynamo's limit of 8 is per function and process, which a few geometries or engines use up."""
_SIMILAR_SIZES = 1.5
"""A ratio of pixels. Videos that take their shapes from images have nearly the same number."""


class Lane:
    def __init__(self, backbone: Backbone, key: BatchKey, slots: int, graphs: Graphs) -> None:
        self.key = key
        self.slots = slots
        self.batcher = Batcher(slots)
        self.runner = Runner(backbone, key, slots)
        self.graphs = graphs


class Lanes:
    """The open lanes and decoders of one device. All but `slots` runs on the worker."""

    def __init__(
        self,
        backbone: Backbone,
        tuning: Tuning,
        timeline: Timeline,
        graphs_on_demand: bool = False,
    ) -> None:
        self._graphs_on_demand = graphs_on_demand
        self._backbone = backbone
        self._tuning = tuning
        self._timeline = timeline
        self._on_gpu = backbone.device.type == "cuda"
        self._lanes: dict[BatchKey, Lane] = {}
        self._decoders: dict[Geometry, Decoder] = {}
        self._needs: dict[Ticket, set[BatchKey]] = {}
        """The keys of every running search, and of the newest that is over."""

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def slots(self, key: BatchKey) -> int:
        """Candidates per step."""
        if self._tuning.max_batch:
            return self._tuning.max_batch
        if not self._on_gpu:
            return 1
        tokens, _ = self._backbone.latent_shape(key.geometry)
        return slot_count(
            tokens=tokens,
            slot_bytes=self._backbone.slot_bytes,
            branches=key.branches,
            streams_blocks=self._backbone.streams_blocks,
        )

    def reserve(self, ticket: Ticket, key: BatchKey) -> None:
        """Keep that key's lane and decoder, and the ticket's own, open until its search is over."""
        if ticket not in self._needs:
            self._forget_old_searches()
            self._needs[ticket] = set(ticket.keys)
        self._needs[ticket].add(key)

    def get(self, key: BatchKey, ticket: Ticket) -> Lane:
        """The lane of `key`, which is warmed up if need be. Its expert must be on the device."""
        if key not in self._lanes:
            # The search's other lanes open with it, so that their kernels compile side by side.
            keys = {key, *ticket.keys}
            of_this_expert = {each for each in keys if each.expert == key.expert}
            decoded = [each.geometry for each in ticket.keys[-1:]]
            self._open(of_this_expert, decoded, ticket)
        return self._lanes[key]

    def decoder(self, geometry: Geometry, ticket: Ticket) -> Decoder:
        if geometry not in self._decoders:
            self._open(keys=(), decoded=[geometry], ticket=ticket)
        return self._decoders[geometry]

    def clear(self) -> None:
        self._lanes.clear()
        self._decoders.clear()

    def _open(self, keys: Iterable[BatchKey], decoded: Iterable[Geometry], ticket: Ticket) -> None:
        self._close_what_is_idle()
        graphs = self._graphs_for(ticket)
        # Largest first, so that smaller graphs fit in the memory that it leaves in the pool.
        new_keys = sorted(set(keys).difference(self._lanes), key=_pixels, reverse=True)
        new_geometries = set(decoded).difference(self._decoders)

        with self._timeline.stage("warm-up"):
            lanes = {key: Lane(self._backbone, key, self.slots(key), graphs) for key in new_keys}
            decoders = {geometry: Decoder(self._backbone, geometry) for geometry in new_geometries}
            if self._on_gpu:
                self._rehearse(lanes.values(), decoders.values(), ticket)
            for lane in lanes.values():
                lane.runner.capture(graphs, self._graphs_on_demand)
            for geometry, decoder in decoders.items():
                if self._is_small(geometry) and not decoder.has_run_out_of_memory:
                    decoder.capture(graphs)
                    if ticket.uses_previews:
                        decoder.capture(graphs, preview=True)
        self._lanes.update(lanes)
        self._decoders.update(decoders)

    def _rehearse(self, lanes: Iterable[Lane], decoders: Iterable[Decoder], ticket: Ticket) -> None:
        """Compile all that a search can need."""
        with stage("rehearsing"), rehearsal(), torch._dynamo.config.patch(_RECOMPILE_LIMITS):
            for lane in lanes:
                lane.runner.rehearse()
            for decoder in decoders:
                decoder.rehearse()
                if ticket.uses_previews:
                    decoder.rehearse(preview=True)
            # While the compilers work, torch loads the text encoder's kernels.
            self._backbone.encode(self._backbone.tokenize(""))

    def _is_small(self, geometry: Geometry) -> bool:
        """A small decode is all launch overhead. A large one would tie up gigabytes in a graph."""
        guided = BatchKey(geometry, branches=2, reuses_guidance=False)
        return self.slots(guided) > 1

    def _graphs_for(self, ticket: Ticket) -> Graphs:
        """Lanes run one at a time, so those of a search share a pool with all of a similar size.

        Other sizes have their own, since a pool's memory is freed only with its last graph.
        """
        own_keys = self._needs.get(ticket, set())
        largest = max(map(_pixels, own_keys), default=0)
        for lane in self._lanes.values():
            is_similar = 1 / _SIMILAR_SIZES <= largest / _pixels(lane.key) <= _SIMILAR_SIZES
            if is_similar or lane.key in own_keys:
                return lane.graphs
        return Graphs(self._tuning.graphs)

    def _forget_old_searches(self) -> None:
        """The newest that is over stays, because the next search is likely to be of its kind."""
        over = [ticket for ticket in self._needs if ticket.is_over]
        for ticket in over[:-1]:
            del self._needs[ticket]

    def _close_what_is_idle(self) -> None:
        self._forget_old_searches()
        needed = {key for keys in self._needs.values() for key in keys}
        for key in set(self._lanes) - needed:
            del self._lanes[key]
        for geometry in set(self._decoders) - {key.geometry for key in needed}:
            del self._decoders[geometry]


def _pixels(key: BatchKey) -> int:
    return key.geometry.width * key.geometry.height * key.geometry.frames

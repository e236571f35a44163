"""Remembers the prompts and images that were used last, in the forms that denoisers take."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

from gears_engine.core.pictures import Picture
from gears_engine.core.types import Geometry
from gears_engine.models.backbone import Backbone
from gears_engine.runtime.timeline import Timeline

Tokens = tuple[int, ...]

_TOKENIZED_PROMPTS = 1024
_PROMPTS_PER_VISIT = 16
"""The most that an offloaded text encoder is given at once."""
_SPARE_ENCODER_OUTPUTS = 2 * _PROMPTS_PER_VISIT
_SPARE_IMAGES = 8

# A prompt's keys and values for every block take up to 94 MB on Wan's 1.3B, and 419 MB on its 14B.
_SPARE_PROJECTION_BYTES = 2**30
_FEWEST_SPARE_PROJECTIONS = 2
_MOST_SPARE_PROJECTIONS = 8


class Encodings:
    """`tokenize` runs on the event loop, and the rest on the worker.

    `slots` is always the size of the lane that asks. The caches keep an entry for each, and spares.
    """

    def __init__(self, backbone: Backbone, timeline: Timeline) -> None:
        self.tokenize = functools.lru_cache(_TOKENIZED_PROMPTS)(backbone.tokenize)
        self._backbone = backbone
        self._timeline = timeline
        self._encoder_outputs = _Recent(_SPARE_ENCODER_OUTPUTS)
        self._projections = _Recent(_spare_projections(backbone))
        self._images = _Recent(_SPARE_IMAGES)

    def needs_a_visit(self, prompts: Iterable[Tokens]) -> bool:
        """Whether an offloaded text encoder must be brought to the device for `prompts`."""
        if not self._backbone.text_encoder_is_offloaded:
            return False
        return any(tokens not in self._encoder_outputs for tokens in prompts)

    def encode_in_one_visit(self, prompts: Iterable[Tokens], slots: int) -> None:
        """Run the text encoder on the first of `prompts` that it has not seen."""
        distinct = dict.fromkeys(prompts)
        unseen = [tokens for tokens in distinct if tokens not in self._encoder_outputs]
        visit = unseen[:_PROMPTS_PER_VISIT]
        with self._timeline.stage("text"):
            outputs = self._backbone.text_rows_of_many(visit)
        for tokens, rows in zip(visit, outputs, strict=True):
            self._encoder_outputs.put(tokens, rows, slots)

    def text(self, tokens: Tokens, expert: int, slots: int) -> Any:
        """The text encoder runs once for both experts."""

        def encode() -> Tensor:
            return self._backbone.text_rows(tokens)

        def project() -> Any:
            with self._timeline.stage("text"):
                rows = self._encoder_outputs.get(tokens, encode, slots)
                return self._backbone.project_text(rows, expert)

        return self._projections.get((tokens, expert), project, slots)

    def image(self, picture: Picture, geometry: Geometry, slots: int) -> Tensor:
        def encode() -> Tensor:
            with self._timeline.stage("image"):
                return self._backbone.encode_image(picture, geometry)

        # A progressive search needs its image at two sizes.
        return self._images.get((picture.digest, geometry), encode, 2 * slots)

    def clear(self) -> None:
        for cache in (self._encoder_outputs, self._projections, self._images):
            cache.clear()


def _spare_projections(backbone: Backbone) -> int:
    if backbone.streams_blocks:  # Then the device has no memory to spare.
        return _FEWEST_SPARE_PROJECTIONS
    that_fit = _SPARE_PROJECTION_BYTES // backbone.slot_bytes
    return max(_FEWEST_SPARE_PROJECTIONS, min(that_fit, _MOST_SPARE_PROJECTIONS))


class _Recent:
    """The values that were used last. It grows to what the largest lane needs, and never shrinks."""

    def __init__(self, spares: int) -> None:
        self._spares = spares
        self._values: OrderedDict[Hashable, Any] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, make: Callable[[], Any], slots: int) -> Any:
        if key not in self._values:
            self.put(key, make(), slots)
        self._values.move_to_end(key)
        return self._values[key]

    def put(self, key: Hashable, value: Any, slots: int) -> None:
        self._values[key] = value
        if len(self._values) > slots + self._spares:
            self._values.popitem(last=False)

    def clear(self) -> None:
        self._values.clear()

"""Imports transformers while the kernels load, which is mostly waiting for the driver and the disk."""

import importlib
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from pkgutil import resolve_name

from gears_engine.core.stages import stage
from gears_engine.models.spec import ModelSpec
from gears_engine.startup import background


@contextmanager
def overlapping_imports(spec: ModelSpec) -> Iterator[None]:
    """The block must import neither transformers nor diffusers. A fault shows later, where the class is needed."""
    # Two threads that import one package can each see it half made, so what both need comes first.
    with stage("importing torch's compiler"):
        importlib.import_module("torch._dynamo")
        spec.family.backbone_class()

    def import_text_encoder() -> None:
        with stage("importing transformers"):
            resolve_name(spec.networks.text_encoder)

    importing = background.in_background(import_text_encoder, name="gears-import")
    try:
        yield
    finally:
        wait([importing])

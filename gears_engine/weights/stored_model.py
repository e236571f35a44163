"""What the loaders must be told of a model. They know no family, so that a new one needs no change here."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from gears_engine.weights.experts import TRANSFORMER_PARTS
from gears_engine.weights.layouts import Layout
from gears_engine.weights.tensor_names import OriginalNames


@dataclass(frozen=True, kw_only=True)
class Networks:
    """The classes that hold a family's weights. Each is named as `MODULE:CLASS`, since importing it takes seconds."""

    transformer: str
    """A diffusers model, whose stacks of blocks have names that end in `blocks`."""
    vae: str
    """A diffusers model."""
    text_encoder: str
    """One of transformers' T5 encoders."""
    needs_pad_token: bool = False
    """Whether padding goes through the text encoder."""
    original_names: OriginalNames = field(default_factory=OriginalNames, compare=False)


@dataclass(frozen=True)
class HubLora:
    """A published LoRA that is part of a named model."""

    repository: str
    file: str
    expert: int = 0
    revision: str | None = None
    """The commit that it is pinned to."""


class StoredModel(Protocol):
    """The part of a `ModelSpec` that says where the weights are and what holds them."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def networks(self) -> Networks: ...

    @property
    def experts(self) -> int: ...

    @property
    def transformer_folder(self) -> str | None: ...

    @property
    def loras(self) -> tuple[HubLora, ...]: ...


def transformer_folders(spec: StoredModel) -> dict[str, str]:
    """The subfolder of each of the model's transformers, by the name of the part."""
    folders = [spec.transformer_folder] if spec.transformer_folder else spec.layout.transformer_folders(spec.experts)
    return dict(zip(TRANSFORMER_PARTS, folders, strict=False))


def file_patterns(spec: StoredModel, replaced: Collection[str] = ()) -> list[str]:
    """The files that loading reads. Of a transformer that is `replaced` by a user's file, that is only the config."""
    patterns = spec.layout.shared_patterns()
    for part, subfolder in transformer_folders(spec).items():
        patterns += spec.layout.transformer_patterns(subfolder, with_weights=part not in replaced)
    return patterns

"""Everything on disk that a video model's weights come from, and what tells it from other weights."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gears_engine.models.spec import ModelSpec
from gears_engine.weights import checkpoint
from gears_engine.weights.file_hash import sha256
from gears_engine.weights.fingerprint import file_fingerprint, stored_fingerprint
from gears_engine.weights.lora import Lora
from gears_engine.weights.tensors import Stored


@dataclass(frozen=True)
class ModelFiles:
    spec: ModelSpec
    folder: Path
    loras: Sequence[Lora] = ()
    """Those of the named model, and then the user's."""
    transformer: Path | None = None
    """A fine-tune that stands in for the folder's transformer, or for the first of two."""
    transformer_2: Path | None = None
    revision: str | None = None
    """The folder's commit, if it came from the hub."""

    @property
    def fine_tunes(self) -> dict[str, Path]:
        """By the part that each replaces."""
        files = {"transformer": self.transformer, "transformer_2": self.transformer_2}
        return {part: file for part, file in files.items() if file}

    def read(self, part: str) -> Stored:
        """Without any LoRA."""
        return checkpoint.read_part(self.spec, self.folder, part, self.fine_tunes.get(part))

    def loras_of(self, part: str) -> list[Lora]:
        return checkpoint.loras_of(part, self.loras)

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """A named model's own LoRAs count as part of the model."""
        model = stored_fingerprint(self.spec, self.folder, replaced=self.fine_tunes)
        for lora in self.loras[: len(self.spec.loras)]:
            model = hashlib.sha256(f"{model} {lora.record['sha256']}".encode()).hexdigest()
        fine_tunes = {part: file_fingerprint(file) for part, file in self.fine_tunes.items()}
        return {"model": model, "transformer": None, **fine_tunes}

    @property
    def identity(self) -> list[Any]:
        """All that the loaded weights depend on, as JSON values."""
        loras = [[lora.record["sha256"], lora.record["scale"], lora.experts] for lora in self.loras]
        return [self.fingerprints, loras]

    def record(self) -> dict[str, Any]:
        """What a run records of the files that are not in the model's folder."""
        presets = len(self.spec.loras)
        lora_records = [lora.record for lora in self.loras]
        record: dict[str, Any] = {"loras": lora_records[presets:]}
        if presets:
            record["preset_loras"] = lora_records[:presets]
        for part, file in self.fine_tunes.items():
            record[part] = {"file": str(file.resolve()), "sha256": sha256(file)}
        return record

"""The files that a run needs. No device is involved, so `gears download` can ask on a machine without one."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gears_engine.core.errors import CheckpointError
from gears_engine.core.settings import Settings
from gears_engine.diagnosis import worker
from gears_engine.models.model_files import ModelFiles
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder import files as tiny_files
from gears_engine.rewards import RewardSource
from gears_engine.weights import distilled, hub
from gears_engine.weights.checkpoint import check_fine_tune, read_lora_choices
from gears_engine.weights.distilled import Recognised
from gears_engine.weights.identities import Entries, LoraChoice, fine_tune_paths, lora_choices
from gears_engine.weights.lora import Lora
from gears_engine.weights.stored_model import file_patterns

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    title: str
    fetch: Callable[[], object]
    """Finds or downloads it, and returns something to show, which is usually where it is."""


@dataclass(frozen=True)
class Needs:
    spec: ModelSpec
    settings: Settings
    reward: RewardSource
    transformer: Entries = None
    """Fine-tunes in one file, each of which spares the download of one of the model's own transformers."""
    local_mllms: Sequence[str] = ()

    def downloads(self) -> list[Download]:
        """One for each part, so that a command can report on each and go on after a failure."""
        downloads = []
        if self.settings.lacks_negative_prompt:
            downloads.append(Download("negative prompt", self._fetch_negative_prompt))
        if self.reward.repository is not None:
            downloads.append(Download("reward and template", self._fetch_reward))
        downloads.append(Download("model", self._fetch_model))
        if self.settings.tiny_decoder and self.spec.tiny_decoder:
            downloads.append(Download("tiny decoder", partial(tiny_files.download, self.spec.tiny_decoder)))
        for name in self.local_mllms:
            downloads.append(Download("local diagnoser", partial(_fetch_mllm, name)))
        return downloads

    def model_patterns(self) -> list[str]:
        return file_patterns(self.spec, replaced=fine_tune_paths(self.spec, self.transformer))

    def fine_tune_bytes(self) -> int:
        return sum(path.stat().st_size for path in fine_tune_paths(self.spec, self.transformer).values())

    def list_preset_loras(self) -> list[hub.Listing]:
        """Those of the named model, as far as the cache or the hub knows their sizes."""
        listings = [hub.list_files(lora.repository, [lora.file], lora.revision) for lora in self.spec.loras]
        return [listing for listing in listings if listing]

    def _fetch_negative_prompt(self) -> str:
        text = self.spec.family.negative_prompt()
        return f"{len(text)} characters"

    def _fetch_reward(self) -> Path | None:
        return self.reward.fetch().location

    def _fetch_model(self) -> Path:
        _fetch_preset_loras(self.spec)
        return hub.fetch(self.spec.source, self.model_patterns(), self.spec.revision).folder


@dataclass(frozen=True)
class OwnFiles:
    """The user's changes to a model, checked against its configs."""

    loras: list[Lora]
    fine_tunes: dict[str, Path]
    """By the transformer that each replaces."""
    check_schedule: Callable[[Recognised | None], None]
    """Refuses weights that were recognised as distilled, unless the user's settings allow for that."""


def check_own_files(
    spec: ModelSpec,
    settings: Settings,
    *,
    loras: Sequence[str] = (),
    transformer: Entries = None,
    asked: Collection[str] = (),
) -> OwnFiles:
    """Downloads only the model's configs. `asked` names the settings that the user gave."""

    def check_schedule(found: Recognised | None) -> None:
        if found and found.caveat:
            log.warning("%s: %s", found.source, found.caveat)
        if spec.family.has_shift and not spec.defaults.is_few_step:
            distilled.require_few_steps(found, asked=asked, is_guided=settings.guidance != 1)

    choices = lora_choices(spec, loras)
    fine_tunes = fine_tune_paths(spec, transformer)
    checked_loras = read_lora_choices(spec, choices)

    # What the tensors show comes first, since it is certain.
    signs = [check_fine_tune(spec, part, path).distilled for part, path in fine_tunes.items()]
    files = [*fine_tunes.values(), *(choice.path for choice in choices if choice.scale != 0)]
    signs += [distilled.by_file_name(path) for path in files]
    if not spec.is_named and len(fine_tunes) < spec.experts:
        signs.append(distilled.by_name(spec.source, Path(spec.source).name))
    check_schedule(next(filter(None, signs), None))
    return OwnFiles(checked_loras, fine_tunes, check_schedule)


def fetch_model(spec: ModelSpec, own: OwnFiles) -> ModelFiles:
    """Download whatever is missing of the files that loading reads."""
    presets = read_lora_choices(spec, _fetch_preset_loras(spec))
    snapshot = hub.fetch(spec.source, file_patterns(spec, replaced=own.fine_tunes), spec.revision)
    files = ModelFiles(
        spec,
        snapshot.folder,
        loras=[*presets, *own.loras],
        transformer=own.fine_tunes.get("transformer"),
        transformer_2=own.fine_tunes.get("transformer_2"),
        revision=snapshot.revision,
    )
    if not spec.is_named and files.transformer is None:
        own.check_schedule(files.read("transformer").distilled)
    return files


def download_model(spec: ModelSpec) -> hub.Snapshot:
    """The model's own folder, whole."""
    return hub.fetch(spec.source, file_patterns(spec), spec.revision)


def _fetch_preset_loras(spec: ModelSpec) -> list[LoraChoice]:
    choices = []
    for lora in spec.loras:
        path = hub.fetch(lora.repository, [lora.file], lora.revision).folder / lora.file
        if not path.is_file():
            raise CheckpointError(f"{lora.repository} has no {lora.file}, which {spec.name} needs")
        choices.append(LoraChoice(path, scale=1.0, experts=(lora.expert,), model_experts=spec.experts))
    return choices


def _fetch_mllm(name: str) -> Path:
    return hub.fetch(name, worker.FILES).folder

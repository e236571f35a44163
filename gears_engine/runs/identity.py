"""What made a run: the one definition of what must stay the same for a folder's videos to belong together.

That is the settings which the method reads, and the sources: the model, the reward, its template, the MLLM, and the
code of a user's own method. The device, the kernels, the libraries and a server's address may change.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gears_engine import rewards
from gears_engine.core import plugins
from gears_engine.core.settings import Settings
from gears_engine.models.catalog import NAMED
from gears_engine.models.families import layout_of
from gears_engine.models.spec import ModelSpec
from gears_engine.runs.layout import Record
from gears_engine.weights import identities
from gears_engine.weights.fingerprint import (
    file_fingerprint,
    mllm_fingerprint,
    model_fingerprint,
    reward_fingerprint,
    stored_fingerprint,
)

MLLM = "mllm_model"
_PARTS = ("model", "reward", "reward_template", MLLM)
"""Each is also the setting that names the source."""
_SOURCES = (*_PARTS, "method")
"""A method is a source only if it is the user's own."""
_SIZE_FOLLOWS_IMAGE = "size_follows_image"
"""A setting that a folder takes from the first command that brings it an image."""
_MLLM_SETTINGS = (MLLM, "mllm_server")


@dataclass(frozen=True)
class Source:
    """What is known of a model or a file. Some of it is known only once it has loaded, and until then is None."""

    name: str | None = None
    revision: str | None = None
    """Its commit on the hub."""
    fingerprint: str | None = None

    def completed_by(self, other: Source) -> Source:
        return Source(
            name=self.name or other.name,
            revision=self.revision or other.revision,
            fingerprint=self.fingerprint or other.fingerprint,
        )

    def change_from(self, earlier: Source) -> str | None:
        """Content decides where it is known, so a source may move. Otherwise its revision does, and then its name."""
        if self.fingerprint and earlier.fingerprint:
            if self.fingerprint == earlier.fingerprint:
                return None
        elif self.revision and self.revision == earlier.revision:
            return None

        if self.name and earlier.name and self.name != earlier.name:
            return f"was {earlier.name!r}, not {self.name!r}"
        if self.revision and earlier.revision and self.revision != earlier.revision:
            return (
                f"was at revision {earlier.revision}, not {self.revision}; "
                "the earlier one's folder in the hub's cache can be named in its place"
            )
        if self.fingerprint and earlier.fingerprint:
            return f"has changed: {self.name} does not hold what it did"
        return None


@dataclass(frozen=True)
class Identity:
    settings: Record = field(default_factory=dict)
    """As JSON values."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    defaults: Record = field(default_factory=dict)
    """These stand in for settings that did not exist yet when a folder was begun."""
    lora_files: Sequence[Path] = ()

    def source(self, part: str) -> Source:
        return self.sources.get(part, Source())

    def changes_from(self, earlier: Identity) -> list[str]:
        """In words, every way in which this is another run than `earlier`."""
        changes = self._changed_settings(earlier)
        for part, source in self.sources.items():
            earlier_source = earlier.source(part)
            if source.fingerprint and not earlier_source.fingerprint and source.name != earlier_source.name:
                # Format 1 has only a path. If that still exists, it shows whether this source is a copy.
                earlier_source = earlier_source.completed_by(_located(part, earlier_source.name))
            change = source.change_from(earlier_source)
            if change:
                changes.append(f"{part} {change}")
        return changes

    def completed_by(self, other: Identity) -> Identity:
        """With what only `other` knows."""
        parts = [part for part in _SOURCES if part in self.sources or part in other.sources]
        sources = {part: self.source(part).completed_by(other.source(part)) for part in parts}
        settings = dict(self.settings)
        if _SIZE_FOLLOWS_IMAGE in other.settings:
            settings.setdefault(_SIZE_FOLLOWS_IMAGE, other.settings[_SIZE_FOLLOWS_IMAGE])
        return replace(self, settings=settings, sources=sources)

    def with_mllm_of(self, other: Identity) -> Identity:
        mllm_settings = {name: other.settings[name] for name in _MLLM_SETTINGS if name in other.settings}
        return replace(self, settings=self.settings | mllm_settings, sources={**self.sources, MLLM: other.source(MLLM)})

    def with_model_of(self, other: Identity) -> Identity:
        return replace(self, sources={**self.sources, "model": other.source("model")})

    @property
    def has_former_weights(self) -> bool:
        """Whether its model is a bundled one that has been trained again since."""
        model = self.source("model")
        return model.fingerprint is not None and model.fingerprint == former_fingerprint(model.name)

    def with_mllm_named(self, name: str | None) -> Identity:
        """For a server that was asked which model it has."""
        return replace(self, sources={**self.sources, MLLM: Source(name)})

    def as_loaded(self, environment: Record) -> Identity:
        """With what an engine says that it has loaded. That may be another node's copy, or newer than this identity."""
        sources = dict(self.sources)
        for part, loaded in loaded_sources(environment).items():
            asked = self.source(part)
            sources[part] = replace(loaded.completed_by(asked), name=asked.name or loaded.name)
        settings = self.settings | identities.loaded_identities(environment)
        return replace(self, settings=settings, sources=sources)

    def _changed_settings(self, earlier: Identity) -> list[str]:
        before = self.defaults | earlier.settings
        before.setdefault(_SIZE_FOLLOWS_IMAGE, self.settings.get(_SIZE_FOLLOWS_IMAGE))
        names = [name for name in self.settings if name not in _PARTS]
        if before.get("method") != self.settings.get("method"):
            names = ["method"]  # Another method's settings differ as a matter of course.
        if not self.settings.get("mllm_server") and self.settings.get(MLLM) is None:
            names.append(MLLM)  # Which local MLLM is the default shows only after it has been downloaded.
        changed = [name for name in names if before.get(name) != self.settings.get(name)]
        return [f"{name} was {before.get(name)!r}, not {self.settings.get(name)!r}" for name in changed]


def identify(
    spec: ModelSpec,
    settings: Settings,
    *,
    speed: str,
    loras: Sequence[str],
    transformer: identities.Entries,
    reward: rewards.RewardChoice | None,
    reward_template: str | None,
    mllm_model: str | None,
    mllm_server: bool,
    size_follows_image: bool | None = None,
) -> Identity:
    """All that can be known before anything is downloaded or loaded. `size_follows_image` is None without images."""
    from gears_engine.search import settings_read

    recorded = {
        "model": spec.name if spec.is_named else spec.source,
        "speed": speed,
        "lora": identities.lora_identities(spec, loras) or None,
        "transformer": identities.transformer_identity(spec, transformer),
        **settings_read(settings),
        "method": plugins.label_of(settings.method),
        "fps": spec.fps,
        "reward": rewards.recorded_name(reward),
        "reward_template": _absolute(reward_template),
        MLLM: mllm_model if mllm_server else _absolute(mllm_model),
        "mllm_server": mllm_server,
    }
    if size_follows_image is not None:
        recorded[_SIZE_FOLLOWS_IMAGE] = size_follows_image
    replaced = identities.fine_tune_paths(spec, transformer)
    on_disk = {
        "model": _located("model", spec.source, read_model=partial(stored_fingerprint, spec, replaced=replaced)),
        "reward": Source(**rewards.identity_on_disk(reward)),
        "reward_template": _located("reward_template", recorded["reward_template"]),
        MLLM: _located(MLLM, None if mllm_server else recorded[MLLM]),
    }
    sources = {part: source.completed_by(on_disk[part]) for part, source in named_sources(recorded).items()}
    if plugins.is_reference(settings.method):
        method = plugins.load_plugin(settings.method, "method")
        sources["method"] = Source(method.label, fingerprint=method.fingerprint)
    defaults = {**spec.defaults.as_dict(), "fps": spec.fps}
    if settings.set is None:  # A method's keyword defaults applied before runs recorded them, too.
        defaults["set"] = recorded.get("set")
    return Identity(
        settings=_as_json(recorded),
        sources=sources,
        defaults=_as_json(defaults),
        lora_files=identities.lora_paths(loras),
    )


def named_sources(settings: Record) -> dict[str, Source]:
    """The sources as far as a run's settings name them. Format 1 has a local MLLM's path as it was typed."""
    named_model = NAMED.get(settings.get("model", ""))
    models_reward = named_model.reward if named_model else None
    mllm = settings.get(MLLM)
    return {
        "model": Source(settings.get("model")),
        "reward": Source(settings.get("reward") or models_reward or "the default"),
        "reward_template": Source(settings.get("reward_template") or "the default"),
        MLLM: Source(mllm if settings.get("mllm_server") else _absolute(mllm)),
    }


def former_fingerprint(model: str | None) -> str | None:
    spec = NAMED.get(model or "")
    return spec.former_fingerprint if spec else None


def loaded_sources(environment: Record) -> dict[str, Source]:
    """The sources as far as an engine's environment describes them."""
    revisions = environment.get("revisions", {})
    fingerprints = environment.get("fingerprints", {})
    sources = {part: Source(None, revisions.get(part), fingerprints.get(part)) for part in ("model", "reward")}
    diagnoser = environment.get("diagnoser") or {}
    sources[MLLM] = Source(diagnoser.get("model") or diagnoser.get("class"), diagnoser.get("revision") or None)
    return sources


def _located(part: str, name: str | None, read_model: Callable[[Path], str] | None = None) -> Source:
    """What the disk says of a source, which is nothing unless its name is the absolute path of one that exists."""
    path = Path(name or "")
    if not path.is_absolute() or not path.exists():
        return Source()
    readers: dict[str, Callable[[Path], str]] = {
        "model": read_model or (lambda folder: model_fingerprint(folder, layout_of(folder))),
        "reward": reward_fingerprint,
        "reward_template": file_fingerprint,
        MLLM: mllm_fingerprint,
    }
    is_hub_snapshot = path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--")
    return Source(revision=path.name if is_hub_snapshot else None, fingerprint=readers[part](path))


def _absolute(name: str | None) -> str | None:
    """A hub id stays as it is."""
    if not name:
        return name
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _as_json(values: Record) -> Record:
    return json.loads(json.dumps(values))

"""`run.json`: a folder's format, what made it, and what its items ran on. Reading it migrates earlier formats."""

import json
from dataclasses import asdict
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.files import write_whole
from gears_engine.runs.identity import Identity, Source, former_fingerprint, loaded_sources, named_sources
from gears_engine.runs.layout import MANIFEST, Record

FORMAT = 2
_FORMAT_1_SEED = 42
_FORMAT_1_SHIFT = 5.0
"""What format 1's releases took for every Wan folder, whatever its scheduler's config said."""


def read_manifest(folder: Path) -> Record:
    """The manifest in the current format, whichever the file has."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] <= FORMAT:
            return _migrated(manifest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is not a run folder: cannot read its {MANIFEST} ({error})") from error
    raise InputError(
        f"{folder} has format {manifest['format']}, which needs a newer gears-engine; this one reads up to {FORMAT}"
    )


def find_manifest(folder: Path) -> Record | None:
    """None if no run has begun in `folder`."""
    return read_manifest(folder) if (folder / MANIFEST).exists() else None


def stored_format(folder: Path) -> int:
    """Of a manifest that `read_manifest` has accepted."""
    return json.loads((folder / MANIFEST).read_bytes())["format"]


def write_manifest(folder: Path, manifest: Record) -> None:
    """A file that already says the same is left alone."""
    path = folder / MANIFEST
    content = json.dumps(manifest, indent=2).encode() + b"\n"
    if not path.exists() or path.read_bytes() != content:
        write_whole(path, content)


def new_manifest(identity: Identity) -> Record:
    blank = {"format": FORMAT, "settings": {}, "sources": {}, "default_seed": None, "former_defaults": {}}
    return with_identity({**blank, "image_column": True, "environments": []}, identity)


def identity_of(manifest: Record) -> Identity:
    sources = {
        part: Source(known.get("name"), known.get("revision"), known.get("fingerprint"))
        for part, known in manifest["sources"].items()
    }
    return Identity(manifest["settings"], sources)


def with_identity(manifest: Record, identity: Identity) -> Record:
    sources = {part: asdict(source) for part, source in identity.sources.items()}
    return {**manifest, "settings": identity.settings, "sources": sources}


def _migrated(manifest: Record) -> Record:
    if manifest["format"] == 1:
        manifest = _from_format_1(manifest)
    if "image_column" not in manifest:
        manifest = _from_before_images(manifest)
    manifest = {**new_manifest(Identity()), **manifest}
    identity_of(manifest)  # Raises if the sources are damaged.
    return manifest


def _from_before_images(manifest: Record) -> Record:
    """Up to release 0.4.0 a column called `image` was one like any other, and `turbo` had two savings fewer."""
    former_defaults = manifest.get("former_defaults", {})
    if manifest.get("settings", {}).get("speed") == "turbo":
        former_defaults = former_defaults | {"progressive": False, "tiny_decoder": False}
    return manifest | {"image_column": False, "former_defaults": former_defaults}


def _from_format_1(manifest: Record) -> Record:
    """Format 1 has no fingerprints, so those of the first command that resumes it are adopted.

    Only a bundled model's is known, because all of that format's releases had the same weights.
    """
    former_defaults: Record = {"repair_steps": "nearest"}
    if manifest["settings"].get("shift") == _FORMAT_1_SHIFT:
        former_defaults["shift"] = _FORMAT_1_SHIFT
    settings = manifest["settings"] | former_defaults
    environments = manifest["environments"]
    identity = Identity(settings, named_sources(settings))
    bundled_model = Source(fingerprint=former_fingerprint(settings.get("model")))
    identity = identity.completed_by(Identity(sources={"model": bundled_model}))
    if environments:
        identity = identity.completed_by(Identity(sources=loaded_sources(environments[-1])))
    additions = {"format": FORMAT, "default_seed": _FORMAT_1_SEED, "former_defaults": former_defaults}
    return with_identity(manifest | additions, identity)

"""Decides whether a command may go on in a folder, and what its manifest then says. Nothing here writes."""

from collections.abc import Collection
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.runs.identity import Identity
from gears_engine.runs.layout import JOBS, JOURNAL, REPORT, RESULTS, STATE, VIDEOS, Record, item_paths
from gears_engine.runs.manifest import find_manifest, identity_of, new_manifest, stored_format, with_identity
from gears_engine.runs.status import Outcome


def refuse_foreign_folder(folder: Path) -> None:
    """A folder that is no run may hold anything but what a run would overwrite or delete."""
    in_the_way = [name for name in (RESULTS, REPORT, JOURNAL, STATE) if (folder / name).exists()]
    # In this order, because another shard may be beginning the run, and it writes the manifest first.
    if find_manifest(folder) is None and in_the_way:
        names = " and ".join(in_the_way)
        raise InputError(f"{folder} is not a run folder, and a run would overwrite its {names}; use another folder")


def admit_alone(folder: Path, earlier: Record, identity: Identity, outcomes: Collection[Outcome]) -> Record:
    """For a folder that no one else is writing to, where only what has left a trace in the results must stay."""
    has_accepted_jobs = any((folder / JOBS).glob("video_*.json"))  # Each was promised the folder's settings.
    if not outcomes and not has_accepted_jobs and not item_paths(folder / VIDEOS, ".mp4"):
        # Until a video is made there is nothing to mix up, so a mistyped first attempt can be corrected.
        if identity.changes_from(identity_of(earlier)):
            # The command has taken its seed and defaults from the manifest already, so those stay.
            return new_manifest(identity) | {name: earlier[name] for name in ("default_seed", "former_defaults")}
        return with_identity(earlier, identity)
    if not any(outcome.has_mllm_replies for outcome in outcomes):
        # Likewise an MLLM that has never answered can be exchanged for one that does.
        earlier = with_identity(earlier, identity_of(earlier).with_mllm_of(identity))
    recorded = identity_of(earlier)
    if recorded.has_former_weights and identity.source("model").name == recorded.source("model").name:
        # The command may find nothing to make. Otherwise `require_current_weights` refuses it.
        identity = identity.with_model_of(recorded)
    return _admit_the_same_run(folder, earlier, identity)


def admit(folder: Path, earlier: Record, identity: Identity) -> Record:
    require_current_weights(folder, earlier)
    return _admit_the_same_run(folder, earlier, identity)


def require_current_weights(folder: Path, manifest: Record) -> None:
    """For a command that would make a video."""
    recorded = identity_of(manifest)
    if recorded.has_former_weights:
        raise InputError(
            f"{recorded.source('model').name} has been trained again since {folder} was begun, so new videos would "
            "come from other weights; finish the run with release 0.4.0, or use another folder"
        )


def _admit_the_same_run(folder: Path, earlier: Record, identity: Identity) -> Record:
    recorded = identity_of(earlier)
    changes = identity.changes_from(recorded)
    if changes:
        raise InputError(f"{folder} holds a run with other settings ({'; '.join(changes)}); use another folder")
    if stored_format(folder) == 1:
        _refuse_loras_read_otherwise(folder, identity)
    return with_identity(earlier, recorded.completed_by(identity))


def _refuse_loras_read_otherwise(folder: Path, identity: Identity) -> None:
    """The same file and scale can give another strength than they did in format 1's releases."""
    for path in identity.lora_files:
        from gears_engine.weights.lora import had_another_strength_up_to_0_3  # It imports torch.

        if had_another_strength_up_to_0_3(path):
            raise InputError(
                f"{folder} was begun by a release that ignored the alpha in the header of the LoRA {path}, so its "
                "videos have it at another strength; finish the run with that release, or use another folder"
            )

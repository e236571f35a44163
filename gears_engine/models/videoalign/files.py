"""Finds or downloads everything that a checkpoint needs, without loading any weights."""

from dataclasses import dataclass
from pathlib import Path

from gears_engine.core.errors import CheckpointError
from gears_engine.models.videoalign.config import RewardConfig, read_config
from gears_engine.models.videoalign_release import DEFAULT_SOURCE, PINNED_REVISIONS
from gears_engine.weights.assets import reward_template
from gears_engine.weights.hub import Listing, fetch, list_files
from gears_engine.weights.layouts import latest_checkpoint

WHOLE_MODEL = "model.pth"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json", "non_lora_state_dict.pth")
_CHECKPOINT_FILES = [f"checkpoint-*/{name}" for name in (WHOLE_MODEL, *ADAPTER_FILES, "tokenizer/*")]
_PUBLISHED_TEMPLATE_TYPE = "detailed_special"


@dataclass(frozen=True)
class VideoAlignFiles:
    config: RewardConfig
    checkpoint: Path
    """The `checkpoint-<step>` folder."""
    base: Path
    """Qwen2-VL's folder. It need only hold `config.json`, unless the checkpoint is an adapter."""
    is_adapter: bool
    template: str
    """The text of the prompt template."""
    revision: str | None


def list_videoalign(source: str) -> Listing | None:
    """The checkpoint's files, without downloading them.

    An adapter's base is left out, since it is known only once the config has been downloaded.
    """
    return list_files(source, _CHECKPOINT_FILES, PINNED_REVISIONS.get(source))


def locate_videoalign(source: str = DEFAULT_SOURCE, template: Path | None = None) -> VideoAlignFiles:
    """`source` is a hub id or a folder."""
    # The small files come first, so that a fault shows before a 5 GB download.
    revision = PINNED_REVISIONS.get(source)
    config_folder = fetch(source, ["model_config.json"], revision).folder
    config = read_config(config_folder / "model_config.json")
    if template is None and config.template_type != _PUBLISHED_TEMPLATE_TYPE:
        raise CheckpointError(
            f"{source} was trained with the template {config.template_type!r}; pass it with --reward-template FILE"
        )
    template_text = reward_template(template)

    snapshot = fetch(source, _CHECKPOINT_FILES, revision)
    checkpoint = latest_checkpoint(snapshot.folder)
    if checkpoint is None:
        raise CheckpointError(f"{snapshot.folder} has no checkpoint-<step> folder")
    is_adapter = not (checkpoint / WHOLE_MODEL).is_file()
    _require_complete(checkpoint, is_adapter)
    return VideoAlignFiles(
        config=config,
        checkpoint=checkpoint,
        base=_fetch_base(config, snapshot.folder, with_weights=is_adapter),
        is_adapter=is_adapter,
        template=template_text,
        revision=snapshot.revision,
    )


def _require_complete(checkpoint: Path, is_adapter: bool) -> None:
    if is_adapter:
        missing = [name for name in ADAPTER_FILES if not (checkpoint / name).is_file()]
        if missing:
            raise CheckpointError(f"{checkpoint} has no {WHOLE_MODEL}, and as an adapter it lacks {', '.join(missing)}")
    if not (checkpoint / "tokenizer" / "tokenizer.json").is_file():
        raise CheckpointError(f"{checkpoint} lacks tokenizer/tokenizer.json")


def _fetch_base(config: RewardConfig, reward_folder: Path, with_weights: bool) -> Path:
    """Qwen2-VL's folder. A copy inside the reward's own folder comes before the hub's."""
    local_copy = reward_folder / config.base
    source = str(local_copy) if local_copy.is_dir() else config.base
    patterns = ["config.json", "model*.safetensors*"] if with_weights else ["config.json"]
    revision = PINNED_REVISIONS.get(config.base) if config.base_revision == "main" else config.base_revision
    return fetch(source, patterns, revision).folder

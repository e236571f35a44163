"""Where a model's tiny decoder comes from. Imports no torch."""

from pathlib import Path

from gears_engine.core.errors import CheckpointError
from gears_engine.models.spec import ModelSpec
from gears_engine.weights import assets
from gears_engine.weights.file_hash import sha256

OWN_FILE = "tiny_decoder.safetensors"
"""A model's folder may hold its own, which is then used in place of a published one."""

# Each name has been overwritten with retrained weights before, so the commit is pinned too.
_FOLDER_URL = "https://raw.githubusercontent.com/madebyollin/taehv/1f14a568f24bf8811e0a0ac601613e04fc1581e8/safetensors"


def _published(name: str, file_sha256: str) -> assets.PinnedFile:
    return assets.PinnedFile(
        title=f"the tiny decoder {name}",
        url=f"{_FOLDER_URL}/{name}.safetensors",
        file_sha256=file_sha256,
        offline="run `gears download --tiny-decoder` on a machine with a connection, and copy its cache",
    )


PUBLISHED = {
    "taew2_1": _published("taew2_1", "04766eac0221b5390b985ae3fdcca652cbb4b1e8b82b28ea7ff89dfad1b1a93f"),
    "taew2_2": _published("taew2_2", "b84609b2a133d48434bd9636bfcb44bf05168dc436e2d3cecf26256faa1f5325"),
}


def download(name: str) -> Path:
    return assets.download(PUBLISHED[name])


def locate(spec: ModelSpec, folder: Path) -> Path:
    """The file for the model in `folder`, downloaded if need be."""
    if (folder / OWN_FILE).is_file():
        return folder / OWN_FILE
    if spec.tiny_decoder is None:
        raise CheckpointError(f"no tiny decoder is published for {spec.name}, and its folder has no {OWN_FILE}")
    return download(spec.tiny_decoder)


def identity(spec: ModelSpec, folder: Path) -> str | None:
    """The hash of the file that `locate` gives or would download."""
    if (folder / OWN_FILE).is_file():
        return sha256(folder / OWN_FILE)
    return None if spec.tiny_decoder is None else PUBLISHED[spec.tiny_decoder].file_sha256

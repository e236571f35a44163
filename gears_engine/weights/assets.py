"""Files and texts that belong to a model but are not in its checkpoint. Each comes from a pinned commit."""

import ast
import hashlib
from dataclasses import dataclass
from pathlib import Path

from gears_engine.core.bad_downloads import bad_download
from gears_engine.core.errors import CheckpointError
from gears_engine.core.files import cache_folder
from gears_engine.weights.hub import NotDownloadedError, may_download

PLACEHOLDER = "{text_prompt}"
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class PinnedFile:
    title: str
    url: str
    file_sha256: str
    offline: str
    """What a user can do instead of downloading it."""


@dataclass(frozen=True, kw_only=True)
class Asset(PinnedFile):
    """The string that the Python file at `url` assigns to `variable`."""

    variable: str
    text_sha256: str


REWARD_TEMPLATE = Asset(
    title="VideoAlign's prompt template",
    url="https://raw.githubusercontent.com/KlingAIResearch/VideoAlign/219ab9db64c045e5181a2202d11f686439351292"
    "/prompt_template.py",
    file_sha256="8fb42f91fd7440a1c9a377e78f36d67da6132eb348f402eecbeb57e41f138ae9",
    variable="DETAILED_PROMPT_WITH_SPECIAL_TOKEN",
    text_sha256="fdb6309bac618dd0c8b1b589d3a0970a974f7856eecbb355a190b2dce54af700",
    offline="pass a copy of that file with --reward-template FILE",
)


def reward_template(file: Path | None = None) -> str:
    """Return the published template, or the one in `file`: a copy of its `.py` source, or any template as text."""
    if file is None:
        return published_text(REWARD_TEMPLATE)
    if file.suffix == ".py":
        return _literal(REWARD_TEMPLATE, file)
    template = _read(file)
    if PLACEHOLDER not in template:
        raise CheckpointError(f"the reward template {file} has no {PLACEHOLDER} to put the prompt in")
    return template


def published_text(asset: Asset) -> str:
    return _literal(asset, download(asset))


def download(asset: PinnedFile) -> Path:
    """Its path in the cache."""
    import pooch

    file_name = asset.url.rpartition("/")[2]
    cached = cache_folder() / f"{asset.file_sha256[:12]}-{file_name}"
    if not may_download():
        if not cached.is_file() or pooch.file_hash(cached) != asset.file_sha256:
            raise NotDownloadedError(f"{asset.title} is not downloaded")
        return cached

    logger = pooch.get_logger()
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        retrieved = pooch.retrieve(
            asset.url,
            known_hash=f"sha256:{asset.file_sha256}",
            fname=cached.name,
            path=cached.parent,
            downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS),
        )
        return Path(retrieved)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot fetch {asset.title} from {asset.url}: {error}\nTo work offline, {asset.offline}."
        ) from error
    finally:
        logger.disabled = was_disabled


def _read(file: Path) -> str:
    fault = bad_download(file)
    if fault:
        raise fault
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from error


def _literal(asset: Asset, file: Path) -> str:
    """The file is parsed, and never run."""
    try:
        statements = ast.parse(_read(file)).body
    except SyntaxError as error:
        raise CheckpointError(f"{file} is not a Python file: {error}") from error
    for statement in statements:
        match statement:
            case ast.Assign([target], ast.Constant(str(text))) if ast.unparse(target) == asset.variable:
                if hashlib.sha256(text.encode()).hexdigest() != asset.text_sha256:
                    raise CheckpointError(f"{asset.variable} in {file} differs from the one in {asset.url}")
                return text
    raise CheckpointError(f"{file} assigns no string to {asset.variable}; it should be a copy of {asset.url}")

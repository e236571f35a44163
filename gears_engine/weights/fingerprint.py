"""Tells weights apart by their content, wherever they lie, without reading all of them. Imports no torch.

Small tensors are read whole and large ones at a few places. Training changes a tensor throughout, so a fine-tune of any
one tensor is noticed. An edit of a few values inside a large tensor may not be.
"""

import functools
import hashlib
import json
import zipfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gears_engine.core.errors import CheckpointError
from gears_engine.core.files import read_json
from gears_engine.weights.file_hash import file_version
from gears_engine.weights.layouts import TRANSFORMERS_STEM, WEIGHTS_STEM, Layout, latest_checkpoint, weight_files
from gears_engine.weights.stored_model import StoredModel, transformer_folders

_WHOLE_TENSOR_BYTES = 512 * 1024
_WINDOWS_PER_TENSOR = 5
_WINDOW_BYTES = 4096
_HEADER_LENGTH_BYTES = 8
_LARGEST_HEADER_BYTES = 100_000_000
"""The limit that safetensors itself sets."""
_READERS = 16
"""Files read at once. On a cold or remote disk the time goes into waiting."""
_TOKENIZER_SUFFIXES = (".json", ".model", ".txt", ".jinja")


class _Span(NamedTuple):
    """Where a tensor lies in its file, and what the file says about it."""

    label: str
    start: int
    length: int


def model_fingerprint(folder: Path, layout: Layout) -> str:
    """Of a model with one transformer in its usual place, for when no more is known than its folder."""
    return _folder_fingerprint(folder, layout, layout.transformer_folders(1))


def stored_fingerprint(spec: StoredModel, folder: Path, replaced: Collection[str] = ()) -> str:
    """Of the files that loading reads. `replaced` names the transformers whose place a user's file takes."""
    subfolders = [subfolder for part, subfolder in transformer_folders(spec).items() if part not in replaced]
    return _folder_fingerprint(folder, spec.layout, subfolders)


def _folder_fingerprint(folder: Path, layout: Layout, subfolders: Iterable[str]) -> str:
    """The scheduler's config is left out: all that is taken from it is a default, which a run records as a setting."""
    files = layout.identifying_files(folder)
    files += _tokenizer_files(folder / layout.tokenizer_folder)
    for subfolder in subfolders:
        files.append(folder / subfolder / "config.json")
        files += weight_files(folder / subfolder, WEIGHTS_STEM)
    return _combined(folder, files)


def reward_fingerprint(folder: Path) -> str:
    """Of a VideoAlign folder: its config, its latest checkpoint, and the base model if that lies inside."""
    config_file = folder / "model_config.json"
    checkpoint = latest_checkpoint(folder)
    if checkpoint is None:
        return _combined(folder, [config_file])

    files = [config_file, *_tokenizer_files(checkpoint / "tokenizer")]
    is_adapter = not (checkpoint / "model.pth").is_file()
    if is_adapter:
        files += checkpoint.glob("adapter_*")
        files.append(checkpoint / "non_lora_state_dict.pth")
    else:
        files.append(checkpoint / "model.pth")

    base_name = read_json(config_file).get("model_config", {}).get("model_name_or_path")
    if base_name and (folder / base_name).is_dir():
        base = folder / base_name
        files.append(base / "config.json")
        if is_adapter:
            files += weight_files(base, TRANSFORMERS_STEM)
    return _combined(folder, files)


def mllm_fingerprint(folder: Path) -> str:
    """Of a folder that transformers loads a multimodal model from."""
    parts = ("*config.json", "tokenizer*", "vocab.json", "merges.txt", "chat_template.*")
    small_files = [path for pattern in parts for path in folder.glob(pattern)]
    return _combined(folder, [*small_files, *weight_files(folder, TRANSFORMERS_STEM)])


def _tokenizer_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*") if path.suffix in _TOKENIZER_SUFFIXES]


def _combined(folder: Path, files: Iterable[Path]) -> str:
    """A file that is missing is passed over, since loading has a better message for it."""
    present = [path for path in set(files) if path.is_file()]
    with ThreadPoolExecutor(_READERS) as readers:
        digests = list(readers.map(file_fingerprint, present))
    names = [_name_within(folder, path) for path in present]
    listing = json.dumps(sorted(zip(names, digests, strict=True)))
    return hashlib.sha256(listing.encode()).hexdigest()


def _name_within(folder: Path, path: Path) -> str:
    if path.is_relative_to(folder):
        return path.relative_to(folder).as_posix()
    return path.as_posix()


def file_fingerprint(path: Path) -> str:
    try:
        return _file_fingerprint(path.resolve(), file_version(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error


@functools.cache
def _file_fingerprint(path: Path, version: tuple[int, ...]) -> str:
    """A command asks twice: for the run's identity, and while loading."""
    with path.open("rb", buffering=0) as file:
        spans = _safetensors_spans(file) or _archive_spans(file)
        if not spans:
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()
        for span in spans:
            digest.update(ascii(span.label).encode())
            digest.update(_sample(file, span))
        return digest.hexdigest()


def _safetensors_spans(file: BinaryIO) -> list[_Span]:
    """Empty if the file is not in that format."""
    header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
    if header_length > _LARGEST_HEADER_BYTES:
        return []
    data_start = _HEADER_LENGTH_BYTES + header_length
    spans = []
    try:
        header = json.loads(file.read(header_length))
        header.pop("__metadata__", None)
        for name, tensor in sorted(header.items()):
            start, stop = (int(offset) for offset in tensor["data_offsets"])
            label = f"{name} {tensor['dtype']} {tensor['shape']}"
            spans.append(_Span(label, start=data_start + start, length=stop - start))
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    return spans


def _archive_spans(file: BinaryIO) -> list[_Span]:
    """`torch.save` writes a zip archive, whose directory has each tensor's checksum. Empty for any other file."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile:
        return []
    # torch can be told to leave the checksums out, so the bytes are sampled too.
    return [_Span(f"{entry.filename} {entry.CRC}", entry.header_offset, entry.compress_size) for entry in entries]


def _sample(file: BinaryIO, span: _Span) -> bytes:
    if span.length <= _WHOLE_TENSOR_BYTES:
        file.seek(span.start)
        return file.read(max(0, span.length))
    last_offset = span.length - _WINDOW_BYTES
    windows = []
    for number in range(_WINDOWS_PER_TENSOR):
        file.seek(span.start + last_offset * number // (_WINDOWS_PER_TENSOR - 1))
        windows.append(file.read(_WINDOW_BYTES))
    return b"".join(windows)

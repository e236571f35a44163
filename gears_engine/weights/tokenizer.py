"""Reads a tokenizer from a folder, and never from the hub."""

import json
from pathlib import Path
from typing import Any

from gears_engine.core.bad_downloads import bad_download, unreadable
from gears_engine.core.errors import CheckpointError


def require_whole_tokenizer(folder: Path) -> None:
    """The checks that can come before transformers is imported, and so before any weights load."""
    vocabulary = _vocabulary_file(folder)
    for file in sorted({vocabulary, *folder.glob("*.json")}):
        fault = bad_download(file)
        if fault:
            raise fault


def load_tokenizer(folder: Path) -> Any:
    """From `tokenizer.json` exactly as it is written or, for a folder without one, from `spiece.model`."""
    from transformers import PreTrainedTokenizerFast

    if _vocabulary_file(folder).name == "tokenizer.json":
        # AutoTokenizer would keep only the vocabulary, and put a class's own rules and unknown id around it.
        return _read(PreTrainedTokenizerFast, folder)
    return _from_sentencepiece(folder)


def _vocabulary_file(folder: Path) -> Path:
    """Also refuses what transformers would not."""
    if not folder.is_dir():  # transformers would take the name for a hub id.
        raise CheckpointError(f"the tokenizer's folder, {folder}, is missing")
    fault = bad_download(folder / "chat_template.jinja")  # Any text would pass for a template.
    if fault:
        raise fault
    for name in ("tokenizer.json", "spiece.model"):
        if (folder / name).exists():
            return folder / name
    # transformers would make up a vocabulary in which every word is unknown.
    raise CheckpointError(f"{folder} has neither tokenizer.json nor spiece.model")


def _read(tokenizer_class: Any, folder: Path) -> Any:
    try:
        return tokenizer_class.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizer libraries raise plain Exceptions, among others.
        raise unreadable(folder, error) from error


def _from_sentencepiece(folder: Path) -> Any:
    from tokenizers.models import Unigram
    from transformers import T5Tokenizer

    unknown_id = _unknown_id(folder / "spiece.model")
    tokenizer = _read(T5Tokenizer, folder)
    # The class gives unknown characters T5's id, whatever the file says.
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    pieces = [(piece, score) for piece, score in model["vocab"]]
    tokenizer.backend_tokenizer.model = Unigram(pieces, unk_id=unknown_id)
    return tokenizer


def _unknown_id(file: Path) -> int:
    """Also checks the file, which transformers would go on to read as another format if it were damaged."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    damaged = CheckpointError(f"{file} is cut off or damaged; download it again")
    try:
        model = ModelProto.FromString(file.read_bytes())
    except OSError as error:
        raise unreadable(file, error) from error
    except DecodeError as error:
        raise bad_download(file) or damaged from error
    if not model.HasField("normalizer_spec"):  # It follows the vocabulary, so a file cut between pieces lacks it.
        raise bad_download(file) or damaged
    return model.trainer_spec.unk_id

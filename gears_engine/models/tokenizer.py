"""Reads a tokenizer from a folder, and never from the hub."""

from pathlib import Path
from typing import Any

from gears_engine.errors import CheckpointError


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not folder.is_dir():  # transformers would take the name for a hub id.
        raise CheckpointError(f"the tokenizer's folder, {folder}, is missing")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizer libraries raise plain Exceptions, among others.
        raise CheckpointError(f"cannot read the tokenizer in {folder}: {error}") from error

"""VBench's prompt suites, and seeded subsets of them. Its 16 dimensions share 11 suites."""

import hashlib
import json
from pathlib import Path

from gears_engine.errors import InputError
from gears_engine.prompts import read_items

Suites = dict[str, list[str]]


def read_suites(source: Path) -> Suites:
    """From `VBench_full_info.json`, from `prompts_per_dimension/` or from one of the two folders above that."""
    suites = _from_folder(source) if source.is_dir() else _from_full_info(source)
    if not suites:
        raise InputError(f"{source} holds no prompts; give VBench's prompts folder or its VBench_full_info.json")
    return suites


def subset(suites: Suites, per_suite: int, seed: int) -> Suites:
    """Up to `per_suite` prompts of each suite, and none twice. The order of the source makes no difference."""
    if per_suite < 1:
        raise InputError(f"prompts per dimension must be at least 1, not {per_suite}")
    chosen: Suites = {}
    for name in sorted(suites):
        left = set(suites[name]).difference(*chosen.values())
        # Ranking by a hash, unlike the random module, gives the same prompts in every version of Python.
        ranked = sorted(left, key=lambda prompt: hashlib.sha256(json.dumps([seed, prompt]).encode()).digest())
        chosen[name] = ranked[:per_suite]
    return chosen


def _from_folder(folder: Path) -> Suites:
    for name in ("prompts", "prompts_per_dimension"):
        if (folder / name).is_dir():
            folder /= name
    return {file.stem: [item.prompt for item in read_items(str(file), 0)] for file in folder.glob("[!.]*.txt")}


def _from_full_info(file: Path) -> Suites:
    try:
        entries = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{file} is not JSON ({error}); give VBench_full_info.json or the prompts folder") from error
    suites: Suites = {}
    for number, entry in enumerate(entries if isinstance(entries, list) else [None], 1):
        match entry:
            # A suite's file is named after the first of its dimensions.
            case {"prompt_en": str(prompt), "dimension": [str(name), *_]}:
                suites.setdefault(name, []).append(prompt)
            case _:
                raise InputError(f"{file}, entry {number}: expected a prompt_en and a list under dimension")
    return suites

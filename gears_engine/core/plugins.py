"""Loads a user's own method or reward from `MODULE:NAME`, where MODULE is importable or a .py file.

Loading runs that code. So a reference must come from the command line or the caller's program, and never from a run
folder, a prompt file or a request. As with `import`, a process loads each module once.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import re
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from gears_engine.core.errors import InputError, explained
from gears_engine.core.plugin_code import Code, read_code

_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(?P<module>[^\0]+\.py|{_DOTTED_NAME}):(?P<name>{_DOTTED_NAME})")


@dataclass(frozen=True)
class Plugin:
    value: Any = field(repr=False)
    """What NAME is in the module."""
    label: str
    """The reference without a file's folder, so that it is the same wherever the file lies."""
    fingerprint: str
    """Of the module's source, and that of the user's other modules which it imports."""


@dataclass(frozen=True)
class Shipment:
    """A module's code, for a process that may not be able to read its files."""

    module: str
    """As it was typed."""
    code: Code


_LOADING = threading.RLock()
_LOADED: dict[str, tuple[ModuleType, Code]] = {}
"""By a file's absolute path, or a module's name."""
_RECEIVED: dict[str, Code] = {}
"""By the module as it was typed."""


def is_reference(text: object) -> bool:
    """Whether `text` has the form `MODULE:NAME`. This reads and imports nothing."""
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def load_plugin(reference: str, role: str) -> Plugin:
    """Import it, or raise `InputError`. `role` is its name in messages, such as "method". A second call is quick."""
    module_text, name = _parts(reference, role)
    module, code = _loaded(module_text, role)
    try:
        value = attrgetter(name)(module)
    except AttributeError:
        raise InputError(f"the {role} {reference} does not exist: {module_text} has no {name}") from None
    return Plugin(value, label=label_of(reference), fingerprint=code.fingerprint)


def is_any_loaded() -> bool:
    return bool(_LOADED)


def label_of(reference: str) -> str:
    """`Plugin.label`, without loading anything. Text that is no reference stays as it is."""
    return Path(reference).name if is_reference(reference) else reference


def shipments(references: Iterable[str]) -> list[Shipment]:
    """The code that this process runs for each of `references`, to pass to `receive` in another."""
    modules = [_parts(reference, "plug-in")[0] for reference in references]
    return [Shipment(module, _loaded(module, "plug-in")[1]) for module in modules]


def receive(shipped: Iterable[Shipment]) -> None:
    """From now on, these references mean the sender's code, whatever this machine's files say."""
    for shipment in shipped:
        _RECEIVED[shipment.module] = shipment.code


def _parts(reference: str, role: str) -> tuple[str, str]:
    match = _REFERENCE.fullmatch(reference)
    if not match:
        raise InputError(f"your own {role} is named as MODULE:NAME or FILE.py:NAME, not {reference!r}")
    return match["module"], match["name"]


def _loaded(module_text: str, role: str) -> tuple[ModuleType, Code]:
    is_file = module_text.endswith(".py")
    with _LOADING:
        key = str(Path(module_text).expanduser().absolute()) if is_file else module_text
        if key in _LOADED:
            return _LOADED[key]
        try:
            if module_text in _RECEIVED:
                code = _RECEIVED[module_text].on_this_machine()
            else:
                code = _file_code(Path(key), role) if is_file else _module_code(module_text, role)
            module = _run_file(code) if is_file else _import(module_text, code)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise explained(error, f"importing {module_text} for the {role}", InputError) from error
        _LOADED[key] = (module, code)
        return module, code


def _file_code(path: Path, role: str) -> Code:
    if not path.is_file():
        raise InputError(f"the {role}'s file {path} does not exist")
    return read_code(path.parent, path)


def _module_code(name: str, role: str) -> Code:
    top_level = name.partition(".")[0]
    importlib.invalidate_caches()
    # `python -m` looks in the current folder, and an installed command does not.
    if not importlib.util.find_spec(top_level) and PathFinder.find_spec(top_level, [str(Path.cwd())]):
        _make_importable(Path.cwd())
    spec = importlib.util.find_spec(name) if importlib.util.find_spec(top_level) else None
    if spec is None:
        raise InputError(f"the {role}'s module {name} is neither installed nor in the current folder")
    if not spec.has_location or spec.origin is None:
        raise InputError(f"the {role}'s module {name} has no file of its own, so its code cannot be recorded")

    path = Path(spec.origin).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    return read_code(path.parents[depth], path)


def _import(name: str, code: Code) -> ModuleType:
    _make_importable(code.root, first=code.is_copy)
    return importlib.import_module(name)


def _run_file(code: Code) -> ModuleType:
    """It gets a name of its own, so that a file called random.py, or two called reward.py, displace nothing."""
    path = code.root / code.entry
    name = f"gears_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    _make_importable(code.root, first=code.is_copy)
    sys.modules[name] = module  # Dataclasses and annotations look their module up here.
    # The bytes that were fingerprinted are the ones that run, which a cached .pyc would not ensure.
    exec(compile(code.files[code.entry], path, "exec", dont_inherit=True), vars(module))
    return module


def _make_importable(folder: Path, first: bool = False) -> None:
    """A user's folder goes last, where its files cannot hide an installed package."""
    if str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))
    importlib.invalidate_caches()

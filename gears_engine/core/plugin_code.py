"""The source of a plug-in: its own file, and the files beside it that it imports. Installed libraries are left out."""

from __future__ import annotations

import ast
import hashlib
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from gears_engine.core.files import node_folder, write_whole

_NEVER_THE_USERS = {"gears_engine", "gears_kernels", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Code:
    root: Path
    """The folder from which its modules are imported."""
    entry: str
    """The plug-in's own file, relative to `root`."""
    files: dict[str, bytes] = field(repr=False)
    """By their paths relative to `root`."""
    is_copy: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """It depends neither on where the files lie nor on their line ends."""
        digest = hashlib.sha256()
        for name, source in sorted(self.files.items()):
            digest.update(name.encode(errors="surrogateescape"))
            digest.update(hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
        return digest.hexdigest()[:16]

    def on_this_machine(self) -> Code:
        """The files in their own place if they are the same here, since data may lie beside them. Otherwise a copy."""
        if all(_holds(self.root / name, source) for name, source in self.files.items()):
            return self
        root = node_folder() / "plugins" / self.fingerprint
        for name, source in self.files.items():
            write_whole(root / name, source)
        return replace(self, root=root, is_copy=True)


def read_code(root: Path, entry: Path) -> Code:
    """Follow the import statements from `entry`, also those inside functions, without running any."""
    entry_name = PurePosixPath(entry.relative_to(root).as_posix())
    site_folders = [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]
    is_installed = root in site_folders

    files: dict[str, bytes] = {}
    waiting = [entry_name, *_files_of(entry_name.parent.parts, root)]
    while waiting:
        name = waiting.pop()
        if str(name) in files:
            continue
        files[str(name)] = (root / name).read_bytes()
        for module in _imported_modules(name, files[str(name)]):
            is_library = is_installed and module[0] != entry_name.parts[0]
            if module[0] not in _NEVER_THE_USERS and not is_library:
                waiting.extend(_files_of(module, root))
    return Code(root, str(entry_name), files)


def _imported_modules(file: PurePosixPath, source: bytes) -> Iterator[tuple[str, ...]]:
    """Each as the parts of its full name. `from a import b` gives a.b, since b may be a module."""
    if file.suffix != ".py":  # A compiled extension.
        return
    package = file.parent.parts
    for node in ast.walk(ast.parse(source, str(file))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield tuple(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            middle = node.module.split(".") if node.module else []
            for alias in node.names:
                yield (*start, *middle, alias.name)


def _files_of(module: tuple[str, ...], root: Path) -> Iterator[PurePosixPath]:
    """The files under `root` that importing `module` runs: its own, and those of the packages above it."""
    for depth in range(1, len(module) + 1):
        stem = PurePosixPath(*module[:depth])
        for file in (stem / "__init__.py", PurePosixPath(f"{stem}.py")):
            if (root / file).is_file():
                yield file


def _holds(path: Path, source: bytes) -> bool:
    try:
        return path.read_bytes() == source
    except OSError:
        return False

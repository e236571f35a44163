"""Takes seconds off importing the libraries. It changes the whole process, so only a command that owns it does so."""

import importlib.metadata
import sys
import threading
from contextlib import suppress

from gears_engine.cli import process
from gears_engine.core import plugins
from gears_engine.host.packages import installed_packages
from gears_engine.weights.measurements import measured_once

_OPTIONAL_LIBRARIES = (
    "accelerate",
    "bitsandbytes",
    "hqq",
    "librosa",
    "peft",
    "scipy",
    "sklearn",
    "torchao",
    "torchvision",
)
"""diffusers and transformers import these if they are installed.

Any other that they import, and that itself needs one of these, must be listed too.
"""


def hide_optional_libraries() -> None:
    """From here on they count as not installed. A user's own code may need them, so with any they stay."""
    if process.is_owned() and not plugins.is_any_loaded():
        for name in _OPTIONAL_LIBRARIES:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Python's way to bar an import.


def cache_package_scan() -> None:
    """diffusers and transformers each ask which package provides each module, and Python reads the disk to answer.

    From Python 3.12 on, that means a look at every file of most packages.
    """
    if not process.is_owned():
        return
    scan = importlib.metadata.packages_distributions

    def cached_scan() -> dict[str, list[str]]:
        return measured_once("packages", identity=[sys.version, installed_packages()], measure=scan, parse=dict)

    importlib.metadata.packages_distributions = cached_scan


def hash_triton_in_background() -> None:
    """Triton hashes its own 400 MB before it loads a kernel, and keeps the answer. That can go on beside imports."""
    with suppress(ImportError):  # There is no Triton, or it has moved the function.
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, name="gears-triton", daemon=True).start()

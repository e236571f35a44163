"""Which Python packages are installed. Imports none of them."""

import sys
from pathlib import Path


def installed_packages() -> list[str]:
    """These folders' names hold the versions. Reading every package's metadata would be slow."""
    return sorted({info.name for folder in sys.path for info in Path(folder).glob("*.*-info")})

"""Tells the files of libraries from those of the measured project."""

import os
import sys
from typing import Any


def side_finder() -> Any:
    """Return the import hook that `worker/boot/sitecustomize.py` installs, or None outside a worker."""
    return next((finder for finder in sys.meta_path if type(finder).__name__ == "SideFinder"), None)


def is_library(file: str) -> bool:
    """Return whether a file belongs to a library. The project's own modules do not, even if a build installed them."""
    pins = finder.rules["pins"] if (finder := side_finder()) else {}
    is_installed = file.startswith((os.path.dirname(os.__file__) + os.sep, "<")) or "-packages/" in file
    return is_installed and not any(
        file.startswith((f"{folder}/{name}/", f"{folder}/{name}.")) for name in pins for folder in pins[name]
    )

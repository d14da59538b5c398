"""Loads shared libraries."""

import ctypes


def load(name: str) -> ctypes.CDLL:
    """Load a library by its path, or by a file name that the system's loader finds. Raise OSError if that fails."""
    return ctypes.CDLL(name)

"""Goldens on disk, and the comparison of a result with one."""

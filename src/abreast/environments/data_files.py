"""Lists the data files that a side must read from its own source, although its work runs in the user's folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from abreast.environments.source import Source, changed_files, is_within

# Python files are handled by the import rules. pytest's settings belong to the benchmarks, which all sides share.
_NOT_DATA = re.compile(r"\.py$|(^|/)(pyproject\.toml|setup\.cfg|tox\.ini|\.?pytest\.(ini|toml))$")


def differing_data(sources: Iterable[Source], suite_source: Source, benchmarks: Sequence[Path]) -> list[str]:
    """Return the data files in which any side differs from the tree that the work runs in."""
    shared = [path.as_posix() for path in benchmarks if path.parts]  # An asv suite may name the whole tree.
    changed = {path for source in sources for path in changed_files(source, suite_source)}
    return sorted(path for path in changed if not _NOT_DATA.search(path) and not is_within(path, shared))


def redirects(paths: Iterable[str], suite_tree: Path, tree: Path) -> dict[str, tuple[str, int]]:
    """Return, for each file in `suite_tree`, the side's copy and the time of the last change to the file itself.

    A side that lacks a file reads the shared one. It is still listed, so that opening it costs all sides the same.
    """
    copies = {}
    for path in paths:
        shared, own = suite_tree / path, tree / path
        changed_at = shared.stat().st_mtime_ns if shared.exists() else 0
        copies[str(shared)] = (str(own if own.is_file() else shared), changed_at)
    return copies

"""The checkout in which a project is built: always at one path, and incremental only as far as that is safe."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from abreast.environments.checkout import check_out
from abreast.environments.source import Source

_HEADER = re.compile(r"\.(h|hh|hpp|hxx|cuh|inc|inl|pxd|pxi|tcc)$")
_HEADER_RECORDS = re.compile(r"\.d$|\.ninja_deps$")  # left by build tools that know what a header affects
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
_SETUPTOOLS = re.compile(r"(^|/)build/(lib|bdist)[.\w-]*/|\.egg-info/")


@contextlib.contextmanager
def open_workshop(folder: Path, source: Source, command: str | None) -> Iterator[Path]:
    """The source at the workshop's path. A command meets what its last run left; a wheel is built from scratch."""
    tree, parked, record = folder / "tree", folder / "parked", folder / "last.json"
    if parked.exists() and not tree.exists():
        parked.rename(tree)
    last = json.loads(record.read_text() or "{}") if record.exists() else {}
    incremental = bool(command) and last.get("command") == command and _sweep(tree, last["files"], source.files)
    if incremental:  # some build tools compare times in whole seconds, and would take a changed file for built
        time.sleep(min(1, max(0, int(record.stat().st_mtime) + 1.02 - time.time())))
    record.unlink(missing_ok=True)
    try:
        check_out(source, tree, clean=not incremental)
        yield tree
        record.write_text(json.dumps({"command": command, "files": source.files}))
    finally:
        # What was built may have this path compiled in, and must fail rather than load the next build's files.
        if tree.exists():
            tree.rename(parked)


def made_by_build(tree: Path, files: dict[str, str]) -> list[str]:
    found = []
    for place, folders, names in os.walk(tree):
        folders[:] = [name for name in folders if name != ".git"]
        found += [path for name in names if (path := os.path.relpath(os.path.join(place, name), tree)) not in files]
    return found


def library_folders(tree: Path, files: dict[str, str]) -> list[str]:
    """Where a build put shared libraries that others link to."""
    made = made_by_build(tree, files)
    return sorted({os.path.dirname(p) for p in made if _LIBRARY.search(p) and os.path.basename(p).startswith("lib")})


def _sweep(tree: Path, before: dict[str, str], after: dict[str, str]) -> bool:
    """Keep object files, but nothing that could be imported without being made again. False if none can be kept."""
    made = made_by_build(tree, before)
    headers_changed = any(_HEADER.search(path) for path, _ in before.items() ^ after.items())
    if headers_changed and not any(map(_HEADER_RECORDS.search, made)):
        return False
    for path in made:
        in_build_folder = re.match(r"(.*/)?(\.?_?build|_skbuild|target)[^/]*/", path)
        importable = _LIBRARY.search(path) or (path.endswith(".py") and not in_build_folder)
        if importable or _SETUPTOOLS.search(path):
            (tree / path).unlink()
    for stale in [*tree.glob("build/lib*"), *tree.glob("*/build/lib*")]:
        if stale.is_dir() and not any(path.is_file() for path in stale.rglob("*")):
            shutil.rmtree(stale)
    return True

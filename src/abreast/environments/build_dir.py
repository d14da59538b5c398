"""The checkout in which a project is built. Its path is fixed, and it keeps old build products where that is safe."""

import contextlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from abreast.common.digests import digest
from abreast.environments.checkout import check_out
from abreast.environments.source import Source

logger = logging.getLogger(__name__)

_HEADER = re.compile(r"\.(h|hh|hpp|hxx|cuh|inc|inl|pxd|pxi|tcc)$")
_HEADER_RECORDS = re.compile(r"\.d$|\.ninja_deps$")  # Build tools that know what a header affects leave these.
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
_SETUPTOOLS_OUTPUT = re.compile(r"(^|/)build/(lib|bdist)[.\w-]*/|\.egg-info/")
_BUILD_FOLDER = re.compile(r"(^|/)(\.?_?build|_skbuild|target)([-_.][^/]*)?/")  # `build-cpu/`, but not `builders/`
_CLOCK_MARGIN_SECONDS = 0.02  # File times come from a coarser clock than `time.time()`.


@contextlib.contextmanager
def checkout_for_build(build_dir: Path, source: Source, command: str | None) -> Iterator[Path]:
    """Check the source out in the build directory, and yield its path.

    A build command finds the files that its last run left. A wheel is built from scratch.
    """
    tree = build_dir / "tree"
    parked = build_dir / "parked"
    record = build_dir / "last.json"
    if parked.exists() and not tree.exists():
        parked.rename(tree)
    is_incremental = _prepare_incremental_build(tree, record, source, command)
    record.unlink(missing_ok=True)
    try:
        check_out(source, tree, clean=not is_incremental)
        yield tree
        record.write_text(json.dumps({"command": digest(command), "files": source.files}))
    finally:
        # What was built may have this path compiled in, and must fail rather than load the next build's files.
        if tree.exists():
            tree.rename(parked)


def library_folders(tree: Path, source_files: dict[str, str]) -> list[str]:
    """Return the folders in which a build put shared libraries that other libraries link to."""
    libraries = [path for path in _build_products(tree, source_files) if _LIBRARY.search(path)]
    return sorted({os.path.dirname(path) for path in libraries if os.path.basename(path).startswith("lib")})


def _prepare_incremental_build(tree: Path, record: Path, source: Source, command: str | None) -> bool:
    """Return whether the last build's object files can be kept. If they can, remove its other products."""
    if not command:
        return False
    last_build = json.loads(record.read_text() or "{}") if record.exists() else {}
    if last_build.get("command") != digest(command):
        logger.info("Building from a clean checkout, because no finished build with this command is left.")
        return False
    products = _build_products(tree, last_build["files"])
    has_changed_header = any(_HEADER.search(path) for path, _ in last_build["files"].items() ^ source.files.items())
    if has_changed_header and not any(map(_HEADER_RECORDS.search, products)):
        logger.info("Building from a clean checkout, because a header changed and the build does not track headers.")
        return False
    logger.info("Building incrementally, on the object files of the last build.")
    _remove_importable(tree, products)
    _wait_for_next_second(record)
    return True


def _wait_for_next_second(file: Path) -> None:
    """Wait until the second in which the file was written is over.

    Some build tools compare times in whole seconds, and would take a file that changed within it as already built.
    """
    seconds_left = int(file.stat().st_mtime) + 1 + _CLOCK_MARGIN_SECONDS - time.time()
    time.sleep(min(1, max(0, seconds_left)))


def _build_products(tree: Path, source_files: dict[str, str]) -> list[str]:
    """Return the files in the tree that are not part of the source."""
    paths = []
    for parent, folders, names in os.walk(tree):
        folders[:] = [name for name in folders if name != ".git"]
        paths += [os.path.relpath(os.path.join(parent, name), tree) for name in names]
    return [path for path in paths if path not in source_files]


def _remove_importable(tree: Path, products: list[str]) -> None:
    """Remove the build products that could be imported even if the next build does not make them again."""
    for path in products:
        is_generated_module = path.endswith(".py") and not _BUILD_FOLDER.search(path)
        if is_generated_module or _LIBRARY.search(path) or _SETUPTOOLS_OUTPUT.search(path):
            (tree / path).unlink()
    for folder in [*tree.glob("build/lib*"), *tree.glob("*/build/lib*")]:
        if folder.is_dir() and not any(path.is_file() for path in folder.rglob("*")):
            shutil.rmtree(folder)

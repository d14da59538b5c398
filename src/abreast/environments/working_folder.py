"""Makes the current folder of a revision's workers, so that a file that they open by a relative path is that side's.

It is a tree of real folders and of links to files. The links lead to the side's source, to the benchmark code that
all sides share, and to the user's files that are in no commit, such as data sets.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple


class SharedFiles(NamedTuple):
    """What every side's folder holds, by paths within the tree."""

    suite_tree: Path  # where the benchmarks come from, and where new files go
    benchmarks: Iterable[Path]
    untracked: Mapping[str, Path]  # the target of each link


@contextlib.contextmanager
def working_folder(folder: Path, tree: Path, shared: SharedFiles, left_out: Iterable[str]) -> Iterator[None]:
    """Fill the folder from the side's `tree` without the paths in `left_out`, and remove it afterwards."""
    shutil.rmtree(folder, ignore_errors=True)
    benchmarks = set(shared.benchmarks) - {Path()}  # An asv suite may name the whole tree as its folder.

    def mirror(root: Path, path: Path, skipped: set[Path]) -> None:
        original, copy = root / path, folder / path
        if original.is_symlink() and original.resolve().is_relative_to(root):
            copy.symlink_to(folder / original.resolve().relative_to(root))
        elif original.is_dir(follow_symlinks=False) and path.name != ".git":
            copy.mkdir()
            for name in os.listdir(original):
                if name != "__pycache__" and path / name not in skipped:
                    mirror(root, path / name, skipped)
        else:  # A relative link to somewhere outside the repository works only from the user's checkout.
            copy.symlink_to(original if original.exists() else shared.suite_tree / path)

    mirror(tree, Path(), benchmarks | set(map(Path, left_out)))
    for path in benchmarks:
        if _make_room(folder, path):
            mirror(shared.suite_tree, path, set(map(Path, shared.untracked)))
    for name, target in shared.untracked.items():
        if _make_room(folder, Path(name)):
            (folder / name).symlink_to(target)
    try:
        yield
    finally:
        _move_new_files(folder, shared.suite_tree)
        shutil.rmtree(folder, ignore_errors=True)


def _make_room(folder: Path, path: Path) -> bool:
    """Create the path's parents, and return whether it is free. A path behind a link or a file is not."""
    for parent in reversed(path.parents):
        if (folder / parent).is_symlink():
            return False
        (folder / parent).mkdir(exist_ok=True)
    return not os.path.lexists(folder / path)


def _move_new_files(folder: Path, destination: Path) -> None:
    """Keep what the benchmarks wrote. If several sides wrote one file, the first to be moved stays."""
    for parent, _, names in folder.walk():
        for file in (parent / name for name in names):
            target = destination / file.relative_to(folder)
            if not file.is_symlink() and file.is_file() and not os.path.lexists(target):
                with contextlib.suppress(OSError):  # The checkout may be read-only.
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(file, target)

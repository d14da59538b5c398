"""The files in the user's checkout that no commit holds, and that a checked-out revision would therefore lack."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from abreast.common.errors import UsageError
from abreast.environments.source import Source, changed_files

logger = logging.getLogger(__name__)

_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
_NATIVE_SOURCE = re.compile(
    r"\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inc|inl|tcc|pyx|pxd|pxi|rs|go|zig|[fF](90|95)?|[sS]|asm|cmake|mk)(\.in)?$"
    r"|(^|/)(setup\.py|[mM]akefile|CMakeLists\.txt|meson\.build|Cargo\.(toml|lock))$"
)


class UntrackedFiles:
    def __init__(self, checkout: Source) -> None:
        """`checkout` is the user's working tree."""
        self._checkout = checkout
        self._paths = _untracked_paths(checkout)

    def lend_libraries(self, source: Source, tree: Path, label: str) -> None:
        """Link the libraries that were compiled in the checkout into the tree of a side that is not built.

        Raise a UsageError if the side's source would compile to something else.
        """
        libraries = [path for path in self._paths if _LIBRARY.search(path) and path not in source.files]
        changed = changed_files(source, self._checkout)
        for library in libraries:
            link = tree / library
            if not link.parent.is_dir() or link.parent.resolve() != link.parent:
                continue
            if reason := _changed_source_of(library, changed):
                raise UsageError(
                    f"{library} was compiled in your checkout, but {reason} is different in {label}. "
                    "Give the command that compiles it with --build, so that each side gets its own."
                )
            logger.info("%s uses the checkout's %s, because no native source differs.", label, library)
            link.unlink(missing_ok=True)
            link.symlink_to(self._checkout.folder / library)


def _changed_source_of(library: str, changed: Sequence[str]) -> str | None:
    """Return a changed file that may be compiled into the library. Cython and mypyc also compile Python files."""
    file = PurePosixPath(library)
    module = str(file.with_name(f"{file.name.partition('.')[0]}.py"))
    return next((path for path in changed if path == module or _NATIVE_SOURCE.search(path)), None)


def _untracked_paths(checkout: Source) -> list[str]:
    """Return the untracked and ignored paths. A folder that holds no tracked file is listed in place of its files."""
    if not checkout.git:
        return []
    paths = [path.removesuffix("/") for path in checkout.git.records("ls-files", "--others", "--directory")]
    for folder, submodule in checkout.submodules.items():
        paths += [f"{folder}/{path}" for path in _untracked_paths(submodule)]
    return paths

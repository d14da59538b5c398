"""Notices an edit to a case's source files during a search, or between two."""

import zlib
from collections.abc import Iterable
from pathlib import Path

from abreast.common.digests import digest
from abreast.common.errors import AbreastError


class SourceFiles:
    def __init__(self, home: Path, files: Iterable[str]) -> None:
        """`digest` also covers the Python files beside these, which only some configurations may import."""
        self._checksums = _checksums(home / file for file in files)
        folders = {file.parent for file in self._checksums}
        python_files = {file for folder in folders for file in folder.glob("*.py")}
        self.digest = digest(list(_checksums(python_files).values()))

    def require_unchanged(self) -> None:
        """Raise an error if a file was edited. Each trial imports afresh, so an edit would mix two versions' times."""
        for file, checksum in _checksums(self._checksums).items():
            if checksum != self._checksums[file]:
                raise AbreastError(f"{file} changed during the search. Run it again.")


def _checksums(files: Iterable[Path]) -> dict[Path, int]:
    return {file: zlib.crc32(file.read_bytes()) if file.is_file() else 0 for file in sorted(files)}

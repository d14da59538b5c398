"""A version of a project's files: a commit, a working tree, or a folder outside git."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.environments.suite import is_environment
from abreast.results.facts import short_revision

LARGE_FILE_BYTES = 32 << 20
"""Uncommitted files past this size are data: they are known by size and time, and linked rather than copied."""

# Earlier builds leave these behind, and setuptools would put an old `build/lib` into a new wheel.
_LEFTOVER = re.compile(r"(^|/)(__pycache__|\.abreast|[^/]*\.egg-info|build/(lib|temp|bdist)([.-][^/]*)?)/")
_CODE = re.compile(r"\.(py|pyx|so|c|cc|cpp|cu|cuh|h|hpp|rs)$")
_ENVIRONMENT_MARKERS = ("/pyvenv.cfg", "/conda-meta/history")

# The modes that git gives to the entries of a tree.
_FILE_MODE = "100644"
_EXECUTABLE_MODE = "100755"
_LINK_MODE = "120000"
_SUBMODULE_MODE = "160000"


@dataclass
class Source:
    folder: Path
    git: Git | None
    commit: str | None
    files: dict[str, str] = field(default_factory=dict)  # "mode hash" by path, with the submodules' files
    changed: list[str] = field(default_factory=list)  # since the commit; taken from `folder`, or absent there
    edited: list[str] = field(default_factory=list)  # those of `changed` that git tracks
    submodules: dict[str, Source] = field(default_factory=dict)

    @property
    def edits(self) -> dict[str, str | None]:
        """The entry of each file that differs from the commit, by path. A deleted file has None.

        Untracked files that are not code are left out, since they are probably results.
        """
        edits = {path: self.files.get(path) for path in [*self.edited, *filter(is_code, self.changed)]}
        for folder, submodule in self.submodules.items():
            edits |= {f"{folder}/{path}": entry for path, entry in submodule.edits.items()}
        return edits

    @property
    def has_edits(self) -> bool:
        return bool(self.edits)

    @property
    def files_without_results(self) -> dict[str, str]:
        """The entries of `files`, without the untracked files that are not code."""
        results = {path for path in self.changed if not is_code(path)}.difference(self.edited)
        return {path: entry for path, entry in self.files.items() if path not in results}

    @property
    def submodule_paths(self) -> list[str]:
        return [path for path, entry in self.files.items() if entry.startswith(_SUBMODULE_MODE)]

    @property
    def absent_submodules(self) -> list[str]:
        return [path for path in self.submodule_paths if path not in self.submodules]


class _IndexEntry(NamedTuple):
    path: str
    is_submodule: bool
    is_watched: bool  # git does not look at files that are marked assume-unchanged or skip-worktree


def is_code(path: str) -> bool:
    return bool(_CODE.search(path))


def is_within(path: str, parents: Iterable[str]) -> bool:
    """Return whether a path is one of `parents` or lies below one. `benchmarks_notes.md` is not in `benchmarks`.

    All paths are relative to the same tree, and spelled as git lists them.
    """
    return any(parent in (path, ".") or path.startswith(f"{parent}/") for parent in parents)


def at_commit(git: Git, commit: str, folder: Path | None = None) -> Source:
    """Return the files of a commit, with those of its submodules."""
    source = _committed_files(git, commit, folder or git.folder)
    for path in source.submodule_paths:
        if submodule_git := _submodule_repository(source, path):
            pinned = source.files[path].split()[1]
            if not submodule_git.commit(pinned):
                raise UsageError(
                    f"Submodule {path} lacks commit {pinned[:12]}, which {short_revision(commit)} uses. "
                    f"Fetch it with: git -C {submodule_git.folder} fetch origin {pinned}"
                )
            _add_submodule(source, path, at_commit(submodule_git, pinned, source.folder / path))
    return source


def working_tree(folder: Path, git: Git | None) -> Source:
    """Return the files as they stand, with uncommitted edits and untracked files, but without ignored ones."""
    if git:
        commit = git.commit("HEAD")
        source = _committed_files(git, commit, folder) if commit else Source(folder, git, None)
        untracked = _read_status(source, git)
    else:
        source = Source(folder, None, None)
        untracked = list_files(folder)
    source.changed = sorted({*source.edited, *_source_files_among(untracked)} - source.submodules.keys())
    for path in source.changed:
        source.files.pop(path, None)
        file = folder / path
        is_behind_link = file.parent.resolve() != file.parent
        if not is_behind_link and (entry := _tree_entry(file)):
            source.files[path] = entry
    return source


def changed_files(old: Source, new: Source) -> list[str]:
    return sorted({path for path, _ in old.files.items() ^ new.files.items()})


def _committed_files(git: Git, commit: str, folder: Path) -> Source:
    source = Source(folder, git, commit)
    for record in git.records("ls-tree", "-r", "--full-tree", commit):
        entry, _, path = record.partition("\t")
        mode, _, content_hash = entry.split()
        source.files[path] = f"{mode} {content_hash}"
    return source


def _read_status(source: Source, git: Git) -> list[str]:
    """Add the working tree's edits and submodules to the source, and return its untracked files."""
    untracked = []
    for record in git.records("status", "--porcelain", "--no-renames", "-uall", "--ignore-submodules=all"):
        status, path = record[:2], record[3:]
        if status == "??":
            untracked.append(path)
        else:
            source.edited.append(path)

    index = _read_index(git)
    source.edited += [entry.path for entry in index if not entry.is_watched and (source.folder / entry.path).is_file()]
    submodules = [entry.path for entry in index if entry.is_submodule]
    source.edited += [path for path in source.submodule_paths if path not in submodules]
    for path in submodules:
        folder = source.folder / path
        if (folder / ".git").exists():
            submodule = working_tree(folder, Git(folder))
            source.files[path] = f"{_SUBMODULE_MODE} {submodule.commit}"
            _add_submodule(source, path, submodule)
    return untracked


def _read_index(git: Git) -> list[_IndexEntry]:
    entries = []
    for record in git.records("ls-files", "-vs"):
        fields, _, path = record.partition("\t")
        tag, mode, *_ = fields.split()
        entries.append(_IndexEntry(path, is_submodule=mode == _SUBMODULE_MODE, is_watched=tag == "H"))
    return entries


def _source_files_among(untracked: list[str]) -> list[str]:
    """Return the untracked files without environments, nested repositories and what earlier builds left."""
    environments = tuple(
        path.removesuffix(marker) + "/"
        for path in untracked
        for marker in _ENVIRONMENT_MARKERS
        if path.endswith(marker)
    )
    return [
        path
        for path in untracked
        if not (path.startswith(environments) or path.endswith("/") or _LEFTOVER.search(path))
    ]


def _add_submodule(source: Source, path: str, submodule: Source) -> None:
    source.submodules[path] = submodule
    source.files |= {f"{path}/{name}": entry for name, entry in submodule.files.items()}


def _submodule_repository(source: Source, path: str) -> Git | None:
    """Return a submodule's repository, even if the working tree has dropped it, or None if it was never initialised."""
    assert source.git
    if (source.folder / path / ".git").exists():
        return Git(source.folder / path)
    declared = source.git.try_run("config", "--blob", f"{source.commit}:.gitmodules", "--get-regexp", r"\.path$")
    for name, declared_path in re.findall(r"^submodule\.(.+)\.path (.+)$", declared or "", re.MULTILINE):
        if declared_path == path and (git_folder := source.git.internal_path("modules") / name).is_dir():
            return Git(git_folder, bare=True)
    return None


def list_files(folder: Path) -> list[str]:
    """Return the files below a folder, without those in hidden folders and in environments."""
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and not is_environment(Path(parent, name))]
        paths += [os.path.relpath(os.path.join(parent, name), folder) for name in names]
    return paths


def _tree_entry(file: Path) -> str | None:
    """Return a file's mode and hash as git would list them, or None if there is no such file.

    A working tree then shares its build with the commit that is made from it.
    """
    try:
        status = file.lstat()
    except FileNotFoundError, NotADirectoryError:  # `is_file` would also take a file that cannot be read as deleted.
        return None
    if stat.S_ISLNK(status.st_mode):
        return f"{_LINK_MODE} {_blob_hash(os.fsencode(os.readlink(file)))}"
    if not stat.S_ISREG(status.st_mode):
        return None
    if status.st_size > LARGE_FILE_BYTES:
        return f"large {status.st_size} {status.st_mtime_ns}"
    mode = _EXECUTABLE_MODE if status.st_mode & stat.S_IXUSR else _FILE_MODE
    return f"{mode} {_blob_hash(file.read_bytes())}"


def _blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

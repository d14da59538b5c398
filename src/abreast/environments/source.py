"""A version of a project's files: a commit, a working tree, or a folder outside git."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.environments.suite import is_environment

LARGE = 32 << 20
"""Uncommitted files past this size are data: they are known by size and time, and linked rather than copied."""

# What earlier builds leave behind. setuptools would put an old `build/lib` into a new wheel.
_LEFTOVER = re.compile(r"(^|/)(__pycache__|\.abreast|[^/]*\.egg-info|build/(lib|temp|bdist)[^/]*)/")
_CODE = re.compile(r"\.(py|pyx|so|c|cc|cpp|cu|h|hpp|rs)$")
_SUBMODULE = "160000"


@dataclass
class Source:
    folder: Path
    git: Git | None
    commit: str | None
    files: dict[str, str] = field(default_factory=dict)  # path -> mode and content hash, submodules' included
    changed: list[str] = field(default_factory=list)  # since the commit; taken from `folder`, or absent there
    edited: list[str] = field(default_factory=list)  # those of `changed` that git tracks
    submodules: dict[str, Source] = field(default_factory=dict)

    @property
    def has_edits(self) -> bool:
        """Other untracked files than code are more likely results."""
        own = bool(self.edited) or any(map(_CODE.search, self.changed))
        return own or any(inner.has_edits for inner in self.submodules.values())

    @property
    def absent_submodules(self) -> list[str]:
        return [path for path, entry in self.files.items() if entry[:6] == _SUBMODULE and path not in self.submodules]


def at_commit(git: Git, commit: str, folder: Path | None = None) -> Source:
    source = _committed(git, commit, folder or git.folder)
    for path, entry in list(source.files.items()):
        if entry.startswith(_SUBMODULE) and (inner := _submodule(source, path)):
            pinned = entry.split()[1]
            if not inner.commit(pinned):
                raise UsageError(
                    f"Submodule {path} lacks commit {pinned[:12]}, which {commit[:7]} uses. "
                    f"Fetch it with: git -C {inner.folder} fetch origin {pinned}"
                )
            _attach(source, path, at_commit(inner, pinned, source.folder / path))
    return source


def working_tree(folder: Path, git: Git | None) -> Source:
    """With uncommitted edits and untracked files, but not ignored ones."""
    commit = git.commit("HEAD") if git else None
    source = _committed(git, commit, folder) if git and commit else Source(folder, git, None)
    untracked = _walk(folder) if git is None else []
    if git:
        status = git.records("status", "--porcelain", "--no-renames", "-uall", "--ignore-submodules=all")
        untracked = [record[3:] for record in status if record.startswith("??")]
        index = [(record[0], record[2:8], record.partition("\t")[2]) for record in git.records("ls-files", "-vs")]
        # git does not look at files marked assume-unchanged or skip-worktree.
        unwatched = [path for mark, _, path in index if mark != "H" and (folder / path).is_file()]
        source.edited = [record[3:] for record in status if not record.startswith("??")] + unwatched
        linked = [path for _, mode, path in index if mode == _SUBMODULE]
        source.edited += [
            path for path, entry in source.files.items() if entry[:6] == _SUBMODULE and path not in linked
        ]
        for path in linked:
            if (folder / path / ".git").exists():
                inner = working_tree(folder / path, Git(folder / path))
                source.files[path] = f"{_SUBMODULE} {inner.commit}"
                _attach(source, path, inner)
    markers = ("/pyvenv.cfg", "/conda-meta/history")
    environments = tuple(path.removesuffix(end) + "/" for path in untracked for end in markers if path.endswith(end))
    new = [path for path in untracked if not path.startswith(environments) and not _LEFTOVER.search(path)]
    source.changed = sorted({*source.edited, *(path for path in new if not path.endswith("/"))} - {*source.submodules})
    for path in source.changed:
        source.files.pop(path, None)
        behind_link = (folder / path).parent.resolve() != (folder / path).parent
        if not behind_link and (entry := _entry(folder / path)):
            source.files[path] = entry
    return source


def changed_files(old: Source, new: Source) -> list[str]:
    return sorted({path for path, _ in old.files.items() ^ new.files.items()})


def _committed(git: Git, commit: str, folder: Path) -> Source:
    records = (record.partition("\t") for record in git.records("ls-tree", "-r", "--full-tree", commit))
    return Source(folder, git, commit, {path: f"{entry[:6]} {entry.split()[2]}" for entry, _, path in records})


def _attach(source: Source, path: str, inner: Source) -> None:
    source.submodules[path] = inner
    source.files |= {f"{path}/{name}": entry for name, entry in inner.files.items()}


def _submodule(source: Source, path: str) -> Git | None:
    """Its repository, even if the working tree has dropped it. One that was never initialised stays empty."""
    assert source.git
    if (source.folder / path / ".git").exists():
        return Git(source.folder / path)
    declared = source.git.ask("config", "--blob", f"{source.commit}:.gitmodules", "--get-regexp", r"\.path$")
    for name, place in re.findall(r"^submodule\.(.+)\.path (.+)$", declared or "", re.MULTILINE):
        if place == path and (stored := source.git.path("modules") / name).is_dir():
            return Git(stored, bare=True)
    return None


def _walk(folder: Path) -> list[str]:
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and not is_environment(Path(place, name))]
        found += [os.path.relpath(os.path.join(place, name), folder) for name in names]
    return found


def _entry(path: Path) -> str | None:
    """As git would list it, so that a working tree shares its build with the commit made from it."""
    if path.is_symlink():
        mode, data = "120000", os.fsencode(os.readlink(path))
    elif not path.is_file():
        return None
    elif (status := path.stat()).st_size > LARGE:
        return f"large {status.st_size} {status.st_mtime_ns}"
    else:
        mode, data = "100755" if status.st_mode & 0o100 else "100644", path.read_bytes()
    return f"{mode} {hashlib.sha1(b'blob %d' % len(data) + bytes(1) + data).hexdigest()}"

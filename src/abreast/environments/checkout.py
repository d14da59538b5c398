"""Writes a Source into a folder of the cache, touching only the files that differ from what is there."""

import json
import shutil
from pathlib import Path

from abreast.environments.git import Git
from abreast.environments.source import LARGE_FILE_BYTES, Source

_UNCOMMITTED_LIST = ".abreast-uncommitted"
# The user's own settings apply, for filters such as LFS, but not those that would write to their repository.
_GIT_OPTIONS = [
    part
    for setting in (
        "core.sparseCheckout=false",
        "core.splitIndex=false",
        "core.fsmonitor=false",
        "core.hooksPath=/dev/null",
        "submodule.recurse=false",
    )
    for part in ("-c", setting)
]


def check_out(source: Source, target: Path, clean: bool) -> None:
    """Make the target hold the source's files. Without `clean`, the products of earlier builds stay."""
    record = target / _UNCOMMITTED_LIST
    if record.exists():
        for path in json.loads(record.read_text() or "[]"):
            _remove(target / path)
    if clean and not source.commit:
        _remove(target)
    target.mkdir(parents=True, exist_ok=True)
    if source.git and source.commit:
        _check_out_commit(source.git, source.commit, target, clean)

    record.write_text(json.dumps(source.changed))
    _copy_uncommitted(source, target)
    for path, submodule in source.submodules.items():
        check_out(submodule, target / path, clean)


def _check_out_commit(git: Git, commit: str, target: Path, clean: bool) -> None:
    _share_history(git, commit, target)
    index = target / ".git" / "index"
    index.with_suffix(".lock").unlink(missing_ok=True)  # A run that was killed may have left it.
    variables = {"GIT_INDEX_FILE": str(index), "GIT_WORK_TREE": str(target), "GIT_DIR": str(git.internal_path("."))}
    Git(target).run(*_GIT_OPTIONS, "read-tree", "--reset", "-u", commit, **variables)
    if clean:
        Git(target).run("clean", "-ffdxq")


def _copy_uncommitted(source: Source, target: Path) -> None:
    for path in [*source.changed, *source.absent_submodules]:
        _remove(target / path)
    for path in source.changed:
        if path not in source.files:  # The file was deleted.
            continue
        original, copy = source.folder / path, target / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original.lstat().st_size > LARGE_FILE_BYTES:
            copy.symlink_to(original)
        else:
            shutil.copy(original, copy, follow_symlinks=False)


def _share_history(git: Git, commit: str, target: Path) -> None:
    """Make the target a repository on the user's objects and tags, for builds that ask git for their version."""
    git_folder = target / ".git"
    if not (git_folder / "HEAD").exists():
        Git(target).create(commit)
    objects = git.internal_path("objects")
    (git_folder / "objects" / "info").mkdir(parents=True, exist_ok=True)
    (git_folder / "objects" / "info" / "alternates").write_bytes(bytes(objects) + b"\n")
    tags = git.run("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (git_folder / "packed-refs").write_text(tags, errors="surrogateescape")
    (git_folder / "HEAD").write_text(commit + "\n")
    _remove(git_folder / "shallow")
    if (shallow := objects.parent / "shallow").exists():
        shutil.copy(shallow, git_folder)


def _remove(path: Path) -> None:
    if path.parent.resolve() != path.parent:  # A path behind a link may be outside the cache.
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif path.parent.is_dir():
        path.unlink(missing_ok=True)

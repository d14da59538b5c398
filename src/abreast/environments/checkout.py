"""Writes a Source into a folder of the cache, touching only the files that differ from what is there."""

import json
import shutil
from pathlib import Path

from abreast.environments.git import Git
from abreast.environments.source import LARGE, Source

_UNCOMMITTED = ".abreast-uncommitted"
# The user's own settings apply, for filters such as LFS, but not those that would write to their repository.
_SETTINGS = [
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
    """Without `clean`, what earlier builds made stays, so that the next one is incremental."""
    record = target / _UNCOMMITTED
    for path in json.loads(record.read_text() or "[]") if record.exists() else []:
        _remove(target / path)
    if clean and not source.commit:
        _remove(target)
    target.mkdir(parents=True, exist_ok=True)
    if source.git and source.commit:
        _borrow_history(source.git, source.commit, target)
        index = target / ".git" / "index"
        index.with_suffix(".lock").unlink(missing_ok=True)  # left by a run that was killed
        place = {"GIT_INDEX_FILE": str(index), "GIT_WORK_TREE": str(target), "GIT_DIR": str(source.git.path("."))}
        Git(target).run(*_SETTINGS, "read-tree", "--reset", "-u", source.commit, **place)
        if clean:
            Git(target).run("clean", "-ffdxq")

    record.write_text(json.dumps(source.changed))
    for path in [*source.changed, *source.absent_submodules]:
        _remove(target / path)
    for path in filter(source.files.__contains__, source.changed):
        original, copy = source.folder / path, target / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original.lstat().st_size > LARGE:
            copy.symlink_to(original)
        else:
            shutil.copy(original, copy, follow_symlinks=False)
    for path, inner in source.submodules.items():
        check_out(inner, target / path, clean)


def _borrow_history(git: Git, commit: str, target: Path) -> None:
    """Make the target a repository on the user's objects and tags, for builds that ask git for their version."""
    own = target / ".git"
    if not (own / "HEAD").exists():
        Git(target).create(commit)
    objects = git.path("objects")
    (own / "objects" / "info").mkdir(parents=True, exist_ok=True)
    (own / "objects" / "info" / "alternates").write_bytes(bytes(objects) + b"\n")
    tags = git.run("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (own / "packed-refs").write_text(tags, errors="surrogateescape")
    (own / "HEAD").write_text(commit + "\n")
    _remove(own / "shallow")
    if (shallow := objects.parent / "shallow").exists():
        shutil.copy(shallow, own)


def _remove(path: Path) -> None:
    if path.parent.resolve() != path.parent:  # behind a link, and so not the cache's own
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif path.parent.is_dir():
        path.unlink(missing_ok=True)

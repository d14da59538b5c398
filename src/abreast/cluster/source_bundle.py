"""Packs a checkout for a host that cannot see it: its working tree, and the needed commits without their history."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.environments.source import Source, working_tree

_MAX_BYTES = 1 << 30


class _Repository(NamedTuple):
    head: str | None
    commits: list[str]
    objects: bytes  # a git pack


class SourceBundle(NamedTuple):
    files: bytes  # a tar archive of the working tree
    repositories: dict[str, _Repository]  # by folder, so that submodules are included


def pack(root: Path, git: Git | None, other_sources: Sequence[Source]) -> SourceBundle:
    """Return a bundle of the working tree at `root`, with its commit and those of `other_sources`."""
    tree = working_tree(root, git)
    files = _pack_files(root, tree)
    sources_by_folder: dict[str, list[Source]] = {}
    for top_source in [tree, *other_sources]:
        for source in _with_submodules(top_source):
            if source.commit:
                sources_by_folder.setdefault(str(source.folder.relative_to(root)), []).append(source)
    heads = {source.folder: source.commit for source in _with_submodules(tree)}
    repositories = {
        folder: _pack_repository(sources, heads.get(root / folder)) for folder, sources in sources_by_folder.items()
    }
    return SourceBundle(files, repositories)


def _pack_files(root: Path, tree: Source) -> bytes:
    paths = [path for path in tree.files if (root / path).is_symlink() or (root / path).is_file()]
    size = sum((root / path).lstat().st_size for path in paths)
    if size > _MAX_BYTES:
        raise UsageError(
            f"The checkout holds {size / 2**30:.1f} GiB, and at most {_MAX_BYTES >> 30} GiB is sent to a cluster. "
            "Put it on a file system that the hosts see at the same path."
        )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in paths:
            archive.add(root / path, path)
    return buffer.getvalue()


def _with_submodules(source: Source) -> Iterator[Source]:
    yield source
    for submodule in source.submodules.values():
        yield from _with_submodules(submodule)


def _pack_repository(sources: Sequence[Source], head: str | None) -> _Repository:
    git = sources[0].git
    assert git
    commits = sorted({source.commit for source in sources if source.commit})
    object_ids = git.run("rev-list", "--objects", "--no-object-names", "--no-walk", *commits, "--")
    return _Repository(head, commits, git.run_with_input(object_ids.encode(), "pack-objects", "--stdout", "--quiet"))


def unpack(bundle: SourceBundle, root: Path) -> None:
    """Create the folder `root`, as a shallow clone with the bundle's working tree."""
    root.mkdir()
    with tarfile.open(fileobj=io.BytesIO(bundle.files)) as archive:
        archive.extractall(root, filter="tar")
    for name, (head, commits, objects) in bundle.repositories.items():
        git = Git(root / name)
        git.folder.mkdir(parents=True, exist_ok=True)
        git.create(commits[0])
        git.run_with_input(objects, "index-pack", "--stdin")
        (git.folder / ".git" / "shallow").write_text("".join(f"{commit}\n" for commit in commits))
        (git.folder / ".git" / "HEAD").write_text(f"{head or commits[0]}\n")
        git.run("read-tree", "HEAD")

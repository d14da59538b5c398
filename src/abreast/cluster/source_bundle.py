"""A checkout for a host that cannot see it: its working tree, and the commits that are needed, without their past."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.environments.source import Source, working_tree

_MOST_BYTES = 1 << 30


class _Repository(NamedTuple):
    head: str | None
    commits: list[str]
    objects: bytes


class SourceBundle(NamedTuple):
    files: bytes
    repositories: dict[str, _Repository]  # by folder


def pack(root: Path, git: Git | None, others: Sequence[Source]) -> SourceBundle:
    tree = working_tree(root, git)
    paths = [path for path in tree.files if (root / path).is_symlink() or (root / path).is_file()]
    if (size := sum((root / path).lstat().st_size for path in paths)) > _MOST_BYTES:
        raise UsageError(
            f"The checkout holds {size / 2**30:.1f} GiB, and at most 1 GiB is sent to a cluster. "
            "Put it on a file system that the hosts see at the same path."
        )
    with tarfile.open(fileobj=(files := io.BytesIO()), mode="w") as archive:
        for path in paths:
            archive.add(root / path, path)
    wanted: dict[str, list[Source]] = {}
    for source in (inner for outer in [tree, *others] for inner in _with_submodules(outer) if inner.commit):
        wanted.setdefault(str(source.folder.relative_to(root)), []).append(source)
    heads = {source.folder: source.commit for source in _with_submodules(tree)}
    return SourceBundle(
        files.getvalue(), {name: _repository(own, heads.get(root / name)) for name, own in wanted.items()}
    )


def _with_submodules(source: Source) -> Iterator[Source]:
    yield source
    for inner in source.submodules.values():
        yield from _with_submodules(inner)


def _repository(sources: Sequence[Source], head: str | None) -> _Repository:
    git, commits = sources[0].git, sorted({source.commit for source in sources if source.commit})
    assert git
    listed = git.run("rev-list", "--objects", "--no-object-names", "--no-walk", *commits, "--")
    return _Repository(head, commits, git.feed(listed.encode(), "pack-objects", "--stdout", "--quiet"))


def unpack(parcel: SourceBundle, root: Path) -> None:
    root.mkdir()
    with tarfile.open(fileobj=io.BytesIO(parcel.files)) as archive:
        archive.extractall(root, filter="tar")
    for name, (head, commits, objects) in parcel.repositories.items():
        (git := Git(root / name)).folder.mkdir(parents=True, exist_ok=True)
        git.create(commits[0])
        git.feed(objects, "index-pack", "--stdin")
        (git.folder / ".git" / "shallow").write_text("".join(f"{commit}\n" for commit in commits))
        (git.folder / ".git" / "HEAD").write_text(f"{head or commits[0]}\n")
        git.run("read-tree", "HEAD")

"""Has uv resolve and install packages into a layer, counting what is below that layer as installed."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from abreast.environments.installer import run_uv
from abreast.environments.supervisor import Supervisor

_PLACEHOLDER_MARK = "ABREAST_PLACEHOLDER"


class ResolverLimits(NamedTuple):
    """Each field is named after uv's option, and holds the lines of that option's file."""

    constraints: Sequence[str] = ()  # the version that a package gets if it is needed
    overrides: Sequence[str] = ()  # versions that stay, whatever other packages ask for
    excludes: Sequence[str] = ()  # packages that are never installed


def resolve_and_install(
    supervisor: Supervisor,
    step: str,
    python: Path,
    target: Path,
    arguments: Sequence[str],
    limits: ResolverLimits,
    cwd: Path,
) -> None:
    """Install packages and their dependencies into a folder, and then remove the placeholders that are left in it."""
    command: list[str | Path] = ["pip", "install", "--python", python, "--target", target, *arguments]
    files = Path(tempfile.mkdtemp(dir=supervisor.scratch))
    for option, lines in limits._asdict().items():
        if lines:
            (files / f"{option}.txt").write_text("\n".join(lines))
            command += [f"--{option}", (files / f"{option}.txt").as_uri()]  # uv would split a path at its spaces.
    run_uv(supervisor, step, command, cwd)
    for mark in list(target.glob(f"*.dist-info/{_PLACEHOLDER_MARK}")):
        shutil.rmtree(mark.parent)


def write_placeholders(target: Path, installed: Iterable[Distribution], left_out: Collection[str]) -> None:
    """Write metadata that makes uv take these packages as installed in the target. The first of each name counts."""
    target.mkdir()
    names = set(left_out)
    for distribution in installed:
        metadata = distribution.metadata
        name = canonicalize_name(metadata.get("Name", ""))
        if not name or name in names:
            continue
        names.add(name)
        try:
            version = Version(metadata.get("Version", ""))
        except InvalidVersion:
            continue
        # What an installed package needs in any case is the user's affair. Only its extras may add packages.
        needs = [text for text in distribution.requires or [] if "extra" in text.partition(";")[2]]
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Provides-Extra: {extra}" for extra in metadata.get_all("Provides-Extra", [])]
        lines += [f"Requires-Dist: {text}" for text in needs]
        folder = target / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("\n".join(lines) + "\n")
        (folder / _PLACEHOLDER_MARK).touch()
        files = ("METADATA", "RECORD", _PLACEHOLDER_MARK)
        (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in files))

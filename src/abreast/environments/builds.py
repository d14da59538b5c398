"""Builds a version of the project, once for its content."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abreast.common.digests import digest
from abreast.common.errors import BuildError
from abreast.common.redaction import redact
from abreast.environments.build_dir import library_folders, open_workshop
from abreast.environments.cache import Cache
from abreast.environments.dependencies import Layers, distributions
from abreast.environments.git import without_git_locators
from abreast.environments.installer import install, uv
from abreast.environments.interpreters import editable_source
from abreast.environments.project import Project
from abreast.environments.requirements import Wanted, parse_requirements
from abreast.environments.side import activated
from abreast.environments.source import Source
from abreast.environments.supervisor import Supervisor

# An extension must be compiled against the very framework that it will run with.
_FRAMEWORKS = re.compile(r"""^\s*(?:import |from )?(torch|jaxlib|tensorflow)(?![\w-])""", re.MULTILINE)
_BUILD_VARIABLES = re.compile(r"CC|CXX|DEBUG|\w*FLAGS|(CMAKE|USE|BUILD|TORCH_CUDA)_\w+|CUDA_HOME")
_WHEEL_PLACES = ("*.whl", "dist/*.whl", "wheelhouse/*.whl", "target/wheels/*.whl", "*/dist/*.whl")


class Build(NamedTuple):
    site: Path | None  # the installed package
    tree: Path | None  # or else the source, with what was built inside it
    libraries: list[Path]  # folders of shared libraries in that tree


class BuildRequest(NamedTuple):
    label: str
    source: Source
    project: Project
    place: Path  # of the project, within the source
    home: Path  # where a command runs, within the source
    command: str | None
    benchmarks: tuple[str, ...]  # beginnings of the paths of benchmark code, whose edits need no new build

    def is_benchmark(self, path: str) -> bool:
        return path.endswith(".py") and path.startswith(self.benchmarks)

    @property
    def commit(self) -> str:
        """Edits have no commit. Saying so keeps a command from fetching the wheel of the code without them."""
        edited = not all(map(self.is_benchmark, self.source.edited))
        return (self.source.commit or "none") + ("-dirty" if edited else "")


class Builder(NamedTuple):
    cache: Cache
    supervisor: Supervisor
    announce: Callable[[str], None]

    def build(self, order: BuildRequest, layers: Layers) -> Build:
        interpreter = layers.interpreter
        frameworks = _FRAMEWORKS.findall("\n".join([*order.project.build_requires, order.project.setup_text]))
        versions = {name: found.version for name in [*frameworks, "numpy"] if (found := layers.find(name))}
        key = digest(
            {path: entry for path, entry in order.source.files.items() if not order.is_benchmark(path)},
            [order.place, order.home, order.command, "{commit}" in (order.command or "") and order.commit],
            [interpreter.path, interpreter.abi, versions],
            {name: value for name, value in os.environ.items() if _BUILD_VARIABLES.fullmatch(name)},
        )
        isolated = not versions.keys() & set(frameworks)
        entry = self.cache.entry(f"build-{key}", lambda entry: self._fill(entry, order, layers, isolated))
        if not (tree := entry / "tree").exists():
            return Build(entry / "site-packages", None, [])
        return Build(None, tree, [tree / folder for folder in json.loads((entry / "libraries.json").read_text())])

    def _fill(self, entry: Path, order: BuildRequest, layers: Layers, isolated: bool) -> None:
        self.announce(f"Building {order.label}" + (f": {order.place}" if order.place.parts else ""))
        with (
            self.cache.exclusive(f"workshop-{digest(order.source.folder)}") as workshop,
            open_workshop(workshop, order.source, order.command) as tree,
        ):
            shutil.rmtree(out := workshop / "out", ignore_errors=True)
            out.mkdir()
            began = out.stat().st_mtime
            if order.command:
                self._run_command(order, layers, workshop)
            else:
                self._make_wheel(order, layers, workshop, isolated)
            fresh = [w for p in _WHEEL_PLACES for w in (tree / order.home).glob(p) if w.stat().st_mtime > began]
            site = entry / "site-packages"
            if wheels := list(map(str, sorted(out.glob("*.whl")) or fresh)):
                what = f"Installing the build of {order.label}"
                install(self.supervisor, what, layers.interpreter.path, site, ["--no-cache", *wheels], workshop)
            elif any(out.iterdir()):
                shutil.move(out, site)
            elif filled := _installed_by_command(workshop / "python"):
                shutil.move(filled, site)
            else:
                shutil.copytree(tree, entry / "tree", symlinks=True, ignore=shutil.ignore_patterns(".git"))
                (entry / "libraries.json").write_text(json.dumps(library_folders(tree, order.source.files)))

    def _make_wheel(self, order: BuildRequest, layers: Layers, workshop: Path, isolated: bool) -> None:
        what, folder = f"Building {order.label}", workshop / "tree" / order.place
        arguments: list[str | Path] = ["build", "--wheel", "--out-dir", workshop / "out", folder]
        advice = "\nFix the build, give your own command with --build, or import the source with --no-build."
        try:
            if isolated:
                try:
                    return uv(self.supervisor, what, [*arguments, "--python", layers.interpreter.path], folder)
                except BuildError as error:
                    # An older setup.py may import what it does not declare, and offline nothing can be fetched.
                    if not re.search("ModuleNotFoundError|Failed to (resolve|fetch|install)", str(error)):
                        raise
            needs = [*order.project.build_requires, *(["setuptools>=70.1"] if order.project.setup_text else [])]
            python, variables = self._throwaway_python(layers, workshop, needs)
            uv(self.supervisor, what, [*arguments, "--python", python, "--no-build-isolation"], folder, **variables)
        except BuildError as error:
            raise BuildError(f"{error}{advice}") from None

    def _run_command(self, order: BuildRequest, layers: Layers, workshop: Path) -> None:
        assert order.command
        needs = ["pip"] if re.search(r"(?<!uv )\bpip", order.command) else []
        python, variables = self._throwaway_python(layers, workshop, needs)
        values = {"commit": order.commit, "out": str(workshop / "out"), "python": str(python)}
        command = re.sub(r"\{(commit|out|python)\}", lambda match: shlex.quote(values[match[1]]), order.command)
        what = f"Building {order.label} with `{redact(order.command)}`"
        try:
            self.supervisor.build_step(what, ["sh", "-c", command], workshop / "tree" / order.home, variables)
        except BuildError as error:
            if "{commit}" in order.command and order.commit.endswith("-dirty"):
                raise BuildError(f"{error}\nThe working tree has edits. Commit them, or give --head.") from None
            raise

    def _throwaway_python(self, layers: Layers, workshop: Path, needs: list[str]) -> tuple[Path, dict[str, str]]:
        """An environment that sees the project's packages, and takes whatever a build installs in its stead."""
        tools = layers.copy()
        unchosen = [
            n
            for n in parse_requirements(needs, "build-system")
            if not (_FRAMEWORKS.match(n.name) and layers.find(n.name))
        ]
        tools.add(Wanted(unchosen), self.announce)
        prefix = workshop / "python"
        shutil.rmtree(prefix, ignore_errors=True)
        arguments: list[str | Path] = ["venv", "--no-project", "--python", layers.interpreter.path, prefix]
        uv(self.supervisor, "Making an environment to build in", arguments, workshop)
        seen = [*tools.folders, *(path for path in layers.interpreter.search if path.name.endswith("-packages"))]
        lines = [f"import site; site.addsitedir({str(folder)!a})\n" for folder in seen]
        (next(prefix.glob("lib/*/site-packages")) / "_abreast.pth").write_text("".join(lines))
        for name in ("pip", "pip3"):
            (prefix / "bin" / name).write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
            (prefix / "bin" / name).chmod(0o755)
        variables = activated(layers.interpreter, tools.folders, without_git_locators(os.environ))
        variables |= {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix / 'bin'}{os.pathsep}{variables['PATH']}"}
        return prefix / "bin" / "python", variables


def _installed_by_command(prefix: Path) -> Path | None:
    """The throwaway environment's packages, if the project is among them and not just linked to."""
    for site in prefix.glob("lib/*/site-packages"):
        local = [
            found for found in distributions(site) if found.read_text("direct_url.json") or found.read_text("PKG-INFO")
        ]
        if local and not any(map(editable_source, local)):
            for ours in [*site.glob("_abreast.pth"), *site.glob("_virtualenv.*")]:
                ours.unlink()
            return site
    return None

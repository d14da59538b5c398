"""Builds a version of the project, and caches the result by the content of its source."""

import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.common.digests import digest
from abreast.common.errors import BuildError
from abreast.environments.build_dir import checkout_for_build, library_folders
from abreast.environments.cache import Cache
from abreast.environments.dependencies import PackageLayers, distributions
from abreast.environments.git import without_git_locators
from abreast.environments.installer import install, run_uv
from abreast.environments.interpreters import editable_source
from abreast.environments.project import Project
from abreast.environments.requirements import PackageRequest, parse_requirements
from abreast.environments.side import activated_variables
from abreast.environments.source import Source, is_within
from abreast.environments.supervisor import Supervisor

logger = logging.getLogger(__name__)

# An extension must be compiled against the very framework that it will run with.
_FRAMEWORKS = re.compile(r"""^\s*(?:import |from )?(torch|jaxlib|tensorflow)(?![\w-])""", re.MULTILINE)
_BUILD_VARIABLES = re.compile(r"CC|CXX|DEBUG|\w*FLAGS|(CMAKE|USE|BUILD|TORCH_CUDA)_\w+|CUDA_HOME")
_WHEEL_PATTERNS = ("*.whl", "dist/*.whl", "wheelhouse/*.whl", "target/wheels/*.whl", "*/dist/*.whl")
# uv prints these if a setup.py imports what it does not declare, or if the build's tools cannot be fetched.
_ISOLATION_ERRORS = re.compile("ModuleNotFoundError|Failed to (resolve|fetch|install)")
_SETUPTOOLS = "setuptools>=70.1"  # the first that builds wheels without the package `wheel`


class ProjectBuild(NamedTuple):
    site_packages: Path | None  # the installed package
    tree: Path | None  # or else the source, with what was built inside it
    library_folders: list[Path]  # of the shared libraries in that tree


class BuildRequest(NamedTuple):
    label: str
    source: Source
    project: Project
    project_folder: Path  # within the source
    home: Path  # where a command runs, within the source
    command: str | None
    benchmarks: Sequence[str]  # the files and folders of benchmark code, whose edits need no new build

    def is_benchmark(self, path: str) -> bool:
        return path.endswith(".py") and is_within(path, self.benchmarks)

    @property
    def has_edits(self) -> bool:
        return not all(map(self.is_benchmark, self.source.edited))

    @property
    def uses_commit(self) -> bool:
        return "{commit}" in (self.command or "")

    @property
    def commit(self) -> str:
        """The value of `{commit}`. Its `-dirty` keeps a command from fetching a wheel that lacks the edits."""
        commit = self.source.commit or "none"
        return f"{commit}-dirty" if self.has_edits else commit


class ProjectBuilder(NamedTuple):
    cache: Cache
    supervisor: Supervisor
    announce: Callable[[str], None]

    def build(self, request: BuildRequest, layers: PackageLayers) -> ProjectBuild:
        """Return the build from the cache, after making it if it is not there."""
        frameworks = _FRAMEWORKS.findall("\n".join([*request.project.build_requires, request.project.setup_text]))
        versions = {name: package.version for name in [*frameworks, "numpy"] if (package := layers.find(name))}
        is_isolated = versions.keys().isdisjoint(frameworks)
        inputs = _build_inputs(request, layers, versions)
        name = f"build-{digest(*inputs.values())}"
        if self.cache.has(name):
            logger.info("The build of %s is taken from the cache, because its inputs are unchanged.", request.label)
        entry = self.cache.entry(name, lambda entry: self._build_into(entry, request, layers, is_isolated, inputs))
        tree = entry / "tree"
        if not tree.exists():
            return ProjectBuild(entry / "site-packages", None, [])
        folders = json.loads((entry / "libraries.json").read_text())
        return ProjectBuild(None, tree, [tree / folder for folder in folders])

    def _build_into(
        self, entry: Path, request: BuildRequest, layers: PackageLayers, is_isolated: bool, inputs: dict[str, object]
    ) -> None:
        subfolder = f": {request.project_folder}" if request.project_folder.parts else ""
        self.announce(f"Building {request.label}{subfolder}")
        # The entry keeps its old name, because compiler caches are keyed by this path.
        with self.cache.exclusive(f"workshop-{digest(request.source.folder)}") as build_dir:
            _log_cache_miss(request, inputs, build_dir)
            with checkout_for_build(build_dir, request.source, request.command):
                out = build_dir / "out"
                shutil.rmtree(out, ignore_errors=True)
                out.mkdir()
                started = out.stat().st_mtime
                if request.command:
                    self._run_command(request, layers, build_dir)
                else:
                    self._build_wheel(request, layers, build_dir, is_isolated)
                self._collect_output(entry, request, layers, build_dir, started)

    def _collect_output(
        self, entry: Path, request: BuildRequest, layers: PackageLayers, build_dir: Path, started: float
    ) -> None:
        """Put what the build made into the cache entry: a wheel, loose files, an installation or the whole tree."""
        out = build_dir / "out"
        tree = build_dir / "tree"
        site_packages = entry / "site-packages"
        if wheels := sorted(out.glob("*.whl")) or _wheels_since(started, tree / request.home):
            logger.debug("Installing what the build made: %s.", ", ".join(wheel.name for wheel in wheels))
            step = f"Installing the build of {request.label}"
            arguments = ["--no-cache", *map(str, wheels)]
            install(self.supervisor, step, layers.interpreter.path, site_packages, arguments, build_dir)
        elif any(out.iterdir()):
            logger.debug("The build made no wheel, so the files in {out} are used.")
            shutil.move(out, site_packages)
        elif installed := _installed_by_command(build_dir / "python"):
            logger.debug("The build made no wheel, so what its command installed is used.")
            shutil.move(installed, site_packages)
        else:
            logger.debug("The build made no wheel and installed nothing, so its whole checkout is used.")
            shutil.copytree(tree, entry / "tree", symlinks=True, ignore=shutil.ignore_patterns(".git"))
            (entry / "libraries.json").write_text(json.dumps(library_folders(tree, request.source.files)))

    def _build_wheel(self, request: BuildRequest, layers: PackageLayers, build_dir: Path, is_isolated: bool) -> None:
        folder = build_dir / "tree" / request.project_folder

        def uv_build(options: list[str | Path], variables: dict[str, str]) -> None:
            arguments = ["build", "--wheel", "--out-dir", str(build_dir / "out"), str(folder), *options]
            run_uv(self.supervisor, f"Building {request.label}", arguments, folder, variables)

        def build_isolated() -> bool:
            try:
                uv_build(["--python", layers.interpreter.path], {})
            except BuildError as error:
                if _ISOLATION_ERRORS.search(str(error)):
                    return False
                raise
            return True

        try:
            if is_isolated and build_isolated():
                return
            reason = "an isolated build lacked a package" if is_isolated else "it needs the environment's framework"
            logger.info("%s is built without isolation, because %s.", request.label, reason)
            tools = list(request.project.build_requires)
            if request.project.setup_text:
                tools.append(_SETUPTOOLS)
            python, variables = self._make_build_environment(layers, build_dir, tools)
            uv_build(["--python", python, "--no-build-isolation"], variables)
        except BuildError as error:
            advice = "Fix the build, give your own command with --build, or import the source with --no-build."
            raise BuildError(f"{error}\n{advice}") from None

    def _run_command(self, request: BuildRequest, layers: PackageLayers, build_dir: Path) -> None:
        assert request.command
        tools = ["pip"] if re.search(r"(?<!uv )\bpip", request.command) else []
        python, variables = self._make_build_environment(layers, build_dir, tools)
        values = {"commit": request.commit, "out": str(build_dir / "out"), "python": str(python)}
        command = re.sub(r"\{(commit|out|python)\}", lambda match: shlex.quote(values[match[1]]), request.command)
        step = f"Building {request.label} with `{request.command}`"
        try:
            self.supervisor.run_step(step, ["sh", "-c", command], build_dir / "tree" / request.home, variables)
        except BuildError as error:
            if request.uses_commit and request.has_edits:
                raise BuildError(f"{error}\nThe working tree has edits. Commit them, or give --head.") from None
            raise

    def _make_build_environment(
        self, layers: PackageLayers, build_dir: Path, tools: list[str]
    ) -> tuple[Path, dict[str, str]]:
        """Make a temporary venv that sees the side's packages, and receives whatever the build installs.

        Return its interpreter and the variables that activate it.
        """
        interpreter = layers.interpreter
        tool_layers = layers.copy()
        requirements = [
            requirement
            for requirement in parse_requirements(tools, "build-system")
            if not (_FRAMEWORKS.match(requirement.name) and layers.find(requirement.name))
        ]
        tool_layers.add(PackageRequest(requirements), "the build")

        venv = build_dir / "python"
        shutil.rmtree(venv, ignore_errors=True)
        arguments: list[str | Path] = ["venv", "--no-project", "--python", interpreter.path, venv]
        run_uv(self.supervisor, "Making an environment to build in", arguments, build_dir)
        visible = [*tool_layers.folders, *(path for path in interpreter.search_path if path.name.endswith("-packages"))]
        lines = [f"import site; site.addsitedir({str(folder)!a})\n" for folder in visible]
        (next(venv.glob("lib/*/site-packages")) / "_abreast.pth").write_text("".join(lines))
        for name in ("pip", "pip3"):
            script = venv / "bin" / name
            script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
            script.chmod(0o755)

        variables = activated_variables(interpreter, tool_layers.folders, without_git_locators(os.environ))
        variables |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv / 'bin'}{os.pathsep}{variables['PATH']}"}
        return venv / "bin" / "python", variables


def _build_inputs(request: BuildRequest, layers: PackageLayers, versions: dict[str, str]) -> dict[str, object]:
    """Return everything that a build depends on, under the names that the log gives them."""
    return {
        "the source": {path: entry for path, entry in request.source.files.items() if not request.is_benchmark(path)},
        "the build command": [
            request.project_folder,
            request.home,
            request.command,
            request.uses_commit and request.commit,
        ],
        "the interpreter or a framework's version": [layers.interpreter.path, layers.interpreter.abi, versions],
        "a compiler variable": {name: value for name, value in os.environ.items() if _BUILD_VARIABLES.fullmatch(name)},
    }


def _log_cache_miss(request: BuildRequest, inputs: dict[str, object], build_dir: Path) -> None:
    """Log how the inputs differ from those of the project's last build, and record them for the next."""
    record = build_dir / f"inputs-{digest(request.project_folder)}.json"
    digests = {name: digest(value) for name, value in inputs.items()}
    try:
        last_digests = json.loads(record.read_text())
    except OSError, ValueError:
        reason = "no earlier build of this project is recorded"
    else:
        if changed := [name for name in digests if digests[name] != last_digests.get(name)]:
            reason = f"{' and '.join(changed)} changed since the last build"
        else:
            reason = "the last build with these inputs failed or was removed"
    logger.info("The build of %s is not in the cache, because %s.", request.label, reason)
    record.write_text(json.dumps(digests))


def _wheels_since(started: float, folder: Path) -> list[Path]:
    return [wheel for pattern in _WHEEL_PATTERNS for wheel in folder.glob(pattern) if wheel.stat().st_mtime > started]


def _installed_by_command(venv: Path) -> Path | None:
    """Return the venv's site-packages, if the build command installed the project there as a real copy."""
    for site_packages in venv.glob("lib/*/site-packages"):
        local = [
            distribution
            for distribution in distributions(site_packages)
            if distribution.read_text("direct_url.json") or distribution.read_text("PKG-INFO")
        ]
        if local and not any(map(editable_source, local)):
            for scaffolding in [*site_packages.glob("_abreast.pth"), *site_packages.glob("_virtualenv.*")]:
                scaffolding.unlink()
            return site_packages
    return None

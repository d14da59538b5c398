"""Turns what the user asked to compare into sides that are built and know where their imports come from."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from abreast.common.digests import digest
from abreast.environments.builder import BuildOptions, EnvironmentBuilder, SideRequest, SourceTree
from abreast.environments.builds import ProjectBuilder
from abreast.environments.cache import Cache
from abreast.environments.checkout import check_out
from abreast.environments.compiler_caches import cache_variables, code_digests
from abreast.environments.data_files import differing_data, redirects
from abreast.environments.dependencies import PackageLayers
from abreast.environments.installer import list_versions
from abreast.environments.interpreters import Interpreter
from abreast.environments.needs import SideNeeds
from abreast.environments.requirements import PackageRequest, parse_requirements
from abreast.environments.side import ImportRules, Side, worker_variables
from abreast.environments.source import Source, changed_files, working_tree
from abreast.environments.suite import Suite, is_environment
from abreast.environments.supervisor import Supervisor
from abreast.environments.untracked import UntrackedFiles
from abreast.results.sides import SideFacts

logger = logging.getLogger(__name__)

_PIP = "pip>=21.2"  # the first with `pip index versions`


class SidePreparer:
    def __init__(
        self, options: BuildOptions, cache: Cache, supervisor: Supervisor, announce: Callable[[str], None]
    ) -> None:
        self.cache = cache
        self._options = options
        self._supervisor = supervisor
        self._announce = announce
        self._bytecode = cache.shared_folder("bytecode")
        self._remove_stale_bytecode(options.root)

    def check_out(self, source: Source) -> SourceTree:
        """Check a version out in the cache, where later edits do not reach it."""
        root = self._options.root
        tree = self.cache.workspace(f"source-{digest(root)}") / root.name
        check_out(source, tree, clean=True)
        self._remove_stale_bytecode(tree)
        return SourceTree(tree, source)

    def sides(
        self, requests: Sequence[SideRequest], suite: Suite, suite_tree: Path, with_packages: Sequence[str]
    ) -> list[Side]:
        """Build a side for each request.

        The benchmarks are read from `suite_tree`, and need `with_packages`, which come from `--with`.
        """
        builders = self._build_projects(requests, suite, suite_tree)
        suite_requirements = parse_requirements(sorted(suite.requirements), "The suite")
        for builder in builders:
            needs = SideNeeds(builder, builders, self._options.root, self._supervisor)
            needs.install(suite_requirements, parse_requirements(with_packages, "--with"))

        modules = {name for builder in builders for name in builder.project_modules} - sys.stdlib_module_names
        packages = _compared_packages(builders)
        data = self._differing_data(requests, suite, suite_tree)
        return [self._side(builder, modules, packages, data, suite, suite_tree) for builder in builders]

    def bare_side(self, interpreter: Interpreter, suite: Suite, with_packages: Sequence[str]) -> Side:
        """Return a side that runs the interpreter as it is, in the current folder, without building a project."""
        cwd = Path.cwd().resolve()
        layers = self._layers(interpreter, cwd)
        layers.add(PackageRequest(parse_requirements(with_packages, "--with")), "--with")
        rules = ImportRules(cwd, layers.folders, pins={}, checkouts=[], installed={}, libraries=[], uses_launcher=False)
        facts: SideFacts = {"label": "this machine", **_environment_facts(layers)}
        return Side(interpreter.path, cwd, cwd, self._variables(interpreter, rules, suite), facts)

    def published_versions(self, interpreter: Interpreter, name: str, options: Sequence[str]) -> list[Version]:
        """Return the versions of a package that the index has for an interpreter, oldest first."""
        layers = self._layers(interpreter, self._options.root)
        layers.add(PackageRequest([Requirement(_PIP)]), "listing versions")
        return sorted(map(Version, list_versions(self._supervisor, interpreter.path, layers.folders, name, options)))

    @cached_property
    def _working_tree(self) -> Source:
        return working_tree(self._options.root, self._options.git)

    @cached_property
    def _untracked(self) -> UntrackedFiles:
        return UntrackedFiles(self._working_tree)

    def _layers(self, interpreter: Interpreter, cwd: Path) -> PackageLayers:
        return PackageLayers(interpreter, self.cache, self._supervisor, cwd, self._announce)

    def _build_projects(
        self, requests: Sequence[SideRequest], suite: Suite, suite_tree: Path
    ) -> list[EnvironmentBuilder]:
        options = self._options._replace(benchmarks=suite.code_in(suite_tree))
        if suite.project and not options.project:
            options = options._replace(project=suite.project.relative_to(suite_tree))
        if (first := requests[0].code.source) and (last := requests[-1].code.source):
            sources = [source for request in requests if (source := request.code.source)]
            uncommon = {path for source in sources for path in changed_files(source, self._working_tree)}
            options = options._replace(changed_files=changed_files(first, last), uncommon_files=sorted(uncommon))
        project_builder = ProjectBuilder(self.cache, self._supervisor, self._announce)
        builders = []
        for request in requests:
            layers = self._layers(request.interpreter, options.root / options.home)
            builder = EnvironmentBuilder(request, options, layers, project_builder)
            builder.prepare()
            builders.append(builder)
        return builders

    def _differing_data(self, requests: Sequence[SideRequest], suite: Suite, suite_tree: Path) -> list[str]:
        sources = {request.code.tree: request.code.source for request in requests if request.code.source}
        if not sources:
            return []
        suite_source = sources.get(suite_tree) or self._working_tree
        return differing_data(sources.values(), suite_source, suite.code_in(suite_tree))

    def _side(
        self,
        builder: EnvironmentBuilder,
        modules: set[str],
        packages: list[str],
        data: list[str],
        suite: Suite,
        suite_tree: Path,
    ) -> Side:
        """Return the finished side.

        `modules` are the project's on any side, `packages` are those to report, and the files in `data` differ.
        """
        request, options = builder.request, self._options
        source = request.code.source
        if not source and options.git:
            source = self._working_tree
        facts: SideFacts = {
            "label": request.label,
            "commit": source.commit if source else None,
            "uncommitted": source.has_edits if source else None,
            "project": builder.describe_origin(),
            "benchmark_code": [path.as_posix() for path in suite.code_in(suite_tree)],
            **_environment_facts(builder.layers),
            "packages": {name: version for name in packages if (version := builder.version_of(name))},
        }
        rules = self._import_rules(builder, modules, suite, suite_tree)
        rules = rules._replace(redirects=redirects(data, suite_tree, request.code.tree))
        if request.code.source and builder.origin == "source":
            self._untracked.lend_libraries(request.code.source, builder.tree, request.label)
        variables = self._variables(request.interpreter, rules, suite) | self._compiler_caches(builder, source, suite)
        if "ASV" in suite.variables:
            variables |= _asv_variables(builder.tree, facts["commit"], request.interpreter)
        lock_file = builder.lock.path.relative_to(builder.lock.tree).as_posix() if builder.lock else None
        folder = builder.tree / options.home
        return Side(request.interpreter.path, self._cwd_in(suite_tree), folder, variables, facts, lock_file)

    def _compiler_caches(self, builder: EnvironmentBuilder, source: Source | None, suite: Suite) -> dict[str, str]:
        interpreter = builder.request.interpreter
        code: object
        if source:
            code = source.files_without_results
        else:  # A folder outside git may hold anything, so only the project's modules are read.
            names = [name + suffix for name in sorted(builder.project_modules) for suffix in ("", ".py")]
            code = code_digests(folder / name for folder in builder.import_roots for name in names)
        builds = [folder for folder in builder.import_roots if not folder.is_relative_to(builder.request.code.tree)]
        packages = [interpreter.path, interpreter.packages, builder.layers.folders]
        return cache_variables(self.cache, code, code_digests(suite.code), builds, packages)

    def _import_rules(
        self, builder: EnvironmentBuilder, modules: set[str], suite: Suite, suite_tree: Path
    ) -> ImportRules:
        pins: dict[str, list[Path]] = {}
        if builder.import_roots:
            # A module that only another side has must fail here, not fall through to an editable install of that side.
            folders = [*builder.import_roots, *builder.layers.folders]
            pins = dict.fromkeys(sorted(modules - builder.installed_modules.keys()), folders)
        return ImportRules(
            tree=builder.tree,
            paths=list(dict.fromkeys([*builder.import_roots, *builder.extra_paths, *builder.layers.folders])),
            pins=pins,
            checkouts=[tree for tree in dict.fromkeys([suite_tree, self._options.root]) if tree != builder.tree],
            installed=builder.installed_modules,
            libraries=builder.library_folders,
            sources=builder.source_roots,
            exempt=[*suite.code, *builder.shared_folders],
        )

    def _cwd_in(self, tree: Path) -> Path:
        """Return the folder of the tree that corresponds to the user's current folder."""
        cwd, root = Path.cwd().resolve(), self._options.root
        folder = tree / (cwd.relative_to(root) if cwd.is_relative_to(root) else self._options.home)
        return folder if folder.is_dir() else tree

    def _variables(self, interpreter: Interpreter, rules: ImportRules, suite: Suite) -> dict[str, str]:
        unpinned = worker_variables(interpreter, rules, suite, self.cache, self._bytecode)
        return {name: value for name, value in {**unpinned, **self._options.pinning}.items() if value is not None}

    def _remove_stale_bytecode(self, tree: Path) -> None:
        """Remove the cached bytecode that is no newer than its source.

        Python dates bytecode in whole seconds, and would miss a change of the same size within one.
        """
        bytecode = self._bytecode / tree.relative_to(tree.anchor)
        for parent, folders, names in os.walk(bytecode):
            source_folder = tree / os.path.relpath(parent, bytecode)
            folders[:] = [name for name in folders if not is_environment(source_folder / name)]
            for name in names:
                compiled = Path(parent, name)
                source = source_folder / f"{name.partition('.')[0]}.py"
                with contextlib.suppress(OSError):
                    if source.stat().st_mtime_ns >= compiled.stat().st_mtime_ns:
                        compiled.unlink()


def _asv_variables(tree: Path, commit: str | None, interpreter: Interpreter) -> dict[str, str]:
    """Return those of asv's variables that depend on the side."""
    variables = {
        "ASV_BUILD_DIR": str(tree),
        "ASV_ENV_DIR": interpreter.prefix,
        "ASV_ENV_NAME": f"existing-py{interpreter.markers['python_version']}",
    }
    if commit:
        variables["ASV_COMMIT"] = commit
    return variables


def _environment_facts(layers: PackageLayers) -> SideFacts:
    return {
        "python": str(layers.interpreter.path),
        "python_version": layers.interpreter.version,
        "environment": layers.interpreter.chosen_as,
        # In reverse, so that the topmost layer's version is the one that stays.
        "added_packages": {package.name: package.version for package in reversed(layers.added_distributions())},
    }


def _compared_packages(builders: Sequence[EnvironmentBuilder]) -> list[str]:
    """Return the packages that `--env` names or that were added to any side, with one spelling of each name.

    A side whose environment already has such a package installs nothing, but its version must still be reported.
    """
    spellings: dict[str, str] = {}
    for builder in builders:
        named = filter(None, map(builder.layers.find, sorted(builder.layers.named_packages)))
        for package in [*named, *builder.layers.added_distributions()]:
            spellings.setdefault(canonicalize_name(package.name), package.name)
    return list(spellings.values())

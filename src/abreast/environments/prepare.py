"""From what the user asked to compare, to sides that are built and know where their imports come from."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.environments.builder import BuildOptions, EnvironmentBuilder, SideRequest, SourceTree
from abreast.environments.builds import Builder
from abreast.environments.cache import Cache
from abreast.environments.checkout import check_out
from abreast.environments.dependencies import Layers, distributions
from abreast.environments.installer import versions
from abreast.environments.interpreters import Interpreter
from abreast.environments.requirements import Wanted, parse_requirements
from abreast.environments.side import Imports, Side, variables
from abreast.environments.source import Source, changed_files, working_tree
from abreast.environments.suite import Suite, is_environment
from abreast.environments.supervisor import Supervisor
from abreast.results.sides import SideFacts


class SidePreparer:
    def __init__(
        self, plan: BuildOptions, cache: Cache, supervisor: Supervisor, announce: Callable[[str], None]
    ) -> None:
        self._plan, self.cache, self._supervisor, self._announce = plan, cache, supervisor, announce
        self._bytecode = cache.shared("bytecode")
        self._forget_stale_bytecode(plan.root)

    def copy(self, version: Source) -> SourceTree:
        """Check a version out in the cache, where later edits do not reach it."""
        root = self._plan.root
        tree = self.cache.workspace(f"source-{digest(root)}") / root.name
        check_out(version, tree, clean=True)
        self._forget_stale_bytecode(tree)
        return SourceTree(tree, version)

    def sides(self, requests: Sequence[SideRequest], suite: Suite, suite_tree: Path, also: Sequence[str]) -> list[Side]:
        """`suite_tree` is the copy of the source from which the benchmarks are read, and `also` what they need."""
        first, last = requests[0].code.source, requests[-1].code.source
        plan = self._plan._replace(
            project=self._plan.project or (suite.project and suite.project.relative_to(suite_tree)),
            benchmarks=suite.code_in(suite_tree),
            changed=changed_files(first, last) if first and last else (),
        )
        builder = Builder(self.cache, self._supervisor, self._announce)
        drafts = [
            EnvironmentBuilder(
                request, plan, Layers(request.interpreter, self.cache, self._supervisor, plan.root / plan.home), builder
            )
            for request in requests
        ]
        tools = parse_requirements(sorted(suite.requirements), "The suite")
        for draft in drafts:
            needs = _unmet(draft, drafts, tools) + parse_requirements(also, "--with")
            needs = [need for need in needs if canonicalize_name(need.name) not in draft.layers.chosen]
            draft.layers.add(Wanted(needs), self._announce)
        names = {name for draft in drafts for name in draft.names} - sys.stdlib_module_names
        sides = [self._side(draft, names, suite, suite_tree) for draft in drafts]
        compared = _compared_packages(drafts)
        for side, draft in zip(sides, drafts, strict=True):
            side.facts["packages"] = {name: version for name in compared if (version := draft.version_of(name))}
        return sides

    def bare_side(self, interpreter: Interpreter, suite: Suite, also: Sequence[str]) -> Side:
        """The interpreter as it is, in the current folder, with no project built or pinned."""
        here = Path.cwd().resolve()
        layers = Layers(interpreter, self.cache, self._supervisor, here)
        layers.add(Wanted(parse_requirements(also, "--with")), self._announce)
        imports = Imports(here, layers.folders, {}, [], {}, [])
        found = self._variables(interpreter, imports, suite)
        return Side(interpreter.path, here, here, found, {"label": "this machine", **_environment(interpreter, layers)})

    def published(self, interpreter: Interpreter, name: str, options: Sequence[str]) -> list[Version]:
        """The versions of a package that the index has for an interpreter, oldest first."""
        layers = Layers(interpreter, self.cache, self._supervisor, self._plan.root)
        layers.add(Wanted([Requirement("pip>=21.2")]), self._announce)
        return sorted(map(Version, versions(self._supervisor, interpreter.path, layers.folders, name, options)))

    def _side(self, draft: EnvironmentBuilder, names: set[str], suite: Suite, suite_tree: Path) -> Side:
        request, layers, (root, git, home, *_) = draft.request, draft.layers, self._plan
        # A name that only another side has must fail here, not fall through to an editable install of that side.
        own = [*draft.roots, *layers.folders]
        pins = {name: own for name in sorted(names - draft.installed.keys()) if draft.roots}
        paths = list(dict.fromkeys([*draft.roots, *draft.more_roots, *layers.folders]))
        checkouts = [tree for tree in dict.fromkeys([suite_tree, root]) if tree != draft.tree]
        imports = Imports(draft.tree, paths, pins, checkouts, draft.installed, draft.libraries)
        version = request.code.source or (git and working_tree(root, git))
        facts: SideFacts = {
            "label": request.label,
            "commit": version.commit if version else None,
            "uncommitted": version.has_edits if version else None,
            "project": draft.how,
            "benchmark_code": [path.as_posix() for path in suite.code_in(suite_tree)],
            **_environment(request.interpreter, layers),
        }
        here = Path.cwd().resolve()
        cwd = suite_tree / (here.relative_to(root) if here.is_relative_to(root) else home)
        found = self._variables(request.interpreter, imports, suite)
        return Side(request.interpreter.path, cwd if cwd.is_dir() else suite_tree, draft.tree / home, found, facts)

    def _variables(self, interpreter: Interpreter, imports: Imports, suite: Suite) -> dict[str, str]:
        found = {**variables(interpreter, imports, suite, self.cache.folder, self._bytecode), **self._plan.pinning}
        return {name: value for name, value in found.items() if value is not None}

    def _forget_stale_bytecode(self, tree: Path) -> None:
        """Python dates bytecode in whole seconds, and would miss a change of the same size within one."""
        stored = self._bytecode / tree.relative_to(tree.anchor)
        for place, folders, names in os.walk(stored):
            source = tree / os.path.relpath(place, stored)
            folders[:] = [name for name in folders if not is_environment(source / name)]
            for name in names:
                with contextlib.suppress(OSError):
                    compiled = Path(place, name)
                    if (source / f"{name.partition('.')[0]}.py").stat().st_mtime_ns >= compiled.stat().st_mtime_ns:
                        compiled.unlink()


def _environment(interpreter: Interpreter, layers: Layers) -> SideFacts:
    return {
        "python": str(interpreter.path),
        "python_version": interpreter.version,
        "environment": interpreter.why,
        "added_packages": {d.name: d.version for folder in layers.folders[::-1] for d in distributions(folder)},
    }


def _compared_packages(drafts: Sequence[EnvironmentBuilder]) -> list[str]:
    """Return the packages that `--env` names or that were added to any side, with one spelling of each name.

    A side whose environment already has such a package installs nothing, but its version must still be reported.
    """
    spellings: dict[str, str] = {}
    for draft in drafts:
        added = [package for folder in draft.layers.folders for package in distributions(folder)]
        for package in [*filter(None, map(draft.layers.find, sorted(draft.layers.chosen))), *added]:
            spellings.setdefault(canonicalize_name(package.name), package.name)
    return list(spellings.values())


def _unmet(
    draft: EnvironmentBuilder, drafts: Sequence[EnvironmentBuilder], tools: list[Requirement]
) -> list[Requirement]:
    """Where the sides ask for the same, whichever version the environment has is the user's choice."""
    others = [other.declared + other.listed for other in drafts if not other.how.startswith("installed")]
    differing = [need for need in draft.declared + draft.listed if not all(need in needs for needs in others)]
    absent = [need for need in draft.declared + tools if need.extras or not draft.layers.find(need.name)]
    for need in differing + absent:
        if canonicalize_name(need.name) in draft.private - draft.layers.chosen and not draft.layers.is_met(need):
            raise UsageError(
                f"{draft.request.label} needs {need} from [tool.uv.sources], and the index may hold a stranger's "
                "package of that name. Install it into the environment first."
            )
    return differing + absent

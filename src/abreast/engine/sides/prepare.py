"""From what the user asked to compare, to sides that are built and know where their imports come from."""

import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.engine.sides import dependencies
from abreast.engine.sides.builds import Builder, Order
from abreast.engine.sides.cache import Cache, digest
from abreast.engine.sides.checkout import check_out
from abreast.engine.sides.dependencies import Layers, Wanted, applying, distributions, parse_requirements
from abreast.engine.sides.git import Git
from abreast.engine.sides.interpreters import Interpreter, editable_source
from abreast.engine.sides.project import Project, find_project, module_names
from abreast.engine.sides.side import Imports, Side, variables
from abreast.engine.sides.source import Source, working_tree
from abreast.engine.suite import Suite
from abreast.engine.supervisor import Supervisor


class Code(NamedTuple):
    """A version of the source, and the folder that holds it."""

    tree: Path
    source: Source | None = None  # None: the checkout, used where it is


class Request(NamedTuple):
    label: str
    code: Code
    interpreter: Interpreter
    env: str | None = None
    as_installed: bool = False  # the interpreter's own copy of the project is the thing to measure


class Options(NamedTuple):
    build: str | bool
    project: Path | None  # within the checkout
    pythonpath: Sequence[str]
    extras: Sequence[str]
    requirements: Sequence[str]


@dataclass
class _Draft:
    request: Request
    layers: Layers
    tree: Path
    roots: list[Path] = field(default_factory=list)  # where the project's own modules are
    names: set[str] = field(default_factory=set)
    installed: set[str] = field(default_factory=set)
    declared: list[Requirement] = field(default_factory=list)
    listed: list[Requirement] = field(default_factory=list)  # in requirements.txt
    how: str = "source"


class Preparer:
    def __init__(
        self,
        root: Path,
        home: Path,
        git: Git | None,
        cache: Cache,
        supervisor: Supervisor,
        announce: Callable[[str], None],
    ) -> None:
        """`root` is the checkout, and `home` the project's folder relative to it."""
        self._root, self._home, self._git = root, home, git
        self._cache, self._supervisor, self._announce = cache, supervisor, announce
        self._bytecode = cache.shared("bytecode")
        self._trees = [root]
        supervisor.cleanup.callback(self._forget_bytecode, int(time.time()))

    def copy(self, version: Source) -> Code:
        """Check a version out in the cache, where later edits do not reach it."""
        tree = self._cache.workspace(f"source-{digest(self._root)}") / self._root.name
        check_out(version, tree, clean=True)
        self._trees.append(tree)
        return Code(tree, version)

    def sides(self, requests: Sequence[Request], suite: Suite, suite_tree: Path, options: Options) -> list[Side]:
        """`suite_tree` is the copy of the source from which the benchmarks are read."""
        drafts = [self._draft(request, suite, suite_tree, options) for request in requests]
        tools = parse_requirements(sorted(suite.requirements), "The suite")
        asked = parse_requirements(options.requirements, "The setting `requirements`")
        for draft in drafts:
            # Where the sides ask for the same, whichever version the environment has is the user's choice.
            differing = [
                need
                for need in draft.declared + draft.listed
                if not all(need in other.declared + other.listed for other in drafts if not other.installed)
            ]
            absent = [need for need in draft.declared + tools if need.extras or not draft.layers.find(need.name)]
            needs = [n for n in differing + absent + asked if canonicalize_name(n.name) not in draft.layers.chosen]
            draft.layers.add(Wanted(needs), self._announce)
        names = {name for draft in drafts for name in draft.names} - sys.stdlib_module_names
        return [self._side(draft, names, suite, suite_tree) for draft in drafts]

    def _draft(self, request: Request, suite: Suite, suite_tree: Path, options: Options) -> _Draft:
        layers = Layers(request.interpreter, self._cache, self._supervisor, self._root / self._home)
        draft = _Draft(request, layers, request.code.tree)
        if request.env:
            layers.choose(dependencies.parse_env(request.env), self._announce)
        shared = [p.relative_to(suite_tree) for p in [*suite.folders, *suite.loose] if p.is_relative_to(suite_tree)]
        named = options.project or (suite.project and suite.project.relative_to(suite_tree))
        home = draft.tree / self._home
        project = (
            Project.read(draft.tree / named)
            if named and (draft.tree / named).is_dir()
            else find_project(home, {draft.tree / path for path in shared})
        )
        place = project.folder.relative_to(draft.tree)
        own_names = {name for folder in project.import_roots for name in module_names(folder, False)}
        own_names -= {path.name.removesuffix(".py") for path in shared}

        present = layers.find(project.name) if project.name else None
        link = present and editable_source(present)
        linked_here = bool(link and link.is_relative_to(self._root))
        chosen = bool(project.name and canonicalize_name(project.name) in layers.chosen)
        draft.installed = layers.chosen_modules()
        if present and not linked_here and (chosen or request.as_installed):
            draft.how, draft.installed = f"installed {present.version}", draft.installed | own_names
            return draft

        site = None
        in_place = (linked_here and request.code.source is None and not request.env) or project.name == "abreast"
        if isinstance(options.build, str) or (options.build and project.packaged and not in_place):
            version = request.code.source or working_tree(self._root, self._git)
            benchmarks = tuple(path.as_posix() + ("" if path.suffix == ".py" else "/") for path in shared)
            command = options.build if isinstance(options.build, str) else None
            order = Order(request.label, version, project, place, self._home, command, benchmarks)
            site, built_tree = Builder(self._cache, self._supervisor, self._announce).build(order, layers)
            draft.tree, draft.how = built_tree or draft.tree, "built"

        given = [draft.tree / self._home / path for path in options.pythonpath]
        in_source = [draft.tree / folder.relative_to(request.code.tree) for folder in project.import_roots]
        draft.roots = [site] if site else list(dict.fromkeys([*given, *in_source, draft.tree / self._home]))
        if not (in_place and draft.how == "source"):  # an editable install knows its own way round
            draft.names = {name for folder in draft.roots for name in module_names(folder, bool(site))}
        draft.names -= draft.installed
        draft.roots += [*given, draft.tree / self._home] if site else []
        self._read_requirements(draft, project, site, options.extras)
        return draft

    def _read_requirements(self, draft: _Draft, project: Project, site: Path | None, extras: Sequence[str]) -> None:
        built = distributions(site) if site else []
        texts = [text for distribution in built for text in distribution.requires or []]
        if not built and project.name != "abreast":
            texts = project.dependencies + [text for extra in extras for text in project.extras.get(extra, [])]
        needs = parse_requirements(texts, f"The project in {draft.request.label}")
        own = {canonicalize_name(name) for name in [project.name or "", *(found.name for found in built)]}
        interpreter = draft.request.interpreter
        through = [
            e for n in applying(needs, interpreter, extras) if canonicalize_name(n.name) in own for e in n.extras
        ]
        needs = applying(needs, interpreter, [*extras, *through])
        draft.declared = [need for need in needs if canonicalize_name(need.name) not in own]
        if not texts and (file := project.folder / "requirements.txt").is_file():
            draft.listed = applying(dependencies.listed_requirements(file), interpreter, ())

    def _side(self, draft: _Draft, names: set[str], suite: Suite, suite_tree: Path) -> Side:
        request, layers = draft.request, draft.layers
        paths = [*draft.roots, *layers.folders]
        # A name that only another side has must fail here, not fall through to an editable install of that side.
        sources = draft.roots[:1] if draft.roots and draft.roots[0].name == "site-packages" else draft.roots
        pins = {name: [*sources, *layers.folders] for name in sorted(names - draft.installed) if draft.roots}
        checkouts = [tree for tree in dict.fromkeys([suite_tree, self._root]) if tree != draft.tree]
        imports = Imports(draft.tree, paths, pins, checkouts, sorted(draft.installed))
        version = request.code.source
        facts = {
            "label": request.label,
            "commit": version.commit if version else self._git and self._git.commit("HEAD"),
            "uncommitted": bool(version.changed) if version else None,
            "project": draft.how,
            "python": str(request.interpreter.path),
            "python_version": request.interpreter.version,
            "environment": request.interpreter.why,
            "added_packages": {d.name: d.version for folder in layers.folders[::-1] for d in distributions(folder)},
        }
        here = Path.cwd().resolve()
        cwd = suite_tree / (here.relative_to(self._root) if here.is_relative_to(self._root) else self._home)
        found = variables(request.interpreter, imports, suite, self._cache.folder, self._bytecode)
        return Side(
            request.interpreter.path, cwd if cwd.is_dir() else suite_tree, draft.tree / self._home, found, facts
        )

    def _forget_bytecode(self, began: int) -> None:
        """Python dates bytecode in whole seconds, so after a run this short an edit could go unnoticed."""
        for tree in self._trees if int(time.time()) == began else ():
            stored = self._bytecode / tree.relative_to(tree.anchor)
            for child in stored.iterdir() if stored.is_dir() else ():
                if child.is_file():
                    child.unlink(missing_ok=True)
                elif not (tree / child.name / "pyvenv.cfg").exists():
                    shutil.rmtree(child, ignore_errors=True)

"""Works out one side: which copy of the project it runs, whether that is built, and what it requires."""

from collections.abc import Mapping, Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.common.errors import UsageError
from abreast.environments.builds import Builder, BuildRequest
from abreast.environments.dependencies import Layers, distributions, top_level_modules
from abreast.environments.git import Git
from abreast.environments.interpreters import Interpreter, editable_source, installed
from abreast.environments.project import Project, module_names, packages_below
from abreast.environments.requirements import applying, listed_requirements, parse_env, parse_requirements
from abreast.environments.source import Source, working_tree


class SourceTree(NamedTuple):
    """A version of the source, and the folder that holds it."""

    tree: Path
    source: Source | None = None  # None: the checkout, used where it is


class SideRequest(NamedTuple):
    label: str
    code: SourceTree
    interpreter: Interpreter
    env: str | None = None
    as_installed: bool = False  # the interpreter's own copy of the project is the thing to measure


class BuildOptions(NamedTuple):
    """What all sides have in common. Paths but `root` are relative to a tree."""

    root: Path  # the checkout
    git: Git | None
    home: Path
    project: Path | None
    build: str | bool
    pythonpath: Sequence[str]
    extras: Sequence[str]
    pinning: Mapping[str, str | None]  # variables
    benchmarks: Sequence[Path] = ()
    changed: Sequence[str] = ()  # the files that differ between the sides


class EnvironmentBuilder:
    def __init__(self, request: SideRequest, plan: BuildOptions, layers: Layers, builder: Builder) -> None:
        self.request, self.layers, self._plan, self._builder = request, layers, plan, builder
        self.tree = request.code.tree
        self.how = "source"
        self.roots: list[Path] = []  # hold the project's own modules
        self.more_roots: list[Path] = []  # hold what is not part of the package
        self.libraries: list[Path] = []
        self.names: set[str] = set()
        self.declared: list[Requirement] = []
        self.listed: list[Requirement] = []  # in requirements.txt
        if request.env:
            layers.choose(parse_env(request.env), builder.announce)
        self.installed = dict.fromkeys(layers.chosen_modules(), layers.search)

        self._others = packages_below(self.tree, [self.tree / path for path in plan.benchmarks])
        project = self._main_project()
        self.private = project.private | Project.read(self.tree).private
        self._own = {project.name or ""}
        if not self._take_installed(project):
            self._take_source(project)

    def version_of(self, name: str) -> str | None:
        """Return the version of a package that this side runs, or "source" for its own code that has no build."""
        if canonicalize_name(name) in self._own and not self.how.startswith("installed"):
            built = installed(name, self.roots) if self.how == "built" else None
            return built.version if built else "source"
        present = self.layers.find(name)
        return present.version if present else None

    def _main_project(self) -> Project:
        plan = self._plan
        if plan.project and (self.tree / plan.project).is_dir():
            return Project.read(self.tree / plan.project)
        project = Project.read(self.tree / plan.home)
        below = [other for other in self._others if project.folder in other.folder.parents]
        has_code = project.name and project.modules - {path.stem for path in plan.benchmarks}
        if project.packaged or has_code or not below:
            return project
        nearest = [other for other in below if len(other.folder.parts) == len(below[0].folder.parts)]
        candidates = below if isinstance(plan.build, str) else nearest  # a command may build them all
        if len(candidates) > 1 and plan.build is True:
            names = ", ".join(str(other.folder.relative_to(project.folder)) for other in nearest[:8])
            raise UsageError(f"There are several packages here: {names}. Name the one to measure with --project.")
        return candidates[0] if len(candidates) == 1 else project

    def _distribution(self, project: Project, modules: set[str]) -> Distribution | None:
        if project.name or not project.packaged:
            return self.layers.find(project.name) if project.name else None
        named = (found for module in sorted(modules) if (found := self.layers.find(module)))
        every = (found for folder in self.layers.search for found in distributions(folder))
        return next(named, None) or next((found for found in every if top_level_modules(found) & modules), None)

    def _is_linked(self, project: Project, present: Distribution | None) -> bool:
        """Whether the environment has an editable install of this very folder."""
        folder = self._plan.root / project.folder.relative_to(self.request.code.tree)
        link = editable_source(present) if present else None
        return link is not None and link in (folder, folder / "src")

    def _take_installed(self, project: Project) -> bool:
        """Use the environment's copy of the project, where that is what the user asked to compare."""
        if not self.request.as_installed and not self.layers.chosen:
            return False
        modules = project.modules - {path.stem for path in self._plan.benchmarks}
        present = self._distribution(project, modules)
        if not present or self._is_linked(project, present):
            return False
        if not self.request.as_installed and canonicalize_name(present.name) not in self.layers.chosen:
            return False
        link = editable_source(present)
        folders = [link / "src", link] if link else [Path(str(present.locate_file("")))]
        self.how = f"installed {present.version}"
        self.installed |= dict.fromkeys(modules | top_level_modules(present), folders)
        return True

    def _take_source(self, project: Project) -> None:
        plan, source_tree = self._plan, self.tree
        self._add(project, plan.build, plan.extras)
        # The repository's other packages are each side's own too, and must never be fetched from an index.
        waiting = [other for other in self._others if other.folder != project.folder]
        while needed := next((other for other in waiting if self._is_needed(other)), None):
            waiting.remove(needed)
            wanted = [need for need in self.declared if canonicalize_name(need.name) == needed.name]
            self._own.add(needed.name or "")
            self._add(needed, bool(plan.build), [extra for need in wanted for extra in need.extras])
        self.declared = [need for need in self.declared if canonicalize_name(need.name) not in self._own]

        home = Project.read(source_tree / plan.home)
        given = [self.tree / plan.home / path for path in plan.pythonpath]
        around = [self.tree / folder.relative_to(source_tree) for folder in home.import_roots]
        if home.folder != project.folder:
            self._pin(around)
        self._pin(given, first=self.how == "source" or self.tree != source_tree)
        self.more_roots = [self.tree / plan.home]
        may_differ = any(path.endswith((".txt", ".in")) for path in plan.changed)
        for folder in dict.fromkeys([project.folder, home.folder]):
            if may_differ and (file := folder / "requirements.txt").is_file():
                self.listed += applying(listed_requirements(file), self.request.interpreter, ())
        self.listed = [need for need in self.listed if canonicalize_name(need.name) not in self._own]

    def _is_needed(self, other: Project) -> bool:
        if not other.name or other.name in self._own or other.name in self.layers.chosen:
            return False
        present = self.layers.find(other.name)
        if present and self.request.as_installed:
            return False
        place = other.folder.relative_to(self.request.code.tree).as_posix() + "/"
        changed = any(path.startswith(place) for path in self._plan.changed)
        editable = present and (link := editable_source(present)) and link.is_relative_to(self._plan.root)
        required = other.name in {canonicalize_name(need.name) for need in self.declared}
        return bool(
            required or (present and changed) or (editable and self.request.code.source) or not self._plan.build
        )

    def _add(self, project: Project, build: str | bool, extras: Sequence[str]) -> None:
        plan, code = self._plan, self.request.code
        present = self.layers.find(project.name) if project.name else None
        in_place = code.source is None and not self.request.env and self._is_linked(project, present)
        in_place |= project.name == "abreast"
        site = None
        if isinstance(build, str) or (build and project.packaged and not in_place):
            order = BuildRequest(
                self.request.label,
                code.source or working_tree(plan.root, plan.git),
                project,
                project.folder.relative_to(code.tree),
                plan.home,
                build if isinstance(build, str) else None,
                tuple(path.as_posix() + ("" if path.suffix == ".py" else "/") for path in plan.benchmarks),
            )
            site, tree, libraries = self._builder.build(order, self.layers)
            self.tree, self.how, self.libraries = tree or self.tree, "built", self.libraries + libraries
        if site:
            self.roots.append(site)
            self.names |= module_names(site, True)
        elif not in_place or isinstance(build, str):  # an editable install knows its own way
            self._pin([self.tree / folder.relative_to(code.tree) for folder in project.import_roots])
        if project.name != "abreast":
            self._require(project, distributions(site) if site else [], extras)

    def _pin(self, folders: list[Path], first: bool = False) -> None:
        self.roots = list(dict.fromkeys([*folders, *self.roots] if first else [*self.roots, *folders]))
        self.names |= {name for folder in folders for name in module_names(folder, False)}

    def _require(self, project: Project, built: list[Distribution], extras: Sequence[str]) -> None:
        texts = [text for distribution in built for text in distribution.requires or []]
        if not built:
            texts = project.dependencies + [text for extra in extras for text in project.extras.get(extra, [])]
        needs, interpreter = parse_requirements(texts, f"The project in {self.request.label}"), self.request.interpreter
        own = {project.name, *(canonicalize_name(distribution.name) for distribution in built)}
        self._own |= set(filter(None, own))
        through = [need for need in applying(needs, interpreter, extras) if canonicalize_name(need.name) in own]
        self.declared += applying(needs, interpreter, [*extras, *(extra for need in through for extra in need.extras)])
        self.private |= project.private

"""Works out one side: which copy of the project it runs, whether that is built, and what it requires."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.environments.builds import BuildRequest, ProjectBuilder
from abreast.environments.dependencies import PackageLayers, distributions, top_level_modules
from abreast.environments.git import Git
from abreast.environments.interpreters import Interpreter, editable_source, find_distribution
from abreast.environments.locks import LockFile
from abreast.environments.main_project import choose_main_project
from abreast.environments.project import Project, benchmark_groups, find_subprojects, module_names
from abreast.environments.requirements import applicable, listed_requirements, parse_env, parse_requirements
from abreast.environments.source import Source, is_within, working_tree

logger = logging.getLogger(__name__)

ProjectOrigin = Literal["source", "built", "installed"]
"""Where a side imports the project from: its source tree, a build of that, or the environment's own copy."""


class SourceTree(NamedTuple):
    """A version of the source, and the folder that holds it."""

    tree: Path
    source: Source | None = None  # None for the user's checkout, which is used where it is


class SideRequest(NamedTuple):
    label: str
    code: SourceTree
    interpreter: Interpreter
    env: str | None = None  # the text of `--env`
    as_installed: bool = False  # whether to measure the interpreter's own copy of the project


class BuildOptions(NamedTuple):
    """What all sides have in common. Every path but `root` is relative to a side's tree."""

    root: Path  # the user's checkout
    git: Git | None
    home: Path
    project: Path | None
    build: str | bool  # a command, or whether to build a wheel
    pythonpath: Sequence[str]
    extras: Sequence[str]
    pinning: Mapping[str, str | None]  # environment variables; None removes one
    benchmarks: Sequence[Path] = ()
    changed_files: Sequence[str] = ()  # between the sides
    uncommon_files: Sequence[str] | None = None  # between any two of the checkout and the sides, if those are revisions


class EnvironmentBuilder:
    """Makes the project importable for one side, and collects the requirements that it declares."""

    def __init__(
        self, request: SideRequest, options: BuildOptions, layers: PackageLayers, project_builder: ProjectBuilder
    ) -> None:
        self.request = request
        self.layers = layers
        self._options = options
        self._project_builder = project_builder

        self.tree = request.code.tree  # A build that works in place replaces this with its copy.
        self.origin: ProjectOrigin = "source"
        self.import_roots: list[Path] = []  # the folders that hold the project's modules
        self.extra_paths: list[Path] = []  # the folders that hold modules outside the package
        self.source_roots: list[Path] = []  # the folders that hold their source, whether or not it is built
        self.library_folders: list[Path] = []
        self.project_modules: set[str] = set()
        self.installed_modules: dict[str, list[Path]] = {}  # the folders of modules that outrank the source
        self.declared_requirements: list[Requirement] = []  # in the project's metadata
        self.listed_requirements: list[Requirement] = []  # in requirements.txt
        self.group_requirements: list[Requirement] = []  # in dependency groups
        self.lock: LockFile | None = None
        self.extras = options.extras
        self.shared_folders: list[Path] = []  # the editable packages in the user's checkout that are used as they are
        self.private_packages: set[str] = set()  # never to be fetched from an index
        self.project_packages: set[str] = set()  # the names of the packages that come from the repository
        self._installed_version = ""

    def prepare(self) -> None:
        """Add the packages of `--env`, and then choose and build the side's copy of the project."""
        options = self._options
        if self.request.env:
            self.layers.add_named(parse_env(self.request.env))
        self.installed_modules = dict.fromkeys(self.layers.named_modules(), self.layers.search_path)

        subprojects = find_subprojects(self.tree, [self.tree / path for path in options.benchmarks])
        named = self.tree / options.project if options.project else None
        project = choose_main_project(self.tree / options.home, named, subprojects, options.benchmarks, options.build)
        self.private_packages = project.private_packages | Project.read(self.tree).private_packages
        self.project_packages = {project.name or ""}
        if distribution := self._installed_copy_to_measure(project):
            self._use_installed(project, distribution)
        else:
            self._use_source(project, subprojects)

    def describe_origin(self) -> str:
        """Return the text for the side's fact `project`, such as `built` or `installed 1.2`."""
        return f"installed {self._installed_version}" if self.origin == "installed" else self.origin

    def version_of(self, name: str) -> str | None:
        """Return the version of a package that this side runs, or "source" for its own code that has no build."""
        if canonicalize_name(name) in self.project_packages and self.origin != "installed":
            built = find_distribution(name, self.import_roots) if self.origin == "built" else None
            return built.version if built else "source"
        distribution = self.layers.find(name)
        return distribution.version if distribution else None

    def _installed_copy_to_measure(self, project: Project) -> Distribution | None:
        """Return the environment's copy of the project, if that is what the user asked to compare."""
        if not self.request.as_installed and not self.layers.named_packages:
            return None
        distribution = self._find_installed_copy(project)
        if not distribution or self._is_editable_install(project, distribution):
            return None
        if self.request.as_installed or canonicalize_name(distribution.name) in self.layers.named_packages:
            return distribution
        return None

    def _find_installed_copy(self, project: Project) -> Distribution | None:
        if project.name:
            return self.layers.find(project.name)
        if not project.is_packaged:
            return None
        # Only a build could tell the project's name, so look for a package with the same modules.
        modules = project.modules_except(self._options.benchmarks)
        for module in sorted(modules):
            if distribution := self.layers.find(module):
                return distribution
        for folder in self.layers.search_path:
            for distribution in distributions(folder):
                if top_level_modules(distribution) & modules:
                    return distribution
        return None

    def _is_editable_install(self, project: Project, distribution: Distribution | None) -> bool:
        """Return whether the distribution points at this project's folder in the user's checkout."""
        folder = self._options.root / self._relative(project.folder)
        return distribution is not None and editable_source(distribution) in (folder, folder / "src")

    def _use_installed(self, project: Project, distribution: Distribution) -> None:
        self.origin = "installed"
        self._installed_version = distribution.version
        logger.info(
            "%s runs the installed %s %s and not the source, because --env or --python provides it.",
            self.request.label,
            distribution.name,
            distribution.version,
        )
        source = editable_source(distribution)
        folders = [source / "src", source] if source else [Path(str(distribution.locate_file("")))]
        modules = project.modules_except(self._options.benchmarks) | top_level_modules(distribution)
        self.installed_modules |= dict.fromkeys(modules, folders)

    def _use_source(self, project: Project, subprojects: list[Project]) -> None:
        options = self._options
        self._add_project(project, options.build, options.extras)
        self._add_siblings([other for other in subprojects if other.folder != project.folder])
        self.declared_requirements = self._third_party(self.declared_requirements)

        home = Project.read(self.request.code.tree / options.home)
        if home.folder != project.folder:
            self._add_source_of(home)
        # The source in `pythonpath` must not hide a wheel that was built from it.
        is_wheel = self.origin == "built" and self.tree == self.request.code.tree
        self._add_import_roots([self.tree / options.home / path for path in options.pythonpath], first=not is_wheel)
        self.extra_paths = [self.tree / options.home]

        if any(path.endswith((".txt", ".in")) for path in options.changed_files):
            self._read_requirements_files(dict.fromkeys([project.folder, home.folder]))
        self.lock = LockFile.nearest(project.folder, self.request.code.tree)
        for folder in dict.fromkeys([project.folder, home.folder, self.lock.path.parent if self.lock else home.folder]):
            grouped = parse_requirements(benchmark_groups(folder), "A dependency group")
            self.group_requirements += applicable(grouped, self.request.interpreter)
        in_repository = {other.name for other in subprojects}
        self.group_requirements = [
            item
            for item in self._third_party(self.group_requirements)
            if canonicalize_name(item.name) not in in_repository
        ]

    def _read_requirements_files(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            if (file := folder / "requirements.txt").is_file():
                listed = applicable(listed_requirements(file), self.request.interpreter)
                self.listed_requirements += self._third_party(listed)

    def _third_party(self, requirements: list[Requirement]) -> list[Requirement]:
        return [item for item in requirements if canonicalize_name(item.name) not in self.project_packages]

    def _add_siblings(self, siblings: list[Project]) -> None:
        """Add those of the repository's other packages that the side needs. They must never come from an index."""
        # Each one that is added may require another, so the search starts again every time.
        while sibling := next(filter(self._needs_sibling, siblings), None):
            siblings.remove(sibling)
            if self._use_installed_sibling(sibling):
                continue
            logger.info("%s gets its own copy of %s, which is in the repository.", self.request.label, sibling.name)
            extras = [
                extra
                for requirement in self.declared_requirements
                if canonicalize_name(requirement.name) == sibling.name
                for extra in requirement.extras
            ]
            self.project_packages.add(sibling.name or "")
            self._add_project(sibling, bool(self._options.build), extras)

    def _use_installed_sibling(self, sibling: Project) -> bool:
        """Use the environment's copy of a sibling if it has the very code of every side. Return whether it does."""
        options = self._options
        distribution = self.layers.find(sibling.name or "")
        folder = self._relative(sibling.folder)
        if not distribution or options.uncommon_files is None:
            return False
        if any(is_within(path, [folder.as_posix()]) for path in options.uncommon_files):
            return False
        if source := editable_source(distribution):
            if not source.is_relative_to(options.root / folder):
                return False
            self.shared_folders.append(options.root / folder)
        elif not sibling.is_installed_as(distribution):
            return False
        logger.info("%s uses the installed %s, which has the same code.", self.request.label, sibling.name)
        self.project_packages.add(sibling.name or "")
        return True

    def _needs_sibling(self, sibling: Project) -> bool:
        if not sibling.name or sibling.name in self.project_packages or sibling.name in self.layers.named_packages:
            return False
        distribution = self.layers.find(sibling.name)
        if distribution and self.request.as_installed:
            return False
        is_required = any(canonicalize_name(item.name) == sibling.name for item in self.declared_requirements)
        if is_required or not self._options.build:
            return True
        if not distribution:
            return False
        folder = self._relative(sibling.folder).as_posix()
        if any(is_within(path, [folder]) for path in self._options.changed_files):
            return True
        # An editable install would give a checked-out revision the working tree's code.
        source = editable_source(distribution)
        return bool(self.request.code.source and source and source.is_relative_to(self._options.root))

    def _add_project(self, project: Project, build: str | bool, extras: Sequence[str]) -> None:
        """Make one of the repository's packages importable, and collect its requirements."""
        command = build if isinstance(build, str) else None
        site_packages = None
        self.source_roots += project.import_roots
        if command is None and self._is_importable_in_place(project):
            logger.info("%s uses %s as it is installed, without a build.", self.request.label, project.name)
        elif command is not None or (build and project.is_packaged):
            site_packages = self._build(project, command)
            if site_packages:
                self.import_roots.append(site_packages)
                self.project_modules |= module_names(site_packages, is_built=True)
            else:
                self._add_source_of(project)
        else:
            reason = "the project has no build system" if build else "building is turned off"
            logger.info("%s imports %s from source, because %s.", self.request.label, project.folder, reason)
            self._add_source_of(project)
        if project.name != "abreast":
            self._add_requirements(project, distributions(site_packages) if site_packages else [], extras)

    def _is_importable_in_place(self, project: Project) -> bool:
        """Return whether an editable install already leads to this side's code."""
        if project.name == "abreast":  # Workers always import the abreast that started them.
            return True
        if self.request.code.source or self.request.env or not project.name:
            return False
        return self._is_editable_install(project, self.layers.find(project.name))

    def _build(self, project: Project, command: str | None) -> Path | None:
        """Build a package. Return the folder that it was installed into, or None if it was built in place."""
        options = self._options
        request = BuildRequest(
            label=self.request.label,
            source=self.request.code.source or working_tree(options.root, options.git),
            project=project,
            project_folder=self._relative(project.folder),
            home=options.home,
            command=command,
            # An asv suite may name the whole tree as its folder, and edits there must still cause a build.
            benchmarks=[path.as_posix() for path in options.benchmarks if path.parts],
        )
        build = self._project_builder.build(request, self.layers)
        self.origin = "built"
        self.tree = build.tree or self.tree
        self.library_folders += build.library_folders
        return build.site_packages

    def _add_source_of(self, project: Project) -> None:
        self._add_import_roots([self.tree / self._relative(folder) for folder in project.import_roots])

    def _add_import_roots(self, folders: list[Path], first: bool = False) -> None:
        roots = [*folders, *self.import_roots] if first else [*self.import_roots, *folders]
        self.import_roots = list(dict.fromkeys(roots))
        for folder in folders:
            self.project_modules |= module_names(folder, is_built=False)

    def _add_requirements(self, project: Project, built: list[Distribution], extras: Sequence[str]) -> None:
        """Collect the requirements from what was built or, without a build, from pyproject.toml."""
        if built:
            texts = [text for distribution in built for text in distribution.requires or []]
        else:
            texts = project.dependencies + [text for extra in extras for text in project.extras.get(extra, [])]
        requirements = parse_requirements(texts, f"The project in {self.request.label}")
        names: set[str] = {canonicalize_name(distribution.name) for distribution in built}
        if project.name:
            names.add(project.name)
        self.project_packages |= names

        # An extra may include others by requiring the project itself, as in `all = ["lib[gpu]"]`.
        all_extras = list(extras)
        for requirement in applicable(requirements, self.request.interpreter, extras):
            if canonicalize_name(requirement.name) in names:
                all_extras += requirement.extras
        self.declared_requirements += applicable(requirements, self.request.interpreter, all_extras)
        self.private_packages |= project.private_packages

    def _relative(self, folder: Path) -> Path:
        """Return a folder's path within the side's source."""
        return folder.relative_to(self.request.code.tree)

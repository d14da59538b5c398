"""Directs the imports of a worker, and of any Python that it starts, to its own side's code.

`environments/launcher.py` writes a `sitecustomize` that runs this file and calls `install`. That
follows the environment's `.pth` files, so the finder below comes before those that editable installs add.

This file imports only what Python has loaded anyway. Any other module would be free for the measured code to import,
and would hide that cost. ABREAST_SIDE names the file of the rules, which are:

    paths      folders to search ahead of site-packages: the side's build, its dependencies, its source
    pins       module name -> the only folders that it may come from
    tree       the side's source, which stands in for any folder inside one of `checkouts`
    checkouts  other copies of the project's source
    exempt     folders and files inside those that every side shares: the benchmarks and the environment
    installed  module name -> folders of the environment that it comes from, whatever the checkouts hold
    benchmarks the part of `exempt` that is benchmark code
    sources    the folders of `tree` from which the project's modules were built
    redirects  data file -> this side's copy of it, and when the file itself was last changed
    uses_launcher  whether `sys.executable` becomes the launcher
"""

import builtins
import marshal
import os
import sys
from _frozen_importlib import ModuleSpec, module_from_spec
from _frozen_importlib_external import PathFinder, SourceFileLoader, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

_OPENER_POSITION = 7  # among the arguments of `open`, from 0


def _enclosing_folder(path: str, folders: "Iterable[str]") -> str | None:
    """Return the first of the folders that is the path or contains it."""
    return next((folder for folder in folders if (path + os.sep).startswith(folder + os.sep)), None)


def _is_test_module(name: str) -> bool:
    return name in ("tests", "test", "conftest") or name.startswith("test_") or name.endswith("_test")


def _missing_from_side(name: str, advice: str = "") -> ModuleNotFoundError:
    """Return the error for a module that the project has in another checkout, but not on this side."""
    error = ModuleNotFoundError(f"No module named {name!r} in this side's source{advice}", name=name)
    # `worker/import_failures.py` reads this. A subclass would change the name that users see in the message.
    error.is_project_module = True  # type: ignore[attr-defined]
    return error


class SideFinder:
    """An import hook that finds the project's modules in this side's code, and never in another checkout."""

    def __init__(self, rules: "dict[str, Any]") -> None:
        self.rules = rules
        self._pins: dict[str, list[str]] = rules["pins"]
        self._paths_on_side: dict[str, str] = {}
        self._benchmark_prefixes = tuple(folder + os.sep for folder in rules["benchmarks"])

    def path_on_side(self, path: str) -> str:
        """Return this side's counterpart of a path in another checkout. Any other path is returned as it is."""
        # The current folder can change, so it is part of a relative path's key.
        key = path if path.startswith(os.sep) else f"{os.getcwd()}\0{path}"
        if key not in self._paths_on_side:
            self._paths_on_side[key] = self._translate(path)
        return self._paths_on_side[key]

    def _translate(self, path: str) -> str:
        real_path = os.path.realpath(path)
        if _enclosing_folder(real_path, self.rules["exempt"]) or "site-packages" in real_path.split(os.sep):
            return path
        if checkout := _enclosing_folder(real_path, self.rules["checkouts"]):
            tree: str = self.rules["tree"]
            return tree + real_path[len(checkout) :]
        return path

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> ModuleSpec | None:
        """Return where this side has the module, or None to leave the search to Python's usual finders."""
        if name in sys.builtin_module_names or name == "conftest":
            return None
        if name in self.rules["installed"]:
            return self._find_installed(name)
        if name in self._pins:
            spec = PathFinder.find_spec(name, self._pins[name])
            if spec is None:
                raise _missing_from_side(name)
            if spec.loader is not None:  # Otherwise it is a namespace package, which has parts elsewhere too.
                return self._spec_on_side(spec)
        if path and "pytest" in sys.modules and (spec := self._find_test_in_source(name, path)):
            return spec

        usual_folders = [os.fspath(entry) for entry in (sys.path if path is None else path)]
        side_folders = self._pins.get(name, []) + [self.path_on_side(folder) for folder in usual_folders]
        is_in_pinned_package = bool(path) and name.partition(".")[0] in self._pins
        if side_folders == usual_folders and not is_in_pinned_package:
            return self._find_linked_from_benchmarks(name, usual_folders)
        if spec := PathFinder.find_spec(name, side_folders):
            return self._spec_on_side(spec)
        other_spec = PathFinder.find_spec(name, usual_folders)
        if other_spec and other_spec.loader:  # The usual finders would take it from the other checkout.
            raise _missing_from_side(name, ". If a build makes it, give --build")
        return None

    def _find_installed(self, name: str) -> ModuleSpec | None:
        folders = [
            folder
            for folder in self.rules["installed"][name]
            if folder not in self.rules["paths"] or "-packages" in folder
        ]
        spec = PathFinder.find_spec(name, folders)
        return spec if spec and spec.loader else None

    def _find_test_in_source(self, name: str, path: "Sequence[str]") -> ModuleSpec | None:
        """Find a package's tests beside its source, where pytest collects them, even if the package is built."""
        *packages, module = name.split(".")
        is_in_project = packages and packages[0] in self._pins and not self._benchmark_folders(path)
        if not (is_in_project and _is_test_module(module)):
            return None
        return PathFinder.find_spec(name, [os.path.join(folder, *packages) for folder in self.rules["sources"]])

    def _benchmark_folders(self, folders: "Iterable[str]") -> list[str]:
        return [folder for folder in folders if f"{folder}/".startswith(self._benchmark_prefixes)]

    def _find_linked_from_benchmarks(self, name: str, folders: list[str]) -> ModuleSpec | None:
        """Find a module among the benchmarks that is a symbolic link into another checkout."""
        benchmark_folders = self._benchmark_folders(folders)
        spec = PathFinder.find_spec(name, benchmark_folders) if benchmark_folders else None
        if spec is None:
            return None
        spec_on_side = self._spec_on_side(spec)
        return None if spec_on_side is spec else spec_on_side

    def _spec_on_side(self, spec: ModuleSpec) -> ModuleSpec:
        """Return the spec of this side's own file, if this spec's file is a symbolic link into another checkout."""
        if spec.origin and spec.has_location:
            file = self.path_on_side(spec.origin)
            if file != spec.origin:
                return spec_from_file_location(spec.name, file) or spec
        return spec


class SideOpen:
    """Replaces `open`, so that a data file in which the sides differ is read from this side's source.

    It is not a function, because that would turn into a method where a class holds `open` as an attribute.
    """

    def __init__(self, redirects: "dict[str, tuple[str, int]]") -> None:
        self.__module__ = "builtins"  # pickle then finds it by its name.
        self._open = open
        self._redirects = redirects
        self._names = set(map(os.path.basename, redirects))

    def __call__(self, file: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        if isinstance(file, (str, os.PathLike)) and len(args) < _OPENER_POSITION and not kwargs.get("opener"):
            path = os.fspath(file)
            if isinstance(path, str) and path.rpartition(os.sep)[2] in self._names:
                kwargs["opener"] = self._open_descriptor
        return self._open(file, *args, **kwargs)

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._open, name)

    def __reduce__(self) -> str:
        return "open"

    def _open_descriptor(self, path: str, flags: int) -> int:
        redirect = self._redirects.get(os.path.realpath(path))
        if redirect and not flags & (os.O_WRONLY | os.O_RDWR):
            copy, changed_at = redirect
            # If the work has written the file since the run began, it must read what it wrote.
            if changed_at == (os.stat(path).st_mtime_ns if os.path.exists(path) else 0):
                path = copy
        return os.open(path, flags, 0o666)


def _rules_file(ancestors_source: str) -> str | None:
    """Return the file of this side's rules. If the work dropped the variable, a parent process on Linux has it."""
    if file := os.environ.get("ABREAST_SIDE"):
        return file
    ancestors: dict[str, Any] = {}
    exec(SourceFileLoader("ancestors", ancestors_source).get_code("ancestors") or "", ancestors)
    inherited: str | None = ancestors["inherited_variable"]("ABREAST_SIDE")
    return inherited


def _also_read_installed_bytecode() -> None:
    """Let Python use a library's own `__pycache__` when abreast's bytecode cache lacks a file.

    Without this, Python would compile all of torch again to put it into that cache.
    """
    cache_folder = sys.pycache_prefix
    if not cache_folder:
        return
    read = SourceFileLoader.get_data

    def get_data(self: SourceFileLoader, path: str) -> bytes:
        try:
            return read(self, path)
        except FileNotFoundError:
            folder, name = os.path.split(path)
            if not folder.startswith(cache_folder + os.sep):
                raise
            return read(self, os.path.join(folder[len(cache_folder) :], "__pycache__", name))

    SourceFileLoader.get_data = get_data  # type: ignore[assignment, method-assign]


def _become_users_environment(environment: "dict[str, Any]") -> None:
    """Replace the launcher's empty venv with the environment that it stands for."""
    import site

    sys.path[:] = [entry for entry in sys.path if not _enclosing_folder(entry, [environment["launcher"]])]
    sys.prefix = sys.exec_prefix = environment["prefix"]
    site.PREFIXES[:] = [sys.prefix]
    for folder in environment["site_folders"]:
        if not (sys.flags.no_user_site and folder == site.getusersitepackages()):
            site.addsitedir(folder)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which ours hides."""
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def install(environment: "dict[str, Any]") -> None:
    """Apply a side's rules to this process. `environment` describes the launcher and the user's environment."""
    _also_read_installed_bytecode()
    this_folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != this_folder]
    if sys.prefix == environment["launcher"]:
        _become_users_environment(environment)
    _run_hidden_sitecustomize()
    rules_file = _rules_file(environment["ancestors_source"])
    if not rules_file:
        return
    with open(rules_file, "rb") as file:
        rules = marshal.loads(file.read())
    if rules["uses_launcher"] and sys.prefix == environment["prefix"]:
        sys.executable = environment["launcher_python"]
    if rules["redirects"]:
        import io

        vars(builtins)["open"] = vars(io)["open"] = SideOpen(rules["redirects"])
    # The side's folders go after the standard library, and before site-packages.
    position = next((index for index, entry in enumerate(sys.path) if entry.endswith("-packages")), len(sys.path))
    sys.path[position:position] = rules["paths"]
    sys.meta_path.insert(0, SideFinder(rules))

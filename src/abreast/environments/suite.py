"""Finds a project's benchmark files, without importing them."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from abreast.common.errors import UsageError
from abreast.environments.asv_config import ASV_CONFIG_NAMES, AsvConfig, read_asv_config
from abreast.environments.forms import benchmark_fixtures, detect_form
from abreast.worker.models.spec import NO_TELEMETRY
from abreast.worker.protocol import SuiteFile

logger = logging.getLogger(__name__)

BUILTIN_PREFIX = "builtin:"
_BUILTIN_FOLDER = Path(__file__).resolve().parents[1] / "builtin"
_BENCHMARK_FOLDER = re.compile(r"(.*[_-])?(bench(es|marks?|marking)?|perf|performance|suites?|tests?|testing)")
_BENCHMARK_PACKAGE = re.compile(r"bench(es|marks?)?|(.*_)?(benchmarks|tests)|test")
_ASV_MEMORY_BENCHMARK = re.compile(rb"def (mem_|Mem[A-Z_])")
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "build", "dist"}


@dataclass
class Suite:
    files: list[SuiteFile] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)  # those that hold only benchmark code, which all sides share
    requirements: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    project: Path | None = None  # the package's folder, where an asv configuration names it

    @property
    def code(self) -> list[Path]:
        """The benchmark code that all sides share: its folders, and then the files that lie outside them."""
        folders = {*self.folders, _BUILTIN_FOLDER}
        files = [Path(file.path) for file in self.files if file.suite_format != "command"]
        return [*sorted(self.folders), *(file for file in files if folders.isdisjoint(file.parents))]

    def code_in(self, tree: Path) -> list[Path]:
        """Return the benchmark code that lies inside a tree, relative to it."""
        return [path.relative_to(tree) for path in self.code if path.is_relative_to(tree)]


def is_benchmark_folder(path: Path) -> bool:
    """Return whether the folder's name marks it as benchmark code.

    Fewer names count for a Python package, because `gpu_perf` or `mylib.performance` is more likely the product.
    """
    is_package = (path / "__init__.py").exists()
    is_top_level_perf = path.name == "perf" and not (path.parent / "__init__.py").exists()
    pattern = _BENCHMARK_PACKAGE if is_package and not is_top_level_perf else _BENCHMARK_FOLDER
    return bool(pattern.fullmatch(path.name.lower()))


def is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()


def find_suite(root: Path, home: Path, paths: Sequence[Path], commands: Sequence[str] = ()) -> Suite:
    """Return the benchmarks under `paths`, or in the usual places. Ids are relative to `home`, which is in `root`."""
    suite = Suite([SuiteFile("command", f"command {number}", text) for number, text in enumerate(commands)])
    for path in paths:
        if str(path).startswith(BUILTIN_PREFIX):
            _add_builtin(suite, str(path))
        elif path.exists():
            _add_path(suite, root, home, path)
        else:
            raise UsageError(f"There is no {path}. Give a benchmark file or a folder of them.")
    if not paths and not commands:
        _add_first_usual_place(suite, root, home)
    if not suite.files:
        raise UsageError(
            f"No benchmarks were found in {', '.join(map(str, paths or [home]))}. abreast reads bench_*.py files, "
            "tests that use pytest-benchmark's fixture, and asv suites. Give their path, or --command."
        )
    suite.files = list({file.label: file for file in suite.files}.values())
    return suite


def _add_builtin(suite: Suite, name: str) -> None:
    file = _BUILTIN_FOLDER / f"bench_{name.removeprefix(BUILTIN_PREFIX)}.py"
    if not file.is_file():
        raise UsageError(f"There is no {name}. Did you mean {BUILTIN_PREFIX}models?")
    suite.files.append(SuiteFile("abreast", name, str(file)))
    suite.variables |= NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}


def _add_first_usual_place(suite: Suite, root: Path, home: Path) -> None:
    asv_files = [file for name in ASV_CONFIG_NAMES for file in [home / name, *sorted(home.glob(f"*/{name}"))]]
    for path in [home / "benchmarks", *asv_files, home / "tests", home / "test", home]:
        if path.exists():
            _add_path(suite, root, home, path)
        if suite.files:
            logger.info("The suite is %s, the first of the usual places that has benchmarks.", path)
            return


def _add_path(suite: Suite, root: Path, home: Path, path: Path) -> None:
    """Add the benchmarks in a file, in a folder, or of an asv configuration."""
    asv: AsvConfig | None
    if path.suffix in (".json", ".jsonc") and path.is_file():
        asv = read_asv_config(path)
        path = asv.benchmark_folder
    else:
        asv = _nearest_asv_config(path, root)

    fixtures_of = cache(partial(benchmark_fixtures, root=root))
    for file in _python_files(path):
        text = file.read_bytes()
        in_asv = asv is not None and file.is_relative_to(asv.benchmark_folder)
        form = detect_form(file, text, fixtures_of(file.parent), is_named=file == path, in_asv=in_asv)
        if form is None:
            continue
        logger.debug("%s holds %s benchmarks.", file, form)
        package = ""
        if form == "pytest":
            suite.requirements |= {"pytest", "pytest-benchmark"}
            if b"pytest_codspeed" in text:  # Tests import its fixture's type.
                suite.requirements.add("pytest-codspeed")
        elif form == "asv" and asv:
            package = str(asv.benchmark_folder)
            _apply_asv_config(suite, asv, root, text)
        suite.files.append(SuiteFile(form, _label(file, home, path), str(file), package))
        if folder := _outermost_benchmark_folder(file, root, home):
            suite.folders.add(folder)


def _nearest_asv_config(path: Path, root: Path) -> AsvConfig | None:
    parents = [folder for folder in path.parents if folder.is_relative_to(root)] or [path.parent]
    for folder in [path, *parents]:
        for name in ASV_CONFIG_NAMES:
            if (folder / name).is_file():
                return read_asv_config(folder / name)
    return None


def _apply_asv_config(suite: Suite, asv: AsvConfig, root: Path, benchmark_text: bytes) -> None:
    suite.folders.add(asv.benchmark_folder)
    suite.variables |= asv.variables
    suite.requirements |= asv.requirements
    if b"asv_runner" in benchmark_text:
        suite.requirements.add("asv_runner")
    if _ASV_MEMORY_BENCHMARK.search(benchmark_text):
        suite.requirements.add("pympler")
    if asv.project_folder:
        suite.project = root / asv.project_folder


def _label(file: Path, home: Path, given_path: Path) -> str:
    """Return the name with which the ids of the file's cases start."""
    if file.is_relative_to(home):
        relative = file.relative_to(home)
    elif file == given_path:
        relative = Path(file.name)
    else:
        relative = file.relative_to(given_path)
    return relative.as_posix().removeprefix("benchmarks/")


def _outermost_benchmark_folder(file: Path, root: Path, home: Path) -> Path | None:
    for folder in reversed(file.parents):
        if root in folder.parents and folder != home and is_benchmark_folder(folder):
            return folder
    return None


def _python_files(path: Path) -> Iterator[Path]:
    """Yield the file itself, or the Python files below a folder."""
    if path.is_file():
        yield path
        return
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and name not in _NOT_SOURCE and not is_environment(Path(parent, name))
        )
        yield from (Path(parent, name) for name in sorted(names) if name.endswith(".py") and not name.startswith("."))

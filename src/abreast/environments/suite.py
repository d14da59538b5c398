"""Finds a project's benchmark files and tells their forms apart, without importing them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker.models.spec import QUIET
from abreast.worker.protocol import Form, SuiteFile

BUILTIN = "builtin:"
_BUILTIN_FOLDER = Path(__file__).resolve().parents[1] / "builtin"
_ASV_CONFIGS = ("asv.conf.json", "asv.conf.jsonc")
_BENCHMARK_FOLDER = re.compile(r"(.*[_-])?(bench(es|marks?|marking)?|perf|performance|suites?|tests?|testing)")
_BENCHMARK_PACKAGE = re.compile(r"bench(es|marks?)?|(.*_)?(benchmarks|tests)|test")
_FUNCTION = re.compile(rb"def (\w+)\(((?:[^()]|\([^()]*\))*)\)")
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "build", "dist"}


@dataclass
class Suite:
    files: list[SuiteFile] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)  # hold benchmark code alone, which all sides share
    requirements: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    project: Path | None = None  # the package's folder, where an asv configuration names it

    @property
    def loose(self) -> list[Path]:
        """Files that stand among the project's own code."""
        paths = [Path(file.path) for file in self.files if file.form != "command"]
        return [path for path in paths if not {*self.folders, _BUILTIN_FOLDER} & set(path.parents)]

    @property
    def code(self) -> list[Path]:
        """The folders and files that all sides share."""
        return [*sorted(self.folders), *self.loose]

    def code_in(self, tree: Path) -> list[Path]:
        """The benchmark code that lies inside a tree, relative to it."""
        return [path.relative_to(tree) for path in self.code if path.is_relative_to(tree)]


def is_benchmark_folder(path: Path) -> bool:
    """A package with a name such as `gpu_perf` or `mylib.performance` is more likely the product."""
    if (path / "__init__.py").exists() and (path.name != "perf" or (path.parent / "__init__.py").exists()):
        return bool(_BENCHMARK_PACKAGE.fullmatch(path.name.lower()))
    return bool(_BENCHMARK_FOLDER.fullmatch(path.name.lower()))


def is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()


def find_suite(root: Path, home: Path, paths: Sequence[Path], commands: Sequence[str] = ()) -> Suite:
    """The benchmarks under `paths`, or in the usual places. Ids are relative to `home`, which is in `root`."""
    suite = Suite([SuiteFile("command", f"command {place}", text) for place, text in enumerate(commands)])
    for path in paths:
        if str(path).startswith(BUILTIN):
            if not (file := _BUILTIN_FOLDER / f"bench_{str(path).removeprefix(BUILTIN)}.py").is_file():
                raise UsageError(f"There is no {path}. Did you mean {BUILTIN}models?")
            suite.files.append(SuiteFile("abreast", str(path), str(file)))
            suite.variables |= QUIET | {"HF_HUB_OFFLINE": "1"}
            continue
        if not path.exists():
            raise UsageError(f"There is no {path}. Give a benchmark file or a folder of them.")
        _add(suite, root, home, path)
    if not paths and not commands:
        configs = [config for name in _ASV_CONFIGS for config in [home / name, *sorted(home.glob(f"*/{name}"))]]
        for path in [home / "benchmarks", *configs, home / "tests", home / "test", home]:
            if path.exists() and not suite.files:
                _add(suite, root, home, path)
    if not suite.files:
        raise UsageError(
            f"No benchmarks were found in {', '.join(map(str, paths or [home]))}. abreast reads bench_*.py files, "
            "tests that use pytest-benchmark's fixture, and asv suites. Give their path, or --command."
        )
    suite.files = list({file.label: file for file in suite.files}.values())
    return suite


def _add(suite: Suite, root: Path, home: Path, path: Path) -> None:
    above = [folder for folder in path.parents if folder.is_relative_to(root)] or [path.parent]
    configs = [folder / name for folder in [path, *above] for name in _ASV_CONFIGS]
    if path.suffix in (".json", ".jsonc"):
        configs, path = [path], path.parent
    config = next(filter(Path.is_file, configs), None)
    settings = _read_asv_config(config) if config else {}
    package = (config.parent / settings.get("benchmark_dir", "benchmarks")).resolve() if config else None
    if config and package and configs == [config]:
        path = package

    fixtures = cache(partial(_fixtures, root=root))
    for file in [path] if path.is_file() else _python_files(path):
        text, in_asv = file.read_bytes(), bool(package and file.is_relative_to(package))
        form = _form(file, text, in_asv, named=file == path, fixtures=fixtures(file.parent))
        if form is None:
            continue
        relative = (
            file.relative_to(home)
            if file.is_relative_to(home)
            else file.relative_to(path.parent if file == path else path)
        )
        label = relative.as_posix().removeprefix("benchmarks/")
        suite.files.append(SuiteFile(form, label, str(file), str(package) if form == "asv" else ""))
        inside = [folder for folder in file.parents if folder.is_relative_to(root) and folder not in (root, home)]
        suite.folders.update([folder for folder in inside if is_benchmark_folder(folder)][-1:])
        if form == "pytest":
            suite.requirements |= {"pytest", "pytest-benchmark"}
        elif form == "asv" and config and package:
            suite.folders.add(package)
            suite.requirements |= {"asv_runner"} if b"asv_runner" in text else set()
            suite.requirements |= {"pympler"} if re.search(rb"def (mem_|Mem[A-Z_])", text) else set()
            _take_asv_settings(suite, root, settings)


def _python_files(folder: Path) -> Iterator[Path]:
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and name not in _NOT_SOURCE and not is_environment(Path(place, name))
        )
        yield from (Path(place, name) for name in sorted(names) if name.endswith(".py") and name[0] != ".")


def _takers(text: bytes, fixtures: frozenset[bytes]) -> set[bytes]:
    """The functions that take one of the fixtures, directly or through another of them."""
    functions = [(name, set(re.findall(rb"\w+", taken))) for name, taken in _FUNCTION.findall(text)]
    found: set[bytes] = set()
    while more := {name for name, taken in functions if taken & (fixtures | found)} - found:
        found |= more
    return found


def _fixtures(place: Path, root: Path) -> frozenset[bytes]:
    """pytest-benchmark's fixtures, and those of a folder's conftests that wrap them."""
    fixtures = frozenset([b"benchmark", b"benchmark_weave"])
    for folder in reversed([place, *place.parents]):
        if (folder.is_relative_to(root) or folder == place) and (conftest := folder / "conftest.py").is_file():
            fixtures |= _takers(text, fixtures) if b"benchmark" in (text := conftest.read_bytes()) else set()
    return fixtures


def _form(file: Path, text: bytes, in_asv: bool, named: bool, fixtures: frozenset[bytes]) -> Form | None:
    is_bench = named or file.name.startswith("bench_")
    if is_bench and re.search(rb"abreast\.benchmark\b|from abreast import [^#]*?\bbenchmark\b", text):
        return "abreast"
    if file.name != "conftest.py" and any(fixture in text for fixture in fixtures):
        takers = _takers(text, fixtures)
        is_test = is_bench or re.match(r"test_|benchmark_|.*_(test|bench\w*)\.py", file.name)
        if any(is_test or name.startswith(b"test") for name in takers):
            return "pytest"
    if in_asv:
        return "asv" if text.strip() and file.name != "conftest.py" and not file.name.startswith("__main") else None
    # A script that merely has such a name must not be run by importing it.
    return (
        "abreast"
        if is_bench and file.suffix == ".py" and re.search(rb"@[\w.]*benchmark\b|import abreast", text)
        else None
    )


def _read_asv_config(path: Path) -> dict[str, Any]:
    import json5

    try:
        settings = json5.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a valid asv configuration: {error}") from None
    kinds = {"benchmark_dir": str, "repo_subdir": str, "matrix": dict}
    if not isinstance(settings, dict) or any(not isinstance(settings.get(k, t()), t) for k, t in kinds.items()):
        raise UsageError(f"{path} is not a valid asv configuration: check {', '.join(kinds)}.")
    if not all(isinstance(settings.get("matrix", {}).get(key, {}), dict) for key in ("req", "env", "env_nobuild")):
        raise UsageError(f"{path} is not a valid asv configuration: req, env and env_nobuild must be objects.")
    return settings


def _take_asv_settings(suite: Suite, root: Path, settings: dict[str, Any]) -> None:
    """The first combination of the matrix. Packages that may be conda's are left to the environment."""

    def firsts(axes: dict[str, Any]) -> dict[str, str]:
        chosen = {name: (v[0] if v else "") if isinstance(v, list) else v for name, v in axes.items()}
        return {name: str(value) for name, value in chosen.items() if value is not None}

    matrix = dict(settings.get("matrix", {}))
    suite.variables |= firsts(matrix.pop("env", {})) | firsts(matrix.pop("env_nobuild", {}))
    from_pypi = settings.get("environment_type") in ("virtualenv", "uv")
    for name, version in firsts(matrix.pop("req", matrix)).items():
        if (from_pypi or name.startswith("pip+")) and re.fullmatch(r"(pip\+)?[\w.-]+", name):
            suite.requirements.add(name.removeprefix("pip+") + (f"=={version}" if version[:1].isdigit() else ""))
    if settings.get("repo_subdir"):
        suite.project = root / settings["repo_subdir"]

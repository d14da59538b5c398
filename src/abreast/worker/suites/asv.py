"""Suites written for airspeed velocity, with asv's rules for names, attributes, set-up and skipping."""

import copy
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from abreast.common import units
from abreast.common.digests import digest
from abreast.common.errors import Skip, Unsupported
from abreast.common.names import CaseId
from abreast.worker import seeds
from abreast.worker.api import Timed, Work, bounded_list
from abreast.worker.case_runner import Job
from abreast.worker.failures import CaseEnded
from abreast.worker.protocol import CaseInfo, CaseMetric, Failure, LoadSuite, SuiteFile, TrackedValue
from abreast.worker.suites.case import Case, MeasureJob, case_name, combinations, needs_no_arguments

METRICS: dict[str, CaseMetric] = {
    "time": "time",
    "timeraw": "time",
    "peakmem": "peak_memory",
    "mem": "value",
    "track": "value",
}
"""The metric of each kind of benchmark."""
_BENCHMARK_NAME = re.compile(r"(timeraw|time|peakmem|mem|track)_.|(Timeraw|Time|PeakMem|Mem|Track)[A-Z_].")
_TIMERAW_SCRIPT = "import sys, timeit; print(); print(timeit.timeit(sys.argv[1], sys.argv[2], number=1))"
_ASV_DEFAULT_TIMEOUT = 60  # seconds
_CACHE_FILE = "cache.pickle"

_Hook = Callable[..., Any]


class _Definition(NamedTuple):
    """Where a benchmark is defined: as a function of a module, or as a method of one of its classes."""

    module: Any
    suite_class: type | None
    attribute: str

    def new_scopes(self) -> list[Any]:
        """Return the objects in which asv looks up attributes: the benchmark, a new instance if any, and the module."""
        if self.suite_class is None:
            return [getattr(self.module, self.attribute), self.module]
        instance = self.suite_class()
        return [getattr(instance, self.attribute), instance, self.module]


def cases(file: SuiteFile, request: LoadSuite) -> Iterator[Case]:
    path = os.path.relpath(file.path, os.path.dirname(file.package))
    module = importlib.import_module(path.removesuffix(".py").replace(os.sep, ".").removesuffix(".__init__"))
    for name, member in list(vars(module).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            yield from _cases_of(file, request, name, member, _Definition(module, None, name))
        elif inspect.isclass(member) and not inspect.isabstract(member):
            if _is_unusable_import(member, module):
                continue
            for attribute, method in inspect.getmembers(member, _is_function_or_method):
                definition = _Definition(module, member, attribute)
                yield from _cases_of(file, request, f"{name}.{attribute}", method, definition)


def kind_of(name: str) -> str | None:
    """Return `time`, `timeraw`, `peakmem`, `mem` or `track` for a benchmark's dotted name, and None for any other."""
    match = _BENCHMARK_NAME.match(name.rpartition(".")[2])
    return (match[1] or match[2]).lower() if match else None


def _is_unusable_import(suite_class: type, module: Any) -> bool:
    """Return whether the class comes from outside the suite, and has no benchmarks or cannot be built."""
    if str(suite_class.__module__).partition(".")[0] == module.__name__.partition(".")[0]:
        return False
    if not any(map(kind_of, dir(suite_class))):  # There is no reason to run its constructor.
        return True
    try:
        suite_class()
    except Exception:
        return True
    return False


def _is_function_or_method(member: object) -> bool:
    return inspect.isfunction(member) or inspect.ismethod(member)


def _attribute(scopes: list[Any], name: str, default: Any = None) -> Any:
    """Return the attribute from the nearest scope that sets it."""
    for scope in scopes:
        if (value := getattr(scope, name, None)) is not None:
            return value
    return default


def _hooks(scopes: list[Any], name: str) -> list[_Hook]:
    """Return each scope's function of this name, the nearest first. asv also accepts spellings such as `setUp`."""
    members = [getattr(scope, key) for scope in scopes for key in dir(scope) if key.lower() == name]
    return list(filter(callable, members))


def _cases_of(file: SuiteFile, request: LoadSuite, name: str, function: Any, definition: _Definition) -> Iterator[Case]:
    """Yield a case for each combination of a function's params, if it is a benchmark."""
    name = getattr(function, "benchmark_name", name)
    kind = kind_of(name)
    if not kind or getattr(function, "skip_benchmark", False):
        return
    try:
        scopes = definition.new_scopes()
    except Exception:  # The class's own cases will fail with this error, and the file's other cases still run.
        scopes = [function, definition.suite_class, definition.module]
    timeout = _timeout(scopes)
    for combination in combinations(name, _axes(name, scopes)):
        full_name = case_name(name, combination)
        info = CaseInfo(
            id=str(CaseId(file.label, full_name)),
            name=full_name,
            file=file.label,
            params={key: choice.for_json for key, choice in combination.items()},
            problem=full_name,
            metric=METRICS[kind],
            timeout=timeout,
        )
        values = tuple(choice.value for choice in combination.values())
        yield Case(info, partial(_run, definition, kind, values, request.scratch))


def _axes(benchmark_name: str, scopes: list[Any]) -> dict[str, list[Any]]:
    """Return the values of each param. A param with no name is numbered, and so is one whose name is repeated."""
    params = list(_attribute(scopes, "params", []))
    if params and not isinstance(params[0], (tuple, list)):  # It is the values of a single param.
        params = [params]
    names = [str(name) for name in _attribute(scopes, "param_names", [])][: len(params)]
    names += [f"param{index + 1}" for index in range(len(names), len(params))]
    names = [name if names.count(name) == 1 else f"{name}{index + 1}" for index, name in enumerate(names)]
    return {name: bounded_list(values, benchmark_name) for name, values in zip(names, params, strict=True)}


def _timeout(scopes: list[Any]) -> float | None:
    """Return the suite's timeout if it asks for more than asv's default.

    asv's limit is on a process that measures for a few seconds, so a shorter one would be too tight here.
    """
    timeout = _attribute(scopes, "timeout")
    if isinstance(timeout, (int, float)) and timeout > _ASV_DEFAULT_TIMEOUT:
        return float(timeout)
    return None


def _run(definition: _Definition, kind: str, values: tuple[Any, ...], scratch: str, measure: MeasureJob) -> None:
    scopes = definition.new_scopes()
    if values in _attribute(scopes, "skip_params", []):
        raise Skip("The suite skips these parameters.")
    setups = _hooks(scopes, "setup")[::-1]  # The module's runs first.
    teardowns = _hooks(scopes, "teardown")
    cache = _enter_working_folder(scopes, setups, scratch)
    args = values if cache is None else (cache, *values)
    call = partial(scopes[0], *args)
    work = Work(partial(_time_in_new_process, call, _attribute(scopes, "env", {})) if kind == "timeraw" else call)

    def run_hooks(hooks: list[_Hook]) -> None:
        for hook in hooks:
            hook(*args)

    def repeat_setup() -> Work:
        run_hooks(teardowns + setups)
        return work

    try:
        run_hooks(setups)
    except NotImplementedError as error:
        raise Skip(str(error) or "The benchmark's setup raised NotImplementedError.") from None
    try:
        measure(_make_job(kind, work, scopes, repeat_setup if setups else None))
    except NotImplementedError as error:
        if type(error).__name__ != "SkipNotImplemented":  # asv_runner's class, which need not be installed
            raise
        raise Skip(str(error)) from None
    finally:
        run_hooks(teardowns)


def _make_job(kind: str, work: Work, scopes: list[Any], repeat_setup: Callable[[], Work] | None) -> Job:
    if kind == "track":
        return Job(work, repeatable=False, read_value=partial(_tracked_value, scopes))
    if kind == "mem":
        return Job(work, repeatable=False, read_value=_object_size)
    if kind == "peakmem":
        return Job(work, repeat_setup, repeatable=False)
    # As in asv, each timed call follows a new set-up. A suite insists on that by setting `number`.
    may_skip_setup = repeat_setup is not None and not _attribute(scopes, "number")
    return Job(work, repeat_setup, must_repeat_setup=not may_skip_setup)


def _enter_working_folder(scopes: list[Any], setups: list[_Hook], scratch: str) -> Any:
    """Change to the benchmark's working folder, and return what its `setup_cache` gave, if it has one.

    `setup_cache` runs once for each side. The benchmarks that share it also share the folder that it ran in.
    Classes that inherit it do not share it, because its result may depend on their attributes.
    """
    setup_cache = _attribute(scopes, "setup_cache")
    if setup_cache is None:
        os.chdir(tempfile.mkdtemp(dir=scratch))
        return None
    code = inspect.unwrap(setup_cache).__code__
    owner = getattr(setup_cache, "__self__", None)
    owner_class = owner if inspect.isclass(owner) else type(owner)
    key = digest(code.co_filename, code.co_firstlineno, owner_class.__module__, owner_class.__qualname__)
    folder = os.path.join(scratch, f"cache-{key}")
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    if not os.path.exists(_CACHE_FILE):
        _write_cache(setup_cache, setups)
        seeds.seed(0)  # The set-up must draw the same numbers whether or not this process made the cache.
    with open(_CACHE_FILE, "rb") as file:
        return pickle.load(file)


def _write_cache(setup_cache: _Hook, setups: list[_Hook]) -> None:
    for setup in setups:
        if not inspect.ismethod(setup) and needs_no_arguments(setup):
            setup()
    try:
        data = pickle.dumps(setup_cache())
    except NotImplementedError as error:
        raise Skip(str(error) or "The benchmark's setup_cache raised NotImplementedError.") from None
    with open(_CACHE_FILE, "wb") as file:
        file.write(data)


def _tracked_value(scopes: list[Any], result: Any) -> TrackedValue:
    if isinstance(result, dict) and "samples" in result:
        result = sum(result["samples"]) / len(result["samples"])
    if result is None:
        raise Skip("The benchmark returned None.")
    if not math.isfinite(result):
        raise CaseEnded(Failure("failed", f"The benchmark returned {result}.", "not-finite"))
    return TrackedValue(*units.normalise(float(result), str(_attribute(scopes, "unit", "unit"))))


def _object_size(result: Any) -> TrackedValue:
    """Return the size of a shallow copy of the result, as asv's `mem_` benchmarks do."""
    if not importlib.util.find_spec("pympler"):
        raise Unsupported("mem_ benchmarks need pympler: pip install pympler")
    from pympler.asizeof import asizeof

    return TrackedValue(float(asizeof([result, copy.copy(result)]) - asizeof([result, result])), "B")


def _time_in_new_process(benchmark: Callable[[], Any], variables: dict[str, Any]) -> Timed:
    """Time a `timeraw_` benchmark, which returns the source to time, or that and the source of its set-up."""
    code = benchmark()
    sources = map(textwrap.dedent, code if isinstance(code, tuple) else (code, ""))
    environment = os.environ | {str(name): str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", _TIMERAW_SCRIPT, *sources]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
    return Timed(float(process.stdout.split()[-1]))

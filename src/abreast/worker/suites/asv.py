"""Suites written for airspeed velocity, with asv's rules for names, attributes, set-up and skipping."""

import contextlib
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
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from abreast.common import units
from abreast.common.errors import Skip
from abreast.worker import seeds
from abreast.worker.api import Timed, Work, listed
from abreast.worker.case_runner import Job
from abreast.worker.protocol import CaseInfo, Failure, LoadSuite, SuiteFile
from abreast.worker.signatures import signature_of
from abreast.worker.suites.case import Case, Ended, Hold, case_name, combinations

METRICS: dict[str, Literal["time", "peak_memory", "value"]] = {
    "time": "time",
    "timeraw": "time",
    "peakmem": "peak_memory",
    "mem": "value",
    "track": "value",
}
_NAME = re.compile(r"(timeraw|time|peakmem|mem|track)_.|(Timeraw|Time|PeakMem|Mem|Track)[A-Z_].")
_RAW = "import sys, timeit; print(); print(timeit.timeit(sys.argv[1], sys.argv[2], number=1))"


class Found(NamedTuple):
    """A benchmark function, or a method with its class."""

    module: Any
    owner: type | None
    attribute: str

    def sources(self) -> list[Any]:
        """Where attributes are looked up, nearest first, on a new instance. The first is the benchmark."""
        if self.owner is None:
            return [getattr(self.module, self.attribute), self.module]
        instance = self.owner()
        return [getattr(instance, self.attribute), instance, self.module]


def cases(file: SuiteFile, load: LoadSuite) -> Iterator[Case]:
    parts = os.path.relpath(file.path, os.path.dirname(file.package)).removesuffix(".py").split(os.sep)
    module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for name, member in list(vars(module).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            yield from _expand(file, load, name, member, Found(module, None, name))
        elif inspect.isclass(member) and not inspect.isabstract(member):
            for attribute, method in inspect.getmembers(member, _is_routine):
                yield from _expand(file, load, f"{name}.{attribute}", method, Found(module, member, attribute))


def _is_routine(member: object) -> bool:
    return inspect.isfunction(member) or inspect.ismethod(member)


def _attribute(sources: list[Any], name: str, default: Any = None) -> Any:
    return next((value for s in sources if (value := getattr(s, name, None)) is not None), default)


def _hooks(sources: list[Any], name: str) -> list[Callable[..., Any]]:
    found = [getattr(source, key) for source in sources for key in dir(source) if key.lower() == name]
    return [hook for hook in found if callable(hook)]


def kind_of(name: str) -> str | None:
    """`time`, `timeraw`, `peakmem`, `mem` or `track`, by a benchmark's dotted name."""
    match = _NAME.match(name.rpartition(".")[2])
    return (match[1] or match[2]).lower() if match else None


def _expand(file: SuiteFile, load: LoadSuite, name: str, function: Any, found: Found) -> Iterator[Case]:
    name = getattr(function, "benchmark_name", name)
    if not (kind := kind_of(name)) or getattr(function, "skip_benchmark", False):
        return
    sources = found.sources()
    params = list(_attribute(sources, "params", []))
    if params and not isinstance(params[0], (tuple, list)):
        params = [params]
    names = [str(key) for key in _attribute(sources, "param_names", [])][: len(params)]
    names += [f"param{place + 1}" for place in range(len(names), len(params))]
    names = [key if names.count(key) == 1 else f"{key}{place + 1}" for place, key in enumerate(names)]
    # asv's limit is on a process that measures for a few seconds, so it only ever lengthens abreast's own.
    timeout = _attribute(sources, "timeout")
    timeout = float(timeout) if isinstance(timeout, (int, float)) and timeout > 60 else None
    for chosen in combinations(name, dict(zip(names, (listed(own, name) for own in params), strict=True))):
        full_name = case_name(name, chosen)
        plain = {key: choice.plain for key, choice in chosen.items()}
        info = CaseInfo(f"{file.label}::{full_name}", full_name, file.label, plain, full_name, None, METRICS[kind])
        values = tuple(choice.value for choice in chosen.values())
        yield Case(info._replace(timeout=timeout), partial(_run, found, kind, values, load.scratch))


def _run(found: Found, kind: str, values: tuple[Any, ...], scratch: str, hold: Hold) -> None:
    sources = found.sources()
    if values in _attribute(sources, "skip_params", []):
        raise Skip("The suite skips these parameters.")
    setups, teardowns = _hooks(sources, "setup")[::-1], _hooks(sources, "teardown")
    cache = _enter_folder(sources, setups, scratch)
    args = values if cache is None else (cache, *values)
    call = partial(sources[0], *args)
    work = Work(partial(_time_raw, call, _attribute(sources, "env", {})) if kind == "timeraw" else call)

    def run_all(hooks: list[Callable[..., Any]]) -> Work:
        for hook in hooks:
            hook(*args)
        return work

    try:
        run_all(setups)
    except NotImplementedError as error:
        raise Skip(str(error) or "Its setup raised NotImplementedError.") from None
    try:
        if kind in ("track", "mem"):
            read = _size if kind == "mem" else partial(_tracked, sources)
            hold(Job(work, repeatable=False, value=read))
        else:  # as in asv, each timed call meets freshly set-up state
            renew = partial(run_all, teardowns + setups) if setups else None
            insists = not renew or kind == "peakmem" or bool(_attribute(sources, "number"))
            hold(Job(work, renew, must_renew=insists, repeatable=kind != "peakmem"))
    except NotImplementedError as error:
        if type(error).__name__ != "SkipNotImplemented":
            raise
        raise Skip(str(error)) from None
    finally:
        run_all(teardowns)


def _enter_folder(sources: list[Any], setups: list[Callable[..., Any]], scratch: str) -> Any:
    """Change to the benchmark's working folder. Returns what `setup_cache`, run once for a side, gave."""
    make = _attribute(sources, "setup_cache")
    if make is None:
        os.chdir(tempfile.mkdtemp(dir=scratch))
        return None
    code = inspect.unwrap(make).__code__
    folder = os.path.join(scratch, f"cache-{zlib.crc32(code.co_filename.encode())}-{code.co_firstlineno}")
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    if not os.path.exists("cache.pickle"):
        for setup in setups:
            if not inspect.ismethod(setup) and _takes_nothing(setup):
                setup()
        try:
            data = pickle.dumps(make())
        except NotImplementedError as error:
            raise Skip(str(error) or "Its setup_cache raised NotImplementedError.") from None
        with open("cache.pickle", "wb") as file:
            file.write(data)
        seeds.seed(0)
    with open("cache.pickle", "rb") as stored:
        return pickle.load(stored)


def _takes_nothing(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError):
        signature_of(function).bind()
        return True
    return False


def _tracked(sources: list[Any], result: Any) -> tuple[float, str]:
    if isinstance(result, dict) and "samples" in result:
        result = sum(result["samples"]) / len(result["samples"])
    if result is None or math.isnan(result):
        raise Skip(f"It returned {result}.")
    if math.isinf(result):
        raise Ended(Failure("failed", f"It returned {result}."))
    return units.normalise(float(result), str(_attribute(sources, "unit", "unit")))


def _size(result: Any) -> tuple[float, str]:
    if not importlib.util.find_spec("pympler"):
        raise Ended(Failure("unsupported", "mem_ benchmarks need pympler: pip install pympler"))
    from pympler.asizeof import asizeof

    return float(asizeof([result, copy.copy(result)]) - asizeof([result, result])), "B"


def _time_raw(source: Callable[[], Any], variables: dict[str, Any]) -> Timed:
    code = source()
    statements = map(textwrap.dedent, code if isinstance(code, tuple) else (code, ""))
    environment = os.environ | {str(name): str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", _RAW, *statements], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return Timed(float(done.stdout.split()[-1]))

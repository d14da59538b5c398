"""Collects what the project's functions return to a benchmark that itself returns nothing."""

import copy
import dis
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

from abreast.common.libraries import side_finder
from abreast.worker import restoring

_MAX_RESULTS = 1_000
"""Of the calls from one line, as in a loop, only the first are kept, which limits memory and time."""
_MAX_ITERATOR_ITEMS = 100_000
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CONTAINERS: list[Iterable[Any]] = [[], (), set(), {}, {}.values(), {}.items(), range(0)]
_CONTAINER_ITERATORS = {type(iter(container)) for container in _CONTAINERS}


class ProjectCalls:
    """A context that watches the calls which a benchmark's own code makes. It slows them, so it is never timed."""

    def __init__(self, project_packages: Collection[str]) -> None:
        self._packages = project_packages
        finder = side_finder()
        self._benchmark_paths = tuple(finder.rules["benchmarks"]) if finder else ()
        self._results: defaultdict[str, list[Any]] = defaultdict(list)
        self._outermost: FrameType | None = None  # the running function that the benchmark has called
        self._has_run_project = False
        self._earlier_profiler: Any = None

    def __enter__(self) -> None:
        self._earlier_profiler = sys.getprofile()
        sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._earlier_profiler)

    def results(self) -> dict[str, Any]:
        """Return the results by name, without the iterators that the benchmark has used up."""
        by_name = {}
        for name, values in self._results.items():
            if not any(map(restoring.is_used_up, values)):
                by_name[name] = values[0] if len(values) == 1 and name.startswith("result") else values
        return by_name

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            if self._outermost is None and not self._is_benchmark(frame) and self._is_benchmark(frame.f_back):
                self._outermost = frame
                self._has_run_project = False
            if self._outermost and not self._has_run_project:
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                self._has_run_project = package in self._packages and not self._is_benchmark(frame)
        elif frame is self._outermost and event == "return":
            self._outermost = None
            if self._has_run_project:
                self._record(frame, value)

    def _is_benchmark(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_code.co_filename.startswith(self._benchmark_paths)

    def _record(self, frame: FrameType, value: Any) -> None:
        code = frame.f_code
        noun = "result"
        if code.co_flags & _LAZY:
            # Python reports each pause as a return. A generator's pauses are its items, and a coroutine's are not.
            is_paused = dis.opname[code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")
            is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
            if is_paused != is_generator:
                return
            noun = "items" if is_generator else noun
        elif code.co_name == "__init__" and code.co_argcount:
            value = frame.f_locals.get(code.co_varnames[0])
        assert frame.f_back
        if type(value) in _CONTAINER_ITERATORS:
            value = list(itertools.islice(copy.copy(value), _MAX_ITERATOR_ITEMS))  # The benchmark still needs it.
        name = code.co_name.rstrip("0123456789")  # Generated wrappers are numbered in the order of their first use.
        results = self._results[f"{noun} of {name}() in line {frame.f_back.f_lineno}"]
        if len(results) < _MAX_RESULTS:
            results.append(value)

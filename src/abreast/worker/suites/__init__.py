"""The forms in which benchmarks are written. Each module turns files of its form into `Case`s."""

import contextlib
from collections.abc import Callable
from importlib import import_module

from abreast.worker import seeds
from abreast.worker.protocol import Failure, LoadSuite
from abreast.worker.suites.case import Case, failure
from abreast.worker.suites.missing_imports import forgiving

_READERS = {"abreast": "native", "asv": "asv", "command": "command", "model": "model"}


def host(load: LoadSuite, serve: Callable[[list[Case], dict[str, Failure]], None]) -> None:
    """Import the files, then call `serve` with their cases. pytest's tests exist only for as long as it runs."""
    with contextlib.ExitStack() as importing:
        importing.enter_context(forgiving(file.path for file in load.files if file.is_forgiven))

        def imported(cases: list[Case], failures: dict[str, Failure]) -> None:
            importing.close()
            serve(cases, failures)

        _host(load, imported)


def _host(load: LoadSuite, serve: Callable[[list[Case], dict[str, Failure]], None]) -> None:
    cases: list[Case] = []
    failures: dict[str, Failure] = {}
    for file in load.files:
        if file.form in _READERS:
            seeds.seed(0)
            try:
                cases += import_module(f"{__name__}.{_READERS[file.form]}").cases(file, load)
            except BaseException as error:
                failures[file.label] = failure(error)
    if any(file.form == "pytest" for file in load.files):
        from abreast.worker.suites import pytest_benchmark

        pytest_benchmark.host(load, lambda tests, broken: serve(cases + tests, failures | broken))
    else:
        serve(cases, failures)

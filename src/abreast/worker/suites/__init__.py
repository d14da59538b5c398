"""The formats in which benchmarks are written. Each has a module here that turns its files into `Case`s."""

import contextlib
from importlib import import_module

from abreast.worker import profiles, seeds  # noqa: F401 (`profiles` is loaded early, so that it is shielded)
from abreast.worker.failures import failure_of
from abreast.worker.protocol import Failure, LoadSuite
from abreast.worker.suites.case import Case, ServeCases
from abreast.worker.suites.missing_imports import allowing_missing_imports
from abreast.worker.suites.shielding import shield_worker

# Each of these modules has a function `cases(file, request)`. pytest is apart, because it loads all its files at once.
_MODULE_OF_FORMAT = {"abreast": "native", "asv": "asv", "command": "command", "model": "model"}


def load_and_serve(request: LoadSuite, serve: ServeCases) -> None:
    """Import the files, and call `serve` with their cases.

    The cases cannot simply be returned, because pytest's tests exist only while pytest is running.
    """
    shield_worker()
    with contextlib.ExitStack() as importing:
        importing.enter_context(
            allowing_missing_imports(file.path for file in request.files if file.allows_missing_imports)
        )
        cases, failures = _load_without_pytest(request)

        def serve_all(tests: list[Case], test_failures: dict[str, Failure]) -> None:
            importing.close()
            shield_worker()  # The modules of the formats have been loaded since.
            serve(cases + tests, failures | test_failures)

        if any(file.suite_format == "pytest" for file in request.files):
            from abreast.worker.suites import pytest_benchmark

            pytest_benchmark.collect_and_serve(request, serve_all)
        else:
            serve_all([], {})


def _load_without_pytest(request: LoadSuite) -> tuple[list[Case], dict[str, Failure]]:
    cases: list[Case] = []
    failures: dict[str, Failure] = {}
    for file in request.files:
        if file.suite_format in _MODULE_OF_FORMAT:
            seeds.seed(0)
            try:
                cases += import_module(f"{__name__}.{_MODULE_OF_FORMAT[file.suite_format]}").cases(file, request)
            except BaseException as error:
                failures[file.label] = failure_of(error)
    return cases, failures

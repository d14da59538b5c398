"""Tests written for pytest-benchmark or pytest-codspeed. pytest collects and runs them, and abreast times them."""

import contextlib
import dataclasses
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import redirect_stderr
from functools import partial, wraps
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from abreast.common.names import CaseId
from abreast.worker import seeds
from abreast.worker.api import Timed, Work
from abreast.worker.case_runner import Job
from abreast.worker.failures import CaseEnded, failure_of
from abreast.worker.import_failures import import_failure_code, printed_import_failure_code
from abreast.worker.importing import module_name
from abreast.worker.labels import json_value, label
from abreast.worker.origins import without_side_folders
from abreast.worker.protocol import CaseInfo, Failure, FailureCode, LoadSuite
from abreast.worker.suites import codspeed
from abreast.worker.suites.async_tests import DeferredMeasurement, is_async_work_in_async_test
from abreast.worker.suites.case import Case, MeasureJob, ServeCases, needs_no_arguments

# These plugins would move, trace or cut short the measured code.
_ARGUMENT_THAT_DISABLES = {"xdist": "-n0", "pytest_cov": "--no-cov", "pytest_timeout": "--timeout=0"}
# The project's own options must neither skip the benchmarks nor make pytest write files.
_OPTION_OVERRIDES: dict[str, object] = {
    "benchmark_skip": False,
    "benchmark_only": False,
    "benchmark_enable": True,
    "benchmark_autosave": None,
    "benchmark_save": None,
    "benchmark_json": None,
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "benchmark_histogram": [],
    "xmlpath": None,
}
_STDERR_DESCRIPTOR = 2
_FRAMES_TO_TEST = 3  # from `_measure_for_fixture`, past our method and that of the fixture


def collect_and_serve(request: LoadSuite, serve: ServeCases) -> None:
    """Start pytest on the request's test files, and call `serve` from inside it with the tests that it collects."""
    labels = {file.path: file.label for file in request.files if file.suite_format == "pytest"}
    # To name a file that is never saved, it would run `git describe --dirty`, which writes to the user's index.
    vars(importlib.import_module("pytest_benchmark.utils"))["get_tag"] = lambda *_: "abreast"
    arguments = [*_base_arguments(request.scratch), *request.pytest_args, *labels]
    for path in labels:
        _import_enclosing_package(path)
    _Plugin(labels, serve).run_pytest(arguments)


def _base_arguments(scratch: str) -> list[str]:
    arguments = ["--capture=no", "--assert=plain", "--maxfail=0", "-p", "benchmark"]
    arguments += [
        "-p",
        "no:codspeed",
        "-o",
        "required_plugins=",
    ]  # The project may require the plugin that is replaced.
    arguments += ["-o", f"cache_dir={scratch}/pytest", f"--benchmark-storage={scratch}/benchmarks"]
    arguments += ["-W", "ignore::pytest.PytestUnknownMarkWarning"]  # Marks may be of plugins that other tests need.
    arguments += [argument for plugin, argument in _ARGUMENT_THAT_DISABLES.items() if importlib.util.find_spec(plugin)]
    return arguments


def _import_enclosing_package(test_path: str) -> None:
    """Import this side's copy of the package that a test file lies in.

    pytest's importlib mode would load the package from beside the test file, which is the same on every side.
    """
    with contextlib.suppress(Exception):  # pytest will meet the same error, and report it.
        if package := module_name(test_path)[0].rpartition(".")[0]:
            importlib.import_module(package)


class _Plugin:
    """Replaces pytest's loop over the tests, and the timing of the `benchmark` fixture."""

    def __init__(self, labels: dict[str, str], serve: ServeCases) -> None:
        """`labels` has the label of each test file, by its path."""
        self._labels = labels
        self._serve = serve
        self._has_served = False
        self._startup_error: BaseException | None = None
        self._file_failures: dict[str, Failure] = {}
        self._deselected: list[pytest.Item] = []
        # These belong to the test that is running.
        self._deferred: DeferredMeasurement | None = None
        self._max_rounds: int | None = None
        self._measure: MeasureJob | None = None
        self._test_failure: Failure | None = None

    def run_pytest(self, arguments: list[str]) -> None:
        with redirect_stderr(io.StringIO()) as stderr:
            status = pytest.main(arguments, plugins=[self, codspeed])
        if not self._has_served:
            startup_failure = _startup_failure(self._startup_error, stderr.getvalue(), status)
            self._serve([], dict.fromkeys(self._labels.values(), startup_failure) | self._file_failures)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, None]:
        """Keep any exception from loading plugins and `conftest.py`, which `pytest.main` only prints."""
        outcome = yield
        if outcome.excinfo:
            self._startup_error = outcome.excinfo[1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        vars(config.option).update(_OPTION_OVERRIDES)
        if "not bench" in config.option.markexpr:  # Projects use this to keep benchmarks out of ordinary test runs.
            config.option.markexpr = ""

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._file_failures |= dict.fromkeys(self._labels.values(), failure_of(excinfo.value))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    def pytest_collectstart(self) -> None:
        seeds.seed(0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        report = outcome.get_result()
        if report.passed:
            return
        file_failure = _skip_failure(report) if report.skipped else _collection_failure(report)
        for path, file_label in self._labels.items():
            if (path + os.sep).startswith(str(collector.path) + os.sep):  # The collector is the file or its folder.
                self._file_failures[file_label] = file_failure

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        tests = [item for item in session.items + self._deselected if _uses_fixture(item) or _has_marker(item)]
        self._has_served = True
        # pytest has started, so the tests get the real standard error back.
        with open(_STDERR_DESCRIPTOR, "w", closefd=False, errors="backslashreplace") as stderr, redirect_stderr(stderr):
            cases = [Case(self._case_info(test), partial(self._run_test, test)) for test in tests]
            self._serve(cases, self._file_failures)
        vars(session.config)["_benchmarksession"].benchmarks.clear()  # Nobody would read pytest-benchmark's table.
        return True

    def _case_info(self, test: pytest.Item) -> CaseInfo:
        file = self._labels[str(test.path)]
        name = without_side_folders(test.nodeid.partition("::")[2])
        arguments = getattr(getattr(test, "callspec", None), "params", {})
        params = {key: json_value(value, label(value)) for key, value in arguments.items()}
        group = codspeed.marker_options(test).get("group")
        return CaseInfo(str(CaseId(file, name)), name, file, params, name, group=str(group) if group else None)

    def _run_test(self, test: Any, measure: MeasureJob) -> None:
        if test in self._deselected:
            reason = "pytest's options deselect this test. Change them with --pytest-args."
            raise CaseEnded(Failure("skipped", reason, "skipped"))
        self._measure = measure
        self._test_failure = None
        self._max_rounds = codspeed.max_rounds(test)
        # Fixtures of the test's class, module and session stay up for as long as the next test can use them.
        test.session._setupstate.teardown_exact(test)
        seeds.seed(0)
        reports = runtestprotocol(test, log=False, nextitem=test.parent)
        self._measure = None
        for report in reports:
            if report.skipped:
                raise CaseEnded(_skip_failure(report))
            if report.failed:
                raise CaseEnded(self._test_failure or Failure("failed", str(report.longrepr)))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, Any, None]:
        """Time the whole body of a test that has only the marker."""
        body = item.obj
        if not _uses_fixture(item):
            item.obj = self._timed(body)
        self._deferred = None
        outcome = yield
        item.obj = body
        if self._deferred and not outcome.excinfo:
            try:
                self._deferred.finish()
            except BaseException as error:
                outcome.force_exception(error)

    def _timed(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """Return a test function that measures `body`, and that is async if `body` is."""

        @wraps(body)
        def timed_test(*args: Any, **fixtures: Any) -> None:
            self._measure_job(Job(Work(partial(body, *args, **fixtures))))

        @wraps(body)
        async def timed_async_test(*args: Any, **fixtures: Any) -> None:
            await DeferredMeasurement(partial(timed_test, *args, **fixtures))

        return timed_async_test if inspect.iscoroutinefunction(body) else timed_test

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Keep the test's first exception, since pytest's report has only its text."""
        if not call.excinfo or self._test_failure:
            return
        error = call.excinfo.value
        if isinstance(error, pytest.FixtureLookupError):
            self._test_failure = Failure("failed", f"No fixture {error.argname!r}.")
        else:
            self._test_failure = failure_of(error)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self) -> Generator[None, Any, None]:
        """Replace the methods behind `benchmark(...)` and `benchmark.pedantic(...)`."""
        outcome = yield
        if outcome.excinfo:
            return
        fixture = outcome.get_result()
        if type(fixture).__name__ == "BenchmarkFixture":
            fixture._raw = partial(self._benchmark, fixture)
            fixture._raw_pedantic = partial(self._benchmark_pedantic, fixture)

    def _benchmark(self, fixture: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._measure_for_fixture(fixture, Job(Work(function, args, kwargs)))

    def _benchmark_pedantic(self, fixture: Any, target: Callable[..., Any], /, **options: Any) -> Any:
        setup = options["setup"]
        teardown: Any = options.get("teardown")
        work = Work(target, tuple(options["args"]), options["kwargs"] or {})
        passes_arguments = setup is not None and not needs_no_arguments(setup)

        def run_setup() -> Work:
            nonlocal work
            # pytest-codspeed gives the arguments to the set-up, and pytest-benchmark does not.
            if arguments := setup(*work.args, **work.kwargs) if passes_arguments else setup():
                work = dataclasses.replace(work, args=tuple(arguments[0]), kwargs=arguments[1])
            return work

        def run_teardown() -> None:
            teardown(*work.args, **work.kwargs)

        calls = options["rounds"] * options["iterations"] + options["warmup_rounds"]
        job = Job(
            work=run_setup() if setup else work,
            repeat_setup=run_setup if setup else None,
            after_call=run_teardown if teardown else None,
            repeatable=bool(setup) or calls > 1,
        )
        return self._measure_for_fixture(fixture, job)

    def _measure_for_fixture(self, fixture: Any, job: Job) -> Any:
        """Measure the job and return its output, as the fixture would, or return an awaitable that does."""

        def measure() -> Any:
            timed = self._measure_job(job._replace(keeps_output=True))
            fixture._make_stats(1).update(timed.seconds)  # Some tests go on to read `benchmark.stats`.
            return timed.output

        if is_async_work_in_async_test(job.work.fn, sys._getframe(_FRAMES_TO_TEST)):
            self._deferred = DeferredMeasurement(measure)
            return self._deferred
        return measure()

    def _measure_job(self, job: Job) -> Timed:
        assert self._measure
        return self._measure(job._replace(repeatable=False) if self._max_rounds == 1 else job)


def _uses_fixture(test: pytest.Item) -> bool:
    return "benchmark" in getattr(test, "fixturenames", ())


def _has_marker(test: pytest.Item) -> bool:
    return isinstance(test, pytest.Function) and any(map(test.get_closest_marker, codspeed.MARKERS))


def _startup_failure(error: BaseException | None, stderr: str, exit_status: int) -> Failure:
    lines = [line.removeprefix("E ").strip() for line in stderr.splitlines()]
    error_lines = [line for line in lines if "Error" in line or "error" in line]
    message = (error_lines or lines or [f"status {exit_status}"])[-1]
    reason = f"pytest could not start: {message}"
    if "unrecognized" in message:  # argparse's word for an unknown option
        reason += ". Add the plugin that it belongs to with --with."
    return Failure("failed", reason, _failure_code(error, message))


def _collection_failure(report: Any) -> Failure:
    lines = str(report.longrepr).splitlines()
    error_lines = [line.removeprefix("E").strip() for line in lines if line.startswith("E ")]
    message = (error_lines or lines)[-1]
    call = getattr(report, "call", None)  # A report that another plugin made lacks this.
    error = call.excinfo.value if call and call.excinfo else None
    return Failure("failed", message, _failure_code(error, message))


def _failure_code(error: BaseException | None, printed_message: str) -> FailureCode:
    return printed_import_failure_code(printed_message) if error is None else import_failure_code(error)


def _skip_failure(report: Any) -> Failure:
    if hasattr(report, "wasxfail"):
        return Failure("skipped", f"The test is expected to fail. {report.wasxfail}".strip(), "skipped")
    _, _, message = report.longrepr  # after the file and the line
    return Failure("skipped", message.removeprefix("Skipped: "), "skipped")

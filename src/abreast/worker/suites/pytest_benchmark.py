"""Tests written for pytest-benchmark. pytest collects and runs them; abreast takes over the fixture's timing."""

import contextlib
import dataclasses
import importlib.util
import io
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import redirect_stderr
from functools import partial
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from abreast.worker import seeds
from abreast.worker.api import Work
from abreast.worker.case_runner import Job
from abreast.worker.origins import without_own_folders
from abreast.worker.protocol import CaseInfo, Failure, LoadSuite
from abreast.worker.suites.case import Case, Ended, Hold, failure, import_failure_code, label, module_name, plain

Serve = Callable[[list[Case], dict[str, Failure]], None]

# Plugins that would move, trace or cut short the measured code, and the arguments that stop them.
_RESTRAINTS = {"xdist": ["-n0"], "pytest_cov": ["--no-cov"], "pytest_timeout": ["--timeout=0"]}
_OVERRIDES: dict[str, object] = {
    "benchmark_skip": False,
    "benchmark_enable": True,
    "benchmark_autosave": None,
    "benchmark_save": None,
    "benchmark_json": None,
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "benchmark_histogram": [],
    "xmlpath": None,
}


def host(load: LoadSuite, serve: Serve) -> None:
    labels = {file.path: file.label for file in load.files if file.form == "pytest"}
    plugin = Plugin(labels, serve)
    # To name a file that is never saved, it would run `git describe --dirty`, which writes to the user's index.
    vars(importlib.import_module("pytest_benchmark.utils"))["get_tag"] = lambda *_: "abreast"
    arguments = ["--capture=no", "--assert=plain", "--maxfail=0", "-p", "no:faulthandler", "-p", "benchmark"]
    arguments += ["-o", f"cache_dir={load.scratch}/pytest", f"--benchmark-storage={load.scratch}/benchmarks"]
    arguments += ["-W", "ignore::pytest.PytestUnknownMarkWarning"]  # of plugins that only other tests need
    for module, restraint in _RESTRAINTS.items():
        arguments += restraint if importlib.util.find_spec(module) else []
    for path in labels:
        # Left to pytest's importlib mode, the package around a test would be loaded from beside it, on every side.
        with contextlib.suppress(Exception):
            if package := module_name(path)[0].rpartition(".")[0]:
                importlib.import_module(package)
    plugin.run([*arguments, *load.pytest_args, *labels])


class Plugin:
    def __init__(self, labels: dict[str, str], serve: Serve) -> None:
        self._labels, self._serve = labels, serve
        self._failures: dict[str, Failure] = {}
        self._deselected: list[pytest.Item] = []
        self._served = False
        self._hold: Hold | None = None
        self._outcome: Failure | None = None

    def run(self, arguments: list[str]) -> None:
        with redirect_stderr(io.StringIO()) as self._complaints:
            status = pytest.main(arguments, plugins=[self])
        if not self._served:
            lines = [line.removeprefix("E ").strip() for line in self._complaints.getvalue().splitlines()]
            said = [line for line in lines if "rror" in line] or lines or [f"status {status}"]
            advice = ". Add the plugin that it belongs to with --with." if "unrecognized" in said[-1] else ""
            broken = Failure("failed", f"pytest could not start: {said[-1]}{advice}", import_failure_code(said[-1]))
            self._serve([], dict.fromkeys(self._labels.values(), broken) | self._failures)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        vars(config.option).update(_OVERRIDES)
        if "not bench" in config.option.markexpr:  # keeps benchmarks out of ordinary test runs
            config.option.markexpr = ""

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._failures |= dict.fromkeys(self._labels.values(), failure(excinfo.value))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    def pytest_collectstart(self) -> None:
        seeds.seed(0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not report.passed:
            outcome = _skipped(report) if report.skipped else _uncollected(report)
            for path, name in self._labels.items():
                if (path + os.sep).startswith(str(collector.path) + os.sep):
                    self._failures[name] = outcome

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        tests = [item for item in session.items + self._deselected if "benchmark" in getattr(item, "fixturenames", ())]
        self._served = True
        with open(2, "w", closefd=False, errors="backslashreplace") as errors, redirect_stderr(errors):
            self._serve([Case(self._describe(test), partial(self._run, test)) for test in tests], self._failures)
        vars(session.config)["_benchmarksession"].benchmarks.clear()  # nobody reads its table
        return True

    def _describe(self, test: pytest.Item) -> CaseInfo:
        file, name = self._labels[str(test.path)], without_own_folders(test.nodeid.partition("::")[2])
        given = getattr(getattr(test, "callspec", None), "params", {})
        params = {key: plain(value, label(value)) for key, value in given.items()}
        group = getattr(test.get_closest_marker("benchmark"), "kwargs", {}).get("group")
        return CaseInfo(f"{file}::{name}", name, file, params, name, group=group and str(group))

    def _run(self, test: Any, hold: Hold) -> None:
        if test in self._deselected:
            raise Ended(Failure("skipped", "pytest's options deselect it. Change them with --pytest-args."))
        self._hold, self._outcome = hold, None
        # Fixtures of the test's class, module and session stay up for as long as the next test can use them.
        test.session._setupstate.teardown_exact(test)
        seeds.seed(0)
        reports = runtestprotocol(test, log=False, nextitem=test.parent)
        self._hold = None
        for report in reports:
            if report.skipped:
                raise Ended(_skipped(report))
            if report.failed:
                raise Ended(self._outcome or Failure("failed", str(report.longrepr)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not self._outcome:
            error = call.excinfo.value
            missing = isinstance(error, pytest.FixtureLookupError)
            self._outcome = Failure("failed", f"No fixture {vars(error)['argname']!r}.") if missing else failure(error)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo and type(fixture := outcome.get_result()).__name__ == "BenchmarkFixture":
            fixture._raw = partial(self._plain, fixture)
            fixture._raw_pedantic = partial(self._pedantic, fixture)

    def _measure(self, fixture: Any, job: Job) -> Any:
        assert self._hold
        held = self._hold(job._replace(keeps_output=True))
        fixture._make_stats(1).update(held.seconds)  # for tests that go on to read `benchmark.stats`
        return held.output

    def _plain(self, fixture: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._measure(fixture, Job(Work(function, args, kwargs)))

    def _pedantic(self, fixture: Any, target: Callable[..., Any], /, **options: Any) -> Any:
        setup, teardown = options["setup"], options.get("teardown")
        work = Work(target, tuple(options["args"]), options["kwargs"] or {})

        def renew() -> Work:
            nonlocal work
            if made := setup():
                work = dataclasses.replace(work, args=tuple(made[0]), kwargs=made[1])
            return work

        calls = options["rounds"] * options["iterations"] + options["warmup_rounds"]
        job = Job(
            renew() if setup else work,
            renew if setup else None,
            (lambda: teardown(*work.args, **work.kwargs)) if teardown else None,
            repeatable=bool(setup) or calls > 1,
        )
        return self._measure(fixture, job)


def _skipped(report: Any) -> Failure:
    if hasattr(report, "wasxfail"):
        return Failure("skipped", f"It is expected to fail. {report.wasxfail}".strip())
    return Failure("skipped", report.longrepr[2].removeprefix("Skipped: "))


def _uncollected(report: Any) -> Failure:
    lines = str(report.longrepr).splitlines()
    said = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
    return Failure("failed", said[-1], import_failure_code(said[-1]))

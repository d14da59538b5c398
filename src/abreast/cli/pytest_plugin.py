"""The `golden` fixture. pytest imports this in every run, so the rest of abreast waits until the fixture is used."""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from abreast.common.errors import AbreastError, Skip
from abreast.common.names import without_params
from abreast.common.redaction import sanitize
from abreast.worker.api import Work

if TYPE_CHECKING:
    from abreast.commands.golden.actions import GoldenCall
    from abreast.commands.golden.outcome import GoldenOutcome
    from abreast.commands.golden.storage.folder import GoldenFolder

_OUTCOME_PROPERTY = "golden"
"""A test's report carries each golden's state under this name, which is how it leaves an xdist worker."""
_PARTIAL_PROPERTY = "golden-unchecked"
"""Under this name it says what a golden that did not differ has left unchecked."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("abreast")
    group.addoption("--golden-record", action="store_true", help="Record the goldens that are missing.")
    group.addoption(
        "--golden-reason", metavar="TEXT", help="With --golden-record, replace those that differ, for this reason."
    )
    group.addoption(
        "--golden-new-inputs", action="store_true", help="With a reason, record on the tests' present inputs."
    )
    group.addoption("--golden-list", metavar="FILE", help="Write what was collected here, for `abreast golden prune`.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("golden_reason") and not config.getoption("golden_record"):
        raise pytest.UsageError("--golden-reason goes with --golden-record.")
    if config.getoption("golden_list"):
        config.pluginmanager.register(_CollectionWriter(config))
    is_xdist_worker = hasattr(config, "workerinput")
    if config.getoption("golden_record") and not is_xdist_worker:
        config.pluginmanager.register(_RecordingSummary())


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for report in terminalreporter.stats.get("passed", ()):
        for name, text in getattr(report, "user_properties", ()):
            if name == _PARTIAL_PROPERTY:
                terminalreporter.write_line(f"golden partly unchecked: {text}")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Golden:
    """`golden(fn, *args)` checks the call's outputs and gradients against those that were recorded."""
    return Golden(request.node)


class _Options(NamedTuple):
    name: str | None = None
    rtol: float | None = None
    atol: float | None = None
    finite_differences: bool = True


class Golden:
    """The value of the `golden` fixture."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._call_counts: Counter[str] = Counter()

    def __call__(self, work: Callable[..., Any] | Work, /, *args: Any, **kwargs: Any) -> Any:
        """Check `work(*args, **kwargs)` against its golden, and return what it gives for these arguments."""
        __tracebackhide__ = True
        return self._run(_Options(), work, *args, **kwargs)

    def using(
        self,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        finite_differences: bool = True,
    ) -> Callable[..., Any]:
        """Return the fixture with options, as in `golden.using(rtol=1e-3)(fn, x)`.

        A `name` replaces the test's own, so that its cases on several devices can share one golden.
        """
        return partial(self._run, _Options(name, rtol, atol, finite_differences))

    def _run(self, options: _Options, work: Callable[..., Any] | Work, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(work, Work):
            work = Work(work, args, kwargs)
        elif args or kwargs:
            raise TypeError("A Work has its own arguments. Give it no others.")
        subject = self._subject(work, options)
        outcome = self._record_or_check(subject)
        self._item.user_properties.append((_OUTCOME_PROPERTY, [outcome.state, str(self._item.path)]))
        if outcome.is_fault:
            message = f"{subject.id}: {outcome.text}"
            if outcome.state == "missing":
                message += " Record it with --golden-record."
            raise AssertionError(sanitize(message))
        if outcome.is_partial:
            self._item.user_properties.append((_PARTIAL_PROPERTY, sanitize(f"{subject.id}: {outcome.text}")))
        return work.fn(*work.args, **work.kwargs)

    def _subject(self, work: Work, options: _Options) -> GoldenCall:
        from abreast.commands.golden.actions import GoldenCall
        from abreast.commands.golden.storage.manifest import Owner
        from abreast.results.outputs import Tolerance
        from abreast.worker.goldens.replay import replay

        file = _project_relative_path(self._item.path)
        test_name = _test_name(self._item)
        name = options.name or test_name
        self._call_counts[name] += 1
        golden_id = f"{file}::{name}"
        if self._call_counts[name] > 1:
            golden_id += f"#{self._call_counts[name]}"
        owner = Owner("pytest", file, "" if options.name else test_name)  # Any test in the file may use a name.
        tolerance = Tolerance(options.rtol, options.atol)
        return GoldenCall(
            golden_id, owner, partial(replay, work), tolerance, checks_gradients=options.finite_differences
        )

    def _record_or_check(self, subject: GoldenCall) -> GoldenOutcome:
        __tracebackhide__ = True
        from abreast.commands.golden import actions
        from abreast.commands.golden.outcome import GoldenOutcome

        folder = _project_of(self._item.path).goldens
        option = self._item.config.getoption
        try:
            if not option("golden_record"):
                return actions.check(folder, subject)
            return actions.record(
                folder, subject, option("golden_reason"), option("golden_new_inputs"), "--golden-reason"
            )
        except (AbreastError, Skip) as error:
            return GoldenOutcome("refused", str(error))


class _Project(NamedTuple):
    home: Path
    goldens: GoldenFolder


def _project_of(test_file: Path) -> _Project:
    return _project_around(test_file.resolve().parent)


@cache
def _project_around(directory: Path) -> _Project:
    from abreast.commands.golden.storage.folder import open_folder
    from abreast.commands.shared.location import locate
    from abreast.commands.shared.settings import resolve

    home = locate([str(directory / "conftest.py")], prefer_git=False).project_dir
    return _Project(home, open_folder(home, resolve(home, {})))


def _project_relative_path(test_file: Path) -> str:
    """Return a path for the file that is the same wherever pytest is started from."""
    home = _project_of(test_file).home
    resolved = test_file.resolve()
    return resolved.relative_to(home).as_posix() if resolved.is_relative_to(home) else test_file.name


def _test_name(item: pytest.Item) -> str:
    """Return the test's name with its classes, and without the group that xdist appends to its id."""
    classes = without_params(item.nodeid).split("::")[1:-1]
    return "::".join([*classes, item.name])


class _RecordingSummary:
    """Counts what was recorded and, once all tests are over, removes the tensors of replaced goldens."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._files_with_replacements: set[Path] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call":
            return
        for name, value in report.user_properties:
            if name == _OUTCOME_PROPERTY and isinstance(value, list):
                state, test_file = value
                self._counts[state] += 1
                if state == "replaced":
                    self._files_with_replacements.add(Path(test_file))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        folders = [_project_of(file).goldens for file in self._files_with_replacements]
        distinct_folders = {folder.path: folder for folder in folders}
        for folder in distinct_folders.values():
            folder.remove_unused_tensors()
        if self._counts:
            counts = ", ".join(f"{count} {state}" for state, count in self._counts.items())
            terminalreporter.write_line(f"goldens: {counts}")


class _CollectionWriter:
    """Writes the tests and files that pytest collected, for `abreast golden prune`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tests: list[tuple[str, str]] = []
        self._files: list[str] = []
        self._open_ended: list[tuple[str, str]] = []  # the tests with params that their own decorators do not list

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        file = _project_relative_path(item.path)
        self._tests.append((file, _test_name(item)))
        self._tests.append((file, ""))  # This is the owner of the file's named goldens.
        own_marks = [mark for mark in item.own_markers if mark.name == "parametrize"]
        listed = re.findall(r"\w+", " ".join(str(mark.kwargs.get("argnames") or mark.args[0]) for mark in own_marks))
        if set(getattr(getattr(item, "callspec", None), "params", ())) - set(listed):
            self._open_ended.append((file, without_params(_test_name(item))))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed and report.nodeid.endswith(".py"):
            self._files.append(_project_relative_path(self._config.rootpath / report.nodeid))

    def pytest_collection_finish(self) -> None:
        listing = {"tests": self._tests, "files": self._files, "open_ended": self._open_ended}
        Path(self._config.getoption("golden_list")).write_text(json.dumps(listing))

"""The `golden` fixture. pytest imports this in every run, so the rest of abreast waits until the fixture is used."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from abreast.common.errors import AbreastError, Skip
from abreast.worker.api import Work

if TYPE_CHECKING:
    from abreast.commands.golden.storage.folder import Folder

_STATE = "golden"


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
        config.pluginmanager.register(_Lister(config))
    if config.getoption("golden_record") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary())


@cache
def _project(root: Path) -> tuple[Path, Folder]:
    from abreast.commands.golden.actions import open_folder
    from abreast.commands.shared.location import locate
    from abreast.commands.shared.settings import resolve

    home = locate([str(root / "conftest.py")], prefer_git=False).home
    return home, open_folder(home, resolve(home, {}))


def _place(path: Path) -> str:
    """The same wherever pytest is started from."""
    home, _ = _project(path.resolve().parent)
    return path.resolve().relative_to(home).as_posix() if path.resolve().is_relative_to(home) else path.name


class Golden:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._calls: Counter[str] = Counter()

    def __call__(self, work: Callable[..., Any] | Work, /, *args: Any, **kwargs: Any) -> Any:
        """Check `work(*args, **kwargs)` against its golden, and return what it gives for these arguments."""
        __tracebackhide__ = True
        return self._run(None, None, None, True, work, *args, **kwargs)

    def using(
        self,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        finite_differences: bool = True,
    ) -> Callable[..., Any]:
        """The fixture with options. A `name` stands for the test's, so that its cases on several devices share one."""
        return partial(self._run, name, rtol, atol, finite_differences)

    def _run(
        self,
        name: str | None,
        rtol: float | None,
        atol: float | None,
        slopes: bool,
        given: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        from abreast.commands.golden import actions
        from abreast.commands.golden.storage.manifest import Owner
        from abreast.results.outputs import Tolerance
        from abreast.worker.goldens.replay import replay

        item, option = self._item, self._item.config.getoption
        if isinstance(given, Work) and (args or kwargs):
            raise TypeError("A Work has its own arguments. Give it no others.")
        work = given if isinstance(given, Work) else Work(given, args, kwargs)
        file, test = _place(item.path), _name(item)
        own = name or test
        self._calls[own] += 1
        golden = f"{file}::{own}" + (f"#{self._calls[own]}" if self._calls[own] > 1 else "")
        owner = Owner("pytest", file, "" if name else test)  # any test in the file may use a name
        subject = actions.Subject(golden, owner, partial(replay, work), Tolerance(rtol, atol), None, slopes)
        _, folder = _project(item.path.resolve().parent)
        try:
            if option("golden_record"):
                verdict = actions.record(
                    folder, subject, option("golden_reason"), option("golden_new_inputs"), "--golden-reason"
                )
            else:
                verdict = actions.check(folder, subject)
        except (AbreastError, Skip) as error:
            verdict = actions.GoldenOutcome("refused", str(error))
        item.user_properties.append((_STATE, [verdict.state, str(item.path)]))
        if verdict.state in ("differs", "missing", "refused"):
            hint = " Record it with --golden-record." * (verdict.state == "missing")
            raise AssertionError(f"{golden}: {verdict.text}{hint}")
        return work.fn(*work.args, **work.kwargs)


def _name(item: pytest.Item) -> str:
    """Without the group that xdist appends to its id."""
    return "::".join([*item.nodeid.partition("[")[0].split("::")[1:-1], item.name])


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Golden:
    """`golden(fn, *args)` checks the call's outputs and gradients against those that were recorded."""
    return Golden(request.node)


class _Summary:
    def __init__(self) -> None:
        self._states: Counter[str] = Counter()
        self._replaced: set[Path] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, value in report.user_properties if report.when == "call" else ():
            if name == _STATE and isinstance(value, list):
                self._states[value[0]] += 1
                self._replaced |= {Path(value[1]).resolve().parent} if value[0] == "replaced" else set()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for folder in {_project(place)[1].path: _project(place)[1] for place in self._replaced}.values():
            folder.sweep()
        if self._states:
            terminalreporter.write_line(f"goldens: {', '.join(f'{n} {state}' for state, n in self._states.items())}")


class _Lister:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tests: list[tuple[str, str]] = []
        self._files: list[str] = []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        file, name = _place(item.path), _name(item)
        self._tests += [(file, name), (file, "")]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed and report.nodeid.endswith(".py"):
            self._files.append(_place(self._config.rootpath / report.nodeid))

    def pytest_collection_finish(self) -> None:
        Path(self._config.getoption("golden_list")).write_text(json.dumps({"tests": self._tests, "files": self._files}))

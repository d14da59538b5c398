"""What a pull request did to the suite itself: the cases that it removed and the checks that it loosened."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.commands.ab.details import Loosened
from abreast.commands.ab.result import AbRun
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import resolve
from abreast.common.errors import UsageError
from abreast.environments.builder import SideRequest
from abreast.environments.prepare import SidePreparer
from abreast.environments.project import read_pyproject
from abreast.environments.source import changed_files, is_within
from abreast.environments.suite import Suite
from abreast.worker.protocol import CaseInfo, CaseListing

logger = logging.getLogger(__name__)

_TABLE = "[tool.abreast]"
_GATING_SETTINGS = ("path", "select", "command", "smoke", "fail-on", "max-time", "max-pairs", "set", "pytest-args")
"""The settings that choose and judge cases, so that changing one could let a regression pass."""
_LOCK_FILE = re.compile(r"(.*/)?((?!Cargo\.)\w+\.lock|pylock\.toml|environment\.ya?ml)")  # A build applies Cargo's.


class _Thresholds(NamedTuple):
    base: float
    head: float


class SuiteChanges:
    def __init__(
        self,
        session: SuiteSession[AbRun],
        preparer: SidePreparer,
        requests: Sequence[SideRequest],
        suite: Suite,
        suite_tree: Path,
    ) -> None:
        """List the cases of the base's own benchmark code, if that differs from the head's `suite`."""
        base, head = (request.code for request in requests)
        assert base.source and head.source
        home = session.location.project_dir.relative_to(session.location.root)
        self._session = session
        self._base_home = base.tree / home
        self._head_home = suite_tree / home
        self._changed_files = changed_files(base.source, head.source)
        self._original_cases: list[CaseInfo] = []  # as the base's own benchmark code has them
        self.is_suite_unchanged = False
        try:
            base_suite = session.suite_in(base.tree)
        except UsageError:  # The head brings the first benchmarks.
            return
        code = [path.as_posix() for path in [*base_suite.code_in(base.tree), *suite.code_in(suite_tree)]]
        edited = next((path for path in self._changed_files if is_within(path, code)), None)
        if edited is None:
            self.is_suite_unchanged = True
            return
        logger.info("Listing the base's own benchmarks, because the head changed %s.", edited)
        session.recorder.announce("Listing the base's benchmarks")
        base_side = session.sides(preparer, requests, base_suite, base.tree)[0]
        pool = session.pool([base_side], base_suite)
        self._original_cases = [case for case in pool.discover()[0].cases if session.is_selected(case.id)]
        pool.stop()

    def record(self, base: CaseListing, head: CaseListing, applied_locks: Collection[str | None]) -> None:
        """Add the changes to the run. Both listings come from the head's benchmark code."""
        run = self._session.recorder.run
        changed_locks = filter(_LOCK_FILE.fullmatch, self._changed_files)
        if lock_file := next((path for path in changed_locks if path not in applied_locks), None):
            text = f"{lock_file} differs, but it is not applied. To compare its versions, use --python."
            run.add_note("lock-file", text)
        defaults = self._record_settings()

        head_cases = {case.id: case for case in head.cases}
        original_ids = {case.id for case in self._original_cases}
        added_by_name = {case.name: case for case in head.cases if case.id not in original_ids}
        base_cases = {case.id: case for case in [*base.cases, *self._original_cases]}
        for old in base_cases.values():
            new = head_cases.get(old.id)
            if not new and old.id in original_ids:  # The case may have moved to another file.
                new = added_by_name.pop(old.name, None)
            if new:
                run.loosened.extend(_loosened_checks(old, new, defaults))
            elif old.file not in head.failures:
                run.removed.append(old.id)

    def _record_settings(self) -> _Thresholds:
        """Add the changes to `[tool.abreast]` to the run, and return the sides' default thresholds."""
        try:
            thresholds = _Thresholds(resolve(self._base_home, {}).threshold, resolve(self._head_home, {}).threshold)
        except UsageError:  # The head may be fixing a typo in the base's settings.
            return _Thresholds(self._session.settings.threshold, self._session.settings.threshold)
        loosened = self._session.recorder.run.loosened
        if thresholds.head > thresholds.base:
            loosened.append(Loosened(case=_TABLE, setting="threshold", base=thresholds.base, head=thresholds.head))
        old, new = _settings_as_text(self._base_home), _settings_as_text(self._head_home)
        for name in _GATING_SETTINGS:
            if old.get(name) != new.get(name):
                loosened.append(Loosened(case=_TABLE, setting=name, base=old.get(name), head=new.get(name)))
        return thresholds


def _settings_as_text(home: Path) -> dict[str, str]:
    table = read_pyproject(home).tool.get("abreast", {})
    return {name.replace("_", "-"): repr(value) for name, value in table.items()}


def _loosened_checks(old: CaseInfo, new: CaseInfo, defaults: _Thresholds) -> list[Loosened]:
    changes = []
    if old.threshold or new.threshold:  # A change to the default alone is listed once, for the settings table.
        old_threshold = old.threshold or defaults.base
        new_threshold = new.threshold or defaults.head
        if new_threshold > old_threshold:
            changes.append(Loosened(case=old.id, setting="threshold", base=old_threshold, head=new_threshold))
    for name, old_tolerance, new_tolerance in [("rtol", old.rtol, new.rtol), ("atol", old.atol, new.atol)]:
        if new_tolerance and new_tolerance > (old_tolerance or 0):
            changes.append(Loosened(case=old.id, setting=name, base=old_tolerance, head=new_tolerance))
    return changes

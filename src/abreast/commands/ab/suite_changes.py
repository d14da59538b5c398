"""What a pull request did to the test itself: the cases that it removed and the checks that it loosened."""

import re
from collections.abc import Sequence
from pathlib import Path

from abreast.commands.ab.details import Loosened
from abreast.commands.ab.result import AbRun
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import resolve
from abreast.common.errors import UsageError
from abreast.environments.builder import SideRequest
from abreast.environments.prepare import SidePreparer
from abreast.environments.project import read_pyproject
from abreast.environments.source import changed_files
from abreast.environments.suite import Suite
from abreast.worker.protocol import CaseInfo, CaseListing

_TABLE = "[tool.abreast]"
_GATES = ("path", "select", "command", "smoke", "fail-on", "max-time", "max-pairs", "set", "pytest-args")
_LOCK_FILE = re.compile(r"(.*/)?(\w+\.lock|pylock\.toml|environment\.ya?ml)")


class SuiteChanges:
    def __init__(
        self,
        session: SuiteSession[AbRun],
        preparer: SidePreparer,
        requests: Sequence[SideRequest],
        suite: Suite,
        tree: Path,
    ) -> None:
        """Lists the cases of the base's own benchmark code, where that differs from the head's."""
        base, head = (request.code for request in requests)
        assert base.source and head.source
        home = session.location.home.relative_to(session.location.root)
        self._session, self._homes = session, (base.tree / home, tree / home)
        self._changed = changed_files(base.source, head.source)
        self._before: list[CaseInfo] = []
        self.is_untouched = False
        try:
            own = session.suite_in(base.tree)
        except UsageError:  # the head brings the first benchmarks
            return
        places = tuple(path.as_posix() for path in [*own.code_in(base.tree), *suite.code_in(tree)])
        self.is_untouched = not any(path.startswith(places) for path in self._changed)
        if not self.is_untouched:
            session.recorder.announce("Listing the base's benchmarks")
            pool = session.pool(session.sides(preparer, requests, own, base.tree)[:1], own)
            self._before = [case for case in pool.discover()[0].cases if session.is_selected(case.id)]
            pool.stop()

    def record(self, listings: list[CaseListing]) -> None:
        """Put the changes into the run's heading."""
        heading = self._session.recorder.run
        if locks := [path for path in self._changed if _LOCK_FILE.fullmatch(path) and "Cargo" not in path]:
            heading.notes.append(f"{locks[0]} differs, but lock files are not applied. To compare them, use --python.")
        defaults = self._record_settings()
        now = {case.id: case for case in listings[1].cases}
        known = {case.id for case in self._before}
        moved = {case.name: case for case in now.values() if case.id not in known}  # perhaps, to another file
        for old in {case.id: case for case in [*listings[0].cases, *self._before]}.values():
            if new := now.get(old.id) or (moved.pop(old.name, None) if old.id in known else None):
                heading.loosened.extend(_loosened(old, new, *defaults))
            elif old.file not in listings[1].failures:
                heading.removed.append(old.id)

    def _record_settings(self) -> tuple[float, float]:
        """Returns the two sides' default thresholds."""
        loosened = self._session.recorder.run.loosened
        try:
            was, becomes = (resolve(home, {}).threshold for home in self._homes)
        except UsageError:  # the head may be mending a typo
            return self._session.settings.threshold, self._session.settings.threshold
        if becomes > was:
            loosened.append(Loosened(case=_TABLE, setting="threshold", base=was, head=becomes))
        tables = [read_pyproject(home).tool.get("abreast", {}) for home in self._homes]
        old, new = ({key.replace("_", "-"): repr(value) for key, value in table.items()} for table in tables)
        for name in _GATES:
            if old.get(name) != new.get(name):
                loosened.append(Loosened(case=_TABLE, setting=name, base=old.get(name), head=new.get(name)))
        return was, becomes


def _loosened(old: CaseInfo, new: CaseInfo, old_default: float, new_default: float) -> list[Loosened]:
    found = []
    was, becomes = old.threshold or old_default, new.threshold or new_default
    if becomes > was and (old.threshold or new.threshold):
        found.append(Loosened(case=old.id, setting="threshold", base=was, head=becomes))
    for name in ("rtol", "atol"):
        given, tolerance = getattr(old, name), getattr(new, name)
        if tolerance and tolerance > (given or 0):
            found.append(Loosened(case=old.id, setting=name, base=given, head=tolerance))
    return found

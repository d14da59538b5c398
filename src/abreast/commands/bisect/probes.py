"""Compares two points of a line with the working tree's benchmarks, and keeps each result until the end."""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from abreast.commands.ab.api import pair_comparisons
from abreast.commands.bisect.ranges import RevisionRange
from abreast.commands.shared.session import SuiteSession
from abreast.common.digests import digest
from abreast.common.errors import BuildError, OutOfTime, UsageError
from abreast.engine import rows
from abreast.engine.calibration import Calibration
from abreast.engine.comparison import Comparison
from abreast.engine.engine import Budget, Engine
from abreast.environments.prepare import SidePreparer
from abreast.results import store
from abreast.results.facts import short
from abreast.results.row import Row
from abreast.results.sides import SideFacts


class Care(NamedTuple):
    """With neither, a comparison is as in `ab`."""

    is_smoke: bool = False
    glance: int = 0  # pairs, where an estimate is enough


_Record = tuple[str, list[Row], list[SideFacts]]


class Late(Exception):
    """--max-time ran out."""


class Probes:
    def __init__(self, session: SuiteSession, line: RevisionRange, about: object) -> None:
        """`about` is whatever else the results depend on."""
        self._session, self._line = session, line
        self._paces: dict[str, Calibration] = {}
        self._start_seconds = math.inf
        self.sides: list[SideFacts] = []  # of the ends
        root, home, _ = session.location
        self._suite = session.suite_in(root)
        code = [
            own for path in self._suite.code_in(root) for own in (root / path, *sorted((root / path).rglob("*.py")))
        ]
        texts = [own.read_bytes() for own in code if own.is_file()]
        key = digest(line.points, about, texts, session.settings._replace(max_time=None))
        self._file: Path = store.folder(home, "bisections") / f"{key}.jsonl"
        self._earlier: defaultdict[str, deque[list[Row]]] = defaultdict(deque)
        for text in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with contextlib.suppress(msgspec.DecodeError):
                question, answer, self.sides = msgspec.json.decode(text, type=_Record)
                self._earlier[question].append(answer)
        self.count = self.resumed = 0

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)

    def compare(self, old: str, new: str, cases: Sequence[str], care: Care) -> list[Row]:
        """The rows of some cases, which are none if a side cannot be built; or those of all that are selected."""
        self.count += 1
        if answers := self._earlier[question := f"{old} {new} {care} {digest(cases)}"]:
            self.resumed += 1
            return answers.popleft()
        which = cases[0] if len(cases) == 1 else ""
        self._session.recorder.announce(f"Comparison {self.count}: {short(old)} → {short(new)} {which}")
        with self._session.open() as preparer:
            try:
                comparisons = self._measure(preparer, (old, new), {*cases}, care)
            except BuildError, UsageError:
                if not cases:
                    raise
                comparisons = []
            except OutOfTime:
                raise Late from None
        found = [row for own in comparisons for row in rows.rows(own, care.is_smoke, "No time was recorded.")]
        self.sides = self.sides or rows.sides(self._session.recorder.run.sides, comparisons)
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode([question, found, self.sides]))
        return found

    def _measure(self, preparer: SidePreparer, points: Sequence[str], cases: set[str], care: Care) -> list[Comparison]:
        """What the first comparison learns of a case's warm-up and slow calls serves all that follow."""
        session = self._session
        requests = [self._line.request(preparer, point) for point in points]
        sides = session.sides(preparer, requests, self._suite, session.location.root)
        labels = {case.partition("::")[0] for case in cases}
        files = [file for file in self._suite.files if not cases or file.label in labels or file.form == "command"]
        pool = session.pool(sides, dataclasses.replace(self._suite, files=files))
        began = pool.now()
        listings = pool.discover(older=(0, 1)) if cases else session.discover(pool, sides, older=(0, 1))
        self._start_seconds = min(self._start_seconds, pool.now() - began)
        comparisons = [
            own for own in pair_comparisons(session, listings, ["base", "head"], True) if not cases or own.id in cases
        ]
        for comparison in comparisons:
            comparison.is_checked = bool(care.glance)
            comparison.one_at_a_time = pool.one_at_a_time and len(comparison.running) > 1
            comparison.pace = copy.deepcopy(self._paces.get(comparison.id, comparison.pace))
        start = self._start_seconds if cases else 0.0
        budget = Budget(care.is_smoke, session.settings.max_pairs, pairs=care.glance, start_seconds=start)
        Engine(comparisons, pool, budget, session.supervisor.scratch).measure(lambda _: None)
        self._paces = {own.id: own.pace for own in comparisons if own.has_looked and len(own.running) > 1} | self._paces
        return comparisons

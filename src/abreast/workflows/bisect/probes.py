"""Compares two points of a line with the working tree's benchmarks, and keeps each result until the end."""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from abreast.engine import rows
from abreast.engine.contest import Contest
from abreast.engine.crew import OutOfTime
from abreast.engine.engine import Budget, Engine
from abreast.engine.pace import Pace
from abreast.engine.sides.prepare import Preparer
from abreast.results import store
from abreast.results.facts import short
from abreast.results.row import Row
from abreast.worker.digests import digest
from abreast.worker.errors import BuildError, UsageError
from abreast.workflows.ab import pair_contests
from abreast.workflows.bisect.lines import Line
from abreast.workflows.session import Session


class Care(NamedTuple):
    """With neither, a comparison is as in `ab`."""

    is_smoke: bool = False
    glance: int = 0  # pairs, where an estimate is enough


_Record = tuple[str, list[Row], list[dict[str, Any]]]


class Late(Exception):
    """--max-time ran out."""


class Probes:
    def __init__(self, session: Session, line: Line, about: object) -> None:
        """`about` is whatever else the results depend on."""
        self._session, self._line = session, line
        self._paces: dict[str, Pace] = {}
        self._start_seconds = math.inf
        self.sides: list[dict[str, Any]] = []  # of the ends
        root, home, _ = session.place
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
                contests = self._measure(preparer, (old, new), {*cases}, care)
            except BuildError, UsageError:
                if not cases:
                    raise
                contests = []
            except OutOfTime:
                raise Late from None
        found = [row for own in contests for row in rows.rows(own, care.is_smoke, "No time was recorded.")]
        self.sides = self.sides or rows.sides(self._session.recorder.heading.sides, contests)
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode([question, found, self.sides]))
        return found

    def _measure(self, preparer: Preparer, points: Sequence[str], cases: set[str], care: Care) -> list[Contest]:
        """What the first comparison learns of a case's warm-up and slow calls serves all that follow."""
        session = self._session
        requests = [self._line.request(preparer, point) for point in points]
        sides = session.sides(preparer, requests, self._suite, session.place.root)
        labels = {case.partition("::")[0] for case in cases}
        files = [file for file in self._suite.files if not cases or file.label in labels or file.form == "command"]
        crew = session.crew(sides, dataclasses.replace(self._suite, files=files))
        began = crew.now()
        listings = crew.discover(older=(0, 1)) if cases else session.discover(crew, sides, older=(0, 1))
        self._start_seconds = min(self._start_seconds, crew.now() - began)
        contests = [
            own for own in pair_contests(session, listings, ["base", "head"], True) if not cases or own.id in cases
        ]
        for contest in contests:
            contest.is_checked = bool(care.glance)
            contest.one_at_a_time = crew.one_at_a_time and len(contest.running) > 1
            contest.pace = copy.deepcopy(self._paces.get(contest.id, contest.pace))
        start = self._start_seconds if cases else 0.0
        budget = Budget(care.is_smoke, session.settings.max_pairs, pairs=care.glance, start_seconds=start)
        Engine(contests, crew, budget, session.supervisor.scratch).measure(lambda _: None)
        self._paces = {own.id: own.pace for own in contests if own.has_looked and len(own.running) > 1} | self._paces
        return contests

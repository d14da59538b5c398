"""Compares two commits with the working tree's benchmarks, and keeps each result until the bisection is done."""

import contextlib
import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from abreast.engine import rows
from abreast.engine.crew import OutOfTime
from abreast.engine.engine import Budget, Engine
from abreast.engine.sides import source
from abreast.engine.sides.cache import digest
from abreast.engine.sides.draft import Request
from abreast.engine.sides.git import Git
from abreast.engine.sides.interpreters import Interpreter
from abreast.results import statistics, store
from abreast.results.run import Row
from abreast.worker.errors import BuildError, UsageError
from abreast.workflows.ab import pair_contests
from abreast.workflows.session import Session

Care = Literal["full", "quick", "outputs"]


class Late(Exception):
    """--max-time ran out."""


class Probes:
    def __init__(self, session: Session, git: Git, interpreter: Interpreter, ends: Sequence[str]) -> None:
        self._session, self._git, self._interpreter = session, git, interpreter
        root, home, _ = session.place
        self._suite = session.suite_in(root)
        code = [
            own for path in self._suite.code_in(root) for own in (root / path, *sorted((root / path).rglob("*.py")))
        ]
        texts = [own.read_bytes() for own in code if own.is_file()]
        key = digest(ends, texts, interpreter.path, session.settings._replace(max_time=None))
        self._file: Path = store.folder(home, "bisections") / f"{key}.jsonl"
        self._earlier: defaultdict[str, deque[list[Row]]] = defaultdict(deque)
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with contextlib.suppress(msgspec.DecodeError):
                question, answer = msgspec.json.decode(line, type=tuple[str, list[Row]])
                self._earlier[question].append(answer)
        self.count = self.resumed = 0

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)

    def compare(self, old: str, new: str, case: str | None, care: Care) -> list[Row]:
        """The rows of one case, which are none if it cannot be built; or those of all that are selected."""
        self.count += 1
        if answers := self._earlier[question := f"{old} {new} {care} {case}"]:
            self.resumed += 1
            return answers.popleft()
        with self._session.open() as preparer:
            session, root = self._session, self._session.place.root
            session.recorder.announce(f"Comparison {self.count}: {old[:7]} → {new[:7]} {case or ''}")
            try:
                requests = [
                    Request(commit[:7], preparer.copy(source.at_commit(self._git, commit)), self._interpreter)
                    for commit in (old, new)
                ]
                sides = session.sides(preparer, requests, self._suite, root)
                files = [file for file in self._suite.files if not case or case.startswith(file.label)]
                crew = session.crew(sides, dataclasses.replace(self._suite, files=files))
                listings = crew.discover() if case else session.discover(crew, sides)
                contests = [
                    own for own in pair_contests(session, listings, ["base", "head"], True) if case in (None, own.id)
                ]
                for contest in contests:
                    contest.is_checked = care == "quick"
                    contest.one_at_a_time = crew.one_at_a_time and len(contest.running) > 1
                pairs = statistics.MIN_PAIRS if care == "quick" else session.settings.max_pairs
                Engine(contests, crew, Budget(care == "outputs", pairs), session.supervisor.scratch).measure(
                    lambda _: None
                )
                found = [row for own in contests for row in rows.rows(own, care == "outputs", "No time was recorded.")]
            except (BuildError, UsageError):
                if not case:
                    raise
                found = []
            except OutOfTime:
                raise Late from None
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode([question, found]))
        return found

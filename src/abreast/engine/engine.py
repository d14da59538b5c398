"""The engine's loop. Each pair of fresh processes visits every contest that is still undecided."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.engine.agenda import Agenda
from abreast.engine.checks import Check
from abreast.engine.contest import MEMORIES, Contest
from abreast.engine.crew import Crew, Failed, Progress
from abreast.engine.schedule import Span
from abreast.engine.visit import Crowded, Visit
from abreast.results import statistics

_VISIT_SECONDS = 0.004
_LOOK_SECONDS = (0.3, 0.6)  # for one case at most, and for the whole suite
_LIMIT_SECONDS = 5.0
_MAX_VISITS = 4  # to one contest in one pair


class Budget(NamedTuple):
    smoke: bool = False
    max_pairs: int = statistics.MAX_PAIRS
    seconds: float | None = None  # for measuring; the crew enforces it
    risk: float = statistics.FALSE_ALARM_RATE
    pairs: int = 0  # to be timed whatever the verdict, where an estimate is all that is wanted
    start_seconds: float = 0.0  # that a pair is known to take to start


class Engine:
    def __init__(
        self, contests: Sequence[Contest], crew: Crew, budget: Budget, scratch: Path, draw: random.Random | None = None
    ) -> None:
        self._contests, self._crew, self._budget = contests, crew, budget
        self._draw = draw or random.Random()
        self._checks = {c: Check(c, scratch / f"case{place}", budget.smoke) for place, c in enumerate(contests)}
        self._undecided = {c for c in contests if c.running and not (c.is_checked and budget.smoke)}
        self._agenda = Agenda(crew)
        self._start_seconds = budget.start_seconds
        self._visit_seconds: dict[Contest, float] = {}
        comparisons = sum(max(0, len(contest.running) - 1) for contest in contests)
        for contest in contests:
            contest.risk = budget.risk / max(1, comparisons)

    def measure(self, observe: Callable[[Progress], None]) -> None:
        """Fill the contests with observations until each is decided. `observe` is called between visits."""
        for process in itertools.count():
            if not self._undecided:
                return
            self._measure_pair(process, observe)
            self._crew.stop()

    def _measure_pair(self, process: int, observe: Callable[[Progress], None]) -> None:
        contests = list(self._in_random_order())
        together = [contest for contest in contests if not contest.one_at_a_time]
        began = self._crew.now()
        self._start(together)
        if process:
            took = self._crew.now() - began
            self._start_seconds = min(took, self._start_seconds or took)
        # Measure for about as long as the processes took to start. Where time is to spare, set a case up again:
        # much of a process's bias lies in where the data happens to be allocated.
        share = 1.5 * self._start_seconds / len(contests)
        spent = dict.fromkeys(contests, 0.0)
        agenda = self._agenda
        agenda.add(together, visit=1)
        apart = deque((contest, 1) for contest in contests if contest.one_at_a_time)
        while agenda or apart:
            contest, number = agenda.next() if agenda else apart.popleft()
            observe(self._progress(contest))
            began = self._crew.now()
            timed, quiet = self._attempt(contest, process, number == 1, share)
            took = self._visit_seconds[contest] = self._crew.now() - began
            spent[contest] += took
            contest.seconds += took
            if contest.one_at_a_time and contest in together:
                together.remove(contest)
                self._start(together if agenda else [])
                apart.append((contest, 1))
            elif (
                timed
                and contest in together
                and number < _MAX_VISITS
                and (spent[contest] + took / 2 < share or (not quiet and number == 1 and took < 1))
            ):
                agenda.add([contest], number + 1)
            else:
                contest.pairs += 1
                if not self._is_undecided(contest):
                    self._undecided.remove(contest)

    def _in_random_order(self) -> Iterator[Contest]:
        """So that no case always follows the same other. A file's cases stay together, for their fixtures."""
        contests = [contest for contest in self._contests if contest in self._undecided]
        self._draw.shuffle(contests)
        files = {contest.lanes[-1].case.file: self._draw.random() for contest in contests}
        # What only some sides run comes last, where it cannot leave a trace in their processes alone.
        widest = max(len(contest.running) for contest in contests)
        yield from sorted(contests, key=lambda c: (widest - len(c.running), files[c.lanes[-1].case.file]))

    def _start(self, contests: Sequence[Contest]) -> None:
        lanes = [lane for contest in contests for lane in contest.visited]
        slots = sorted({lane.slot for lane in lanes})
        self._draw.shuffle(slots)
        if slots:
            self._crew.start(slots, {lane.case.file for lane in lanes})

    def _is_undecided(self, contest: Contest) -> bool:
        if not contest.running:
            return False
        metrics = () if self._budget.smoke else {contest.metric, *MEMORIES}
        if self._checks[contest].wanted:
            return True
        if wanted := self._budget.pairs:
            judged = contest.judge(contest.lanes[-1], contest.metric)
            return (judged.pairs if judged else 0) < wanted and contest.pairs < wanted + 12 and len(contest.running) > 1
        if metrics:
            contest.weigh_apart_if_in_doubt(self._budget.max_pairs)
        contest.settle(self._budget.max_pairs)
        return any(contest.needs_more(m, self._budget.max_pairs) for m in metrics)

    def _attempt(self, contest: Contest, process: int, fresh: bool, share: float) -> tuple[bool, bool]:
        """Visit until the lanes that are left get through. Returns whether they were timed, and quietly."""
        while contest.running:
            visit = Visit(contest, self._crew, process, self._draw)
            try:
                return self._visit(visit, fresh, share)
            except Crowded:
                contest.one_at_a_time = True
                self._crew.stop()
                break
            except Failed as failed:
                if not contest.retreat():
                    next(lane for lane in contest.running if lane.slot == failed.slot).failure = failed.failure
                visit.recover(failed.slot)
        return False, True

    def _visit(self, visit: Visit, fresh: bool, share: float) -> tuple[bool, bool]:
        contest, began = visit.contest, self._crew.now()
        timed = not self._budget.smoke and contest.metric == "time"
        timed = timed and (
            not fresh
            or not contest.pairs
            or self._budget.pairs > 0
            or contest.needs_more("time", self._budget.max_pairs)
        )
        lanes = contest.visited
        if fresh and self._checks[contest].wanted:
            timed &= self._checks[contest].run(visit)
            if contest.one_at_a_time and not timed:
                lanes = []
            elif contest.one_at_a_time:
                lanes.reverse()  # the last is still open
        else:
            self._draw.shuffle(lanes)
        quiet = True
        weighed = min(len(lane.figures.get("peak_memory", ())) for lane in contest.running)
        is_in_doubt = any(contest.needs_more(memory, self._budget.max_pairs) for memory in MEMORIES)
        weigh = fresh and not contest.is_checked and (weighed < statistics.MIN_PAIRS or is_in_doubt)
        for group in [[lane] for lane in lanes] if contest.one_at_a_time else [lanes]:
            for lane in group:
                if not visit.is_open(lane):
                    visit.open(lane, weigh=weigh)
            if timed:
                # Time for at least half as long as setting up took, or most of the run would go to set-ups.
                contest.open_seconds = min(contest.open_seconds, self._crew.now() - began)
                opening = contest.open_seconds if contest.pairs > 1 else 0.0  # the first pairs also check outputs
                seconds = max(share / _MAX_VISITS, opening / 2) / len(lanes)
                quiet &= visit.time(group, self._span(contest, seconds), fresh)
            began = self._crew.now()
        visit.close()
        for lane in contest.running:
            lane.completed = True
        return timed, quiet

    def _span(self, contest: Contest, seconds: float) -> Span:
        limit = min(_LIMIT_SECONDS, contest.timeout / 5)
        if self._budget.seconds:
            limit = min(limit, self._budget.seconds / len(self._contests) / len(contest.running) / 3)
        look = min(_LOOK_SECONDS[0], _LOOK_SECONDS[1] / len(self._contests))
        return Span(min(max(seconds, _VISIT_SECONDS), limit / 5), look, limit)

    def _progress(self, contest: Contest) -> Progress:
        """The time left assumes that a typical case is decided in its eighth pair, and any other soon."""
        left = None
        if known := self._visit_seconds:
            pairs = max(1, 1 if self._budget.smoke else 8 - contest.pairs, contest.pairs // 4)
            recent = [known[c] for c in itertools.islice(self._undecided, 50) if c in known] or [0.0]
            left = pairs * (self._start_seconds + len(self._undecided) * sum(recent) / len(recent))
        total = len(self._contests)
        return Progress(contest.lanes[-1].name, total - len(self._undecided), total, left)

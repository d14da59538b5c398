"""One visit to a contest: set its lanes up, time them in alternation, and clean up."""

import contextlib
import math
import random
from collections.abc import Sequence
from typing import Any

from abreast.engine import gpus
from abreast.engine.contest import MEMORIES, Contest, Lane, Taken
from abreast.engine.crew import Crew, Failed
from abreast.engine.schedule import Round, Schedule, Span
from abreast.results.row import Use
from abreast.worker.protocol import Close, Open, Opened, Time


class Crowded(Exception):
    """The lanes do not fit in memory together."""


class Visit:
    def __init__(self, contest: Contest, crew: Crew, process: int, draw: random.Random) -> None:
        self.contest, self._crew, self._process, self._draw = contest, crew, process, draw
        self._layout = draw.getrandbits(32)
        self._open: dict[Lane, Opened] = {}

    def open(self, lane: Lane, **options: Any) -> Opened:
        """Set the lane up afresh. Where lanes cannot share memory, that takes a new process, alone."""
        contest = self.contest
        if contest.one_at_a_time:
            self.close()
            self._crew.stop()
            self._crew.start([lane.slot], [lane.case.file])
        elif self._open.pop(lane, None):
            self._ask(lane.slot, Close())
        request = Open(
            lane.case.id, self._layout, overwritten=lane.overwritten, sharing=contest.sharing, meter=contest.meter
        )
        opened: Opened = self._ask(lane.slot, request._replace(knobs=lane.case.knobs, **options))
        self._open[lane] = opened._replace(evidence=None)
        lane.ran, lane.counts, lane.dtype = True, opened.counts or {}, opened.dtype
        lane.renewal_is_needless |= opened.renewal_is_needless
        lane.notes |= dict.fromkeys(opened.notes)
        if opened.evidence:
            lane.overwritten = tuple({*lane.overwritten, *opened.evidence.overwritten})
            lane.facts = opened.evidence.facts
        lane.runtime = (opened.runtime or {}) | lane.runtime
        for name, size in zip(MEMORIES, (opened.peak_memory, opened.device_memory), strict=True):
            if size is not None:
                lane.units[name] = "B"
                lane.figures.setdefault(name, {})[self._process] = size
        if opened.value:
            lane.figures.setdefault("value", {})[self._process], lane.units["value"] = opened.value
        waiting = len(contest.visited) - len(self._open)
        if not contest.one_at_a_time and waiting and self._crew.is_crowded(opened.peak_memory or lane.weight, waiting):
            raise Crowded
        return opened

    def is_open(self, lane: Lane) -> bool:
        return lane in self._open

    def close(self) -> None:
        while self._open:
            self._ask(self._open.popitem()[0].slot, Close())

    def recover(self, failed_slot: int) -> None:
        """Clean up after the lanes that did not fail, and replace the workers if one has died."""
        self._open = {lane: opened for lane, opened in self._open.items() if lane.slot != failed_slot}
        while self._open:
            with contextlib.suppress(Failed, Crowded):  # it will fail again in its own visit, and be recorded then
                self.close()
        self._crew.revive()

    def time(self, lanes: Sequence[Lane], span: Span, fresh: bool) -> bool:
        """Time open lanes, given in the order in which they were opened. False if neighbours spoilt it."""
        pace = self.contest.pace
        opened = [self._open[lane] for lane in lanes]
        firsts = [one.first for one in opened]
        costs = [pace.costs.get(lane.slot, math.inf) for lane in lanes]
        pace.was_disturbed |= any(
            first.disturbed and first.wall > 3 * cost for first, cost in zip(firsts, costs, strict=True)
        )
        warm = pace.warm_from_the_start.issuperset(lane.slot for lane in self.contest.running)
        if warm or not all(one.repeatable for one in opened):
            pace.looked.update(lane.slot for lane in lanes)
            quiet = not any(block.disturbed for block in firsts)
            pace.count_visit(quiet, max(block.wall for block in firsts))
            self._record(lanes, [firsts], ["kept" if quiet else "disturbed"])
            return quiet

        slots = [lane.slot for lane in lanes]
        schedule = Schedule(pace, span, self.contest.threshold, slots, opened, self.contest.renews, self._draw)
        rounds: list[Round] = [firsts]
        while not schedule.is_over():
            # A B, B A, A B: a steady drift, and following oneself, then fall on all lanes alike.
            order = range(len(lanes))[:: -1 if len(rounds) % 2 else 1]
            requests, blocks, cpu = schedule.requests(), {}, None
            for place in order:
                # Cores differ in speed from moment to moment. The kernel picks one, and the other lanes follow.
                blocks[place] = self._ask(slots[place], requests[place]._replace(cpu=cpu, renew=self.contest.renews))
                cpu = blocks[place].cpu
            rounds.append([blocks[place] for place in range(len(lanes))])
            schedule.add(rounds[-1])
        for lane in lanes:
            _watch_clock(lane)
        uses = schedule.finish(fresh)
        self._record(lanes, rounds, ["warmup", *uses])
        return "kept" in uses

    def _ask(self, slot: int, request: Open | Time | Close) -> Any:
        contest = self.contest
        try:
            return self._crew.ask(slot, request, contest.timeout)
        except Failed as failed:
            if failed.failure.cause == "memory" and len(contest.running) > 1 and not contest.one_at_a_time:
                raise Crowded from None
            raise

    def _record(self, lanes: Sequence[Lane], rounds: Sequence[Round], uses: Sequence[Use]) -> None:
        for place, lane in enumerate(lanes):
            start = lane.blocks[-1].round + 1 if lane.blocks else 0
            taken = [
                Taken(self._process, start + number, use, blocks[place])
                for number, (blocks, use) in enumerate(zip(rounds, uses, strict=True))
            ]
            lane.blocks += taken
            calls = sum(len(block.seconds) * block.batch for _, _, use, block in taken if use in self.contest.uses)
            lane.consecutive_calls = max(lane.consecutive_calls, calls)


def _watch_clock(lane: Lane) -> None:
    """While the card is still at work's speed."""
    if "uuid" in lane.runtime and (clock := gpus.clock(lane.runtime["uuid"])):
        seen = [clock.megahertz, *lane.runtime.get("sm_clock_mhz", [])]
        lane.runtime["sm_clock_mhz"] = [min(seen), max(seen)]
        lane.notes |= dict.fromkeys(f"The GPU was throttled: {reason}." for reason in sorted(clock.throttles))

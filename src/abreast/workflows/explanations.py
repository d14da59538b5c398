"""`abreast ab --explain`: profiles both sides of each regression, once the timing is over."""

import math
import random
import statistics
from collections.abc import Sequence

from abreast.engine.contest import Contest, Lane
from abreast.engine.crew import Failed, OutOfTime
from abreast.engine.pace import Tally
from abreast.engine.processes import ProcessCrew
from abreast.engine.visit import Crowded, Visit
from abreast.results.row import Growth, Row
from abreast.results.run import Interrupted, Run
from abreast.worker.protocol import Profile
from abreast.workflows.session import Session

_ROUNDS, _LEAST_ROUNDS, _SECONDS = 9, 3, 0.02  # of work in each round
_MOST_CALLS, _MOST_TOLD = 500, 4
_LEAST_SHARE = 0.1  # of the regression

Taken = dict[tuple[str, str], float]


def explain(session: Session, run: Run, contests: Sequence[Contest], crew: ProcessCrew) -> Run:
    try:
        for contest, rows in zip(contests, run.comparisons(), strict=True):
            for lane, row in zip(contest.lanes, rows, strict=True):
                is_slower = "time" in row["metrics"] and row["metrics"]["time"]["verdict"] == "worse"
                if contest.baseline and is_slower and not row["id"].startswith("command::"):
                    session.recorder.announce(f"Profiling {row['case']}")
                    _explain(contest, [contest.baseline, lane], row, crew)
    except OutOfTime:
        session.recorder.heading.notes.append("--max-time ran out before every regression was profiled.")
    except KeyboardInterrupt:
        raise Interrupted(session.recorder.amend(run)) from None
    return session.recorder.amend(run)


def _explain(contest: Contest, lanes: list[Lane], row: Row, crew: ProcessCrew) -> None:
    time = row["metrics"]["time"]
    period = contest.pace.tallies.get(lanes[1].slot, Tally()).period(contest.threshold, _MOST_CALLS)  # of slow calls
    calls = min(_MOST_CALLS, math.ceil(max(_SECONDS / time["mean"], 2 * period)))
    taken: dict[Lane, list[Taken]] = {lane: [] for lane in lanes}
    try:
        crew.start([] if contest.one_at_a_time else [lane.slot for lane in lanes], [lanes[1].case.file])
        visit = Visit(contest, crew, 0, random.Random())
        for _ in range(_ROUNDS if time["mean"] < 0.5 and not contest.one_at_a_time else _LEAST_ROUNDS):
            for lane in lanes:
                if not visit.is_open(lane) and not visit.open(lane).repeatable:
                    return
                taken[lane].append(crew.ask(lane.slot, Profile(calls), contest.timeout))
    except (Failed, Crowded) as error:
        row["notes"].append(f"It could not be profiled. {error.failure.reason if isinstance(error, Failed) else ''}")
        return
    finally:
        crew.stop()
    least = _LEAST_SHARE * time["mean"] * (1 - 1 / (time["ratio"] or 1))
    before, after = (
        {key: [one.get(key, 0) / calls for one in taken[lane]] for key in set().union(*taken[lane])} for lane in lanes
    )
    _follow_renames(before, after)
    grown = []
    for (kind, name), head in after.items():
        base = before.get((kind, name), [0.0] * len(head))
        more = [new - old for old, new in zip(base, head, strict=True)]
        if statistics.median(more) > least and sum(own <= 0 for own in more) <= len(more) // 5:
            grown.append(Growth(kind=kind, name=name, base=statistics.median(base), more=statistics.median(more)))
    grown.sort(key=lambda own: -own["more"])
    row["explanation"] = [
        own for kind in ("function", "operator") for own in [own for own in grown if own["kind"] == kind][:_MOST_TOLD]
    ]


def _follow_renames(before: dict[tuple[str, str], list[float]], after: dict[tuple[str, str], list[float]]) -> None:
    """A new function that takes about as long as one that has gone is taken to be that one."""
    gone = {key: statistics.median(before[key]) for key in before.keys() - after.keys() if key[0] == "function"}
    for new in [key for key in after.keys() - before.keys() if key[0] == "function"]:
        seconds = statistics.median(after[new])
        if old := next((key for key, was in gone.items() if math.isclose(was, seconds, rel_tol=0.2)), None):
            before[new] = before.pop(old)
            del gone[old]

"""`abreast bisect`: the commits that changed a benchmark's time, memory or outputs."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from abreast.commands.bisect.details import Culprit
from abreast.commands.bisect.probes import Care, Late, Probes
from abreast.commands.bisect.ranges import Commits, RevisionRange, Versions
from abreast.commands.bisect.result import BisectRun
from abreast.commands.bisect.search import Reading, Step
from abreast.commands.bisect.target import BisectTarget, TargetSearch
from abreast.commands.shared.run import Interrupted
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import Paths
from abreast.common.errors import AbreastError
from abreast.common.progress import ProgressCallback
from abreast.environments.source import working_tree
from abreast.results.facts import short
from abreast.results.row import Row
from abreast.results.run import Ending


def bisect(
    good: str,
    bad: str,
    path: Paths = None,
    *,
    package: str | None = None,
    python: str | os.PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> BisectRun:
    """Find the commits between `good` and `bad` that made the working tree's benchmarks worse.

    If none is worse, it finds those that made them better. `run.culprits` lists them. With `package`,
    the ends and the culprits are published versions of it.
    """
    session = SuiteSession(BisectRun, settings | {"path": path, "fail_on": []}, progress)
    interpreter = session.location.interpreter(python)
    line: RevisionRange = (
        Versions(session, interpreter, good, bad, package) if package else Commits(session, interpreter, good, bad)
    )
    old, new = line.points[0], line.points[-1]
    measured = package and [package, working_tree(session.location.root, session.location.git).files]
    probes = Probes(session, line, [interpreter.path, interpreter.packages, measured, session.recorder.run.machine])
    ends: list[Row] = []
    culprits: list[Culprit] = []

    def conclude(ending: Ending) -> BisectRun:
        if probes.resumed:
            session.recorder.run.notes.append(
                f"{probes.resumed} of {probes.count} comparisons are from an earlier run."
            )
        sides = probes.sides or [{"label": short(point)} for point in (old, new)]
        rows = [row | {"is_probe": True} if row["status"] == "timeout" else row for row in ends]
        return session.recorder.save(ending, sides=sides, rows=rows, culprits=culprits, revisions=not package)

    try:
        ends += probes.compare(old, new, [], Care(session.settings.smoke))
        pairs = list(zip(ends[::2], ends[1::2], strict=True))
        if not any(base["status"] == "ok" for base, _ in pairs):
            probes.finish()
            raise AbreastError(f"No benchmark runs at {good}. {ends[0]['reason'] if ends else ''}")
        changes = dict(_changes(pairs, "worse")) or dict(_changes(pairs, "better"))
        culprits.extend(_culprit(line, sought, step) for sought, step in _steps(line, probes, changes))
    except Late:
        return conclude("out of time")
    except KeyboardInterrupt:
        raise Interrupted(conclude("interrupted")) from None
    probes.finish()
    return conclude("complete")


def _changes(pairs: Sequence[tuple[Row, Row]], verdict: str) -> Iterator[tuple[BisectTarget, Reading]]:
    for base, head in pairs:
        names = [name for name, metric in head["metrics"].items() if metric["verdict"] == verdict]
        names += ["outputs", "timeout"] if verdict == "worse" else []
        for name, sign in itertools.product(names, (1, -1)):
            sought = BisectTarget(head["id"], head["case"], name, verdict, sign, head["threshold"])
            if (sign > 0 or name in head["metrics"]) and (whole := sought.read([base, head])) and whole.is_confirmed:
                yield sought, whole


def _steps(
    line: RevisionRange, probes: Probes, changes: dict[BisectTarget, Reading]
) -> Iterator[tuple[BisectTarget, Step]]:
    """One commit often changes many cases, so each that is found is tried on all that are left, in one comparison."""
    tried: set[str] = set()
    while changes:
        whole = changes.pop(sought := next(iter(changes)))
        for step in TargetSearch(line, probes, sought).steps(whole):
            yield sought, step
            if step.is_located and step.commits[-1] not in tried:
                tried.add(step.commits[-1])
                for other, part in _explained(line, probes, step, changes).items():
                    del changes[other]
                    yield other, Step(step.commits, part)


def _explained(
    line: RevisionRange, probes: Probes, step: Step, changes: dict[BisectTarget, Reading]
) -> dict[BisectTarget, Reading]:
    """The changes that the step accounts for whole. For outputs, nothing may change before or after it."""

    def read(old: str, new: str, every: Sequence[BisectTarget], care: Care) -> dict[BisectTarget, Reading]:
        rows = probes.compare(old, new, sorted({own.id for own in every}), care) if every else []
        pairs = {pair[1]["id"]: pair for pair in zip(rows[::2], rows[1::2], strict=True)}
        return {own: part for own in every if (part := own.read(pairs.get(own.id, ())))}

    before, after = step.commits[0], step.commits[-1]
    timed = read(before, after, [own for own in changes if own.metric != "outputs"], Care())
    outputs = read(before, after, [own for own in changes if own.metric == "outputs"], Care(is_smoke=True))
    outputs = {own: part for own, part in outputs.items() if part.is_confirmed}
    for old, new in ((line.points[0], before), (after, line.points[-1])):
        if old != new:
            rest = read(old, new, [*outputs], Care(is_smoke=True))
            outputs = {own: outputs[own] for own, part in rest.items() if not part.is_confirmed}
    return {own: part for own, part in timed.items() if own.is_all(part, changes[own])} | outputs


def _culprit(line: RevisionRange, sought: BisectTarget, step: Step) -> Culprit:
    is_one = len(step.commits) == 2
    return Culprit(
        commit=step.commits[-1] if is_one else None,
        subject=line.subject(step.commits[-1]) if is_one else "",
        case=sought.case,
        metric=sought.metric,
        ratio=step.reading.ratio,
        interval=step.reading.interval,
        good=step.commits[0],
        suspects=list(step.commits[1:]),
        why_several=None if is_one else "broken" if step.is_located else "spread",
    )

"""Finds the culprits of all the changes between the ends, with as few searches as it can."""

import logging
from collections.abc import Collection, Iterator, Sequence

from abreast.commands.bisect.details import Culprit
from abreast.commands.bisect.probes import ProbeRunner, RowPair
from abreast.commands.bisect.ranges import RevisionRange
from abreast.commands.bisect.search import Reading, Step
from abreast.commands.bisect.target import BisectTarget, TargetSearch
from abreast.results.facts import short_revision
from abreast.results.statistics import Verdict

logger = logging.getLogger(__name__)

type Readings = dict[BisectTarget, Reading]


def changes_between_ends(ends: Sequence[RowPair]) -> Readings:
    """Return what is worse at the bad end than at the good end or, if nothing is, what is better."""
    return _confirmed_changes(ends, "worse") or _confirmed_changes(ends, "better")


def find_culprits(revision_range: RevisionRange, probes: ProbeRunner, changes: Readings) -> Iterator[Culprit]:
    """Yield the culprits as they are found.

    One commit often changes many cases, so each culprit is tried on all the remaining changes in one comparison.
    """
    remaining = dict(changes)
    tried_commits: set[str] = set()
    while remaining:
        target = next(iter(remaining))
        total = remaining.pop(target)
        logger.info("Searching for the change in the %s of %s.", target.metric, target.id)
        for step in TargetSearch(revision_range, probes, target).steps(total):
            yield _culprit(revision_range, target, step)
            commit = step.commits[-1]
            if not step.is_located or commit in tried_commits:
                continue
            tried_commits.add(commit)
            for other, reading in _explained_by(step, revision_range, probes, remaining).items():
                logger.info(
                    "%s also explains the change in the %s of %s.", short_revision(commit), other.metric, other.id
                )
                del remaining[other]
                yield _culprit(revision_range, other, Step(step.commits, reading))


def _confirmed_changes(ends: Sequence[RowPair], verdict: Verdict) -> Readings:
    changes = {}
    for pair in ends:
        head = pair.head
        # A metric's figure may have gone up or down, and only its reading tells which.
        searches = [
            (name, sign) for name, metric in head["metrics"].items() if metric["verdict"] == verdict for sign in (1, -1)
        ]
        if verdict == "worse":
            searches += [("outputs", 1), ("timeout", 1)]
        for name, sign in searches:
            target = BisectTarget(head["id"], head["case"], name, verdict, sign, head["threshold"])
            reading = target.read(pair)
            if reading and reading.is_confirmed:
                changes[target] = reading
    return changes


def _explained_by(step: Step, revision_range: RevisionRange, probes: ProbeRunner, changes: Readings) -> Readings:
    """Return the changes that the step accounts for entirely, each with its reading across the step."""
    before, after = step.commits[0], step.commits[-1]
    measured = _read_all(probes, before, after, [target for target in changes if target.metric != "outputs"])
    explained = {target: reading for target, reading in measured.items() if target.explains(reading, changes[target])}

    # Outputs have no size, so the step explains them only if they do not change before it or after it.
    output_targets = [target for target in changes if target.metric == "outputs"]
    readings = _read_all(probes, before, after, output_targets, smoke=True)
    outputs = {target: reading for target, reading in readings.items() if reading.is_confirmed}
    for old, new in [(revision_range.revisions[0], before), (after, revision_range.revisions[-1])]:
        if old != new:
            elsewhere = _read_all(probes, old, new, outputs, smoke=True)
            outputs = {target: outputs[target] for target, reading in elsewhere.items() if not reading.is_confirmed}
    return explained | outputs


def _read_all(
    probes: ProbeRunner, old: str, new: str, targets: Collection[BisectTarget], smoke: bool = False
) -> Readings:
    """Compare the targets' cases at once, and return the readings of those that ran."""
    if not targets:
        return {}
    pairs = probes.compare(old, new, sorted({target.id for target in targets}), smoke=smoke)
    return {target: reading for target in targets if (reading := target.read(pairs.get(target.id)))}


def _culprit(revision_range: RevisionRange, target: BisectTarget, step: Step) -> Culprit:
    good, *suspects = step.commits
    culprit = Culprit(
        commit=None,
        subject="",
        case=target.case,
        metric=target.metric,
        ratio=step.reading.ratio,
        interval=step.reading.interval,
        good=good,
        suspects=suspects,
        why_several=None,
    )
    if len(suspects) == 1:
        culprit["commit"] = suspects[0]
        culprit["subject"] = revision_range.subject(suspects[0])
    else:
        culprit["why_several"] = "broken" if step.is_located else "spread"
    return culprit

"""`abreast bisect`: the commits that changed a benchmark's time, memory or outputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from abreast.commands.bisect.culprits import changes_between_ends, find_culprits
from abreast.commands.bisect.details import Culprit
from abreast.commands.bisect.probes import ProbeRunner, RowPair
from abreast.commands.bisect.ranges import CommitRange, RevisionRange, VersionRange
from abreast.commands.bisect.result import BisectRun
from abreast.commands.shared.keywords import public
from abreast.commands.shared.recorder import keeping_partial_results
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import Paths, settings_among
from abreast.common.errors import AbreastError
from abreast.common.progress import ProgressCallback
from abreast.environments.source import working_tree
from abreast.results.facts import short_revision
from abreast.results.row import Row
from abreast.results.run import Ending


@public
def bisect(
    good: str,
    bad: str,
    path: Paths = None,
    *,
    package: str | None = None,
    python: str | os.PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
    select: str | Sequence[str] | None = None,
    command: str | Sequence[str] | None = None,
    smoke: bool | None = None,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    max_pairs: int | None = None,
    one_at_a_time: bool | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    timer: Literal["wall", "events", "graph"] | None = None,
    l2: Literal["warm", "cold"] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    pytest_args: str | Sequence[str] | None = None,
    build: str | bool | None = None,
    project: str | os.PathLike[str] | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> BisectRun:
    """Find the commits between `good` and `bad` that made the working tree's benchmarks worse.

    If no benchmark is worse, find the commits that made them better. With `package`, the ends and the culprits are
    published versions of it. The keywords from `select` on are settings, which default to `[tool.abreast]`.

    >>> run = abreast.bisect("v1.2", "main", select="attention")
    >>> [culprit["commit"] for culprit in run.culprits]
    """
    settings = settings_among(locals())
    session = SuiteSession(BisectRun, settings | {"fail_on": []}, progress)  # Finding a culprit is not a failure.
    interpreter = session.location.interpreter(python)
    inputs = [interpreter.path, interpreter.packages, session.recorder.run.machine]
    revision_range: RevisionRange
    if package:
        revision_range = VersionRange(session, interpreter, good, bad, package)
        inputs += [package, working_tree(session.location.root, session.location.git).files]
    else:
        revision_range = CommitRange(session, interpreter, good, bad)
    probes = ProbeRunner(session, revision_range, inputs)
    ends: list[RowPair] = []
    culprits: list[Culprit] = []

    def save(ending: Ending) -> BisectRun:
        if probes.resumed_count:
            text = f"{probes.resumed_count} of {probes.count} comparisons are from an earlier run."
            session.recorder.run.add_note("resumed", text)
        revisions = revision_range.revisions
        sides = probes.end_sides or [{"label": short_revision(revisions[0])}, {"label": short_revision(revisions[-1])}]
        rows = [_excuse_timeout(row) for pair in ends for row in pair]
        return session.recorder.save(ending, sides=sides, rows=rows, culprits=culprits, revisions=not package)

    with keeping_partial_results(save) as attempt:
        ends += probes.compare_ends()
        if not any(pair.base["status"] == "ok" for pair in ends):
            probes.remove_log()
            raise AbreastError(f"No benchmark runs at {good}. {ends[0].base['reason'] if ends else ''}")
        # `extend` adds them one by one, so an interrupted run keeps the culprits that were found.
        culprits.extend(find_culprits(revision_range, probes, changes_between_ends(ends)))
        probes.remove_log()
    return save(attempt.ending)


def _excuse_timeout(row: Row) -> Row:
    """Mark a row that timed out so that it does not fail the run, since a timeout is a change to search for."""
    return row | {"is_probe": True} if row["status"] == "timeout" else row

"""`abreast ab`: the same benchmarks on two revisions, or on several environments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from abreast.commands.ab import profiling
from abreast.commands.ab.acceptance import accepted_cases, reasons_by_name
from abreast.commands.ab.matching import match_cases
from abreast.commands.ab.result import AbRun
from abreast.commands.ab.sides import choose_head, choose_revisions, environment_requests, revision_requests
from abreast.commands.ab.suite_changes import SuiteChanges
from abreast.commands.shared import shards
from abreast.commands.shared.keywords import public
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import Paths, settings_among, texts
from abreast.common.errors import UsageError
from abreast.common.names import number_repeats
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Comparison
from abreast.engine.process_pool import ProcessPool
from abreast.environments.builder import SideRequest
from abreast.environments.prepare import SidePreparer
from abreast.environments.requirements import parse_env


@public
def ab(
    path: Paths = None,
    *,
    base: str | None = None,
    head: str | None = None,
    python: Paths = None,
    env: str | Sequence[str] | None = None,
    accept: str | Sequence[str] | None = None,
    reason: str | Sequence[str] | None = None,
    explain: bool = False,
    shard: str | shards.ShardSpec | None = None,
    cluster: str | None = None,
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
    weights: Mapping[str, float] | None = None,
    fail_on: str | Sequence[str] | None = None,
    store: str | os.PathLike[str] | None = None,
) -> AbRun:
    """Compare `base` with `head`: by default, the merge base with the default branch and the working tree.

    Two or more values of `python` or of `env` are compared with each other instead. The cases in `accept` are meant
    to have changed, for `reason`. `explain` profiles the regressions. The keywords from `select` on are settings,
    which default to `[tool.abreast]` in pyproject.toml.

    >>> run = abreast.ab("benchmarks/", base="HEAD~1", threshold="5%")
    >>> run.findings()["regression"]
    >>> abreast.ab(env=["torch==2.12", "torch==2.13"])
    """
    settings = settings_among(locals())
    session = SuiteSession(AbRun, settings, progress)
    pythons = texts(python or [], "python")
    envs = texts([] if env is None else env, "env")
    reasons = reasons_by_name(texts(accept or [], "accept"), texts(reason or [], "reason"))
    for text in envs:
        parse_env(text)  # A typo is reported before any slow work.
    compares_revisions = len(pythons) < 2 and len(envs) < 2
    if base and not compares_revisions:
        raise UsageError("--base compares revisions. Leave it out, or give only one --python and one --env.")

    session.recorder.update(revisions=compares_revisions)
    part = shards.parse_shard(shard, cluster, session)
    versions = choose_revisions(session, base, head) if compares_revisions else choose_head(session, head)
    if cluster is not None:
        # The hosts get commits and not names, since they lack this repository's branches.
        committed = [version.source for version in (versions if head else versions[:1])]
        options = {"python": python, "env": env, "accept": accept, "reason": reason, "explain": explain}
        options["base"] = committed[0].commit if compares_revisions else None
        options["head"] = committed[-1].commit if head else None
        labels = [version.label for version in versions] if compares_revisions else []
        return shards.run_on_cluster(session, cluster, ab, settings | options, committed, labels)

    interpreters = [session.location.interpreter(name) for name in pythons or [""]]
    with session.open() as preparer:
        root = session.location.root
        if compares_revisions:
            requests = revision_requests(preparer, versions, interpreters[0], envs[0] if envs else None)
        else:
            requests = environment_requests(preparer, root, versions, pythons, interpreters, envs)
        suite_tree = requests[-1].code.tree if head else root
        pair_sides = _pair_revisions if compares_revisions else _pair_environments
        pool, comparisons = pair_sides(session, preparer, requests, suite_tree)

        accepted = session.recorder.run.accepted
        accepted.update(accepted_cases(reasons, session.recorder.run, comparisons))
        comparisons = shards.select_shard(session, comparisons, part)
        run = session.measure(comparisons, pool, accepted)
        if explain:
            run = profiling.explain_regressions(session.recorder, run, comparisons, pool)
        return session.recorder.publish(run)


def _pair_revisions(
    session: SuiteSession[AbRun], preparer: SidePreparer, requests: list[SideRequest], suite_tree: Path
) -> tuple[ProcessPool, list[Comparison]]:
    """Build the base and the head, record what the head did to the suite, and return their pool and comparisons."""
    suite = session.suite_in(suite_tree)
    sides = session.sides(preparer, requests, suite, suite_tree)
    changes = SuiteChanges(session, preparer, requests, suite, suite_tree)
    base, head = (side.facts for side in sides)
    assert session.location.git
    base["has_these_benchmarks"] = changes.is_suite_unchanged
    head["commits_ahead"] = session.location.git.distance(base["commit"] or "", head["commit"] or "")

    pool = session.pool(sides, suite)
    listings = session.discover(pool, sides, older=[0])
    comparisons = match_cases(session, listings, ["base", "head"], compares_revisions=True)
    changes.record(listings[0], listings[1], [side.lock_file for side in sides])
    if changes.is_suite_unchanged:  # The base has these very benchmarks, so a missing package there is a failure.
        for comparison in comparisons:
            comparison.variants[0].has_same_benchmark = True
    return pool, comparisons


def _pair_environments(
    session: SuiteSession[AbRun], preparer: SidePreparer, requests: list[SideRequest], suite_tree: Path
) -> tuple[ProcessPool, list[Comparison]]:
    """Prepare a side for each environment, and return their pool and comparisons."""
    suite = session.suite_in(suite_tree)
    sides = session.sides(preparer, requests, suite, suite_tree)
    if len({side.identity for side in sides}) < len(sides):
        session.recorder.run.add_note("same-environment", "Two of the sides have the same interpreter and packages.")
    pool = session.pool(sides, suite)
    listings = session.discover(pool, sides)
    labels = ["base", "head"] if len(sides) == 2 else number_repeats(request.label for request in requests)
    return pool, match_cases(session, listings, labels, compares_revisions=False)

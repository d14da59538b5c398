"""`abreast ab`: the same benchmarks on two revisions, or on several environments."""

from collections.abc import Mapping, Sequence
from typing import Any

from abreast.commands.ab import profiling
from abreast.commands.ab.result import AbRun
from abreast.commands.ab.suite_changes import SuiteChanges
from abreast.commands.shared import shards
from abreast.commands.shared.session import SuiteSession, whole_file
from abreast.commands.shared.settings import Paths, texts
from abreast.common.errors import UsageError, suggest
from abreast.common.names import distinct
from abreast.common.progress import ProgressCallback
from abreast.common.redaction import redact
from abreast.engine.comparison import Comparison, Variant
from abreast.environments import source
from abreast.environments.builder import SideRequest, SourceTree
from abreast.environments.interpreters import Interpreter
from abreast.environments.requirements import parse_env
from abreast.environments.source import Source
from abreast.worker.protocol import CaseInfo, CaseListing, Failure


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
    shard: str | shards.Part | None = None,
    cluster: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> AbRun:
    """Compare `base` with `head`: by default, the merge base with the default branch and the working tree.

    Two or more of `python` or of `env` are compared with each other instead. The cases in `accept` are meant
    to have changed, for `reason`. `explain` profiles the regressions. `settings` are the command's other options.
    """
    session = SuiteSession(AbRun, settings | {"path": path}, progress)
    pythons, envs = texts(python or [], "python"), texts([] if env is None else env, "env")
    accepted = _reasons(texts(accept or [], "accept"), texts(reason or [], "reason"))
    for text in envs:
        parse_env(text)
    root = session.location.root
    revisions = len(pythons) < 2 and len(envs) < 2
    if not revisions and base:
        raise UsageError("--base compares revisions. Leave it out, or give only one --python and one --env.")

    session.recorder.update(revisions=revisions)
    part, versions = (
        shards.part(shard, cluster, session),
        _revisions(session, base, head) if revisions else _one(session, head),
    )
    if cluster is not None:
        options = {"path": path, "python": python, "env": env, "accept": accept, "reason": reason, "explain": explain}
        commits = [version for _, version in versions[: None if head else 1]]
        options |= {"base": commits[0].commit if revisions else None, "head": head and commits[-1].commit}
        labels = [label for label, _ in versions if revisions]
        return shards.on_cluster(session, cluster, ab, settings | options, commits, labels)

    interpreters = list(map(session.location.interpreter, pythons or [""]))
    with session.open() as preparer:
        codes = [(label, preparer.copy(version)) for label, version in versions]
        if revisions:
            requests = [SideRequest(label, code, interpreters[0], envs[0] if envs else None) for label, code in codes]
        else:
            requests = _environments(codes[0][1] if codes else SourceTree(root), pythons, interpreters, envs)
        tree = requests[-1].code.tree if head else root
        suite = session.suite_in(tree)
        sides = session.sides(preparer, requests, suite, tree)
        changes = SuiteChanges(session, preparer, requests, suite, tree) if revisions else None
        if changes and (git := session.location.git):
            sides[0].facts["has_these_benchmarks"] = changes.is_untouched
            sides[1].facts["commits_ahead"] = git.distance(*(side.facts["commit"] or "" for side in sides))
        if not revisions and len({(side.python, side.variables["ABREAST_IMPORTS"]) for side in sides}) < len(sides):
            session.recorder.run.notes.append("Two of the sides come to the same interpreter and packages.")
        pool = session.pool(sides, suite)
        listings = session.discover(pool, sides, older=[0] * revisions)
        labels = ["base", "head"] if len(sides) == 2 else distinct([request.label for request in requests])
        comparisons = pair_comparisons(session, listings, labels, revisions)
        if changes:
            changes.record(listings)
        for comparison in comparisons if changes and changes.is_untouched else ():
            comparison.variants[0].should_run = True
        session.recorder.run.accepted.update(_accepted(session, accepted, comparisons))
        run = session.measure(
            comparisons := shards.take(session, comparisons, part), pool, session.recorder.run.accepted
        )
        return session.recorder.publish(profiling.explain(session, run, comparisons, pool) if explain else run)


def _revisions(session: SuiteSession, base: str | None, head: str | None) -> list[tuple[str, Source]]:
    root, _, git = session.location
    if git is None:
        raise UsageError(f"{root} is not in a git repository. Compare environments with --python or --env, twice.")
    if not git.commit(head or "HEAD") and not head:
        raise UsageError("This repository has no commits yet. Commit the code to compare with.")
    tip = git.revision(head or "HEAD")
    fork = git.base(base, tip.commit)
    old = source.at_commit(git, fork.commit)
    new = source.at_commit(git, tip.commit) if head else source.working_tree(root, git)
    notes = session.recorder.run.notes
    if old.files == new.files:
        notes.append("Both sides hold the same files. To test the last commit, give --base HEAD~1.")
    elif base and git.ask("merge-base", fork.commit, tip.commit) not in (None, fork.commit, tip.commit):
        notes.append(f"{base} has commits that the head lacks. To compare with the fork point, give --base {base}...")
    return [(_label(*fork), old), (_label(*tip) if head else "working tree", new)]


def _one(session: SuiteSession, head: str | None) -> list[tuple[str, Source]]:
    """The commit on which environments are compared, unless that is the checkout."""
    root, _, git = session.location
    if head and not git:
        raise UsageError(f"--head needs a git repository, and {root} is not in one.")
    return [(head, source.at_commit(git, git.revision(head).commit))] if head and git else []


def _label(name: str, commit: str) -> str:
    return commit[:7] if commit.startswith(name) else f"{name} ({commit[:7]})"


def _environments(
    code: SourceTree, pythons: list[str], interpreters: list[Interpreter], envs: list[str]
) -> list[SideRequest]:
    requests = []
    for place, interpreter in enumerate(interpreters):
        for env in envs or [""]:
            parts = [pythons[place]] if len(pythons) > 1 else []
            parts += [redact(env) or "as installed"] if len(envs) > 1 else []
            requests.append(SideRequest(" ".join(parts), code, interpreter, env, len(pythons) > 1 and not code.source))
    return requests


def pair_comparisons(
    session: SuiteSession, listings: list[CaseListing], labels: list[str], revisions: bool
) -> list[Comparison]:
    """One for each case that any side has, and one for each file that no side could import."""
    cases: dict[str, CaseInfo] = {}
    for listing in reversed(listings):
        cases |= {case.id: case for case in listing.cases if case.id not in cases}
    listed = {case.file for case in cases.values()}
    cases |= {file: whole_file(file) for listing in listings for file in listing.failures if file not in listed}
    known = [{case.id for case in listing.cases} for listing in listings]
    comparisons = []
    for case in cases.values():
        variants = []
        for slot, label in enumerate(labels):
            is_base = slot == 0 and (revisions or (len(labels) == 2 and bool(known[0])))
            absent = Failure("skipped", f"{'The base' if is_base else 'This side'} has no such case.", "absent")
            failure = None if case.id in known[slot] else listings[slot].failures.get(case.file, absent)
            variants.append(Variant(slot, case, case.name, label, failure, optional=is_base))
        if not (revisions and case.id not in known[1] and case.file not in listings[1].failures):  # else: removed
            comparisons.append(session.comparison(case.id, variants, True))
    return comparisons


def _reasons(accept: list[str], reason: list[str]) -> dict[str, str]:
    if not accept and reason:
        raise UsageError("--reason goes with --accept CASE.")
    if accept and (len(reason) not in (1, len(accept)) or not all(map(str.strip, reason))):
        raise UsageError("--accept needs --reason TEXT, which goes into the report: one for all, or one for each.")
    return dict(zip(accept, reason * len(accept), strict=False))


def _accepted(
    session: SuiteSession[AbRun], reasons: Mapping[str, str], comparisons: list[Comparison]
) -> dict[str, str]:
    """A whole id, a case's name, or a benchmark's name for all its cases. Part of a name would accept too much."""
    names: dict[str, list[str]] = {}
    heading = session.recorder.run
    for case_id in [
        *(comparison.id for comparison in comparisons),
        *heading.removed,
        *(change["case"] for change in heading.loosened),
    ]:
        name = case_id.partition("::")[2] or case_id
        for text in {case_id, case_id.partition("[")[0], name, name.partition("[")[0]}:
            names.setdefault(text, []).append(case_id)
    for text in reasons.keys() - names.keys():
        raise UsageError(f"--accept {text!r} names no case. {suggest(text, names)}")
    return {case_id: reason for text, reason in reasons.items() for case_id in names[text]}

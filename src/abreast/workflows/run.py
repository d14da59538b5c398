"""`abreast run`: measure a suite, with each benchmark's variants side by side."""

import os
from collections.abc import Sequence
from typing import Any

import abreast
from abreast.engine.contest import Lane
from abreast.results.row import NO_VARIANT
from abreast.results.run import Run
from abreast.worker.errors import UsageError
from abreast.workflows import roofline, shards
from abreast.workflows.journal import Observer
from abreast.workflows.session import Session, whole_file
from abreast.workflows.settings import texts

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def run(
    path: Paths = None,
    *,
    python: str | os.PathLike[str] | None = None,
    shard: str | shards.Part | None = None,
    cluster: str | None = None,
    progress: Observer | None = None,
    **settings: Any,
) -> Run:
    """Measure the benchmarks under `path` in worker processes, or the models of a YAML or TOML config.

    `settings` are the command's options, such as `select`, `smoke`, `threshold`, `timeout` and `set`.
    """
    paths = texts(path or [], "path")
    if any(text.lower().endswith((".yaml", ".yml", ".toml")) for text in paths):
        if len(paths) > 1:
            raise UsageError("Give one config by itself. It can list several models.")
        if shard or cluster:
            raise UsageError("--shard and --cluster take a suite, not a config of models.")
        return abreast.model(paths[0], python=python, progress=progress, **settings)
    session = Session("run", settings | {"path": path}, progress)
    part = shards.part(shard, cluster, session)
    if cluster is not None:
        return shards.on_cluster(session, cluster, run, settings | {"path": path, "python": python})
    with session.working_tree(python) as (crew, listing):
        problems: dict[str, list[Lane]] = {}
        for case in listing.cases:
            lanes = problems.setdefault(f"{case.file}::{case.problem}", [])
            lanes.append(Lane(len(lanes), case, case.problem, case.variant or NO_VARIANT))
        for file, failure in listing.failures.items():
            problems[file] = [Lane(0, whole_file(file), file, NO_VARIANT, failure)]
        contests = shards.take(session, [session.contest(name, own, False) for name, own in problems.items()], part)
        return session.recorder.publish(roofline.add(session, session.measure(contests, crew), contests, crew))

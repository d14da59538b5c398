"""`abreast run`: measure a suite, with each benchmark's variants side by side."""

import os
from typing import Any

import abreast
from abreast.commands.run.in_process import measure
from abreast.commands.run.result import SuiteRun
from abreast.commands.shared import roofline, shards
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession, whole_file
from abreast.commands.shared.settings import Paths, texts
from abreast.common.errors import UsageError
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Variant
from abreast.results.row import NO_VARIANT

__all__ = ["measure", "run"]


def run(
    path: Paths = None,
    *,
    python: str | os.PathLike[str] | None = None,
    shard: str | shards.Part | None = None,
    cluster: str | None = None,
    progress: ProgressCallback | None = None,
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
    session = SuiteSession(SuiteRun, settings | {"path": path}, progress)
    part = shards.part(shard, cluster, session)
    if cluster is not None:
        return shards.on_cluster(session, cluster, run, settings | {"path": path, "python": python})
    with session.working_tree(python) as (pool, listing):
        problems: dict[str, list[Variant]] = {}
        for case in listing.cases:
            variants = problems.setdefault(f"{case.file}::{case.problem}", [])
            variants.append(Variant(len(variants), case, case.problem, case.variant or NO_VARIANT))
        for file, failure in listing.failures.items():
            problems[file] = [Variant(0, whole_file(file), file, NO_VARIANT, failure)]
        comparisons = shards.take(
            session, [session.comparison(name, own, False) for name, own in problems.items()], part
        )
        return session.recorder.publish(roofline.add(session, session.measure(comparisons, pool), comparisons, pool))

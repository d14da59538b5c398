"""`abreast run`: measure a suite, with each benchmark's variants side by side."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import abreast
from abreast.commands.run.in_process import measure
from abreast.commands.run.result import SuiteRun
from abreast.commands.shared import roofline, shards
from abreast.commands.shared.keywords import public
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession, placeholder_case
from abreast.commands.shared.settings import Paths, settings_among, texts
from abreast.common.errors import UsageError
from abreast.common.names import CaseId
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Comparison, Variant
from abreast.results.row import NO_VARIANT
from abreast.worker.protocol import CaseListing

__all__ = ["measure", "run"]

logger = logging.getLogger(__name__)

_CONFIG_ENDINGS = (".yaml", ".yml", ".toml")


@public
def run(
    path: Paths = None,
    *,
    python: str | os.PathLike[str] | None = None,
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
    shard: str | shards.ShardSpec | None = None,
    cluster: str | None = None,
    store: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    weights: Mapping[str, float] | None = None,
    fail_on: str | Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> Run:
    """Measure the benchmarks under `path` in worker processes, or the models of a YAML or TOML config.

    The keywords are the options of `abreast run`. One that is None is taken from `[tool.abreast]` or its default.

    >>> run = abreast.run("benchmarks/", select="attention", set={"block": 32})
    >>> run.rows[0]["metrics"]["time"]["mean"]
    """
    settings = settings_among(locals())
    paths = texts(path or [], "path")
    if any(name.lower().endswith(_CONFIG_ENDINGS) for name in paths):
        if len(paths) > 1:
            raise UsageError("Give one config by itself. A config can list several models.")
        if shard or cluster:
            raise UsageError("--shard and --cluster take a suite, not a config of models.")
        logger.info("%s is a config of models, so `abreast model` measures it.", paths[0])
        del settings["path"]
        return abreast.model(paths[0], python=python, progress=progress, **settings)

    session = SuiteSession(SuiteRun, settings, progress)
    part = shards.parse_shard(shard, cluster, session)
    if cluster is not None:
        return shards.run_on_cluster(session, cluster, run, settings | {"python": python})
    with session.working_tree(python) as (pool, listing):
        comparisons = shards.select_shard(session, _comparisons(session, listing), part)
        measured = session.measure(comparisons, pool)
        return session.recorder.publish(roofline.add_bounds(session, measured, comparisons, pool))


def _comparisons(session: SuiteSession[SuiteRun], listing: CaseListing) -> list[Comparison]:
    """Return a comparison for each group of cases that differ only in their variant, and for each broken file."""
    groups: dict[str, list[Variant]] = {}
    for case in listing.cases:
        variants = groups.setdefault(str(CaseId(case.file, case.problem)), [])
        variants.append(Variant(len(variants), case, case.problem, case.variant or NO_VARIANT))
    logger.info("The %d selected cases make %d comparisons.", len(listing.cases), len(groups))
    for file, failure in listing.failures.items():
        logger.info("%s gets a single row, because its cases could not be listed: %s", file, failure.reason)
        groups[file] = [Variant(0, placeholder_case(file), file, NO_VARIANT, failure)]
    return [session.comparison(name, variants) for name, variants in groups.items()]

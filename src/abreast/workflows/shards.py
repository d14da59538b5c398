"""A suite in parts: one part for a job of a CI matrix, or all of them on the hosts of a cluster."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from abreast.engine.contest import Contest
from abreast.engine.crew import OutOfTime, Progress
from abreast.engine.sides.source import Source
from abreast.results.combination import combine
from abreast.results.extras import Shard
from abreast.results.run import Ending, Interrupted, Run
from abreast.worker.digests import digest
from abreast.worker.errors import AbreastError, UsageError
from abreast.workflows import hosts
from abreast.workflows.session import Session

_FOR_EACH_HOST = 3  # more would balance the hosts better, but each starts its own processes
_GRACE_SECONDS = 30.0


class Part(NamedTuple):
    number: int
    of: int
    is_remote: bool = False  # so that only the whole run is saved


def part(given: str | Part | None, cluster: str | None, session: Session) -> Part | None:
    if given is not None and cluster is not None:
        raise UsageError("Give --shard or --cluster, not both.")
    if isinstance(given, Part):
        session.recorder.home = None if given.is_remote else session.recorder.home
    if given is None or isinstance(given, Part):
        return given
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", str(given))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard cannot be {given!r}. Give one such as 1/4, counting from 1.")
    return Part(int(match[1]), int(match[2]))


def take(session: Session, contests: list[Contest], own: Part | None) -> list[Contest]:
    """Cases are dealt out in the order of their ids, so that each part gets some of every benchmark's sizes."""
    if own is None:
        return contests
    ids = sorted(contest.id for contest in contests)
    dealt = set(ids[own.number - 1 :: own.of])
    places = {contest.id: place for place, contest in enumerate(contests) if contest.id in dealt}
    heading = session.recorder.heading
    suite = digest(ids, heading.kind, heading.smoke, [side["commit"] for side in heading.sides])
    heading.shards.append(Shard(number=own.number, of=own.of, suite=suite, places=places))
    return [contest for contest in contests if contest.id in dealt]


def on_cluster(
    session: Session,
    address: str,
    workflow: Callable[..., Run],
    options: Mapping[str, Any],
    sources: Sequence[Source] = (),
    labels: Sequence[str] = (),
) -> Run:
    """`sources` are the commits that the hosts need besides the working tree, and `labels` name the sides."""
    journal, runs = session.recorder, dict[int, Run]()
    ending: Ending = "complete"
    try:
        with hosts.cluster(session, address, sources) as cluster:
            total = len(cluster.hosts()) * (1 if session.settings.max_time else _FOR_EACH_HOST)
            given = hosts.options(session, options)
            tasks = [partial(workflow, **given, shard=Part(number + 1, total, True)) for number in range(total)]

            def meanwhile() -> None:
                journal.observe(Progress(f"on {address}", len(runs), total, None, "parts"))
                if time.monotonic() > journal.began + (session.settings.max_time or math.inf) + _GRACE_SECONDS:
                    raise OutOfTime

            for place, host, run in cluster.each(tasks, meanwhile):
                for side, label in zip(run.sides, labels, strict=False):
                    side["label"] = label
                runs[place] = replace(run, label=f"part {place + 1} on {host}")
                _save(session, runs, "unfinished")
    except OutOfTime:
        ending = "out of time"
    except AbreastError as error:
        if not runs:
            raise
        ending = "unfinished"  # and it lacks a shard, which fails it
        journal.heading.notes.append(str(error))
    except KeyboardInterrupt:
        raise Interrupted(_save(session, runs, "interrupted")) from None
    return journal.publish(_save(session, runs, ending))


def _save(session: Session, runs: Mapping[int, Run], ending: Ending) -> Run:
    if not runs:
        return session.recorder.save(ending)
    whole = combine([runs[place] for place in sorted(runs)])
    fields = {name: value for name, value in asdict(whole).items() if name not in ("seconds", "started", "ending")}
    fields |= {"is_merged": True, "notes": list(dict.fromkeys([*whole.notes, *session.recorder.heading.notes]))}
    return session.recorder.save(whole.ending if ending == "complete" else ending, **fields)

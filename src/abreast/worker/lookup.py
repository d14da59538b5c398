"""`abreast.tuned`: finds the winning knobs of a case, among a project's stored winners or in an exported file."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from abreast.common.errors import UsageError, suggest
from abreast.common.names import CaseId
from abreast.worker import winners
from abreast.worker.knobs import NON_FINITE_NAMES
from abreast.worker.labels import json_value, label

logger = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    winner: winners.StoredWinner | winners.ExportedWinner
    device: Mapping[str, Any]  # the facts about the hardware that must match
    stale_parts: Callable[[], list[str]]  # It hashes files, so it is called last.


class _NoWinner(Exception):
    """Its message says why there is none."""


def tuned(
    benchmark: str,
    params: Mapping[str, Any] | None = None,
    *,
    metric: str = "time",
    project: str | os.PathLike[str] | None = None,
    file: str | os.PathLike[str] | None = None,
    nearest: bool = False,
    required: bool = False,
) -> dict[str, Any] | None:
    """Return the winning knobs of a case, or None unless it was tuned for this source, toolchain and device.

    >>> knobs = abreast.tuned("matmul", {"n": 1024}) or {"tile": 16}
    >>> knobs = abreast.tuned("matmul", {"n": 1000}, file="winners.json", nearest=True, required=True)

    `benchmark` is the function's name, or `FILE::NAME`. `project` defaults to the current folder or one above it.
    `file` is one that `abreast tune --export` wrote, whose winners need only the same hardware. With `nearest`, the
    case with the closest sizes stands in for one that was not tuned. With `required`, a UsageError says why there is
    no winner.
    """
    case = CaseId.parse(getattr(benchmark, "__name__", benchmark))
    plain_params = {name: json_value(value, label(value)) for name, value in (params or {}).items()}
    # Unless another case may stand in, or a reason is wanted, only this case's own files need to be read.
    explains = required or logger.isEnabledFor(logging.INFO)
    prefix = "" if nearest or explains else winners.file_prefix(case.name, plain_params, metric, winners.device())
    source = file or winners.FOLDER
    reason = f"{source} holds no winners."
    for candidates in _exported(Path(file)) if file else _stored(Path(project or ".").resolve(), prefix):
        try:
            knobs = _choose(candidates, case, plain_params, metric, nearest)
        except _NoWinner as error:
            reason = str(error)
            continue
        return {name: _real_form(value) for name, value in knobs.items()}
    logger.info("%s has no winner. %s", case, reason)
    if required:
        raise UsageError(f"{case} has no winner. {reason}")
    return None


def _exported(file: Path) -> Iterator[list[_Candidate]]:
    if exported := winners.read_export(file):
        yield [_Candidate(winner, winner["device"], list) for winner in exported]


def _stored(start: Path, prefix: str) -> Iterator[list[_Candidate]]:
    """Yield the winners of each folder that has any, from `start` upwards."""
    for home in (start, *start.parents):
        stored = filter(None, map(winners.read, sorted((home / winners.FOLDER).glob(f"{prefix}*.json"))))
        if candidates := [
            _Candidate(winner, winner["stamp"]["device"], partial(winners.stale_parts, winner["stamp"], home))
            for winner in stored
        ]:
            yield candidates


def _choose(
    candidates: list[_Candidate], case: CaseId, params: dict[str, Any], metric: str, nearest: bool
) -> dict[str, Any]:
    """Return the knobs of the closest candidate that applies here. Raise _NoWinner at the first test that none pass."""
    named = [
        entry
        for entry in candidates
        if entry.winner["benchmark"] == case.name and entry.winner["file"].endswith(case.file)
    ]
    if not named:
        raise _NoWinner(
            f"The benchmark was never tuned. {suggest(case.name, {entry.winner['benchmark'] for entry in candidates})}"
        )
    by_metric = [entry for entry in named if entry.winner["metric"] == metric]
    if not by_metric:
        raise _NoWinner(f"The benchmark was tuned for {named[0].winner['metric']}, and not for {metric}.")
    on_device = [entry for entry in by_metric if not _other_hardware(entry.device)]
    if not on_device:
        raise _NoWinner(f"The benchmark was tuned on other hardware: {_other_hardware(by_metric[0].device)}.")

    def gap(candidate: _Candidate) -> float:
        other = candidate.winner["params"]
        if other.keys() != params.keys():
            return math.inf
        return winners.distance([other[name] for name in params], list(params.values()))

    on_device.sort(key=gap)
    close = [entry for entry in on_device if gap(entry) == 0 or (nearest and gap(entry) < math.inf)]
    if not close:
        raise _NoWinner(f"No case has the params {params}. The closest has {on_device[0].winner['params']}.")
    current = [entry.winner for entry in close if not entry.stale_parts()]
    if not current:
        raise _NoWinner(f"These have changed since the case was tuned: {', '.join(close[0].stale_parts())}.")
    best = current[0]
    if any(winner["file"] != best["file"] and winner["params"] == best["params"] for winner in current):
        raise UsageError(f"Several files have a benchmark {case.name}. Ask for '{best['file']}::{case.name}', say.")
    return best["knobs"]


def _other_hardware(facts: Mapping[str, Any]) -> str:
    """Return a text about each of these facts that differs on this machine."""
    here = winners.device()
    return ", ".join(f"{name} {fact}, not {here.get(name)}" for name, fact in facts.items() if here.get(name) != fact)


def _real_form(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_real_form, value))
    return float(value) if value in NON_FINITE_NAMES else value

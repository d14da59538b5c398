"""Tells from a server's own metrics what held a point back, and says it in a sentence."""

from collections.abc import Sequence
from enum import StrEnum
from statistics import fmean

from abreast.commands.load.labels import load_label
from abreast.commands.load.prometheus import KV_CACHE_USAGE, PREEMPTIONS, RUNNING, WAITING, Figures
from abreast.reporting.numbers import count, significant
from abreast.results.row import Row, metric_value

_MIN_READINGS = 3
_MIN_QUEUED_SHARE = 0.1  # of the readings. Any server holds a request for a moment before its next step.
_FULL_CACHE = 0.9  # Engines keep the rest in reserve, or cannot fit another prompt into it.
_MIN_SHARE_AT_CEILING = 0.6  # of the readings with a queue. A slot is empty for a moment between two requests.
_MIN_SHARE_IN_ENGINE = 0.5  # of the requests that the client has open
_MIN_REQUESTS_OUTSIDE = 2


class Bottleneck(StrEnum):
    """The values of a row's `limit`."""

    KV_CACHE = "kv-cache"
    SLOTS = "slots"
    SCHEDULER = "scheduler"
    OUTSIDE = "outside-engine"
    NO_QUEUE = "no-queue"


def find_limit(row: Row, moments: Sequence[Figures]) -> Bottleneck | None:
    """Return what made a point's requests wait, or None if the server's metrics are too few to tell."""
    moments = [moment for moment in moments if WAITING in moment and RUNNING in moment]
    if metric_value(row, PREEMPTIONS):
        return Bottleneck.KV_CACHE
    # An engine reports between its steps, so it never shows a request that takes a single step, such as an embedding.
    if len(moments) < _MIN_READINGS or not any(moment[RUNNING] for moment in moments):
        return None
    queued = [moment for moment in moments if moment[WAITING]]
    if len(queued) < max(2, _MIN_QUEUED_SHARE * len(moments)):
        open_requests = metric_value(row, "achieved_concurrency")
        in_engine = fmean(moment[RUNNING] + moment[WAITING] for moment in moments)
        is_outside = in_engine < min(_MIN_SHARE_IN_ENGINE * open_requests, open_requests - _MIN_REQUESTS_OUTSIDE)
        if not is_outside:
            return Bottleneck.NO_QUEUE
        return Bottleneck.OUTSIDE if metric_value(row, "output_tokens") > 1 else None
    if fmean(moment.get(KV_CACHE_USAGE, 0.0) for moment in queued) >= _FULL_CACHE:
        return Bottleneck.KV_CACHE
    ceiling = max(moment[RUNNING] for moment in moments)
    if fmean(moment[RUNNING] == ceiling for moment in queued) >= _MIN_SHARE_AT_CEILING:
        return Bottleneck.SLOTS
    return Bottleneck.SCHEDULER


def has_queue(row: Row) -> bool:
    return row.get("limit", Bottleneck.NO_QUEUE) != Bottleneck.NO_QUEUE


def limit_sentence(row: Row, where: str = "") -> str:
    """Say what held this point back. `where` names its block, such as ` with ISL=1024, OSL=128`."""
    at = f"at {load_label(row)}"
    waited = f"{_mean(row, WAITING)} waited on average"
    match row.get("limit"):
        case Bottleneck.KV_CACHE:
            return f"The KV cache is the limit{where}: {at} {_cache_evidence(row)}."
        case Bottleneck.SLOTS:
            slots = round(row["metrics"][RUNNING]["max"])
            ran = f"it ran at most {count(slots, 'request')} at once"
            return f"The server's slots are the limit{where}: {at} {ran}, and {waited}."
        case Bottleneck.SCHEDULER:
            return (
                f"The rate at which the server starts requests, usually its prefill, is the limit{where}: {at} "
                f"{waited}, while the number running varied up to {row['metrics'][RUNNING]['max']:,.0f}."
            )
        case Bottleneck.OUTSIDE:
            return (
                f"The limit{where} lies outside the engine, or its metrics cover only one replica: {at} it ran "
                f"{_mean(row, RUNNING)} of {_mean(row, 'achieved_concurrency')} open requests, with no queue."
            )
        case Bottleneck.NO_QUEUE:
            ran = f"it ran {_mean(row, RUNNING)} requests at once, with no queue"
            return f"The server's speed is the limit{where}: {at} {ran}."
    return ""


def _mean(row: Row, name: str) -> str:
    return significant(metric_value(row, name), 2 if metric_value(row, name) < 100 else 3)


def _cache_evidence(row: Row) -> str:
    parts = []
    if KV_CACHE_USAGE in row["metrics"]:
        parts.append(f"it was up to {row['metrics'][KV_CACHE_USAGE]['max']:.0%} full")
    if preemptions := round(metric_value(row, PREEMPTIONS)):
        parts.append(f"{count(preemptions, 'request was', 'requests were')} preempted")
    else:
        parts.append(f"{_mean(row, WAITING)} requests waited on average")
    return ", and ".join(parts)

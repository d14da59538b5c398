"""The table of metrics. Each metric's unit, direction and rule are declared here and nowhere else.

Verdicts, `compare`, `history` and the words in reports all follow from a metric's line in `METRICS`.
docs/architecture.md gives the steps that add one.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import Literal, NamedTuple

from abreast.common.units import is_rate

Direction = Literal["lower", "higher"]
SIGNS: dict[Direction, int] = {"lower": 1, "higher": -1}
"""Multiplying a figure by its sign turns it into a cost, for which lower is better."""

MEMORY_FLOOR = 2 << 20
"""Bytes. The kernel's count of resident memory is no finer than this, so smaller changes read `same`."""


class Rule(Enum):
    """How a metric takes part in its row's verdict."""

    PRIMARY = auto()
    """It is judged, and decides the row's verdict."""
    GUARD = auto()
    """It is judged, but changes the row's verdict only when it is worse. Memory is a guard."""
    INFO = auto()
    """It is reported, and gets no verdict from its size."""


class MetricSpec(NamedTuple):
    """One line of the table of metrics."""

    label: str  # its name in a report
    unit: str  # "unit" is a plain number
    better: Direction = "lower"
    rule: Rule = Rule.INFO
    words: tuple[str, str] | None = None  # for worse and for better, in place of "higher" and "lower"
    floor: float = 0.0  # a smaller change cannot be measured
    stands_in_for: str | None = None  # it is judged only where that metric is absent, since it says no more
    short_label: str | None = None  # heads its column in a table of variants, where `label` is too long


_SPEED = ("slower", "faster")
_MEMORY = ("more memory", "less memory")

METRICS: dict[str, MetricSpec] = {
    # Benchmarks. The first metric of this table that a row has and that is judged is its main metric.
    "value": MetricSpec("value", "unit", rule=Rule.PRIMARY),  # the benchmark states its own unit
    "time": MetricSpec("time", "s", rule=Rule.PRIMARY, words=_SPEED),
    "output_throughput": MetricSpec("output throughput", "tok/s", "higher", Rule.PRIMARY, _SPEED),
    "request_throughput": MetricSpec(
        "request throughput", "req/s", "higher", Rule.PRIMARY, _SPEED, stands_in_for="output_throughput"
    ),
    "peak_memory": MetricSpec(
        "peak memory", "B", rule=Rule.GUARD, words=_MEMORY, floor=MEMORY_FLOOR, short_label="memory"
    ),
    "device_memory": MetricSpec("device memory", "B", rule=Rule.GUARD, words=_MEMORY, floor=MEMORY_FLOOR),
    "items_per_s": MetricSpec(
        "items per second", "items/s", "higher", Rule.PRIMARY, _SPEED, stands_in_for="time", short_label="items"
    ),
    "gflop_per_s": MetricSpec("compute", "GFLOP/s", "higher"),
    "gb_per_s": MetricSpec("bandwidth", "GB/s", "higher"),
    "share_of_bound": MetricSpec("share of the roofline", "%", "higher", short_label="of bound"),
    "cpu_time": MetricSpec("CPU time", "s"),
    "resolution": MetricSpec("smallest change", ""),
    # Models.
    "build_time": MetricSpec("build time", "s", short_label="build"),
    "load_time": MetricSpec("load time", "s"),
    "first_call_time": MetricSpec("first call", "s"),
    "max_error": MetricSpec("largest error", "unit"),
    "relative_error": MetricSpec("relative error", "unit"),
    "top1_agreement": MetricSpec("top-1 agreement", "unit", "higher"),
    "kl_divergence": MetricSpec("KL divergence", "unit"),
    "cosine_similarity": MetricSpec("cosine similarity", "unit", "higher"),
    "neighbor_agreement": MetricSpec("neighbor agreement", "unit", "higher"),
    "accuracy": MetricSpec("accuracy", "unit", "higher"),
    "accuracy_drop": MetricSpec("accuracy drop", "unit"),
    # Load tests.
    "ttft": MetricSpec("TTFT", "s", rule=Rule.PRIMARY, words=_SPEED),
    "tpot": MetricSpec("TPOT", "s", rule=Rule.PRIMARY, words=_SPEED),
    "e2e": MetricSpec("E2E", "s", rule=Rule.PRIMARY, words=_SPEED, stands_in_for="ttft"),
    "itl": MetricSpec("chunk gap", "s"),
    "ttft_p99": MetricSpec("p99 TTFT", "s", rule=Rule.PRIMARY, words=_SPEED, floor=0.005),
    "itl_p99": MetricSpec("p99 chunk gap", "s", rule=Rule.PRIMARY, words=_SPEED, floor=0.005),
    "e2e_p99": MetricSpec("p99 E2E", "s", rule=Rule.PRIMARY, words=_SPEED, floor=0.005, stands_in_for="ttft_p99"),
    "first_answer": MetricSpec("first answer token", "s"),
    "send_delay": MetricSpec("send delay", "s"),
    "ttft_from_send": MetricSpec("TTFT from sending", "s"),
    "e2e_from_send": MetricSpec("latency from sending", "s"),
    "read_delay": MetricSpec("read delay", "s"),
    "total_throughput": MetricSpec("total throughput", "tok/s", "higher"),
    "goodput": MetricSpec("goodput", "req/s", "higher"),
    "user_throughput": MetricSpec("throughput per user", "tok/s", "higher"),
    "gpu_throughput": MetricSpec("total throughput per GPU", "tok/s", "higher"),
    "gpu_output_throughput": MetricSpec("output throughput per GPU", "tok/s", "higher"),
    "completed": MetricSpec("completed requests", "requests", "higher"),
    "failed": MetricSpec("failures", "requests", words=("more failures", "fewer failures")),
    "achieved_concurrency": MetricSpec("achieved concurrency", "requests"),
    "input_tokens": MetricSpec("input tokens", "tokens"),
    "output_tokens": MetricSpec("output tokens", "tokens"),
    "asked_input_tokens": MetricSpec("input tokens asked for", "tokens"),
    "asked_output_tokens": MetricSpec("output tokens asked for", "tokens"),
    "cached_tokens": MetricSpec("cached tokens", "tokens"),
    "short_replies": MetricSpec("short replies", "requests"),
    "shared_reads": MetricSpec("share of chunks read together", "unit"),
    "client_busy": MetricSpec("share of the time the client was busy", "unit"),
    "reply_agreement": MetricSpec("reply agreement", "unit", "higher"),
    "logprob_difference": MetricSpec("difference in log-probability", "unit"),
    "cost_per_million_tokens": MetricSpec("cost of a million tokens", "$"),
    "cost_per_million_output_tokens": MetricSpec("cost of a million output tokens", "$"),
    "server.waiting": MetricSpec("waiting requests", "requests"),
    "server.running": MetricSpec("running requests", "requests"),
    "server.kv_cache_usage": MetricSpec("KV cache usage", "unit"),
    "server.preemptions": MetricSpec("preemptions", "requests"),
    "server.prefix_hit_rate": MetricSpec("prefix cache hit rate", "unit", "higher"),
    "server.speculative_acceptance": MetricSpec("speculative acceptance", "unit", "higher"),
    "duration": MetricSpec("duration", "s"),
}

GUARD_METRICS = tuple(name for name, spec in METRICS.items() if spec.rule is Rule.GUARD)
"""The engine judges these beside the metric that a case is about, and starts more pairs while one seems changed."""

MEMORY_METRICS = ("peak_memory", "device_memory")


class Rate(NamedTuple):
    """A metric that divides a count of `Work`, such as its `flops`, by the time of a call."""

    metric: str
    per: float  # how many of the count make one of the metric's unit


RATES = {"items": Rate("items_per_s", 1.0), "flops": Rate("gflop_per_s", 1e9), "bytes": Rate("gb_per_s", 1e9)}


def spec_of(name: str) -> MetricSpec:
    """Return the table's line for a metric. Other tools' files hold metrics that it lacks, which are only reported."""
    return METRICS.get(name) or MetricSpec(name, "unit")


def direction_of(name: str, unit: str) -> Direction:
    """Return which way a metric is better. A benchmark's own `value` is better when higher if its unit is a rate."""
    return "higher" if name == "value" and is_rate(unit) else spec_of(name).better


def judged_metrics(names: Collection[str]) -> list[str]:
    """Return those of a row's metrics that get a verdict, in the order of the table."""
    return [
        name
        for name, spec in METRICS.items()
        if name in names and spec.rule is not Rule.INFO and spec.stands_in_for not in names
    ]


def change_words(name: str, better: Direction) -> tuple[str, str]:
    """Return the words for a change for the worse and for the better, such as `("slower", "faster")`."""
    if words := spec_of(name).words:
        return words
    return ("higher", "lower") if better == "lower" else ("lower", "higher")

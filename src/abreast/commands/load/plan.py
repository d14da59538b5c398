"""What a load test is asked to do, checked."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from abreast.commands.load.client import slo
from abreast.commands.load.client.datasets import MAX_TOKENS
from abreast.commands.load.client.prompts import Lengths
from abreast.commands.shared import values
from abreast.commands.shared.settings import texts
from abreast.common import units
from abreast.common.errors import UsageError

MAX_POINTS = 10_000
_BURSTINESS = {"poisson": 1.0, "constant": math.inf, "gamma": 0.5}


class LoadLevel(NamedTuple):
    concurrency: int | None = None
    rate: float | None = None  # with both, arrivals wait for one of so many places

    @property
    def params(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


class LoadPlan(NamedTuple):
    shapes: list[Lengths]
    loads: list[LoadLevel]
    output_len: int | None  # as given, for prompts from a file
    prompts: Path | None
    trace: Path | None
    speed: float
    reuse_prompts: bool
    burstiness: float
    requests: int | None
    requests_each: int | None  # times the concurrency
    duration: float | None
    until_stable: bool
    warmup: int
    seed: int
    slo: list[slo.Objective]
    limits: dict[str, float]  # of goodput
    find_capacity: bool
    gpus: int | None
    processes: int | None
    model: str | None
    tokenizer: str | None
    stream: bool
    force_length: bool
    extra_body: dict[str, Any]
    wait: float | None

    def number(self, load: LoadLevel, usual: int) -> int | None:
        """Of requests at a load; None where time decides. `usual` is the default for each user."""
        if self.requests_each:
            return math.ceil(self.requests_each * (load.concurrency or load.rate or 1))
        if self.requests and not self.find_capacity:  # a search must go past any fixed number
            return self.requests
        if not self.requests and (self.duration or self.until_stable or self.trace):
            return None
        least = max((objective.requests for objective in self.slo if self.find_capacity), default=usual)
        return max(
            least, self.requests or 0, math.ceil(usual * (3 * load.rate if load.rate else load.concurrency or 1))
        )


OPTIONS = (
    *("input_len", "output_len", "lengths", "length_range", "prefix_len", "prefixes", "prompts", "trace", "speed"),
    *("reuse_prompts", "concurrency", "rate", "arrivals", "burstiness", "requests", "duration", "until_stable"),
    *("warmup", "seed", "slo", "goodput", "find_capacity", "gpus", "processes", "model", "tokenizer", "stream"),
    *("force_length", "extra_body", "wait"),
)


def plan(given: Mapping[str, Any]) -> LoadPlan:
    def read(name: str, reader: Any, default: Any = None, *limits: int) -> Any:
        return reader(given[name], f"--{name.replace('_', '-')}", *limits) if name in given else default

    for one, others in {
        "trace": (
            "prompts",
            "input_len",
            "output_len",
            "lengths",
            "rate",
            "find_capacity",
            "until_stable",
            "prefix_len",
            "length_range",
        ),
        "prompts": ("input_len", "lengths", "prefix_len", "length_range"),
        "lengths": ("input_len", "output_len"),
    }.items():
        if given.get(one) and (clash := next((name for name in others if given.get(name)), None)):
            raise UsageError(f"--{one} does not go with --{clash.replace('_', '-')}.")
    shapes, loads = _shapes(given), _loads(given)
    if len(shapes) * len(loads) > MAX_POINTS:
        raise UsageError(f"That makes {len(shapes) * len(loads):,} points, and the limit is {MAX_POINTS:,}.")
    if (arrivals := given.get("arrivals", "poisson")) not in _BURSTINESS:
        raise UsageError(f"--arrivals cannot be {arrivals!r}. Choose from: {', '.join(_BURSTINESS)}.")
    objectives = slo.objectives(texts(given.get("slo", []), "--slo"))
    if given.get("find_capacity") and (not objectives or len(loads) > 1):
        raise UsageError("--find-capacity needs --slo, and at most one --concurrency or --rate to start from.")
    requests = read("requests", values.one, "")
    if "trace" in given and requests.endswith("x"):
        raise UsageError("With --trace, --requests takes a number: so many of its first requests.")
    limits = _limits(objectives, given.get("goodput"))
    if not given.get("stream", True) and (timed := {*limits, *(one.metric for one in objectives)} - {"e2e"}):
        raise UsageError(f"With --no-stream there is no {min(timed)} to measure. Put the limit on e2e.")
    is_constant = str(given.get("burstiness")) == "inf"
    return LoadPlan(
        shapes=shapes,
        loads=loads,
        output_len=shapes[0].output if "output_len" in given else None,
        prompts=Path(given["prompts"]) if "prompts" in given else None,
        trace=Path(given["trace"]) if "trace" in given else None,
        speed=read("speed", values.positive, 1.0),
        reuse_prompts=bool(given.get("reuse_prompts")),
        burstiness=math.inf if is_constant else read("burstiness", values.positive, _BURSTINESS[arrivals]),
        requests=values.count(requests, "--requests") if requests and not requests.endswith("x") else None,
        requests_each=values.count(requests[:-1], "--requests") if requests.endswith("x") else None,
        duration=read("duration", units.duration),
        until_stable=bool(given.get("until_stable")),
        warmup=read("warmup", values.count, 2, 0),
        seed=read("seed", values.count, 0, 0, 2**32),
        slo=objectives,
        limits=limits,
        find_capacity=bool(given.get("find_capacity")),
        gpus=read("gpus", values.count),
        processes=read("processes", values.count, None, 1, 1024),
        model=read("model", values.one),
        tokenizer=read("tokenizer", values.one),
        stream=bool(given.get("stream", True)),
        force_length=bool(given.get("force_length", True)),
        extra_body=_object(given.get("extra_body", {})),
        wait=0.0 if str(given.get("wait")) in ("0", "0.0") else read("wait", units.duration),
    )


def _shapes(given: Mapping[str, Any]) -> list[Lengths]:
    pairs: Any
    if "lengths" in given:
        listed = given["lengths"] if isinstance(given["lengths"], (list, tuple)) else [given["lengths"]]
        words = values.words(
            [":".join(map(str, one)) if isinstance(one, (list, tuple)) else one for one in listed], "--lengths"
        )
        pairs = [word.partition(":")[::2] for word in words]
    else:
        sizes = (
            values.words(given.get(name, usual), name) for name, usual in (("input_len", 1024), ("output_len", 128))
        )
        pairs = itertools.islice(itertools.product(*sizes), MAX_POINTS + 1)
    shares = given.get("length_range", 1)
    least, _, most = (":".join(map(str, shares)) if isinstance(shares, (list, tuple)) else str(shares)).partition(":")
    low, high = (values.positive(share, "--length-range") for share in (least, most or 1))
    if not low <= 1 <= high <= 10:
        raise UsageError("--length-range takes a share of each length, such as 0.8, or two, such as 0.5:1.5.")
    shared, prefixes = (
        values.count(given.get("prefix_len", 0), "--prefix-len", 0),
        values.count(given.get("prefixes", 1), "--prefixes", 1, 10_000),
    )
    shapes = [
        Lengths(
            values.count(first, "An input length", 1, MAX_TOKENS),
            values.count(second, "An output length", 1, MAX_TOKENS),
            low,
            high,
            shared,
            prefixes,
        )
        for first, second in pairs
    ]
    if any(shape.input <= shared for shape in shapes):
        raise UsageError("--prefix-len is part of the input, so it must be shorter than every input length.")
    return shapes


def _loads(given: Mapping[str, Any]) -> list[LoadLevel]:
    rates = [
        None if word.lower() == "inf" else values.positive(word, "--rate")
        for word in values.words(given.get("rate", "inf"), "--rate")
    ]
    if "concurrency" not in given:
        return [LoadLevel(None if rate or "trace" in given else 1, rate) for rate in rates]
    users = [
        values.count(word, "--concurrency", 1, 10**6) for word in values.words(given["concurrency"], "--concurrency")
    ]
    return [LoadLevel(*pair) for pair in itertools.islice(itertools.product(users, rates), MAX_POINTS + 1)]


def _limits(objectives: list[slo.Objective], goodput: Any) -> dict[str, float]:
    """For each request. The gaps between chunks are not one request's figure."""
    limits = {one.metric: one.seconds for one in sorted(objectives, key=lambda one: one.seconds) if one.metric != "itl"}
    for word in values.words(goodput, "--goodput") if goodput else ():
        if not (match := re.fullmatch(r"(ttft|tpot|e2e)l?:(.+)", word)):
            raise UsageError(
                f"--goodput cannot be {word!r}. Give ttft, tpot or e2el with milliseconds, as in ttft:500."
            )
        limits[match[1]] = values.positive(match[2], "--goodput") / 1e3
    return limits


def _object(given: Any) -> dict[str, Any]:
    try:
        fields = json.loads(given) if isinstance(given, str) else dict(given)
    except ValueError, TypeError:
        fields = None
    if not isinstance(fields, dict):
        raise UsageError("""--extra-body must be a JSON object, such as '{"top_p": 0.9}'.""")
    if taken := fields.keys() & {"prompt", "messages", "max_tokens", "stream"} or (fields.get("n", 1) != 1 and {"n"}):
        raise UsageError(f"--extra-body cannot set {min(taken)}, which abreast's figures depend on.")
    return fields

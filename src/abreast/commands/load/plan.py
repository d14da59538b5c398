"""Checks the options of a load test, and turns them into its plan."""

import itertools
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from abreast.commands.load.client.datasets import DEFAULT_OUTPUT_LEN
from abreast.commands.load.client.endpoints import DEFAULT_ENDPOINT, ENDPOINTS, Endpoint
from abreast.commands.load.client.endpoints.dialects import is_structured
from abreast.commands.load.client.prompts import Lengths
from abreast.commands.load.client.records import MAX_TOKENS
from abreast.commands.load.client.request_fields import reserved_field
from abreast.commands.load.client.slo import SloLimit, parse_limits
from abreast.commands.shared import values
from abreast.commands.shared.settings import texts
from abreast.common import units
from abreast.common.errors import UsageError

MAX_POINTS = 10_000
MAX_CONCURRENCY = 10**6
DEFAULT_INPUT_LEN = 1024
BURST_ARRIVALS = "all at once"  # in a run's metadata
_MAX_LENGTH_SHARE = 10
_DEFAULT_IMAGE_SIZE = "512x512"
_MAX_IMAGE_SIDE = 8192
_USERS_PER_RATE = 3  # A rate gets as many requests as this many users for each request a second.

ReplyMode = Literal["auto", "same", "lossy", "skip"]
"""How a server's replies must agree with the first server's."""

BURSTINESS = {"poisson": 1.0, "constant": math.inf, "gamma": 0.5}
"""For each kind of arrivals, the shape of the gamma distribution of the gaps between requests."""

_RANDOM_PROMPT_OPTIONS = (
    "input_len",
    "lengths",
    "prefix_len",
    "length_range",
    "turns",
    "images",
    "image_size",
    "batch_size",
)
_CONFLICTS = {
    "trace": ("prompts", *_RANDOM_PROMPT_OPTIONS, "output_len", "rate", "find_capacity", "until_stable"),
    "prompts": _RANDOM_PROMPT_OPTIONS,
    "burst": ("rate", "trace", "duration", "until_stable", "find_capacity", "turns"),
    "lengths": ("input_len", "output_len"),
}
_NEEDS = {"trace_unit": "trace", "shuffle": "prompts", "vllm_sharegpt": "prompts"}


class LoadLevel(NamedTuple):
    """With both a concurrency and a rate, requests arrive at the rate and wait for a free slot."""

    concurrency: int | None = None
    rate: float | None = None

    @property
    def params(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value}

    def __str__(self) -> str:
        return " ".join(f"{name} {value:g}" for name, value in self.params.items())


class LoadPlan(NamedTuple):
    lengths: list[Lengths]  # one for each block
    loads: list[LoadLevel]
    has_output_len: bool  # it was given, and so overrides those in a file of prompts
    prompts: Path | None
    trace: Path | None
    speed: float
    reuse_prompts: bool
    burstiness: float
    requests: int | None
    requests_per_user: int | None
    duration: float | None
    until_stable: bool
    warmup: int
    warmup_at_load: int  # the fewest uncounted requests at the start of a window
    is_burst: bool  # each user sends one request, all at the same time
    seed: int
    slo: list[SloLimit]
    goodput_limits: dict[str, float]  # seconds, by metric
    find_capacity: bool
    gpus: Mapping[str, int]  # by the server's name; empty if they were not given
    price: float | None  # dollars for one GPU for one hour
    processes: int | None
    model: str | None
    tokenizer: str | None
    stream: bool
    force_length: bool
    extra_body: dict[str, Any]
    wait: float | None
    trace_unit: str | None
    shuffle: bool  # the file of prompts
    vllm_sharegpt: bool  # pick the file's prompts as vLLM does
    images: int  # in each synthetic request
    image_size: tuple[int, int]  # width and height
    batch_size: int  # texts in each synthetic request for embeddings or a rerank
    turns: int  # in each synthetic conversation
    think_time: float  # seconds between a reply and the conversation's next turn
    save_requests: Path | None
    replies: ReplyMode
    server_metrics: bool
    has_fail_on: bool  # `--fail-on` was given, so a regression between servers can fail the run

    def request_count(self, load: LoadLevel, default_per_user: int) -> int | None:
        """Return the number of requests in a window at this load, or None if something else ends the window."""
        if self.is_burst:
            return load.concurrency
        if self.requests_per_user:
            return math.ceil(self.requests_per_user * (load.concurrency or load.rate or 1))
        if self.requests and not self.find_capacity:  # A search may reach loads that need more than any fixed number.
            return self.requests
        if not self.requests and (self.duration or self.until_stable or self.trace):
            return None
        users = _USERS_PER_RATE * load.rate if load.rate else load.concurrency or 1
        minimum = max(limit.min_requests for limit in self.slo) if self.find_capacity else default_per_user
        return max(minimum, self.requests or 0, math.ceil(default_per_user * users))


class _SimpleOptions(msgspec.Struct):
    """The options that msgspec checks from their types alone. The others have a syntax of their own."""

    arrivals: Literal["poisson", "constant", "gamma"] = "poisson"
    prefix_len: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    prefixes: Annotated[int, Meta(ge=1, le=10_000)] = 1
    warmup: Annotated[int, Meta(ge=0, le=10**9)] = 2
    warmup_at_load: Annotated[int, Meta(ge=0, le=10**9)] = 0
    burst: bool = False
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    trace_unit: Literal["s", "ms", "us", "ns"] | None = None
    images: Annotated[int, Meta(ge=0, le=1024)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=10_000)] = 1
    shuffle: bool = False
    vllm_sharegpt: bool = False
    turns: Annotated[int, Meta(ge=1, le=100_000)] = 1
    processes: Annotated[int, Meta(ge=1, le=1024)] | None = None
    reuse_prompts: bool = False
    until_stable: bool = False
    find_capacity: bool = False
    stream: bool = True
    force_length: bool = True
    replies: ReplyMode = "auto"
    server_metrics: bool = True


def make_plan(
    given: Mapping[str, Any], gpus: Mapping[str, int] | None = None, endpoint: Endpoint = DEFAULT_ENDPOINT
) -> LoadPlan:
    """Return the plan for the arguments of `abreast.load`. Those that were not given must be left out."""

    def read[T](name: str, parse: Callable[[Any, str], T]) -> T | None:
        return parse(given[name], _flag(name)) if name in given else None

    _check_conflicts(given)
    simple = _simple_options(given)
    images = int("image_size" in given) if simple.images is None else simple.images
    _check_endpoint(endpoint, simple, images, given)
    lengths = _lengths(given, simple)
    if not endpoint.generates:
        lengths = list(dict.fromkeys(pair._replace(output=0) for pair in lengths))
    loads = _loads(given)
    if (point_count := len(lengths) * len(loads)) > MAX_POINTS:
        raise UsageError(f"The lengths and loads make {point_count:,} points, and the limit is {MAX_POINTS:,}.")
    slo = parse_limits(texts(given.get("slo", []), "--slo"))
    if simple.find_capacity and (not slo or len(loads) > 1):
        raise UsageError("--find-capacity needs --slo, and at most one --concurrency or --rate to start from.")
    goodput_limits = _goodput_limits(slo, given.get("goodput"))
    stream = simple.stream and endpoint.generates
    if not stream and (unmeasurable := {*goodput_limits, *(limit.metric for limit in slo)} - {"e2e"}):
        cause = "--no-stream" if endpoint.generates else f"--endpoint {endpoint.name}"
        raise UsageError(f"With {cause} there is no {min(unmeasurable)} to measure. Put the limit on e2e.")
    extra_body = parse_extra_body(given.get("extra_body", {}))
    requests, requests_per_user = _requests(given)
    return LoadPlan(
        lengths=lengths,
        loads=loads,
        has_output_len="output_len" in given,
        prompts=read("prompts", _path),
        trace=read("trace", _path),
        speed=read("speed", values.positive) or 1.0,
        reuse_prompts=simple.reuse_prompts,
        burstiness=read("burstiness", _positive_or_infinite) or BURSTINESS[simple.arrivals],
        requests=requests,
        requests_per_user=requests_per_user,
        duration=read("duration", units.parse_duration),
        until_stable=simple.until_stable,
        warmup=simple.warmup,
        warmup_at_load=simple.warmup_at_load,
        is_burst=simple.burst,
        seed=simple.seed,
        slo=slo,
        goodput_limits=goodput_limits,
        find_capacity=simple.find_capacity,
        gpus=gpus or {},
        price=read("price", values.positive),
        processes=simple.processes,
        model=read("model", values.single_value),
        tokenizer=read("tokenizer", values.single_value),
        stream=stream,
        force_length=simple.force_length and endpoint.generates and not is_structured(extra_body),
        extra_body=extra_body,
        wait=read("wait", _duration_or_zero),
        trace_unit=simple.trace_unit,
        shuffle=simple.shuffle,
        vllm_sharegpt=simple.vllm_sharegpt,
        images=images,
        image_size=_image_size(given.get("image_size", _DEFAULT_IMAGE_SIZE)),
        batch_size=simple.batch_size,
        turns=simple.turns,
        think_time=read("think_time", _duration_or_zero) or 0.0,
        save_requests=read("save_requests", _path),
        replies=simple.replies,
        server_metrics=simple.server_metrics,
        has_fail_on="fail_on" in given,
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_conflicts(given: Mapping[str, Any]) -> None:
    for name, conflicts in _CONFLICTS.items():
        for other in conflicts:
            if given.get(name) and given.get(other):
                raise UsageError(f"{_flag(name)} does not go with {_flag(other)}.")
    for name, needed in _NEEDS.items():
        if given.get(name) and needed not in given:
            raise UsageError(f"{_flag(name)} needs {_flag(needed)}.")


def _check_endpoint(endpoint: Endpoint, simple: _SimpleOptions, images: int, given: Mapping[str, Any]) -> None:
    """Refuse the options that ask for requests which this endpoint cannot take."""
    needs: list[tuple[str, bool, Callable[[Endpoint], bool]]] = [
        ("--turns", simple.turns > 1, lambda each: each.has_roles),
        ("--images", images > 0, lambda each: each.has_roles),
        ("--trace", "trace" in given, lambda each: each.generates),
        ("--batch-size", simple.batch_size > 1, lambda each: not each.generates),
    ]
    for flag, is_given, accepts in needs:
        if is_given and not accepts(endpoint):
            names = ", ".join(name for name, other in ENDPOINTS.items() if accepts(other))
            raise UsageError(f"{flag} does not go with --endpoint {endpoint.name}. Choose from: {names}.")


def _image_size(value: Any) -> tuple[int, int]:
    sides = list(value) if isinstance(value, (list, tuple)) else str(value).lower().split("x")
    if len(sides) != 2:
        raise UsageError(f"--image-size takes a width and a height, such as {_DEFAULT_IMAGE_SIZE}.")
    width, height = (values.count(side, "A side in --image-size", 1, _MAX_IMAGE_SIDE) for side in sides)
    return width, height


def _simple_options(given: Mapping[str, Any]) -> _SimpleOptions:
    checked = {}
    for field in msgspec.structs.fields(_SimpleOptions):
        if field.name in given:
            value = given[field.name]
            try:
                checked[field.name] = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError:
                advice = _advice(msgspec.inspect.type_info(field.type))
                raise UsageError(f"{_flag(field.name)} cannot be {reprlib.repr(value)}. {advice}") from None
    return _SimpleOptions(**checked)


def _advice(expected: msgspec.inspect.Type) -> str:
    """Return a sentence that says which values a type allows."""
    match expected:
        case msgspec.inspect.UnionType(types=[first, *_]):
            return _advice(first)
        case msgspec.inspect.IntType(ge=low, le=high):
            return f"Give a whole number from {low} to {high:,}."
        case msgspec.inspect.LiteralType(values=choices):
            return f"Choose from: {', '.join(map(str, choices))}."
        case _:
            return "Give true or false."


def _path(value: Any, flag: str) -> Path:
    try:
        return Path(value)
    except TypeError:
        raise UsageError(f"{flag} cannot be {reprlib.repr(value)}. Give the path of a file.") from None


def _positive_or_infinite(value: Any, flag: str) -> float:
    return math.inf if str(value).lower() == "inf" else values.positive(value, flag)


def _duration_or_zero(value: Any, flag: str) -> float:
    return 0.0 if str(value) in ("0", "0.0") else units.parse_duration(value, flag)


def _with_colon(value: Any) -> Any:
    """Write a pair from Python, such as `(1024, 128)`, as the command line does: `1024:128`."""
    return ":".join(map(str, value)) if isinstance(value, (list, tuple)) else value


def _combinations[A, B](first: Iterable[A], second: Iterable[B]) -> list[tuple[A, B]]:
    """Return every pair, but stop once there are more than a plan may have."""
    return list(itertools.islice(itertools.product(first, second), MAX_POINTS + 1))


def _lengths(given: Mapping[str, Any], simple: _SimpleOptions) -> list[Lengths]:
    min_share, max_share = _length_range(given.get("length_range", 1))
    lengths = [
        Lengths(
            input=values.count(input_len, "An input length", 1, MAX_TOKENS),
            output=values.count(output_len, "An output length", 1, MAX_TOKENS),
            min_share=min_share,
            max_share=max_share,
            prefix=simple.prefix_len,
            prefixes=simple.prefixes,
        )
        for input_len, output_len in _length_pairs(given)
    ]
    if any(pair.input <= pair.prefix for pair in lengths):
        raise UsageError("--prefix-len is part of the input, so it must be shorter than every input length.")
    return lengths


def _length_pairs(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "lengths" not in given:
        input_lens = values.words(given.get("input_len", DEFAULT_INPUT_LEN), "--input-len")
        output_lens = values.words(given.get("output_len", DEFAULT_OUTPUT_LEN), "--output-len")
        return _combinations(input_lens, output_lens)
    pairs = given["lengths"] if isinstance(given["lengths"], (list, tuple)) else [given["lengths"]]
    parts = [word.partition(":") for word in values.words([_with_colon(pair) for pair in pairs], "--lengths")]
    return [(input_len, output_len) for input_len, _, output_len in parts]


def _length_range(value: Any) -> tuple[float, float]:
    first, _, second = str(_with_colon(value)).partition(":")
    low = values.positive(first, "--length-range")
    high = values.positive(second or 1, "--length-range")
    if not low <= 1 <= high <= _MAX_LENGTH_SHARE:
        raise UsageError("--length-range takes a share of each length, such as 0.8, or two, such as 0.5:1.5.")
    return low, high


def _loads(given: Mapping[str, Any]) -> list[LoadLevel]:
    rate_words = values.words(given.get("rate", "inf"), "--rate")
    rates = [None if word.lower() == "inf" else values.positive(word, "--rate") for word in rate_words]
    if "concurrency" in given:
        words = values.words(given["concurrency"], "--concurrency")
        concurrencies = [values.count(word, "--concurrency", 1, MAX_CONCURRENCY) for word in words]
        return [LoadLevel(concurrency, rate) for concurrency, rate in _combinations(concurrencies, rates)]
    if "trace" in given:
        return [LoadLevel()]
    return [LoadLevel(rate=rate) if rate else LoadLevel(concurrency=1) for rate in rates]


def _requests(given: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Return `--requests` as a total and as a number for each user, such as `10x`. At most one of them is set."""
    text = values.single_value(given.get("requests", ""), "--requests")
    if not text:
        return None, None
    if not text.endswith("x"):
        return values.count(text, "--requests"), None
    if "trace" in given:
        raise UsageError("With --trace, --requests takes a number: how many of the trace's first requests to send.")
    return None, values.count(text.removesuffix("x"), "--requests")


def _goodput_limits(slo: list[SloLimit], goodput: Any) -> dict[str, float]:
    """Return the limits that a good request meets: those of `--goodput`, or else the SLO's loosest ones."""
    limits: dict[str, float] = {}
    for limit in slo:
        if limit.metric != "itl":  # A request has many gaps between chunks, and so no single figure.
            limits[limit.metric] = max(limit.seconds, limits.get(limit.metric, 0.0))
    if not goodput:
        return limits
    for word in values.words(goodput, "--goodput"):
        if not (match := re.fullmatch(r"(ttft|tpot|e2e)l?:(.+)", word)):
            raise UsageError(
                f"--goodput cannot be {word!r}. Give ttft, tpot or e2el with milliseconds, as in ttft:500."
            )
        limits[match[1]] = values.positive(match[2], "--goodput") / 1e3
    return limits


def parse_extra_body(value: Any) -> dict[str, Any]:
    try:
        fields = msgspec.convert(msgspec.json.decode(value) if isinstance(value, str) else value, dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        raise UsageError("""--extra-body must be a JSON object, such as '{"top_p": 0.9}'.""") from None
    if name := reserved_field(fields):
        raise UsageError(f"--extra-body cannot set {name}, which abreast's figures depend on.")
    return fields

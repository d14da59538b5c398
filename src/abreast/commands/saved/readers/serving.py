"""Reads what the serving benchmarks of vLLM, ATOM, SGLang and InferenceMAX write with `--save-result`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from abreast.commands.load import points
from abreast.commands.load.result import LoadRun
from abreast.commands.saved.readers.common import Amount, ImportedCase, imported_run, parse_number
from abreast.commands.saved.readers.load_points import Load, note_failures, point_name, point_row
from abreast.commands.shared.run import Run
from abreast.results.row import Metric, Row, metric_value, new_metric
from abreast.worker.protocol import Runtime

TOOL = "the serving benchmarks of vLLM, SGLang and ATOM"
_LATENCY_KEY = re.compile(
    r"(?P<statistic>mean|median|std|p[\d.]+)_(?P<latency>ttft|tpot|itl|e2el|e2e_latency)(?P<ms>_ms)?"
)
_STATISTICS = {"std": "stdev", "p50": "median", "p99.9": "p999"} | {
    name: name for name in ("mean", "median", "p25", "p75", "p90", "p95", "p99")
}
_INPUT_LENGTH_KEYS = ("random_input_len", "input_len", "isl")
_OUTPUT_LENGTH_KEYS = ("random_output_len", "output_len", "osl")
_LENGTHS_IN_FILE_NAME = (r"(?i)isl[-_=]?(\d+)[-_,]osl[-_=]?(\d+)", r"-(\d+)-(\d+)-\d+-[01](?:\.\d+)?\.json")
_SGLANG_SERVER_KEYS = {"model_id": "model_path", "tensor_parallel_size": "tp_size", "data_parallel_size": "dp_size"}
_METADATA_KEYS = (*points.SERVER_SETTINGS, "tokenizer_id", "burstiness")

_MIN_RANGE_RATIO = 0.8
"""SGLang draws each length between this part of the one asked for and all of it. With a smaller ratio, such as its
default of 0, the length that was asked for misleads, so the middle of the range is shown."""

# Numbers in a file's name are taken for lengths only if the mean prompt is between these multiples of the first.
_PLAUSIBLE_LENGTH_RATIOS = (0.4, 1.6)

# How far the mean lengths of one sweep's points may be apart, as a fraction of the length.
_EXACT_LENGTH_TOLERANCE = 0.002
_DRAWN_LENGTH_TOLERANCE = 0.25  # for one request: about four standard deviations of lengths drawn from a range of 20%
_MAX_LENGTH_TOLERANCE = 0.15


class _File(msgspec.Struct):
    duration: Amount
    completed: Amount
    total_input_tokens: Amount | None = None
    total_output_tokens: Amount | None = None
    num_prompts: int | None = None
    failed: Amount | None = None
    max_concurrency: int | None = None
    request_rate: float | Literal["trace"] | None = None
    concurrency: Amount | None = None
    output_throughput: Amount | None = None
    total_token_throughput: Amount | None = None
    request_throughput: Amount | None = None
    request_goodput: Amount | None = None
    tensor_parallel_size: int | None = None
    data_parallel_size: int | None = None
    model_id: str = ""
    date: str = ""
    errors: list[str | None] = []  # one for each request
    dataset_name: str = "random"
    random_range_ratio: Amount | None = None


def recognises(document: dict[str, Any]) -> bool:
    has_throughput = "output_throughput" in document or "request_throughput" in document
    return has_throughput and "duration" in document and "completed" in document


def read(document: dict[str, Any], path: Path) -> Run:
    document = {key.removesuffix(":"): value for key, value in document.items()}  # One key has a stray colon.
    document = _server_settings(document) | document
    if document.get("request_rate") == "inf":
        document["request_rate"] = math.inf
    file = msgspec.convert(document, _File, strict=False)  # --metadata gives numbers as text.
    asked_lengths = _lengths_in_keys(file, document) or _lengths_in_file_name(file, path)
    drawn_lengths = asked_lengths and _middle_of_range(file, document, asked_lengths)
    reported = {
        "output_throughput": file.output_throughput,
        "total_throughput": file.total_token_throughput,
        "request_throughput": file.request_throughput,
    }
    row = point_row(
        _load(file),
        _latencies(document, int(file.completed)),
        _totals(file),
        reported,
        model=file.model_id,
        lengths=drawn_lengths or asked_lengths,
        gpus=file.tensor_parallel_size if file.data_parallel_size in (None, 1) else None,
    )
    if drawn_lengths:
        row["estimated_lengths"] = True
    row["runtime"] = cast(Runtime, {name: str(document[name]) for name in points.SERVER_SETTINGS if document.get(name)})
    note_failures(row, Counter(filter(None, file.errors)))
    return imported_run(
        "a serving benchmark",
        [ImportedCase(row)],
        started=file.date.replace("-", "T"),
        metadata={"model": file.model_id} | {key: document.get(key) for key in _METADATA_KEYS},
        run_type=LoadRun,
    )


def _server_settings(document: dict[str, Any]) -> dict[str, Any]:
    """Return what SGLang records about the server, under vLLM's keys."""
    server = document.get("server_info")
    if not isinstance(server, dict):
        server = {}
    settings = {key: server.get(name) for key, name in _SGLANG_SERVER_KEYS.items()} | {"label": document.get("tag")}
    return {key: value for key, value in settings.items() if value}


def _totals(file: _File) -> dict[str, float | None]:
    failed = file.failed
    if failed is None and (sent := file.num_prompts or len(file.errors)):
        failed = max(0, sent - file.completed)
    return {
        "duration": file.duration,
        "completed": file.completed,
        "failed": failed,
        "input_tokens": file.total_input_tokens,
        "output_tokens": file.total_output_tokens,
        "good": None if file.request_goodput is None else file.request_goodput * file.duration,
        "busy": None if file.concurrency is None else file.concurrency * file.duration,
    }


def _load(file: _File) -> Load:
    if file.request_rate == "trace":
        return Load(file.max_concurrency, is_trace=True)
    if file.request_rate is not None and math.isfinite(file.request_rate):
        return Load(file.max_concurrency, file.request_rate)
    # Without a limit or a rate, all the requests are sent at once.
    return Load(file.max_concurrency or file.num_prompts or len(file.errors) or int(file.completed))


def _latencies(document: dict[str, Any], completed: int) -> dict[str, Metric]:
    """Return the latencies that were measured. These tools write zeros for one that was not."""
    figures: dict[str, dict[str, Any]] = {name: {} for name in points.LATENCIES}
    for key, value in document.items():
        match = _LATENCY_KEY.fullmatch(key)
        if match and match["statistic"] in _STATISTICS and value is not None:
            name = "e2e" if match["latency"].startswith("e2e") else match["latency"]
            number = msgspec.convert(value, float, strict=False)
            figures[name][_STATISTICS[match["statistic"]]] = number / 1e3 if match["ms"] else number
    return {
        name: new_metric(name, **statistics, calls=None if name == "itl" else completed)
        for name, statistics in figures.items()
        if any(number > 0 for number in statistics.values())
    }


def _middle_of_range(file: _File, document: dict[str, Any], asked: tuple[int, int]) -> tuple[int, int] | None:
    """Return the mean lengths that SGLang draws, if they are well below those that were asked for."""
    is_sglang = "total_output_tokens_retokenized" in document  # vLLM's ratio means something else.
    if not is_sglang or file.random_range_ratio is None or file.random_range_ratio >= _MIN_RANGE_RATIO:
        return None
    share = (1 + file.random_range_ratio) / 2
    return round(asked[0] * share), round(asked[1] * share)


def _lengths_in_keys(file: _File, document: dict[str, Any]) -> tuple[int, int] | None:
    """Return the input and output lengths that were asked for, if the tool or the user's metadata gives them."""
    if not file.dataset_name.startswith("random"):  # SGLang writes these options even where they have no effect.
        document = {key: value for key, value in document.items() if not key.startswith("random_")}
    values = {key.lower(): parse_number(value) for key, value in document.items() if isinstance(value, (str, int))}
    input_len = next((values[key] for key in _INPUT_LENGTH_KEYS if key in values), None)
    output_len = next((values[key] for key in _OUTPUT_LENGTH_KEYS if key in values), None)
    if type(input_len) is int and type(output_len) is int:
        return input_len, output_len
    return None


def _lengths_in_file_name(file: _File, path: Path) -> tuple[int, int] | None:
    """Return the input and output lengths that were asked for, from a name such as `isl1024-osl128.json`."""
    low, high = _PLAUSIBLE_LENGTH_RATIOS
    for pattern in _LENGTHS_IN_FILE_NAME:
        if match := re.search(pattern, path.name):
            input_len, output_len = map(int, match.groups())
            if not file.completed:
                return input_len, output_len
            if low * input_len <= (file.total_input_tokens or 0) / file.completed <= high * input_len:
                return input_len, output_len
    return None


def align_lengths(runs: Sequence[Run]) -> None:
    """Give the same lengths to points whose mean lengths differ by chance alone, so that they form one sweep."""
    rows = [row for run in runs for row in run.rows if row.get("estimated_lengths")]
    sweeps = _group_into_sweeps([row for row in rows if row["status"] == "ok"])
    if len(sweeps) == 1:  # A point with no success has no lengths, but here there is only one sweep to join.
        sweeps[0] += [row for row in rows if row["status"] != "ok"]
    for first, *others in sweeps:
        for row in others:
            row["params"] |= {name: first["params"][name] for name in ("input_len", "output_len")}
            if row["id"].startswith("load[") and row["id"].endswith("]"):
                row["id"] = row["case"] = row["comparison"] = point_name(row["params"])


def _group_into_sweeps(rows: list[Row]) -> list[list[Row]]:
    """Group points by their mean lengths. Each group starts with the point whose means are the most precise."""
    sweeps: list[list[Row]] = []
    for row in sorted(rows, key=_length_tolerance):
        nearest = min(sweeps, key=lambda sweep: _length_distance(sweep[0], row), default=None)
        if nearest and _is_same_sweep(nearest[0], row):
            nearest.append(row)
        else:
            sweeps.append([row])
    return sweeps


def _is_same_sweep(first: Row, second: Row) -> bool:
    tolerance = math.hypot(_length_tolerance(first), _length_tolerance(second))
    return _length_distance(first, second) <= min(tolerance, _MAX_LENGTH_TOLERANCE)


def _mean_lengths(row: Row) -> list[float]:
    return [metric_value(row, name) for name in ("input_tokens", "output_tokens")]


def _length_tolerance(row: Row) -> float:
    """Return how far a point's mean lengths may be from its sweep's, as a fraction."""
    if all(float(mean).is_integer() for mean in _mean_lengths(row)):
        return _EXACT_LENGTH_TOLERANCE
    return _EXACT_LENGTH_TOLERANCE + _DRAWN_LENGTH_TOLERANCE / math.sqrt(row["metrics"]["completed"]["value"])


def _length_distance(first: Row, second: Row) -> float:
    """Return the larger of the relative differences in two points' mean input and output lengths."""
    pairs = zip(_mean_lengths(first), _mean_lengths(second), strict=True)
    return max(abs(a - b) / (max(a, b) or 1) for a, b in pairs)

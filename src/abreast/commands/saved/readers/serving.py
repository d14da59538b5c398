"""What the serving benchmarks of vLLM, ATOM, SGLang and InferenceMAX write with `--save-result`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from abreast.commands.load import points
from abreast.commands.load.result import LoadRun
from abreast.commands.saved.readers.common import Amount, imported, parameter
from abreast.commands.shared.run import Run
from abreast.common.redaction import redact
from abreast.results.row import Metric, Row, amount, new_metric
from abreast.worker.protocol import Runtime

TOOL = "vLLM's and ATOM's serving benchmarks"
_LATENCY = re.compile(r"(mean|median|std|p[\d.]+)_(ttft|tpot|itl|e2el|e2e_latency)(_ms)?")
_STATISTICS = {"std": "stdev", "p50": "median", "p99.9": "p999"} | {
    name: name for name in ("mean", "median", "p25", "p75", "p90", "p95", "p99")
}
_LENGTHS = {"input": ("random_input_len", "input_len", "isl"), "output": ("random_output_len", "output_len", "osl")}
_IN_NAMES = (r"(?i)isl[-_=]?(\d+)[-_,]osl[-_=]?(\d+)", r"-(\d+)-(\d+)-\d+-[01](?:\.\d+)?\.json")
_SETTINGS = (*points.SERVER_SETTINGS, "tokenizer_id", "burstiness")


class _File(msgspec.Struct):
    duration: Amount
    completed: Amount
    total_input_tokens: Amount | None = None
    total_output_tokens: Amount | None = None
    num_prompts: int | None = None
    failed: Amount | None = None
    max_concurrency: int | None = None
    request_rate: float | None = None
    concurrency: Amount | None = None
    output_throughput: Amount | None = None
    total_token_throughput: Amount | None = None
    request_throughput: Amount | None = None
    request_goodput: Amount | None = None
    tensor_parallel_size: int | None = None
    data_parallel_size: int | None = None
    model_id: str = ""
    date: str = ""
    errors: list[str | None] = []


def recognises(document: dict[str, Any]) -> bool:
    return document.keys() >= {"duration", "completed"} and not document.keys().isdisjoint(
        ("output_throughput", "request_throughput")
    )


def read(document: dict[str, Any], path: Path) -> Run:
    document = {key.removesuffix(":"): value for key, value in document.items()}  # one key has a stray colon
    file = msgspec.convert(document, _File, strict=False)  # --metadata gives numbers as text, and the rate is "inf"
    failed = file.failed if file.failed is not None else file.num_prompts and max(0, file.num_prompts - file.completed)
    totals = {
        "duration": file.duration,
        "completed": file.completed,
        "failed": failed,
        "input_tokens": file.total_input_tokens,
        "output_tokens": file.total_output_tokens,
        "good": None if file.request_goodput is None else file.request_goodput * file.duration,
        "busy": None if file.concurrency is None else file.concurrency * file.duration,
    }
    asked = _asked_lengths(document, file, path)
    means = [
        round((total or 0) / (file.completed or 1)) for total in (file.total_input_tokens, file.total_output_tokens)
    ]
    lengths: Sequence[object] = asked or (means if file.completed else "??")
    params: dict[str, Any] = dict(zip(("input_len", "output_len"), lengths, strict=True))
    is_paced = file.request_rate is not None and math.isfinite(file.request_rate)
    if concurrency := file.max_concurrency or (None if is_paced else file.num_prompts):
        params["concurrency"] = concurrency
    if is_paced:
        params["rate"] = file.request_rate
    gpus = file.tensor_parallel_size if file.data_parallel_size in (None, 1) else None
    row = points.point(params, _latencies(document, int(file.completed)), totals, gpus)
    stated = {
        "output": file.output_throughput,
        "total": file.total_token_throughput,
        "request": file.request_throughput,
    }
    for name, value in stated.items():
        if value is not None and file.completed:
            row["metrics"][f"{name}_throughput"] = new_metric(f"{name}_throughput", value=value)
    row["estimated_lengths"] = not asked
    row["runtime"] = cast(Runtime, {name: str(document[name]) for name in points.SERVER_SETTINGS if document.get(name)})
    if file.model_id:
        row["variant"] = file.model_id
    causes = Counter(redact(error.strip().splitlines()[-1][:200]) for error in file.errors if error and error.strip())
    row["notes"] = [f"{count} failed: {cause}" for cause, count in causes.most_common(3)]
    metadata = {"model": file.model_id} | {key: document.get(key) for key in _SETTINGS}
    return imported(
        "a serving benchmark", [(row, None)], file.date.replace("-", "T"), metadata=metadata, run_type=LoadRun
    )


def _latencies(document: dict[str, Any], completed: int) -> dict[str, Metric]:
    """Keys without `_ms` are in seconds. A figure of zero stands for one that could not be measured."""
    figures: dict[str, dict[str, Any]] = {name: {} for name in points.LATENCIES}
    for key, value in document.items():
        if (match := _LATENCY.fullmatch(key)) and match[1] in _STATISTICS and value is not None:
            number = msgspec.convert(value, float, strict=False)
            figures[match[2][:3] if "e2e" in key else match[2]][_STATISTICS[match[1]]] = number / (
                1e3 if match[3] else 1
            )
    return {
        name: new_metric(name, **own, calls=None if name == "itl" else completed)
        for name, own in figures.items()
        if any(number > 0 for number in own.values())
    }


def _asked_lengths(document: dict[str, Any], file: _File, path: Path) -> list[int] | None:
    """The standard keys do not hold them. People add them as metadata, or put them in the file's name."""
    lowered = {key.lower(): parameter(value) for key, value in document.items() if isinstance(value, (str, int))}
    given = [next((lowered[key] for key in keys if key in lowered), None) for keys in _LENGTHS.values()]
    if all(type(length) is int for length in given):
        return given  # type: ignore[return-value]
    for match in filter(None, (re.search(pattern, path.name) for pattern in _IN_NAMES)):
        named = list(map(int, match.groups()))
        if not file.completed or 0.4 * named[0] <= (file.total_input_tokens or 0) / file.completed <= 1.6 * named[0]:
            return named
    return None


def align(runs: Sequence[Run]) -> None:
    """Give points whose mean lengths differ by chance alone the same lengths, so that they form one sweep."""
    rows = [row for run in runs for row in run.rows if row.get("estimated_lengths") and row["status"] == "ok"]
    blocks: list[list[Row]] = []
    for row in sorted(rows, key=_slack):
        block = min(blocks, key=lambda block: _distance(block[0], row), default=[])
        if not block or _distance(block[0], row) > min(math.hypot(_slack(block[0]), _slack(row)), 0.15):
            blocks.append(block := [])
        block.append(row)
    if len(blocks) == 1:  # a point with no success has no lengths, but then there is only one sweep to join
        blocks[0] += [row for run in runs for row in run.rows if row.get("estimated_lengths") and row["status"] != "ok"]
    for block in blocks:
        for row in block[1:]:
            row["params"] |= {name: block[0]["params"][name] for name in ("input_len", "output_len")}
            if row["id"].startswith("load[") and row["id"].endswith("]"):
                row["id"] = row["case"] = row["comparison"] = points.point_name(row["params"])


def _means(row: Row) -> list[float]:
    return [amount(row, name) for name in ("input_tokens", "output_tokens")]


def _slack(row: Row) -> float:
    """How far a point's mean lengths may be from their sweep's. A range of 20% gives them a quarter of this."""
    drawn = not all(float(mean).is_integer() for mean in _means(row))
    return 0.002 + (0.25 / math.sqrt(row["metrics"]["completed"]["value"]) if drawn else 0.0)


def _distance(one: Row, other: Row) -> float:
    return max(abs(a - b) / (max(a, b) or 1) for a, b in zip(_means(one), _means(other), strict=True))

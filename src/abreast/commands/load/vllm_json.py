"""Writes a load point as the JSON of `vllm bench serve --save-result`, for dashboards that read that format."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from abreast.commands.load.client.endpoints import endpoint_at
from abreast.commands.load.plan import BURST_ARRIVALS
from abreast.commands.load.points import sent_requests
from abreast.commands.shared.run import Run
from abreast.common.files import write_atomically
from abreast.results.masking import masked
from abreast.results.row import Row, metric_value

PERCENTILES = (25, 50, 75, 90, 95, 99, 99.9)
# Both tables go from vLLM's name to abreast's.
_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2el": "e2e"}
_STATISTICS = {
    "mean": "mean",
    "median": "median",
    "std": "stdev",
    "p50": "median",
    "p99.9": "p999",
    **{name: name for name in ("p25", "p75", "p90", "p95", "p99")},
}


def document(run: Run, row: Row) -> dict[str, Any]:
    side = next(side for side in run.sides if side["label"] == row["variant"])
    backend = endpoint_at(side["endpoint"]).vllm_backends[0]
    params = row["params"]
    completed = metric_value(row, "completed")
    fields: dict[str, Any] = {
        **run.metadata,
        "date": datetime.fromisoformat(run.started).strftime("%Y%m%d-%H%M%S"),
        "backend": backend,
        "endpoint_type": backend,
        "label": row["variant"] if len(run.sides) > 1 else run.metadata.get("label"),
        "model_id": side.get("model"),
        "tokenizer_id": side.get("tokenizer"),
        "num_prompts": sent_requests(row),
        "request_rate": params.get("rate", "inf"),
        "burstiness": row.get("runtime", {}).get("burstiness", 1.0),
        "max_concurrency": None if run.metadata.get("arrivals") == BURST_ARRIVALS else params.get("concurrency"),
        "random_input_len": params["input_len"],
        "random_output_len": params["output_len"],
        "duration": metric_value(row, "duration"),
        "completed": completed,
        "failed": metric_value(row, "failed"),
        "request_throughput": metric_value(row, "request_throughput"),
        "output_throughput": metric_value(row, "output_throughput"),
        "total_input_tokens": round(metric_value(row, "input_tokens") * completed),
        "total_output_tokens": round(metric_value(row, "output_tokens") * completed),
        "request_goodput": metric_value(row, "goodput") if "goodput" in row["metrics"] else None,
        "total_token_throughput": metric_value(row, "total_throughput"),
        "concurrency": metric_value(row, "achieved_concurrency"),
    }
    for vllm_metric, figures in _latencies(row).items():
        for vllm_statistic, statistic in _STATISTICS.items():
            fields[f"{vllm_statistic}_{vllm_metric}_ms"] = figures[statistic] * 1e3 if statistic in figures else None
    if fields["model_id"] is None:
        del fields["model_id"]
    return fields


def _latencies(row: Row) -> dict[str, Any]:
    """Return the latencies by vLLM's names. Its clock starts when a request is sent, and abreast's when it is due."""
    metrics: dict[str, Any] = row["metrics"]
    latencies: dict[str, Any] = {
        name: metrics.get(f"{own}_from_send", metrics.get(own, {})) for name, own in _LATENCIES.items()
    }
    if "e2e_from_send" in metrics:
        latencies |= {"client_queue_time": metrics.get("send_delay", {}), "e2el_including_client_queue": metrics["e2e"]}
    return latencies


def save(run: Run, folder: Path, name: str | None, append: bool) -> None:
    """Write a file for each point. `name` is used unchanged if there is one point, or when appending."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in run.rows:
        fields = document(run, row)
        point = _point_in_file_name(run, row)
        path = folder / (name or _file_name(fields))
        if len(run.rows) > 1 and not (name and append):
            path = path.with_stem(f"{path.stem}-{point}")
        earlier_lines = path.read_bytes().rstrip() + b"\n" if append and path.exists() else b""
        write_atomically(path, earlier_lines + json.dumps(masked(fields)).encode())


def _file_name(fields: dict[str, Any]) -> str:
    """Return the name that vLLM gives the file."""
    parts = [fields["label"] or fields["backend"], f"{float(fields['request_rate'])}qps"]
    if fields["max_concurrency"]:
        parts.append(f"concurrency{fields['max_concurrency']}")
    parts += [fields.get("model_id", "").rpartition("/")[2], fields["date"]]
    return re.sub(r"[^\w.-]+", "_", "-".join(parts)) + ".json"


def _point_in_file_name(run: Run, row: Row) -> str:
    parts = [f"{key}{value}" for key, value in row["params"].items()]
    if len(run.sides) > 1:
        parts.append(row["variant"])
    return re.sub(r"[^\w.-]+", "_", "-".join(parts))

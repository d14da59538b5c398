"""A load point as the JSON of `vllm bench serve --save-result`, for dashboards that read that."""

import json
import re
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from abreast.commands.load.points import sent_requests
from abreast.commands.shared.run import Run
from abreast.common.files import write_atomically
from abreast.results.row import Row, amount

_STATISTICS = {"mean": "mean", "median": "median", "std": "stdev", "p50": "median", "p99.9": "p999"}
_STATISTICS |= {name: name for name in ("p25", "p75", "p90", "p95", "p99")}


def document(run: Run, row: Row) -> dict[str, Any]:
    value = partial(amount, row)
    side = next(side for side in run.sides if side["label"] == row["variant"])
    backend, params = "openai-chat" if "chat" in side["endpoint"] else "openai", row["params"]
    found: dict[str, Any] = {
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
        "max_concurrency": params.get("concurrency"),
        "random_input_len": params["input_len"],
        "random_output_len": params["output_len"],
        **{
            name: value(name) for name in ("duration", "completed", "failed", "request_throughput", "output_throughput")
        },
        **{f"total_{name}": round(value(name) * value("completed")) for name in ("input_tokens", "output_tokens")},
        "request_goodput": value("goodput") if "goodput" in row["metrics"] else None,
        "total_token_throughput": value("total_throughput"),
        "concurrency": value("achieved_concurrency"),
    }
    for name in ("ttft", "tpot", "itl", "e2e"):
        figures: Any = row["metrics"].get(name, {})
        theirs = "e2el" if name == "e2e" else name
        found |= {
            f"{key}_{theirs}_ms": figures[ours] * 1e3 if ours in figures else None for key, ours in _STATISTICS.items()
        }
    return {name: fact for name, fact in found.items() if fact is not None or name != "model_id"}


def save(run: Run, folder: Path, name: str | None, append: bool) -> None:
    """A file for each point. With one point, or when appending, `name` is the file's own."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in run.rows:
        made = document(run, row)
        own = "-".join(f"{key}{value}" for key, value in row["params"].items()) + f"-{row['variant']}" * (
            len(run.sides) > 1
        )
        own = re.sub(r"[^\w.-]+", "_", own)
        file = Path(name) if name else Path(f"{made['backend']}-{own}-{made['date']}.json")
        path = folder / (file.with_stem(f"{file.stem}-{own}") if name and len(run.rows) > 1 and not append else file)
        before = path.read_bytes().rstrip() + b"\n" if append and path.exists() else b""
        write_atomically(path, before + json.dumps(made).encode())

"""Runs for the tests of the formats."""

from pathlib import Path

import abreast
from abreast.commands.ab.result import AbRun
from abreast.commands.load.points import point_row
from abreast.commands.load.result import LoadRun
from abreast.results.row import new_metric, new_row

SAVED = Path(__file__).parent / "runs" / "version-1.json"
MARKUP = '</script><img src="x" onerror="document.title=1"><a href="https://example.org">link</a><b>{{7*7}}%{x}'
FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(1)", "\t=1", "{=1}", "<r>rich</r>", "https://example.org", "Sheet1!A1"]


def sized(name="sort"):
    """Return an `ab` run of one benchmark at three sizes, of which the largest got slower."""
    run = AbRun(started="", ending="complete", fail_on=["regression"], metadata={name: name})
    run.sides.extend([{"label": "main"}, {"label": name}])
    for size, ratio in {10: 1.0, 100: 0.99, 1000: 1.5}.items():
        for variant, mean in {"base": size * 1e-5, "head": size * 1e-5 * ratio}.items():
            time = new_metric("time", mean=mean, mean_interval=[mean * 0.99, mean * 1.01])
            if variant == "head":
                time |= {"ratio": ratio, "interval": [ratio - 0.01, ratio + 0.01]}
                time["verdict"] = "worse" if ratio > 1 else "same"
            fields = {"variant": variant, "baseline": variant == "base", "verdict": time["verdict"], "benchmark": name}
            run.rows.append(new_row(f"{name}[{size}]", {"time": time}, params={"size": size, name: name}, **fields))
            columns = {"calls": [1] * 50, "process": [0] * 50, "round": list(range(50)), "use": ["kept"] * 50}
            seconds = [mean * (0.975 + n / 1000) for n in range(50)]
            run.samples.append({"id": f"{name}[{size}]", "variant": variant, "seconds": seconds, **columns})
    return run


def failing(text):
    """Return a run with a failed case, and with this text wherever a user's text can appear."""
    run = sized(text)
    run.rows[1] |= {"status": "failed", "reason": text, "metrics": {}, "verdict": None}
    run.add_note("other", text)
    return run


def load_point(users, ttft, seconds=10.0, **fields):
    """Return a point of a server with four slots."""
    latencies = {
        name: new_metric(name, mean=mean, median=mean, p90=1.2 * mean, p99=1.5 * mean)
        for name, mean in {"ttft": ttft, "tpot": 0.01, "itl": 0.01, "e2e": ttft + 1.27}.items()
    }
    completed = 8 * min(users, 4)
    totals = {"duration": seconds, "completed": completed, "failed": 0, "good": completed, "busy": users * seconds}
    totals |= {"input_tokens": 1024 * completed, "output_tokens": 128 * completed}
    row = point_row({"input_len": 1024, "output_len": 128, "concurrency": users}, latencies, totals, 2)
    gauges = {"server.running": min(users, 4), "server.waiting": max(0, users - 4)}
    row["metrics"] |= {name: new_metric(name, mean=value, max=value) for name, value in gauges.items()}
    series = {name: [value] * 3 for name, value in (gauges | {"ttft": ttft}).items()}
    timeline = {"seconds": [1.0, 5.0, 9.0], "series": series, "counted": [2.0, 8.0]}
    return row | {"timeline": timeline, "limit": "slots" if users > 4 else "no-queue"} | fields


def load_test():
    """Return a search that found a capacity of four users."""
    rows = [
        load_point(users, ttft, is_probe=True, slo_misses=["ttft.p90<100ms"] if ttft > 0.1 else [])
        for users, ttft in {2: 0.05, 4: 0.06, 8: 1.4}.items()
    ]
    block = "load[input_len=1024,output_len=128]"
    capacity = {"variant": "default", "block": block, "id": rows[1]["id"], "concurrency": 4, "rate": None}
    sides = [{"label": "default", "model": "mock", "url": "http://127.0.0.1:8000"}]
    fields = {"sides": sides, "capacities": [capacity | {"is_limit": True}], "metadata": {"slo": "ttft.p90<100ms"}}
    return LoadRun(started="", ending="complete", side_by_side=False, rows=rows, **fields)


def saved():
    return abreast.open_run(SAVED)

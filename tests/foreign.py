"""Small result files in other tools' formats, of this project's own making."""

import json
from pathlib import Path

import pytest

PUBLISHED = Path(__file__).parents[2] / "shared" / "data" / "results"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="The published result files are not here.")


def save(name, document):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(document, indent=1))
    return Path(name)


def pytest_benchmark(means, cpu="A CPU", python="3.12.1", scatter=0.01):
    def case(name, mean):
        low, high = mean * (1 - scatter), mean * (1 + scatter)
        stats = {"mean": mean, "median": mean, "min": low, "max": high, "q1": low, "q3": high, "stddev": high - mean}
        stats |= {"rounds": 3, "iterations": 10, "data": [low, mean, high]}
        return {"name": name, "fullname": f"test_it.py::{name}", "stats": stats, "params": None, "group": None}

    return {
        "machine_info": {"cpu": {"brand_raw": cpu}, "python_version": python},
        "benchmarks": [case(*pair) for pair in means.items()],
        "version": "5.1.0",
    }


def asv(result=0.002, version="abc"):
    return {
        "version": 2,
        "commit_hash": "f00d",
        "params": {"cpu": "A CPU", "python": "3.12"},
        "result_columns": ["result", "params", "version", "stats_q_25", "stats_q_75", "stats_repeat"],
        "results": {
            "sorts.time_sort": [
                [result, float("nan"), None],
                [["10", "'big'", "(1, 2)"]],
                version,
                [result * 0.99, None, None],
                [result * 1.01, None, None],
                [10, None, None],
            ],
            "sorts.peakmem_sort": [[3e7], []],
        },
    }


def pyperf(mean=0.02):
    runs = [{"warmups": [[1, 1.0]]}] + [{"values": [mean * 0.999, mean * (1 + n / 2000)]} for n in range(5)]
    return {"version": "1.0", "metadata": {"loops": 4}, "benchmarks": [{"metadata": {"name": "loop"}, "runs": runs}]}


def google_benchmark(times=(2000.0,), unit="ns"):
    entry = {"name": "BM_copy/64/threads:2", "run_type": "iteration", "iterations": 50, "time_unit": unit}
    entries = [entry | {"real_time": time, "cpu_time": time, "bytes_per_second": 3e9} for time in times]
    return {"context": {"num_cpus": 2}, "benchmarks": entries}


def hyperfine():
    def result(n):
        return {"command": f"gzip -{n} x1", "mean": n / 10, "times": [n / 10] * 2, "parameters": {"level": str(n)}}

    return {"results": [result(1), result(9) | {"exit_codes": [0, 2]}]}


def torchbench(latency=12.5):
    def key(model, metric):
        return f"model={model}, test=eval, device=cuda, bs=8, extra_args=['--a', '--b'], metric={metric}"

    metrics = {key("net", "latencies"): latency, key("net", "gpu_peak_mem"): 0.5, key("net", "ttfb"): "failed"}
    metrics |= {key("odd", "latencies"): "not_implemented", key("bad", "accuracy"): "fail_accuracy"}
    return {"name": "test_bench", "environ": {"pytorch_version": "2.9"}, "metrics": metrics | {key("big", "x"): "OOM"}}


def atom(concurrency=4, input_len=1000, output_len=100, completed=None, **more):
    asked = 10 * concurrency
    done = asked if completed is None else completed
    input_tokens, output_tokens = round(done * input_len), round(done * output_len)
    document = {"date": "20260301-101500", "model_id": "org/model", "num_prompts": asked, "request_rate": "inf"}
    document |= {"max_concurrency": concurrency, "duration": 20.0, "completed": done, "request_goodput:": None}
    document |= {
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": done / 20,
    }
    document |= {
        "output_throughput": output_tokens / 20,
        "total_token_throughput": (input_tokens + output_tokens) / 20,
        "concurrency": 3.9,
    }
    for name, mean in {"ttft": 50.0 * concurrency, "tpot": 20.0, "itl": 20.0, "e2el": 2000.0}.items():
        figures = {"mean": mean, "median": mean * 0.9, "std": mean / 10, "p99": mean * 2}
        document |= {f"{key}_{name}_ms": value * bool(done) for key, value in figures.items()}
    return document | more


def sglang(**more):
    document = {"backend": "sglang", "dataset_name": "random", "request_rate": float("inf"), "max_concurrency": None}
    document |= {"random_input_len": 1000, "random_output_len": 100, "random_range_ratio": 1.0}
    document |= {"duration": 10.0, "completed": 40, "total_input_tokens": 20_000, "total_output_tokens": 2000}
    document |= {"total_output_tokens_retokenized": 1990, "output_throughput": 200.0, "mean_ttft_ms": 90.0}
    return document | more


def guidellm(**strategy):
    def by_status(mean):
        figures = dict.fromkeys(("mean", "median", "min", "max"), mean) | {"std_dev": 0, "percentiles": {"p90": mean}}
        return dict.fromkeys(("successful", "errored", "total"), figures)

    means = {"request_latency": 0.5, "time_to_first_token_ms": 50, "inter_token_latency_ms": 10}
    means |= {"time_per_output_token_ms": 11, "prompt_token_count": 128, "output_token_count": 46}
    means |= {"requests_per_second": 8, "request_concurrency": 4, "output_tokens_per_second": 368}
    metrics = {name: by_status(mean) for name, mean in (means | {"tokens_per_second": 1392}).items()}
    metrics["request_totals"] = {"successful": 80, "errored": 1, "incomplete": 4, "total": 85}
    config = {"strategy": strategy or {"type_": "concurrent", "streams": 4}, "backend": {"model": "org/model"}}
    benchmark = {"type_": "generative_benchmark", "config": config, "metrics": metrics, "duration": 10.0}
    benchmark |= {"start_time": 1.8e9, "requests": {"errored": [{"info": {"error": "HTTP 500"}}]}}
    return {"metadata": {"version": 2}, "benchmarks": [benchmark]}


def aiperf(**config):
    milliseconds = {"request_latency": 500, "time_to_first_token": 50, "inter_token_latency": 10}
    document = {name: {"unit": "ms", "avg": mean, "p90": mean} for name, mean in milliseconds.items()}
    counts = {"request_count": 80, "input_sequence_length": 128, "output_sequence_length": 46}
    document |= {name: {"unit": "count", "avg": count} for name, count in counts.items()}
    phases = [{"name": "warmup", "concurrency": 1}, {"name": "profiling", "type": "concurrency", "concurrency": 4}]
    return document | {
        "benchmark_duration": {"unit": "sec", "avg": 10.0},
        "input_config": config or {"phases": phases, "models": {"items": [{"name": "org/model"}]}},
        "error_summary": [{"error_details": {"message": "HTTP 500"}, "count": 1}],
        "was_cancelled": False,
    }


ALL = {
    "pytest-benchmark": pytest_benchmark({"test_a": 0.001, "test_b": 2.0}),
    "asv": asv(),
    "pyperf": pyperf(),
    "google": google_benchmark([1990.0, 2010.0]),
    "hyperfine": hyperfine(),
    "torchbench": torchbench(),
    "atom": atom(),
    "sglang": sglang(),
    "guidellm": guidellm(),
    "aiperf": aiperf(),
}

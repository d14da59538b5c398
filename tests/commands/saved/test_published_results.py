"""Real files of other tools, in every format. The expected figures follow from the files' own numbers."""

import csv
import html
import json
from pathlib import Path

import openpyxl
import pytest
from foreign import PUBLISHED, needs_published
from helpers import cli
from pytest import approx

pytestmark = [needs_published, pytest.mark.full]


def telco_mean():
    runs = json.loads((PUBLISHED / "pyperf_telco.json").read_text())["benchmarks"][0]["runs"]
    return sum(value for run in runs[1:] for value in run["values"]) / 120


# The file, its number of rows, an id, figures by their heading in the flat table, and what people read.
EXPECTED = [
    ("asv_v1_result", 23, "time_coordinates.time_latitude", {"time (s)": 0.0004540278911590576}, "454 µs"),
    ("asv_v1_result", 23, "time_units.mem_unit", {"value (B)": 344}, "344 B"),
    (
        "google_benchmark",
        2,
        "fib_20",
        {"time.mean (s)": 27455.600415 / 1e9, "cpu_time.mean (s)": 27364.903204 / 1e9},
        "27.5 µs",
    ),
    (
        "hyperfine",
        2,
        "sleep 0.2",
        {"time.mean (s)": 0.2085139991, "cpu_time (s)": 0.0010139692 + 0.0020861323, "time.calls": 13},
        "209 ms",
    ),
    ("pyperf_telco", 1, "telco", {"time.mean (s)": telco_mean, "time.processes": 40, "time.calls": 120 * 8}, "22.5 ms"),
    (
        "pytest_benchmark",
        4,
        "bench.py::test_fib_1",
        {"time.mean (s)": 1.499561025e-07, "time.calls": 68536 * 100},
        "150 ns",
    ),
    (
        "torchbench_metrics",
        1,
        "test_eval[doctr_det_predictor-cuda-eager]",
        {"time (s)": 57.147894 / 1000, "peak_memory (B)": 1054 * 2**20, "device_memory (B)": 3577.1875 * 2**20},
        "57.1 ms",
    ),
    (
        "vllm_serving",
        1,
        "load[input_len=7999,output_len=200,rate=3.6]",  # 1,599,800 and 40,000 tokens in 200 requests
        {"ttft.mean (s)": 0.2435712, "itl.p99 (s)": 0.21659804, "total_throughput (tok/s)": 1639800 / 57.421719426},
        "28,557",
    ),
    (
        "inferencex_serving",
        1,
        "load[input_len=1024,output_len=128,concurrency=4]",
        {
            "ttft.median (s)": 0.26499968,
            "total_throughput (tok/s)": 46080 / 31.0816057,
            "user_throughput (tok/s)": 1 / 0.02137246,
        },
        "1,483",
    ),
]


def test_every_file_is_covered():
    assert {path.stem for path in PUBLISHED.iterdir()} == {name for name, *_ in EXPECTED}


@pytest.mark.parametrize(("name", "count", "case", "figures", "text"), EXPECTED, ids=[line[0] for line in EXPECTED])
def test_each_format_holds_the_figures(name, count, case, figures, text):
    figures = {key: value() if callable(value) else value for key, value in figures.items()}
    done = cli("report", PUBLISHED / f"{name}.json", *(f"-oout.{end}" for end in ("json", "xlsx", "html", "md", "csv")))
    assert (done.returncode, done.stderr) == (0, "")
    assert max(map(len, done.stdout.splitlines())) <= 80
    page = html.unescape(Path("out.html").read_text().partition('<script type="application/json"')[0])
    assert [text in shown for shown in (done.stdout, Path("out.md").read_text(), page)] == [True] * 3

    book = openpyxl.load_workbook("out.xlsx")
    headings, *lines = book["Data"].values
    sheet = [dict(zip(headings, line, strict=True)) for line in lines]
    for table in (sheet, list(csv.DictReader(Path("out.csv").read_text().splitlines()))):
        [line] = [line for line in table if line["id"] == case]
        assert (len(table), {key: float(line[key]) for key in figures}) == (count, approx(figures, rel=1e-6))
    [row] = [row for row in json.loads(Path("out.json").read_text())["rows"] if row["id"] == case]
    for heading, expected in figures.items():
        metric, _, key = heading.split()[0].partition(".")
        assert row["metrics"][metric][key or "value"] == approx(expected, rel=1e-6)


def test_all_of_them_together():
    done = cli("report", PUBLISHED, "-o", "all.xlsx", "--format", "json")
    assert (done.returncode, len(json.loads(done.stdout)["rows"])) == (0, 35)
    assert sum(name.startswith("Summary") for name in openpyxl.load_workbook("all.xlsx").sheetnames) == 7

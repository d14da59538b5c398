"""The files of SGLang, guidellm and aiperf."""

import foreign
import pytest
from pytest import approx

import abreast


def open_point(document):
    [row] = abreast.open_run(foreign.save("result.json", document)).rows
    return row


@pytest.mark.parametrize(
    ("changes", "params"),
    [
        ({}, "input_len=1000,output_len=100,concurrency=40"),
        ({"errors": [""] * 40 + ["refused"] * 2}, "input_len=1000,output_len=100,concurrency=42"),
        ({"request_rate": 2.0}, "input_len=1000,output_len=100,rate=2.0"),
        ({"random_range_ratio": 0.0}, "input_len=500,output_len=50,concurrency=40"),
        ({"dataset_name": "sharegpt", "max_concurrency": 8}, "input_len=500,output_len=50,concurrency=8"),
        ({"dataset_name": "mooncake", "request_rate": "trace"}, "input_len=500,output_len=50,trace=a trace"),
    ],
)
def test_sglangs_lengths_and_load(changes, params):
    assert open_point(foreign.sglang(**changes))["id"] == f"load[{params}]"


def test_a_trace_has_the_rate_that_it_reached():
    assert open_point(foreign.sglang(request_rate="trace"))["params"]["rate"] == 4


@pytest.mark.parametrize("document", [foreign.guidellm(), foreign.aiperf()], ids=["guidellm", "aiperf"])
def test_the_same_point_reads_alike_from_either_tool(document):
    row = open_point(document)
    metrics = row["metrics"]
    assert (row["id"], row["variant"]) == ("load[input_len=128,output_len=46,concurrency=4]", "org/model")
    assert [metrics[name]["p90"] for name in ("ttft", "tpot", "e2e")] == approx([0.05, 0.01, 0.5])
    assert [metrics[name]["value"] for name in ("completed", "failed", "output_throughput")] == [80, 1, 368]
    assert row["notes"] == ["1 failed: HTTP 500"]


@pytest.mark.parametrize(
    ("document", "load"),
    [
        (foreign.guidellm(type_="synchronous"), "concurrency=1"),
        (foreign.guidellm(type_="poisson", rate=2.5, max_concurrency=512), "rate=2.5"),
        (foreign.aiperf(phases=[{"type": "poisson", "rate": 2.5}]), "rate=2.5"),
        (foreign.aiperf(loadgen={"concurrency": 7}), "concurrency=7"),
        (foreign.aiperf(loadgen={}), "concurrency=1"),
    ],
)
def test_each_kind_of_load(document, load):
    assert open_point(document)["id"] == f"load[input_len=128,output_len=46,{load}]"


def test_a_cancelled_run_is_not_complete():
    assert abreast.open_run(foreign.save("a.json", foreign.aiperf() | {"was_cancelled": True})).ending == "interrupted"

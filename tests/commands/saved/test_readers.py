import copy
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import foreign
import pytest
from foreign import save
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import abreast
from abreast.commands.saved import opening


def open_rows(document, name="result.json"):
    return {row["id"]: row for row in abreast.open_run(save(name, document)).rows}


@pytest.mark.full
def test_pytest_benchmark_as_it_really_writes(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which turns its timing off
    test = "import pytest\n@pytest.mark.benchmark(group='g')\n@pytest.mark.parametrize('n', [5])\n"
    write(".", {"test_it.py": test + "def test_sum(benchmark, n): benchmark.pedantic(sum, (range(n),), rounds=7)"})
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--benchmark-json", "out.json"], check=True)
    [reported] = json.loads(Path("out.json").read_text())["benchmarks"]
    run = abreast.open_run("out.json")
    [row] = run.rows
    assert (row["id"], row["params"], row["group"]) == ("test_it.py::test_sum[5]", {"n": 5}, "g")
    assert (row["metrics"]["time"]["mean"], run.samples[0]["seconds"]) == (
        reported["stats"]["mean"],
        reported["stats"]["data"],
    )


@pytest.mark.full
def test_asv_as_it_really_writes(repo, monkeypatch):
    suite = """
        def time_sort(n, order):
            sorted(range(n))
        time_sort.params, time_sort.param_names = [[10, 20], ["up"]], ["n", "order"]
        def time_broken(): 1 / 0
        def track_delay(): return 12.5
        track_delay.unit = "ms"
    """
    config = {"version": 1, "project": "p", "repo": ".", "branches": ["main"], "environment_type": "existing"}
    commit = repo.commit({"asv.conf.json": json.dumps(config), "benchmarks/__init__.py": "", "benchmarks/it.py": suite})
    monkeypatch.setenv("HOME", str(repo.path))
    quick = ["--record-samples", "-a", "repeat=3", "-a", "rounds=1", "-a", "warmup_time=0"]
    for arguments in (["machine", "--yes"], ["run", "--python=same", "--set-commit-hash", commit, *quick]):
        subprocess.run([sys.executable, "-m", "asv", *arguments], capture_output=True)
    [reported] = [json.loads(file.read_text()) for file in Path("results").glob(f"*/{commit[:8]}*")]
    run = abreast.open_run("results")
    rows = {row["id"]: row for row in run.rows}
    assert rows["it.time_sort[n=20,order=up]"]["metrics"]["time"]["median"] == reported["results"]["it.time_sort"][0][1]
    assert (rows["it.time_broken"]["status"], rows["it.track_delay"]["metrics"]["value"]["value"]) == ("failed", 0.0125)
    assert (run.notes, run.sides[0]["commit"], len(run.samples[0]["seconds"])) == ([], commit, 3)


def test_asv_without_its_list_of_benchmarks():
    rows = open_rows(foreign.asv())
    assert {name: row["status"] for name, row in rows.items()} == {
        "sorts.time_sort[param1=10]": "ok",
        "sorts.time_sort[param1=big]": "skipped",
        "sorts.time_sort[param1=(1,2)]": "failed",
        "sorts.peakmem_sort": "ok",
    }
    assert rows["sorts.peakmem_sort"]["metrics"]["peak_memory"]["value"] == 3e7


def test_pyperf_leaves_out_calibration_and_knows_its_processes():
    time = open_rows(foreign.pyperf())["loop"]["metrics"]["time"]
    assert (time["mean"], time["processes"], time["calls"]) == (approx(0.02), 5, 40)
    assert time["mean_interval"][0] < 0.02 < time["mean_interval"][1] < 0.0201


@pytest.mark.parametrize(("unit", "time"), [("ns", 2000), ("us", 2), ("ms", 0.002), ("s", 2e-6)])
def test_google_benchmark_units_are_normalised(unit, time):
    [row] = open_rows(foreign.google_benchmark([time], unit)).values()
    assert (row["metrics"]["time"]["mean"], row["metrics"]["gb_per_s"]["value"]) == (approx(2e-6), 3)
    assert row["params"] == {"arg1": 64, "threads": 2}


def test_google_benchmark_aggregates_are_not_cases():
    document = foreign.google_benchmark([10, 30])
    first = document["benchmarks"][0]
    aggregate = first | {"run_type": "aggregate", "run_name": first["name"], "iterations": 2}
    for name, time in {"mean": 20, "stddev": 14, "cv": 0.7}.items():
        document["benchmarks"].append(aggregate | {"name": f"x_{name}", "aggregate_name": name, "real_time": time})
    document["benchmarks"] += [
        {"name": "BM_copy_BigO", "run_name": "BM_copy", "run_type": "aggregate", "aggregate_name": "BigO"},
        {"name": "BM_gpu", "error_occurred": True, "error_message": "no device", "real_time": 0.0},
    ]
    for entries in (document["benchmarks"], document["benchmarks"][2:]):
        copied, failed = open_rows(document | {"benchmarks": entries}).values()
        assert (copied["metrics"]["time"]["mean"], failed["reason"]) == (approx(20e-9), "no device")


def test_hyperfine_scans_and_failures():
    quick, slow = open_rows(foreign.hyperfine()).values()
    assert (quick["params"], quick["benchmark"], slow["benchmark"]) == ({"level": 1}, *["gzip -{level} x1"] * 2)
    assert slow["notes"] == ["The command exited with status 2 in 1 of 2 runs. The figures include those runs."]
    assert slow["note_codes"] == ["failed-runs"]
    assert list(open_rows({"results": foreign.hyperfine()["results"][:1] * 2})) == ["gzip -1 x1", "gzip -1 x1#2"]


def test_torchbench_statuses_stand_as_rows():
    net, odd, bad, big = open_rows(foreign.torchbench()).values()
    assert {name: metric["value"] for name, metric in net["metrics"].items()} == {
        "time": 0.0125,
        "device_memory": 2**29,
    }
    assert net["params"]["bs"] == 8
    assert net["params"]["extra_args"] == "['--a', '--b']"
    assert net["notes"] == ["ttfb: failed"]
    assert net["note_codes"] == ["missing-figure"]
    assert (odd["status"], bad["outputs"], big["status"], big["reason"]) == (
        "unsupported",
        "differ",
        "failed",
        "x: OOM",
    )


def test_a_serving_result():
    [row] = open_rows(foreign.atom(completed=38, tensor_parallel_size="2", **{"request_goodput:": 1.5})).values()
    assert row["params"] == {"input_len": 1000, "output_len": 100, "concurrency": 4}
    assert (row["metrics"]["ttft"]["mean"], row["metrics"]["e2e"]["p99"]) == (0.2, 4.0)
    names = ("failed", "total_throughput", "gpu_throughput", "user_throughput", "goodput", "achieved_concurrency")
    assert [row["metrics"][name]["value"] for name in names] == approx([2, 2090, 1045, 50, 1.5, 3.9])


def test_the_causes_of_failed_requests_become_notes():
    [row] = open_rows(foreign.atom(completed=38, errors=["", "Traceback\nTimeout", "Timeout"])).values()
    assert row["notes"] == ["2 failed: Timeout"]
    assert row["note_codes"] == ["failed-requests"]


def test_facts_of_an_unexpected_type_can_be_saved_and_opened_again():
    document = foreign.pytest_benchmark({"a": 1}, python=3) | {"commit_info": {"id": 1234567, "dirty": "yes"}}
    abreast.open_run(save("theirs.json", document)).save("ours.json")
    assert abreast.open_run("ours.json").sides == [
        {"label": "pytest-benchmark", "commit": "1234567", "uncommitted": True, "python_version": "3", "versions": {}}
    ]


def test_a_point_with_no_success_has_no_latencies():
    [row] = open_rows(foreign.atom(completed=0)).values()
    assert (row["status"], list(row["metrics"])) == ("failed", ["completed", "failed"])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("a.json", {"random_input_len": 1024, "random_output_len": 128}),
        ("a.json", {"ISL": "1024", "OSL": "128"}),
        ("model-v3-1024-128-4-0.8.json", {}),
        ("pd-isl1024-osl128-conc4.json", {}),
    ],
)
def test_the_lengths_that_were_asked_for(name, keys):
    assert list(open_rows(foreign.atom(4, 921.3, 115.1, **keys), name)) == [
        "load[input_len=1024,output_len=128,concurrency=4]"
    ]


def test_drawn_lengths_form_one_sweep_and_exact_ones_do_not():
    for n, lengths in enumerate([(1, 950.3, 89.1), (8, 915.2, 92.4), (64, 921.1, 92.1), (8, 1843.1, 92.2)]):
        save(f"drawn/{n}.json", foreign.atom(*lengths))
    for length in (1000, 1024):
        save(f"exact/{length}.json", foreign.atom(1, length))
    assert [row["params"]["input_len"] for row in abreast.open_run("drawn").rows] == [921, 921, 921, 1843]
    assert [row["params"]["input_len"] for row in abreast.open_run("exact").rows] == [1000, 1024]


def test_results_that_were_appended_to_one_file():
    Path("all.json").write_text("\n".join(json.dumps(foreign.atom(n)) for n in (1, 2)))
    assert [row["source"] for row in abreast.open_run("all.json").rows] == ["all.json:1", "all.json:2"]


@pytest.mark.parametrize("tool", foreign.ALL)
def test_files_as_people_save_them(tool):
    clean = abreast.open_run(path := save("clean.json", foreign.ALL[tool]))
    for encoding in ("utf-8-sig", "utf-16"):
        Path("résultat 1.TXT").write_text(f"\n{path.read_text()}\n\n", encoding=encoding, newline="\r\n")
        assert abreast.open_run("résultat 1.TXT") == clean
    Path("packed.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    clean.save("ours.json")
    assert abreast.open_run("packed.json.gz") == abreast.open_run("ours.json") == clean


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (foreign.asv() | {"version": 3}, "version 3 of asv's format"),
        (foreign.pyperf() | {"version": "2.0"}, "version '2.0' of pyperf's format"),
        (foreign.google_benchmark(unit="ticks"), "unknown time unit 'ticks'"),
        (foreign.pytest_benchmark({"test_a": -1.0}), r"pytest-benchmark, but is not a valid one.*stats.mean"),
        (foreign.pytest_benchmark({}), "holds no benchmarks"),
        ({"name": "a package"}, "not a result file of a known tool"),
        ([1, 2], "not a result file of a known tool"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(document, message):
    with pytest.raises(abreast.UsageError, match=f"^result.json .*{message}"):
        open_rows(document)


def test_a_folder_names_what_it_leaves_out_and_refuses_what_is_broken():
    save("folder/deep/a.json", foreign.atom())
    save("folder/package.json", {})
    assert abreast.open_run("folder").coded_notes() == [
        ("unknown-files", "These files hold no results of a known tool, and are left out: package.json.")
    ]
    Path("folder/b.json").write_text(json.dumps(foreign.atom())[:200])
    with pytest.raises(abreast.UsageError, match=r"b\.json is truncated"):
        abreast.open_run("folder")
    shutil.rmtree("folder/deep")
    Path("folder/b.json").unlink()
    with pytest.raises(abreast.UsageError, match="holds no result files"):
        abreast.open_run("folder")


def test_a_file_in_a_folder_that_cannot_be_reached_is_an_error():
    save("folder/a.json", foreign.atom())
    Path("folder/loop.json").symlink_to("loop.json")
    with pytest.raises(abreast.UsageError, match=r"Cannot read folder/loop\.json"):
        abreast.open_run("folder")


def test_the_size_limit_covers_packed_files(monkeypatch):
    monkeypatch.setattr(opening, "MAX_BYTES", 1000)
    Path("a.json.gz").write_bytes(gzip.compress(b" " * 2000))
    with pytest.raises(abreast.UsageError, match="larger than the limit"):
        abreast.open_run("a.json.gz")


@given(st.sampled_from(list(foreign.ALL)), st.floats(0.01, 0.999))
def test_a_truncated_file_is_called_so(tool, share):
    text = json.dumps(foreign.ALL[tool])
    Path("cut.json").write_text(text[: int(len(text) * share)])
    with pytest.raises(abreast.UsageError, match="is truncated"):
        abreast.open_run("cut.json")


def positions(value):
    """Yield each container inside a JSON value with each of its keys."""
    if not isinstance(value, (dict, list)):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from positions(value[key])


ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1e308,
    1e-320,
    10**30,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\ud800",
    [],
    {},
    [None],
    [[]],
    "gone",
]


@pytest.mark.full
@settings(max_examples=250)
@given(st.sampled_from(list(foreign.ALL)), st.data())
def test_any_damage_gives_a_message_or_a_report(tool, data):
    document = copy.deepcopy(foreign.ALL[tool])
    all_positions = list(positions(document))
    parent, key = all_positions[data.draw(st.integers(0, len(all_positions) - 1))]
    parent[key] = data.draw(st.sampled_from(ODD_VALUES))
    if parent[key] == "gone":
        del parent[key]
    try:
        run = abreast.open_run(save("damaged.json", document))
    except abreast.UsageError as error:
        assert str(error).startswith("damaged.json")
        return
    for shown in (run, abreast.compare(save("whole.json", foreign.ALL[tool]), "damaged.json")):
        assert repr(shown)
        assert all(shown.render(ending) for ending in ("md", "csv", "xlsx"))
        shown.save("ours.json")
        assert abreast.open_run("ours.json").rows == shown.rows

"""Inputs, file modes and measured runs survive what abreast writes, also where it cannot write."""

import errno
import os
import tracemalloc
from contextlib import closing
from pathlib import Path

import foreign
import numpy as np
import pytest
from helpers import COST_BENCHMARK, cli, write
from pytest import approx
from scipy import stats
from servers import MockServer
from typer.testing import CliRunner

import abreast
from abreast.cli.app import app
from abreast.commands.run.result import SuiteRun
from abreast.commands.shared import output
from abreast.commands.shared.options import Format
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import Settings
from abreast.reporting.flat import escape_formula
from abreast.results import store


@pytest.mark.parametrize(
    "command",
    [
        "load URL --prompts in.csv -o ./in.csv",
        "load URL --trace in.csv --save-requests in.csv",
        "load URL --dataset-path in.csv -o link.csv",
        "model folder/in.json --report folder/in.json",
        "history --add folder -o folder/in.json",
        "compare folder other -o folder/in.json",
        "run --command 'wc <in.csv' -o in.csv",
    ],
)
def test_no_output_may_be_an_input(command):
    write(".", {"in.csv": "input", "folder/in.json": "input"})
    Path("link.csv").symlink_to("in.csv")
    with closing(MockServer()) as server:
        result = CliRunner().invoke(app, command.replace("URL", server.url))
    assert "one of the files being read" in str(result.exception)


def saved_result(name="a.json", mean=1.0):
    return foreign.save(name, foreign.pytest_benchmark({"test_a": mean}))


def test_a_replaced_file_keeps_its_mode():
    Path("out.md").touch(0o600)
    abreast.open_run(saved_result()).save("out.md")
    assert Path("out.md").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("formula", ["=1", "+1", "-1", "@A", " =1", '"=1'])
def test_no_cell_of_a_csv_starts_a_formula(formula):
    assert escape_formula(f"{formula};{formula}") == f"'{formula};'{formula}"


def test_a_combined_run_loses_only_the_parts_that_are_given_again():
    abreast.report([saved_result("old/a.json", 1.0), saved_result("old/b.json", 2.0)]).save("all.json")

    def means(*files):
        return sorted(row["metrics"]["time"]["mean"] for row in abreast.report(files).rows)

    assert means("all.json", saved_result("new/a.json", 3.0), saved_result("new/b.json", 4.0)) == [1, 2, 3, 4]
    assert means("all.json", saved_result("renamed.json", 2.0)) == [1, 2]


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_run_is_said_to_be_kept_only_if_it_is(tmp_path, monkeypatch, capfd, is_saved):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def measure(_):
        if not is_saved:
            monkeypatch.setattr(os, "fsync", no_space)
        run = Recorder(SuiteRun, Settings(), tmp_path, None).save("complete")
        monkeypatch.setattr(os, "fsync", no_space)
        return run

    output.run_and_report(measure, Format.json, [Path("out.md")])
    assert ("The run is kept" in capfd.readouterr().err) == is_saved


def test_an_empty_gitignore_is_repaired(tmp_path):
    write(".", {".abreast/.gitignore": ""})
    store.make_folder(tmp_path, "runs")
    assert Path(".abreast/.gitignore").read_text() == "*\n"


def test_reading_a_small_file_takes_little_memory():
    abreast.open_run(file := saved_result())
    tracemalloc.start()
    abreast.open_run(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_pyperfs_interval_is_students_at_95_percent():
    means = [1.0, 1.1, 0.9, 1.05, 0.95]
    document = {"version": "1.0", "benchmarks": [{"runs": [{"values": [mean]} for mean in means]}]}
    [row] = abreast.open_run(foreign.save("a.json", document)).rows
    expected = stats.t.interval(0.95, 4, scale=stats.sem(np.log(means)))
    assert np.log(row["metrics"]["time"]["mean_interval"]) == approx(expected)


@pytest.mark.full
def test_names_that_are_not_utf8_are_escaped():
    write(".", {"benchmarks/bench_caf\udce9.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    options = ["--metadata", "who=\udce9", "--command", "true \udce9", "-o", "out.json", "-o", "out.html"]
    assert cli("run", "benchmarks", "--smoke", *options).returncode == 0
    ids = {row["id"] for row in abreast.open_run("out.json").rows}
    assert ids == {"bench_caf\\udce9.py::cost", "command::true \\udce9"}


@pytest.mark.full
def test_bisect_needs_to_write_nothing_in_the_repository(repo):
    good = repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    bad = repo.commit({"lib.py": "COST = 2"})
    Path(".abreast").touch()  # Unlike a read-only mode, this also stops root.
    run = abreast.bisect(good, bad)
    assert [culprit["commit"] for culprit in run.culprits] == [bad]
    assert {"not-resumable", "not-saved"} <= set(run.note_codes)


@pytest.mark.full
def test_shards_of_different_edits_do_not_make_a_suite(repo):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    for name, cost, shard in [("a", 2, "1/2"), ("b", 2, "2/2"), ("c", 3, "2/2")]:
        repo.write({"lib.py": f"COST = {cost}"})
        abreast.run(smoke=True, shard=shard).save(f"{name}.json")
    assert abreast.report(["a.json", "b.json"]).missing_shards() is None
    assert "lacks shard 2 of 2" in abreast.report(["a.json", "c.json"]).missing_shards()

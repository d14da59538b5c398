"""`abreast report`, and how any command delivers its run."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import foreign
import msgspec
import pytest
import samples
from helpers import cli, write
from rich.cells import cell_len

import abreast
from abreast.commands.shared import output
from abreast.commands.shared.options import Format
from abreast.reporting import excel, markdown

BENCHMARK = "import abreast\nopen('imported', 'w')\n@abreast.benchmark\ndef one(): return lambda: abreast.Timed(1)"


@pytest.mark.full
def test_a_saved_run_comes_out_as_it_went_in():
    done = cli("report", samples.SAVED, "--format", "json")
    assert (done.returncode, json.loads(done.stdout)) == (0, samples.saved().to_dict())
    assert cli("report", samples.SAVED, "--fail-on", "regression").returncode == 3  # it holds a failure too


def test_shards_of_one_test_join_and_keep_their_findings():
    whole = samples.sized()
    for name, rows in {"1.json": whole.rows[:4], "2.json": whole.rows[4:]}.items():
        msgspec.structs.replace(whole, rows=rows).save(name)
    run = abreast.report(["1.json", "2.json"])
    assert (run.kind, run.findings(), repr(run)) == ("ab", whole.findings(), repr(whole))
    assert cli("report", "1.json", "2.json", "--fail-on", "regression").returncode == 1


def test_two_tests_of_the_same_cases_stay_apart():
    for name in ("1.json", "2.json"):
        samples.sized().save(name)
    (run := abreast.report(["1.json", "2.json"])).save("both.json")
    assert (repr(run).count("1 regression."), len(run.to_dict()["scores"])) == (2, 2)
    assert [part.label for part in abreast.report(["both.json", samples.SAVED]).parts()] == [
        "1.json",
        "2.json",
        "version-1.json",
    ]


def test_runs_of_the_same_cases_stand_together_without_a_verdict():
    for name, cpu in {"mon": "A", "tue": "B"}.items():
        foreign.save(f"{name}/run.json", foreign.pytest_benchmark({"a": 1, "b": 2}, cpu))
    text = repr(run := abreast.report(["mon", "tue"]))
    assert [line.split(")")[0] for line in text.splitlines() if "json)" in line] == [
        f" {case} ({day}/run.json" for case in "ab" for day in ("mon", "tue")
    ]
    assert ("The runs differ in CPU." in text, {row["verdict"] for row in run.rows}) == (True, {None})


@pytest.mark.full
def test_any_report_fits_eighty_columns_and_a_comment():
    text = "很长的名字" * 30 + "x" * 200
    samples.failing(text).save("long.json")
    foreign.save(f"{'y' * 150}.json", foreign.atom(10**6, 10**6, model_id=text))
    for number, document in enumerate([foreign.atom(10**6, 10**6), *foreign.ALL.values(), *foreign.ALL.values()]):
        foreign.save(f"{number}.json", document)
    assert max(map(cell_len, cli("report", ".").stdout.splitlines())) <= 80
    for number in range(40):
        samples.failing(text * 5).save(f"long {number}.json")
    assert len(abreast.report(".").render("md")) < markdown.LIMIT


@pytest.mark.full
@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_in_a_terminal_that_wants_it(variables, coloured):
    terminal, program_end = pty.openpty()
    command = [sys.executable, "-m", "abreast", "report", samples.SAVED]
    subprocess.run(command, stdout=program_end, env=os.environ | {"TERM": "xterm"} | variables, check=True)
    assert (b"\x1b" in os.read(terminal, 4096)) == coloured
    assert "\x1b" not in cli("report", samples.SAVED).stdout


@pytest.mark.full
@pytest.mark.parametrize(
    "target", ["out.pdf", "bench_it.py/out.xlsx", "folder.csv", "x" * 300 + ".md", "/proc/out.html"]
)
def test_a_target_that_cannot_be_written_is_refused_before_measuring(target):
    write(".", {"bench_it.py": BENCHMARK, "folder.csv/file": ""})
    done = cli("run", "bench_it.py", "-o", target)
    assert (done.returncode, "Cannot write" in done.stderr, Path("imported").exists()) == (2, True, False)


@pytest.mark.full
def test_a_failed_export_loses_nothing(monkeypatch, capsys):
    write(".", {"bench_it.py": BENCHMARK})
    monkeypatch.setattr(excel, "as_xlsx", lambda *_: 1 / 0)
    status = output.run_and_report(lambda _: abreast.run("bench_it.py"), Format.table, [Path("a.xlsx"), Path("a.csv")])
    printed = capsys.readouterr()
    assert (status, "1.00 s" in printed.out, "Cannot write a.xlsx: ZeroDivisionError" in printed.err) == (2, True, True)
    assert (Path("a.csv").exists(), len(abreast.report(".abreast/runs").rows)) == (True, 1)


def test_a_file_being_read_is_never_overwritten():
    before = foreign.save("asv.json", foreign.asv()).read_text()
    assert (cli("report", "asv.json", "-o", "./asv.json").returncode, Path("asv.json").read_text()) == (2, before)


def test_each_configuration_of_a_server_gets_its_own_block():
    for size in (1, 8):
        foreign.save(f"sweep/{size}.json", foreign.atom(tensor_parallel_size=size, output_throughput=100.0 * size))
    foreign.save("sweep/down.json", foreign.atom(64, completed=0, tensor_parallel_size=1))
    abreast.report("sweep").save("sweep/all.json")
    text = repr(run := abreast.report("sweep"))
    assert [line.strip() for line in text.splitlines() if line.startswith(" ISL")] == [
        f"ISL≈1000, OSL≈100, tensor_parallel_size={size}" for size in (1, 8)
    ]
    assert (len(run.rows), "(tensor_parallel_size=8)" in text) == (3, True)

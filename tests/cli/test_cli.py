import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import COST_BENCHMARK, cli, only, pyproject, rows

import abreast

SIZED_BENCHMARK = """
    import abreast, lib

    @abreast.benchmark(params={"n": %s}, threshold=%r)
    def cost(n):
        return lambda: abreast.Timed(lib.COST, lib.OUTPUT)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("cost", "output", "arguments", "status", "closing"),
    [
        (1, 0, [], 0, "No regressions."),
        (0.5, 0, [], 0, "No regressions. 1 improvement."),
        (1.1, 0, [], 1, "1 regression."),
        (1.1, 0, ["--threshold", "20%"], 0, "No regressions."),
        (1.1, 0, ["--fail-on", "outputs"], 0, "1 regression."),
        (0.5, 1, [], 1, "1 wrong output."),
        (1.1, 1, ["--smoke"], 1, "1 wrong output."),
        (1.1, 1, ["--accept", "cost", "--reason", "More exact"], 0, "1 accepted change."),
    ],
)
@pytest.mark.full
def test_exit_status(repo, cost, output, arguments, status, closing):
    repo.change(SIZED_BENCHMARK % ([1], None), "COST, OUTPUT = 1, 0", f"COST, OUTPUT = {cost}, {output}")
    done = cli("ab", *arguments)
    assert done.returncode == status
    assert done.stdout.splitlines()[-1].strip() == closing


@pytest.mark.full
def test_an_accepted_change_stays_in_the_report_and_covers_no_other(repo):
    repo.change(SIZED_BENCHMARK % ([1, 10], None), "COST, OUTPUT = 1, 0", "COST, OUTPUT = 2, 0")
    run = abreast.ab(accept="cost[n=1]", reason="Checks its bounds")
    assert [(row["verdict"], row["accepted"]) for row in rows(run).values()] == [
        ("worse", "Checks its bounds"),
        ("worse", None),
    ]
    assert run.exit_status == 1
    assert "Accepted: Checks its bounds" in repr(run)


@pytest.mark.full
def test_removed_cases_and_loosened_thresholds_are_listed(repo):
    repo.commit(
        {
            "benchmarks/bench_it.py": SIZED_BENCHMARK % ([1, 2], None),
            "lib.py": "COST, OUTPUT = 1, 0",
            "benchmarks/bench_old.py": COST_BENCHMARK,
        }
    )
    repo.write(
        {
            "benchmarks/bench_it.py": SIZED_BENCHMARK % ([1], "30%"),
            "lib.py": "COST, OUTPUT = 1.2, 0",
            "benchmarks/bench_old.py": None,
        }
    )
    repo.write({"pyproject.toml": "[tool.abreast]\nthreshold = '5%'"})
    run = abreast.ab()
    assert only(run)["verdict"] == "same"
    assert run.exit_status == 0
    assert run.removed == ["bench_it.py::cost[n=2]", "bench_old.py::cost"]
    assert [(change["case"], change["base"], change["head"]) for change in run.loosened] == [
        ("[tool.abreast]", 0.02, 0.05),
        ("bench_it.py::cost[n=1]", 0.02, 0.3),
    ]
    assert "Loosened by the head: threshold of bench_it.py::cost[n=1], from 2% to 30%" in repr(run)
    assert abreast.ab(fail_on="removed", smoke=True).exit_status == 1


@pytest.mark.parametrize(
    ("arguments", "files", "status", "message"),
    [
        (["--base", "nope"], {}, 2, "Unknown revision 'nope'"),
        (["--base=--all"], {}, 2, "Unknown revision '--all'"),
        (["nowhere"], {}, 2, "There is no"),
        ([], {"benchmarks/bench_it.py": None}, 2, "No benchmarks were found"),
        (["-k", "cots"], {}, 2, "selects no case. Did you mean 'cost'?"),
        (["--set", "n=1"], {}, 2, "No benchmark has a parameter 'n'"),
        (["--set", "n"], {}, 2, "NAME=VALUE"),
        (["--threshold", "fast"], {}, 2, "such as 2%"),
        (["--accept", "cost"], {}, 2, "--accept needs --reason"),
        (["--accept", "cos", "--reason", "r"], {}, 2, "names no case"),
        (["--python", "nope", "--python", "nope"], {}, 2, "no such interpreter"),
        (["--env", "a===", "--env", "b=1"], {}, 2, "not valid"),
        (["-o", "out.docx"], {}, 2, "must end in"),
        (["-o", "lib.py/out.md"], {}, 2, "Cannot write"),
        ([], {"pyproject.toml": "[tool.abreast]\ntimeot = 1"}, 2, "Did you mean 'timeout'?"),
        (
            [],
            {"benchmarks/bench_it.py": SIZED_BENCHMARK.replace("threshold", "treshold") % ([1], 0.1)},
            2,
            "Did you mean",
        ),
        ([], {"benchmarks/bench_it.py": SIZED_BENCHMARK % ("range(10**9)", None)}, 2, "the limit, 100,000"),
        (["--build", "echo no compiler; exit 7"], {}, 3, "failed with status 7:\n  no compiler"),
        ([], {"pyproject.toml": pyproject(), "setup.py": "raise SystemExit('no luck')"}, 3, "no luck"),
    ],
)
@pytest.mark.full
def test_bad_input_gets_a_short_message(repo, arguments, files, status, message):
    repo.commit({"lib.py": "COST = 1", "benchmarks/bench_it.py": COST_BENCHMARK})
    repo.write(files)
    done = cli("ab", *arguments)
    assert done.returncode == status
    assert done.stdout == ""
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_outside_a_repository():
    done = cli("ab")
    assert done.returncode == 2
    assert "not in a git repository" in done.stderr


@pytest.fixture
def hanging_run(repo):
    """Yield `abreast ab` and its child processes, once it has saved one case and a worker and its child hang."""
    benchmark = """
        import abreast, os, pathlib, subprocess, time

        @abreast.benchmark(params={"n": range(8)})
        def work(n):
            if list(pathlib.Path(".abreast").glob("runs/*.json")):
                subprocess.Popen(["sleep", "1000"])
                pathlib.Path("hanging").touch()
                time.sleep(1000)
            return lambda: time.sleep(0.01)
    """
    repo.change(benchmark, "", "# edited")
    command = [sys.executable, "-m", "abreast", "ab", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(Path("hanging").exists)
            children = psutil.Process(process.pid).children(recursive=True)
            assert "stopped" in [child.status() for child in children]
            yield process, children
        finally:
            process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.full
def test_an_interrupted_run_is_kept_and_shown(hanging_run, number):
    process, children = hanging_run
    process.send_signal(number)
    printed = json.loads(process.communicate(timeout=30)[0])
    assert process.returncode == 130
    assert printed["ending"] == "interrupted"
    assert any(row["status"] == "ok" for row in printed["rows"])
    assert abreast.open_run(next(Path(".abreast/runs").iterdir())).to_dict() == printed
    eventually(lambda: all(map(has_ended, children)))


@pytest.mark.full
def test_no_worker_outlives_kill_9(hanging_run):
    process, children = hanging_run
    process.kill()
    eventually(lambda: all(map(has_ended, children)))
    saved = abreast.open_run(next(Path(".abreast/runs").glob("*.json")))
    assert saved.ending == "unfinished"
    assert any(row["status"] == "ok" for row in saved.rows)


@pytest.mark.full
def test_two_runs_at_once(repo):
    repo.commit({"lib.py": "COST = 1", "benchmarks/bench_it.py": COST_BENCHMARK})
    heads = [repo.commit({"lib.py": f"COST = {cost}"}) for cost in (2, 3)]
    command = [sys.executable, "-m", "abreast", "ab", "--base", "HEAD~2", "--build", "true", "--format", "json"]
    processes = [subprocess.Popen([*command, "--head", head], stdout=subprocess.PIPE) for head in heads]
    ratios = [json.loads(process.communicate()[0])["rows"][1]["metrics"]["time"]["ratio"] for process in processes]
    assert ratios == pytest.approx([2, 3])


@pytest.mark.full
def test_the_bundled_example():
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples" / "demo.py"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "slower" in done.stdout
    assert "OUTPUT DIFFERS" in done.stdout


def test_importing_abreast_needs_the_standard_library_alone():
    code = "import sys; before = set(sys.modules); import abreast.worker.serve; print(*set(sys.modules) - before)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"abreast"}


@pytest.mark.full
def test_other_ways_of_turning_the_test_off_are_listed(repo):
    benchmark = (
        "import abreast, lib\n@abreast.benchmark\ndef cost():\n    if lib.OFF: raise abreast.Skip\n    return int"
    )
    repo.change(benchmark + "\n@abreast.benchmark\ndef other(): return int", "OFF = False", "OFF = True")
    repo.write({"pyproject.toml": "[tool.abreast]\nsmoke = true"})
    run = abreast.ab(fail_on="removed,loosened")
    assert run.findings()["removed"] == ["bench_it.py::cost"]
    assert run.loosened[0]["setting"] == "smoke"
    assert run.exit_status == 1
    assert abreast.ab(fail_on="removed,loosened", accept=["cost", "[tool.abreast]"], reason="Meant").exit_status == 0

"""Every command, as users get it: a built wheel on the newest Python, with the newest dependencies and no extras.

The development environment cannot show this. It has every extra, and those hold some packages at older versions.
"""

import contextlib
import csv
import json
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
import servers
import uv
from helpers import write
from models import doubler

import abreast

pytestmark = pytest.mark.full

NEWEST_PYTHON = "3.15"
# The work reports `lib.COST` as its time, so that the results are exact.
BENCHMARK = """
    import abreast, lib, numpy as np

    @abreast.benchmark
    def scale():
        return abreast.Work(lambda x: abreast.Timed(lib.COST, lib.FACTOR * x), args=(np.arange(3.0),))
"""


def run_uv(*arguments, cwd):
    done = subprocess.run([uv.find_uv_bin(), *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Installation:
    """A new virtual environment that has abreast's wheel. Nothing is built from source, so it needs no compiler."""

    def __init__(self, folder, wheel, extra=None):
        self.python, self.script = folder / "bin/python", folder / "bin/abreast"
        requirement = f"{wheel}[{extra}]" if extra else wheel
        run_uv("venv", "--python", NEWEST_PYTHON, folder, cwd=folder.parent)
        run_uv("pip", "install", "--python", self.python, "--only-binary=:all:", "--upgrade", requirement, cwd=folder)

    def run(self, *arguments, status=0):
        done = subprocess.run([self.script, *map(str, arguments)], capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--format=json", status=status).stdout)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run_uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, Path(__file__).parents[1], cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def base(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("base") / "venv", wheel)


def library(cost=1, factor=2):
    return {"lib.py": f"COST = {cost}\nFACTOR = {factor}\n"}


@pytest.fixture
def project(repo):
    repo.commit({"benchmarks/bench_it.py": BENCHMARK} | library())
    return repo


def time_ratio(run):
    [head] = [row for row in run["rows"] if row["variant"] == "head"]
    return head["metrics"]["time"]["ratio"]


def test_version(base):
    assert base.run("--version").stdout == f"abreast {abreast.__version__}\n"


def test_ab(base, project):
    project.write(library(cost=2))
    run = base.json("ab", status=1)
    assert time_ratio(run) == pytest.approx(2)
    assert run["rows"][1]["verdict"] == "worse"
    assert run["rows"][1]["outputs"] == "match"
    assert f"Python {NEWEST_PYTHON}." in base.run("ab", "--smoke").stdout


def test_run_and_report_in_every_format(base, project):
    files = [f"--output=run.{ending}" for ending in ("json", "md", "csv", "html", "xlsx")]
    assert "scale" in base.run("run", *files).stdout
    [row] = json.loads(Path("run.json").read_text())["rows"]
    assert row["metrics"]["time"]["mean"] == pytest.approx(1)
    assert "| " in Path("run.md").read_text()
    assert "scale" in Path("run.html").read_text()
    cells = [cell for sheet in openpyxl.load_workbook("run.xlsx") for line in sheet.values for cell in line]
    assert "scale" in cells

    assert base.json("report", "run.json")["rows"] == [row]
    assert "scale" in base.run("report", "run.json", "--format=table").stdout
    assert "scale" in base.run("report", "run.json", "--format=md").stdout
    printed = base.run("report", "run.json", "--format=csv").stdout
    assert printed.splitlines() == Path("run.csv").read_text().splitlines()
    assert [line["id"] for line in csv.DictReader(printed.splitlines())] == [row["id"]]


def test_compare(base, project):
    base.run("run", "-o", "old.json")
    project.write(library(cost=3))
    base.run("run", "-o", "new.json")
    assert time_ratio(base.json("compare", "old.json", "new.json", status=1)) == pytest.approx(3)


def test_bisect(base, project):
    good = project.commit({})
    project.commit({"notes.txt": "before"})
    slow = project.commit(library(cost=2))
    project.commit({"notes.txt": "after"})
    [culprit] = base.json("bisect", good, "HEAD")["culprits"]
    assert culprit["commit"] == slow


def test_history(base, project):
    commits = []
    for cost in (1, 1, 1, 2, 2, 2):
        commits.append(project.commit(library(cost)))
        base.run("run")
    [change] = base.json("history", "-o", "history.html")["changes"]
    assert change["commit"] == commits[3]
    assert change["ratio"] == pytest.approx(2)
    assert "scale" in Path("history.html").read_text()


def test_machine(base, tmp_path, monkeypatch):
    governor = tmp_path / "root/sys/devices/system/cpu/cpufreq/policy0/scaling_governor"
    write(".", {governor: "powersave"})
    monkeypatch.setenv("ABREAST_SYSTEM_ROOT", str(tmp_path / "root"))
    monkeypatch.delenv("SUDO_UID", raising=False)
    assert "powersave" in base.run("machine", "--max-pairs=5").stdout
    assert base.run("machine", "quiet", "--yes", "cat", governor).stdout.strip() == "performance"
    assert governor.read_text().strip() == "powersave"
    assert "nothing to restore" in base.run("machine", "restore").stderr


def test_load_with_a_tokenizer(base, tmp_path):
    tokenizer = servers.make_tokenizer(tmp_path / "tokenizer.json", "bytes")
    options = ["--tokenizer=tokenizer.json", "--input-len=40", "--output-len=5", "--requests=4"]
    with contextlib.closing(servers.MockServer()) as server:
        [row] = base.json("load", server.url, *options)["rows"]
    assert row["status"] == "ok"
    assert [len(tokenizer.encode(prompt).ids) for prompt in server.prompts[-4:]] == [40] * 4


def test_golden(base, project):
    def states(*arguments, status=0):
        return [row["golden"] for row in base.json("golden", *arguments, status=status)["rows"]]

    assert states("record") == ["recorded"]
    assert states("diff", "--base=HEAD") == ["added"]
    assert states("check") == ["matches"]
    project.write(library(factor=3))
    assert states("check", status=1) == ["differs"]
    project.write({"benchmarks/bench_it.py": BENCHMARK.replace("def scale", "def renamed")})
    assert states("prune") == ["removed"]


def test_golden_coverage_in_an_environment_with_torch(base):
    benchmark = "import abreast, torch\n@abreast.benchmark\ndef tanh():\n"
    write(".", {"benchmarks/bench_it.py": benchmark + "    return abreast.Work(torch.tanh, (torch.randn(3),))"})
    base.run("golden", "record", "--python", sys.executable)
    assert "tanh" in base.run("golden", "coverage", "--python", sys.executable).stdout


def test_model_in_an_environment_with_a_runtime(base):
    [row] = base.json("model", doubler(), "--backend=onnxruntime", "--python", sys.executable)["rows"]
    assert row["outputs"] == "match"
    assert row["metrics"]["time"]["mean"] > 0


def test_tune_with_its_extra_alone(wheel, tmp_path):
    with_tune = Installation(tmp_path / "venv", wheel, extra="tune")
    benchmark = """
        import abreast

        @abreast.benchmark(knobs={"tile": range(1, 9)})
        def tiled(tile=1):
            return lambda: abreast.Timed(1 + abs(tile - 5))
    """
    write(".", {"benchmarks/bench_it.py": benchmark})
    assert list(with_tune.json("tune", "benchmarks", "--trials=8")["best"].values()) == [{"tile": 5}]
    refusal = with_tune.run("tune", "benchmarks", "--strategy=opentuner", status=2).stderr
    assert "extra `opentuner`" in refusal
    assert "opentuner is not installed. Install with: " in refusal


@pytest.mark.parametrize(
    ("arguments", "package"),
    [
        (["tune"], "scikit-learn"),
        (["run", "--cluster=scheduler.json"], "distributed"),
        (["history", "s3://bucket/runs"], "s3fs"),
    ],
)
def test_a_command_without_its_extra_says_what_to_install(base, project, arguments, package):
    message = base.run(*arguments, status=2).stderr
    assert f"{package} is not installed. Install with: {base.python} -m uv pip install" in message


def test_model_without_a_runtime_says_what_to_install(base):
    [row] = base.json("model", doubler(), "--backend=onnxruntime", status=3)["rows"]
    assert row["reason"].startswith(f"onnx is not installed. Install with: {base.python} -m uv pip install")

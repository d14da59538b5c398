"""`abreast golden` and the pytest fixture, as users run them."""

import json
import logging
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv
from helpers import cli, contents, pyproject, pythonpath, write

import abreast

SUITE = """
    import abreast, lib, os, numpy as np

    @abreast.benchmark(params={"n": [3, 5], "device": ["cpu"]})
    def scale(n, device):
        return abreast.Work(lib.scale, (np.random.default_rng().normal(size=n),))

    @abreast.benchmark
    def plain():
        return lambda: 1

    @abreast.benchmark(golden=False)
    def noisy():
        return abreast.Work(np.random.rand, (3,))
"""
TESTS = """
    import lib, numpy as np, pytest

    @pytest.mark.parametrize("n", [1, 2, 3])
    def test_scale(golden, n):
        x = np.random.default_rng().normal(size=n)
        assert (golden(lib.scale, x) == lib.scale(x)).all()
        golden(np.sum, x, axis=0)
"""


def library(factor):
    return {"lib.py": f"def scale(x): return x * {factor}"}


def states(run):
    return [row.get("golden") or row["status"] for row in run.rows]


def pytest_run(*arguments, **options):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.full
def test_a_benchmarks_golden_from_recording_to_review(repo):
    repo.commit({"benchmarks/bench_it.py": SUITE} | library(2))
    missing = cli("golden", "check")
    assert missing.returncode == 1
    assert missing.stdout.count("MISSING") == 2
    assert not Path("goldens").exists()
    assert states(abreast.record_goldens()) == ["recorded", "recorded", "skipped"]
    before = contents("goldens")
    assert (cli("golden", "record").returncode, cli("golden", "check", "--device", "other").returncode) == (0, 0)
    repo.commit({})
    repo.git("checkout", "-qb", "branch")

    repo.write(library(2.5))
    assert [cli("golden", command).returncode for command in ("check", "record")] == [1, 1]
    assert contents("goldens") == before
    assert cli("golden", "record", "-k", "n=3", "--reason", "A <b>new</b> factor").returncode == 0
    next(Path("goldens").glob("*/scale_n=5*")).unlink()
    abreast.record_goldens()
    text = cli("golden", "diff").stdout
    assert "Reason: A &lt;b&gt;new&lt;/b&gt; factor. output: max error" in text
    assert "3 of 3 differ" in text
    assert text.index("CHANGED WITHOUT A REASON") < text.index("Reason:")
    assert "1 replaced" in text


def test_what_differs_from_process_to_process_is_refused():
    work = "lambda x: x + os.getpid()"
    write(".", {"bench_it.py": f"import abreast, os\n@abreast.benchmark\ndef one(): return abreast.Work({work}, (1,))"})
    run = abreast.record_goldens("bench_it.py")
    assert states(run) == ["refused"]
    assert "nondeterministic" in repr(run)
    assert run.exit_status == 1


def test_a_crash_fails_its_case_alone():
    suite = "import abreast, os\n@abreast.benchmark(params={'n': [0, 1]})\n"
    write(".", {"bench_it.py": suite + "def one(n): return abreast.Work(lambda n: n or os.abort(), (n,))"})
    assert states(abreast.record_goldens("bench_it.py")) == ["failed", "recorded"]


@pytest.mark.full
def test_the_fixture_records_checks_and_replaces(repo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", pythonpath(repo.path))
    repo.commit({"tests/test_it.py": TESTS} | library(2))
    printed = pytest_run().stdout
    assert "3 failed" in printed
    assert "--golden-record" in printed
    assert not Path("goldens").exists()
    assert "goldens: 6 recorded" in pytest_run("--golden-record", "-n", "2").stdout
    assert pytest_run(cwd="tests").returncode == 0
    repo.write(library(3))
    assert "test_scale[3]: output: max error" in pytest_run("--golden-record").stdout
    tensors = len(list(Path("goldens/tensors").iterdir()))
    assert "3 replaced" in pytest_run("--golden-record", "--golden-reason", "Thrice", "-n", "2").stdout
    assert (pytest_run().returncode, len(list(Path("goldens/tensors").iterdir()))) == (0, tensors)


@pytest.mark.full
def test_only_what_a_full_collection_lacks_is_pruned(repo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", pythonpath(repo.path))
    files = dict.fromkeys(["tests/test_it.py", "tests/test_skips.py", "tests/test_gone.py"], TESTS)
    repo.commit(files | {"benchmarks/bench_it.py": SUITE} | library(2))
    pytest_run("--golden-record")
    abreast.record_goldens()
    repo.write({"tests/test_gone.py": None, "pytest.ini": "[pytest]\naddopts = -k 'not scale'"})
    repo.write({"tests/test_skips.py": "import pytest\npytest.importorskip('abreast_test_absent')"})
    repo.write({"tests/test_it.py": TESTS.replace("[1, 2, 3]", "[1, pytest.param(2, marks=pytest.mark.skip)]")})
    repo.write({"benchmarks/bench_it.py": SUITE + "\n    1 / 0"})
    before = contents("goldens")
    assert (cli("golden", "prune").returncode, contents("goldens")) == (3, before)
    repo.write({"benchmarks/bench_it.py": SUITE.replace("[3, 5]", "[3]")})
    assert (len(abreast.prune_goldens(dry_run=True).rows), contents("goldens")) == (9, before)
    removed = {
        row["id"].partition("#")[0] for row in json.loads(cli("golden", "prune", "--format", "json").stdout)["rows"]
    }
    gone = {f"tests/test_gone.py::test_scale[{n}]" for n in (1, 2, 3)}
    assert removed == gone | {"tests/test_it.py::test_scale[3]", "bench_it.py::scale[n=5]"}
    assert (abreast.check_goldens().exit_status, len(list(Path("goldens").glob("*/*.json")))) == (0, 11)


@pytest.mark.full
def test_coverage_of_any_namespace():
    suite = """
        import abreast, torch

        @torch.library.custom_op("mine::used", mutates_args=())
        def used(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        @torch.library.custom_op("mine::unused", mutates_args=())
        def unused(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        @abreast.benchmark
        def both():
            args = torch.randn(3, requires_grad=True), torch.ones(1)
            return abreast.Work(lambda x, y: (x.softmax(0), used(y)), args)
    """
    write(".", {"benchmarks/bench_it.py": suite})
    abreast.record_goldens()
    run = abreast.golden_coverage()
    counts = {row["id"]: tuple(row["params"].values()) for row in run.rows}
    names = ["mine::used", "mine::unused", "aten::softmax", "aten::_softmax_backward_data", "aten::arange"]
    assert [counts[name] for name in names] == [(1, 0), (0, 0), (1, 0), (0, 1), (0, 0)]
    assert "Not exercised in mine: unused." in repr(run)


@pytest.mark.full
def test_goldens_stay_out_of_a_wheel_whose_packages_are_found_by_themselves(repo):
    files = {"pyproject.toml": pyproject(), "lib/__init__.py": library(2)["lib.py"], "benchmarks/bench_it.py": SUITE}
    repo.commit(files)
    assert abreast.record_goldens(build=False).exit_status == 0
    subprocess.run([uv.find_uv_bin(), "build", "-q", "--wheel", "--python", sys.executable], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert [name for name in wheel.namelist() if "dist-info" not in name] == ["lib/__init__.py"]
    assert Path("tests/goldens/tensors").is_dir()


def test_ctrl_c_keeps_the_goldens_that_were_recorded():
    def interrupt_after_one(progress):
        if progress.done == 1:
            raise KeyboardInterrupt

    write(".", {"benchmarks/bench_it.py": SUITE} | library(2))
    with pytest.raises(abreast.Interrupted) as interrupted:
        abreast.record_goldens(pythonpath=".", progress=interrupt_after_one)
    assert states(interrupted.value.run) == ["recorded"]
    [saved] = Path(".abreast/runs").glob("*.json")
    assert abreast.open_run(saved).ending == "interrupted"


def test_decisions_are_logged(caplog):
    write(".", {"benchmarks/bench_it.py": SUITE} | library(2))
    with caplog.at_level(logging.DEBUG, "abreast"):
        abreast.record_goldens(pythonpath=".", select="n=3")
    assert "goldens, because that is the default." in caplog.text
    assert "Recording bench_it.py::scale[n=3], because it has no golden." in caplog.text
    assert "output gets rtol 1e-10" in caplog.text


def test_a_file_that_cannot_be_read_stops_pruning():
    write(".", {"benchmarks/bench_it.py": SUITE} | library(2))
    abreast.record_goldens(pythonpath=".", select="n=3")
    before = contents("goldens")
    file = Path("benchmarks/bench_it.py")
    file.unlink()
    file.symlink_to(file.name)
    with pytest.raises(abreast.AbreastError, match="Nothing was pruned"):
        abreast.prune_goldens()
    assert contents("goldens") == before


@pytest.mark.parametrize(
    "name", ["record_goldens", "check_goldens", "diff_goldens", "golden_coverage", "prune_goldens"]
)
def test_an_unknown_keyword_gets_a_suggestion(name):
    with pytest.raises(abreast.UsageError, match="Did you mean 'path'"):
        getattr(abreast, name)(paths=".")


def test_pruning_takes_no_selection():
    with pytest.raises(abreast.UsageError, match="select"):
        abreast.prune_goldens(select="scale")

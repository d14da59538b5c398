import shutil
import subprocess
import sys

import pytest
from helpers import COST_BENCHMARK, contents, make_venv, make_wheel, only, pyproject, ratio, write

import abreast


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Three releases of `lib`, and no index."""
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    write(tmp_path / "project", {"benchmarks/bench_it.py": COST_BENCHMARK})
    monkeypatch.chdir(tmp_path / "project")
    return [make_wheel(tmp_path / "wheels", "lib", version, f"COST = {version}") for version in (1, 2, 3)]


def test_two_sets_of_requirements(wheels):
    run = abreast.ab(env=["lib==1", "lib >= 2, < 3 numpy"])
    assert ratio(run) == 2
    assert [side["added_packages"] for side in run.sides] == [{"lib": "1"}, {"lib": "2"}]


def test_releases_outrank_the_source_that_they_are_compared_in(wheels):
    write(".", {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 9"})
    run = abreast.ab(env=[str(wheels[0]), "lib==3"])
    assert (ratio(run), only(run)["metrics"]["time"]["mean"]) == (3, pytest.approx(3))


def test_three_sides_make_a_sweep(wheels):
    run = abreast.ab(env=["lib==2", "lib==1", "lib==3"])
    assert [(row["variant"], row["verdict"]) for row in run.rows] == [
        ("lib==2", None),
        ("lib==1", "better"),
        ("lib==3", "worse"),
    ]


def test_two_interpreters_are_used_as_they_are(wheels, tmp_path):
    write(".", {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 9"})
    python = make_venv(tmp_path / "one", wheels[0])
    make_venv(tmp_path / "two", wheels[1])
    before = contents(tmp_path / "one")
    assert ratio(abreast.ab(python=[python, tmp_path / "two"])) == 2
    assert contents(tmp_path / "one") == before


def test_a_side_without_the_package_is_a_failure_not_a_new_case(wheels, tmp_path):
    run = abreast.ab(python=[make_venv(tmp_path / "bare"), make_venv(tmp_path / "full", wheels[0])])
    assert (only(run, "base")["status"], run.exit_status) == ("failed", 3)


def test_the_activated_environment_comes_first(wheels, tmp_path, monkeypatch):
    make_venv(".venv", wheels[0])
    make_venv(tmp_path / "active", wheels[1])
    assert abreast.run().rows[0]["metrics"]["time"]["mean"] == 1
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    run = abreast.run()
    assert (run.rows[0]["metrics"]["time"]["mean"], run.sides[0]["environment"]) == (2, "the activated venv")


def test_workers_see_none_of_abreasts_dependencies(tmp_path):
    benchmark = "import abreast, importlib.util as u\n@abreast.benchmark\ndef f():\n"
    write(
        ".",
        {"bench_it.py": benchmark + "    assert not u.find_spec('numpy') and not u.find_spec('rich')\n    return int"},
    )
    assert abreast.run("bench_it.py", python=make_venv(tmp_path / "bare"), smoke=True).exit_status == 0


def test_a_requirement_that_cannot_be_met(wheels):
    with pytest.raises(abreast.BuildError, match="Installing lib==4 failed"):
        abreast.ab(env=["lib==1", "lib==4"])


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_other_pythons(version, monkeypatch):
    monkeypatch.setenv("PYENV_VERSION", version)
    found = shutil.which(f"python{version}")
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs Python {version}")
    benchmark = "import abreast\n@abreast.benchmark\ndef f(): return abreast.Work(sorted, args=([3, 1, 2],))"
    write(".", {"benchmarks/bench_it.py": benchmark})
    run = abreast.ab(python=[sys.executable, found], threshold="900%")
    assert (only(run)["outputs"], run.sides[1]["python_version"].startswith(version)) == ("match", True)


def test_a_project_whose_name_only_its_build_knows(wheels, tmp_path):
    write(
        ".", {"setup.py": "from setuptools import setup\nNAME = 'lib'\nsetup(name=NAME)", "lib/__init__.py": "COST = 9"}
    )
    assert ratio(abreast.ab(python=[make_venv(tmp_path / str(n), wheels[n]) for n in (0, 1)])) == 2


def test_a_name_with_an_index_of_its_own_is_installed_from_there(wheels, tmp_path):
    make_venv(".venv", wheels[0])
    make_wheel(tmp_path / "nightly", "lib", "4", "COST = 4")
    write(tmp_path, {"pins/top.txt": "-r inner.txt", "pins/inner.txt": "lib==2"})
    run = abreast.ab(env=["lib", f"-r {tmp_path}/pins/top.txt", "-f ../nightly lib"])
    assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx([1, 2, 4])


def test_a_folder_is_built_from_a_copy(wheels, monkeypatch):
    monkeypatch.delenv("PIP_NO_INDEX")
    write(".", {"pyproject.toml": pyproject(), "src/lib/__init__.py": "COST = 9"})
    before = contents(".")
    assert ratio(abreast.ab(env=[str(wheels[0]), "-e ."])) == 9
    assert contents(".") == before

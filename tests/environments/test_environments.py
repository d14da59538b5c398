import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from helpers import COST_BENCHMARK, cli, contents, make_venv, make_wheel, only, pyproject, ratio, write

import abreast
from abreast.reporting import sentences

OLDEST_FOR_WORKERS = (3, 10)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Three releases of `lib`, and no index."""
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    write(tmp_path / "project", {"benchmarks/bench_it.py": COST_BENCHMARK})
    monkeypatch.chdir(tmp_path / "project")
    return [make_wheel(tmp_path / "wheels", "lib", version, f"COST = {version}") for version in (1, 2, 3)]


@pytest.mark.full
def test_two_sets_of_requirements(wheels):
    run = abreast.ab(env=["lib==1", "lib >= 2, < 3 numpy"])
    assert ratio(run) == 2
    assert [side["added_packages"] for side in run.sides] == [{"lib": "1"}, {"lib": "2"}]


@pytest.mark.parametrize(
    ("env", "versions"),
    [
        (["lib<2", "lib==2"], "lib 1 → 2"),
        (["lib==2", "lib==3"], "lib 2 → 3"),
        (["lib<2", "lib", "lib>2"], "lib 1 / 2 / 3"),
    ],
)
def test_a_version_that_the_environment_already_has_is_reported(wheels, env, versions):
    make_venv(".venv", wheels[1])
    assert versions in sentences.environment(abreast.ab(env=env, smoke=True))


def test_a_dependency_that_only_one_side_changes_is_reported_for_both(wheels, tmp_path):
    make_venv(".venv", wheels[0], make_wheel(tmp_path / "wheels", "Some_App", "1", "", ["lib"]))
    make_wheel(tmp_path / "wheels", "some_app", "2", "", ["lib==3", "extra"])
    make_wheel(tmp_path / "wheels", "extra", "7", "")
    run = abreast.ab(env=["some-app==1", "some-app==2"], smoke=True)
    assert set(sentences.environment(run).split(", ")[1:]) == {"Some_App 1 → 2", "lib 1 → 3", "extra none → 7"}


@pytest.mark.full
def test_the_projects_source_is_not_given_the_version_of_an_installed_copy(wheels):
    make_venv(".venv", wheels[1])
    write(".", {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 9"})
    run = abreast.ab(env=["lib==3", ""], build=False)
    assert ratio(run) == 3
    assert "lib 3 → source" in sentences.environment(run)


def test_releases_outrank_the_source_that_they_are_compared_in(wheels):
    write(".", {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 9"})
    run = abreast.ab(env=[str(wheels[0]), "lib==3"])
    assert ratio(run) == 3
    assert only(run)["metrics"]["time"]["mean"] == pytest.approx(3)


@pytest.mark.full
def test_three_sides_make_a_sweep(wheels):
    run = abreast.ab(env=["lib==2", "lib==1", "lib==3"])
    assert [(row["variant"], row["verdict"]) for row in run.rows] == [
        ("lib==2", None),
        ("lib==1", "better"),
        ("lib==3", "worse"),
    ]


@pytest.mark.full
def test_two_interpreters_are_used_as_they_are(wheels, tmp_path):
    write(".", {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 9"})
    python = make_venv(tmp_path / "one", wheels[0])
    make_venv(tmp_path / "two", wheels[1])
    before = contents(tmp_path / "one")
    assert ratio(abreast.ab(python=[python, tmp_path / "two"])) == 2
    assert contents(tmp_path / "one") == before


def test_a_side_without_the_package_is_a_failure_not_a_new_case(wheels, tmp_path):
    run = abreast.ab(python=[make_venv(tmp_path / "bare"), make_venv(tmp_path / "full", wheels[0])])
    assert only(run, "base")["status"] == "failed"
    assert run.exit_status == 3


@pytest.mark.full
def test_the_activated_environment_comes_first(wheels, tmp_path, monkeypatch):
    make_venv(".venv", wheels[0])
    make_venv(tmp_path / "active", wheels[1])
    assert abreast.run().rows[0]["metrics"]["time"]["mean"] == 1
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    run = abreast.run()
    assert run.rows[0]["metrics"]["time"]["mean"] == 2
    assert run.sides[0]["environment"] == "the activated venv"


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


@pytest.fixture(scope="module")
def pythons():
    """The interpreters on PATH, known to uv or installed by pyenv, by their major and minor version."""
    command = [uv.find_uv_bin(), "python", "list", "--only-installed", "--offline", "--output-format=json"]
    listed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    executables = {}
    for path in [*(python["path"] for python in listed), *pyenv.glob("versions/*/bin/python")]:
        # The answer is the real interpreter, where the path is a shim.
        probe = "import json, sys; print(json.dumps([sys.version_info[:2], sys.executable]))"
        done = subprocess.run([path, "-B", "-c", probe], capture_output=True)
        if done.returncode == 0:
            version, executable = json.loads(done.stdout)
            executables[tuple(version)] = executable
    return executables


@pytest.fixture
def oldest_python(pythons):
    older = [version for version in pythons if OLDEST_FOR_WORKERS <= version < sys.version_info[:2]]
    if not older:
        pytest.skip("needs a Python from 3.10 on that is older than the tests' own")
    return pythons[min(older)]


FORMS = {
    "native": {
        "benchmarks/bench_it.py": """
            import abreast

            @abreast.benchmark
            def work():
                return lambda: sorted([3, 1, 2])
        """
    },
    "asv": {
        "asv.conf.json": '{"version": 1, "benchmark_dir": "benchmarks"}',
        "benchmarks/__init__.py": "",
        "benchmarks/sorting.py": "def time_work(): return sorted([3, 1, 2])",
    },
    "pytest": {"benchmarks/test_it.py": "def test_work(benchmark): benchmark(sorted, [3, 1, 2])"},
}


@pytest.mark.full
@pytest.mark.parametrize("form", ["native", "asv", "pytest"])
def test_the_oldest_python_is_compared_with_this_one(oldest_python, form):
    write(".", FORMS[form])
    run = abreast.ab(python=[oldest_python, sys.executable], threshold="900%")
    assert [row["status"] for row in run.rows] == ["ok", "ok"], run
    assert only(run)["verdict"] == "same"
    assert only(run)["outputs"] == "match"
    assert run.sides[0]["python_version"] != run.sides[1]["python_version"]


@pytest.mark.full
def test_every_worker_module_loads_on_the_oldest_python(oldest_python):
    """A module that needs a missing ML runtime is still compiled, and is run as far as that import."""
    script = """
        import importlib, pathlib, sys

        source = pathlib.Path(sys.argv[1])
        sys.path.insert(0, str(source))
        for file in source.glob("abreast/builtin/*.py"):
            compile(file.read_bytes(), str(file), "exec")
        for file in [*source.glob("abreast/worker/**/*.py"), *source.glob("abreast/common/*.py")]:
            name = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                print(error.name.partition(".")[0])
    """
    write(".", {"load_all.py": script})
    command = [oldest_python, "-I", "-S", "-B", "load_all.py", Path(abreast.__file__).parents[1]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) & {"abreast", *sys.stdlib_module_names} == set()


@pytest.mark.full
def test_a_python_that_is_too_old_is_refused(pythons):
    too_old = sorted(version for version in pythons if version < OLDEST_FOR_WORKERS)
    if not too_old:
        pytest.skip("needs a Python older than 3.10")
    write(".", FORMS["native"])
    for major, minor in {too_old[0], too_old[-1]}:
        done = cli("ab", "--python", pythons[major, minor], "--python", sys.executable)
        message = " ".join(done.stderr.split())
        assert done.returncode == 2
        if major == 2:
            assert "does not run as Python 3.10 or later" in message
        else:
            assert f"is Python 3.{minor}." in message
            assert "3.10 is the oldest" in message


@pytest.mark.full
@pytest.mark.parametrize("choose", [min, max])
def test_a_crash_and_a_hang_name_their_line(pythons, choose):
    python = pythons[choose(version for version in pythons if version >= OLDEST_FOR_WORKERS)]
    benchmark = """\
        import abreast, signal, threading, time
        def crash():
            signal.raise_signal(signal.SIGSEGV)
        def hang():
            time.sleep(1000)
        def crash_in_thread():
            threading.Thread(target=crash).start() or time.sleep(1000)

        @abreast.benchmark(params={"how": ["crash", "hang", "crash_in_thread"]})
        def work(how):
            threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
            return globals()[how]
    """
    write(".", {"bench_it.py": benchmark})
    run = abreast.run("bench_it.py", python=python, smoke=True, timeout=2)
    assert {row["params"]["how"]: row["reason"].rpartition(" ")[2] for row in run.rows} == {
        "crash": "(bench_it.py:3).",
        "hang": "(bench_it.py:5).",
        "crash_in_thread": "(bench_it.py:3).",
    }


def test_a_project_whose_name_only_its_build_knows(wheels, tmp_path):
    write(
        ".", {"setup.py": "from setuptools import setup\nNAME = 'lib'\nsetup(name=NAME)", "lib/__init__.py": "COST = 9"}
    )
    assert ratio(abreast.ab(python=[make_venv(tmp_path / str(n), wheels[n]) for n in (0, 1)])) == 2


@pytest.mark.full
def test_a_name_with_an_index_of_its_own_is_installed_from_there(wheels, tmp_path):
    make_venv(".venv", wheels[0])
    make_wheel(tmp_path / "nightly", "lib", "4", "COST = 4")
    write(tmp_path, {"pins/top.txt": "-r inner.txt", "pins/inner.txt": "lib==2"})
    run = abreast.ab(env=["lib", f"-r {tmp_path}/pins/top.txt", "-f ../nightly lib"])
    assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx([1, 2, 4])


@pytest.mark.full
def test_a_folder_is_built_from_a_copy(wheels, monkeypatch):
    monkeypatch.delenv("PIP_NO_INDEX")
    write(".", {"pyproject.toml": pyproject(), "src/lib/__init__.py": "COST = 9"})
    before = contents(".")
    assert ratio(abreast.ab(env=[str(wheels[0]), "-e ."])) == 9
    assert contents(".") == before


def test_the_interpreter_and_the_added_packages_are_logged(wheels, tmp_path, caplog):
    make_venv(".venv", wheels[0])
    make_wheel(tmp_path / "wheels", "app", "1", "", ["lib==3"])
    with caplog.at_level(logging.INFO, "abreast"):
        abreast.ab(env=["lib==1", "app"], smoke=True)
    assert any(line.startswith("Using Python") and "the project's .venv" in line for line in caplog.messages)
    assert "Adding nothing for --env: the environment has lib==1." in caplog.messages
    assert "Adding app for --env, by installing." in caplog.messages
    assert "Installed app==1, lib==3." in caplog.messages

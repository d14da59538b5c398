"""Each side runs its own code, whatever the project's shape."""

import os
import shutil
import sys

import pytest
from helpers import COST_BENCHMARK, Repo, contents, make_venv, make_wheel, only, pyproject, ratio, rows

import abreast

BENCH = {"benchmarks/bench_it.py": COST_BENCHMARK}
EXTENSION = """
    #include <Python.h>
    #include "cost.h"
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "lib"};
    PyMODINIT_FUNC PyInit_lib(void) {
        PyObject *made = PyModule_Create(&module);
        PyModule_AddIntConstant(made, "COST", COST);
        return made;
    }
"""
EXTENSION_SETUP = (
    "from setuptools import *\nsetup(name='lib', ext_modules=[Extension('lib', ['lib.c'], depends=['cost.h'])])"
)
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def stages(**options):
    seen = []
    return abreast.ab(progress=lambda progress: seen.append(progress.case), **options), "\n".join(seen)


@pytest.mark.parametrize(
    ("module", "others"),
    [
        ("lib.py", {}),
        ("src/lib/__init__.py", {}),
        ("lib/__init__.py", {"pyproject.toml": "[project]\nname = 'lib'\nversion = '1'", "other/__init__.py": ""}),
        ("lib/__init__.py", {"setup.py": "from setuptools import setup\nsetup(name='lib', packages=['lib'])"}),
        ("python/src/lib/__init__.py", {"python/pyproject.toml": pyproject()}),
        ("packages/core/lib.py", {"packages/core/pyproject.toml": pyproject(), "pyproject.toml": "[tool.ruff]"}),
        ("code/lib.py", {"pyproject.toml": "[tool.abreast]\npythonpath = ['code']"}),
    ],
)
def test_layouts(repo, module, others):
    repo.commit({module: "COST = 1", **BENCH, **others})
    repo.write({module: "COST = 2"})
    assert ratio(abreast.ab()) == 2


def test_a_project_that_is_a_subfolder_with_its_own_benchmarks(repo, monkeypatch):
    repo.commit(
        {"sub/pyproject.toml": pyproject(), "sub/lib.py": "COST = 1", "sub/benchmarks/bench_it.py": COST_BENCHMARK}
    )
    repo.write({"sub/lib.py": "COST = 2"})
    assert ratio(abreast.ab("sub/benchmarks")) == 2
    monkeypatch.chdir("sub/benchmarks")
    assert only(abreast.ab())["id"] == "bench_it.py::cost"


def test_modules_reached_through_sys_path_are_each_sides_own(repo):
    benchmark = f"\n    import sys; sys.path.append(__file__ + '/../../deep/er'){COST_BENCHMARK}"
    repo.commit(
        {"deep/er/lib.py": "from old import COST", "deep/er/old.py": "COST = 1", "benchmarks/bench_it.py": benchmark}
    )
    repo.write({"deep/er/lib.py": "COST = 2", "deep/er/old.py": None})
    assert ratio(abreast.ab()) == 2


def test_child_processes_import_their_own_side(repo):
    benchmark = """
        import abreast, subprocess, sys

        @abreast.benchmark
        def child():
            seen = subprocess.check_output([sys.executable, "-c", "import lib; print(lib.COST)"])
            return lambda: abreast.Timed(float(seen))
    """
    repo.change(benchmark, "COST = 1", "COST = 2")
    assert ratio(abreast.ab()) == 2


@pytest.mark.parametrize("folder", ["benchmarks", "lib/benchmarks"])
def test_both_sides_run_the_heads_benchmark_code(repo, folder):
    benchmark = COST_BENCHMARK.replace("lib.COST", "lib.COST * SIZE") + "    from .sizes import SIZE"
    package = {"pyproject.toml": pyproject(), "lib/__init__.py": "COST = 1", f"{folder}/__init__.py": ""}
    repo.commit({**package, f"{folder}/bench_it.py": benchmark, f"{folder}/sizes.py": "SIZE = 1"})
    repo.commit({"lib/__init__.py": "COST = 2", f"{folder}/sizes.py": "SIZE = 5"})
    repo.write({"lib/__init__.py": "COST = 3", f"{folder}/sizes.py": "SIZE = 7"})
    for head, means in [(None, [7, 21]), ("HEAD", [5, 10])]:
        run = abreast.ab(folder, base="HEAD~1", head=head)
        assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx(means)


def test_a_benchmark_beside_the_code_that_it_measures(repo):
    repo.commit({"lib.py": "COST = 1"})
    repo.write({"lib.py": "COST = 2", "bench_it.py": COST_BENCHMARK})
    assert ratio(abreast.ab()) == 2


def test_staged_unstaged_and_untracked_changes_count_and_nothing_is_touched(repo):
    code = "import staged, untracked\nCOST = staged.COST * untracked.COST"
    repo.commit({"pyproject.toml": pyproject(), "src/lib.py": "COST = 1", "src/gone.py": "", **BENCH})
    make_venv(repo.path / ".venv")
    repo.write({"src/staged.py": "COST = 2"})
    repo.git("add", "src/staged.py")
    repo.write({"src/untracked.py": "COST = 3", "src/lib.py": code, "src/gone.py": None})
    status, before = repo.git("status", "--porcelain"), contents(repo.path)
    run = abreast.ab()
    assert (ratio(run), run.sides[1]["environment"]) == (6, "the project's .venv")
    assert (contents(repo.path), repo.git("status", "--porcelain")) == (before, status)


def test_in_a_linked_work_tree_and_a_git_hook(repo, tmp_path, monkeypatch):
    repo.commit({"lib.py": "COST = 1", **BENCH})
    repo.git("worktree", "add", "-b", "feature", linked := tmp_path / "linked")
    (linked / "lib.py").write_text("COST = 2")
    before = contents(repo.path)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git" / "index"))
    assert ratio(abreast.ab(linked / "benchmarks")) == 2
    assert contents(repo.path) == before


def test_submodules(repo, tmp_path):
    inner = Repo(tmp_path / "inner")
    inner.commit({"__init__.py": "COST = 1"})
    repo.git("submodule", "add", inner.path, "lib")
    repo.commit(BENCH)
    inner.commit({"__init__.py": "COST = 2"})
    repo.git("submodule", "update", "--remote")
    repo.commit({})
    assert ratio(abreast.ab(base="HEAD~1", head="HEAD")) == 2
    repo.write({"lib/__init__.py": "COST = 3"})
    assert ratio(abreast.ab(base="HEAD~1")) == 3
    repo.git("rm", "-f", "lib")
    repo.write({"lib.py": "COST = 4"})
    assert ratio(abreast.ab(base="HEAD~1")) == 4


@needs_compiler
@pytest.mark.parametrize(
    "build", [None, "python setup.py build_ext --inplace", "pip install .", "pip wheel . -w {out}"]
)
def test_compiled_extensions(repo, build):
    repo.commit({"setup.py": EXTENSION_SETUP, "lib.c": EXTENSION, "cost.h": "#define COST 1", **BENCH})
    repo.write({"cost.h": "#define COST 2"})
    assert ratio(abreast.ab(build=build)) == 2
    assert not any(os.path.exists(f"{folder}/lib-0.0.0.dist-info") for folder in sys.path)


def test_builds_are_cached_by_content(repo):
    repo.commit({"pyproject.toml": pyproject(), "lib.py": "COST = 1  # a cached build", **BENCH})
    repo.write({"lib.py": "COST = 2  # a cached build"})
    assert stages(smoke=True)[1].count("Building") == 2
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK + "    # edited"})
    run, seen = stages(base="HEAD~1", head="HEAD")
    assert (ratio(run), "Building" in seen) == (2, False)


def test_a_build_command_is_incremental_at_a_stable_path(repo, tmp_path):
    repo.commit({"cost.txt": "1", **BENCH})
    repo.write({"cost.txt": "2"})
    command = f"echo COST = $(cat cost.txt) > lib.py; echo . >> built; echo $PWD $(wc -l < built) >> {tmp_path}/log"
    assert ratio(abreast.ab(build=command)) == ratio(abreast.ab(build=command)) == 2
    first, second = (line.rsplit(" ", 1) for line in (tmp_path / "log").read_text().splitlines())
    assert (first[0], first[1], second[1]) == (second[0], "1", "2")


def test_a_build_command_may_fetch_a_wheel_for_the_commit(repo, tmp_path):
    for cost in (1, 2):
        make_wheel(tmp_path / repo.commit(BENCH), "lib", "1.0", f"COST = {cost}")
    command = f"cp {tmp_path}/{{commit}}/*.whl {{out}}"
    assert ratio(abreast.ab(base="HEAD~1", build=command)) == 2
    repo.commit({"code.c": ""})
    repo.write({"code.c": "edited"})
    with pytest.raises(abreast.BuildError, match="working tree has edits"):
        abreast.ab(base="HEAD~1", build=command)


def test_a_version_taken_from_git_tags(repo):
    setup = "import setuptools, subprocess\nv = subprocess.getoutput('git describe --tags')\n"
    setup += "setuptools.setup(name='lib', version=v, py_modules=['lib'])"
    repo.commit({"setup.py": setup, "lib.py": "import importlib.metadata as m\nCOST = int(m.version('lib'))", **BENCH})
    repo.git("tag", "1")
    repo.commit({"news": ""})
    repo.git("tag", "-a", "2", "-m", "Two")
    assert ratio(abreast.ab(base="1", head="2")) == 2


def test_dependencies_that_differ_are_installed_and_shared_ones_are_not(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    for version in (1, 2):
        make_wheel(tmp_path / "wheels", "abreast_test_inner", version, f"COST = {version}")
        needs = [f"abreast_test_inner=={version}", "torch"]
        make_wheel(tmp_path / "wheels", "abreast_test_outer", version, "from abreast_test_inner import COST", needs)
        project = pyproject(f"abreast_test_outer=={version}", "torch==1.0", "absent; python_version < '3'")
        repo.commit({"pyproject.toml": project, "lib.py": "from abreast_test_outer import COST", **BENCH})
    run = abreast.ab(base="HEAD~1")
    assert ratio(run) == 2
    assert run.sides[0]["added_packages"] == {"abreast_test_outer": "1", "abreast_test_inner": "1"}


def test_a_requirements_file_that_changed(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "wheels"))
    for version in (1, 2):
        make_wheel(tmp_path / "wheels", "abreast_test_listed", version, f"COST = {version}")
        listed = f"-e .\nabreast_test_never_needed\nabreast_test_listed=={version}  # pinned"
        repo.commit({"requirements.txt": listed, "lib.py": "from abreast_test_listed import COST", **BENCH})
    assert ratio(abreast.ab(base="HEAD~1")) == 2


def test_shell_commands_run_in_each_revision(repo):
    repo.commit({"job.sh": "true"})
    repo.write({"job.sh": "sleep 0.1"})
    found = rows(abreast.ab(command=["sh job.sh", "echo oh dear >&2; exit 4"]))
    assert found["sh job.sh"]["verdict"] == "worse"
    assert found["echo oh dear >&2; exit 4"]["reason"] == "It exited with status 4. oh dear"


def test_the_cache_keeps_to_its_limit(repo, tmp_path):
    repo.commit({"lib.py": "COST = 1", **BENCH})
    for cost in (2, 3, 4):
        repo.write({"lib.py": f"COST = {cost}"})
        abreast.ab(build="true", smoke=True, cache_dir=tmp_path / "small", cache_size="1kB")
    assert len(list(tmp_path.glob("small/*/entries/build-*"))) == 2

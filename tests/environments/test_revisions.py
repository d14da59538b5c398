"""Each side runs its own code, whatever the project's shape."""

import logging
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
EXTENSION_SETUP = "from setuptools import *\nsetup(name='lib', ext_modules=[Extension('lib', ['lib.c'])])"
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def ab_with_stages(**options):
    """Return the run, and the stages that it announced."""
    stages = []
    run = abreast.ab(progress=lambda progress: stages.append(progress.case), **options)
    return run, "\n".join(stages)


@pytest.mark.full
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


@pytest.mark.full
def test_a_project_that_is_a_subfolder_with_its_own_benchmarks(repo, monkeypatch):
    repo.commit(
        {"sub/pyproject.toml": pyproject(), "sub/lib.py": "COST = 1", "sub/benchmarks/bench_it.py": COST_BENCHMARK}
    )
    repo.write({"sub/lib.py": "COST = 2"})
    assert ratio(abreast.ab("sub/benchmarks")) == 2
    monkeypatch.chdir("sub/benchmarks")
    assert only(abreast.ab())["id"] == "bench_it.py::cost"


@pytest.mark.full
def test_modules_reached_through_sys_path_are_each_sides_own(repo):
    benchmark = f"\n    import sys; sys.path.append(__file__ + '/../../deep/er'){COST_BENCHMARK}"
    repo.commit(
        {"deep/er/lib.py": "from old import COST", "deep/er/old.py": "COST = 1", "benchmarks/bench_it.py": benchmark}
    )
    repo.write({"deep/er/lib.py": "COST = 2", "deep/er/old.py": None})
    assert ratio(abreast.ab()) == 2


@pytest.mark.full
def test_child_processes_import_their_own_side(repo):
    benchmark = """
        import abreast, subprocess, sys

        @abreast.benchmark
        def child():
            cost = subprocess.check_output([sys.executable, "-c", "import lib; print(lib.COST)"])
            return lambda: abreast.Timed(float(cost))
    """
    repo.change(benchmark, "COST = 1", "COST = 2")
    assert ratio(abreast.ab()) == 2


@pytest.mark.full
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


@pytest.mark.full
def test_a_benchmark_beside_the_code_that_it_measures(repo):
    repo.commit({"lib.py": "COST = 1"})
    repo.write({"lib.py": "COST = 2", "bench_it.py": COST_BENCHMARK})
    assert ratio(abreast.ab()) == 2


@pytest.mark.full
def test_staged_unstaged_and_untracked_changes_count_and_nothing_is_touched(repo):
    code = "import staged, untracked\nCOST = staged.COST * untracked.COST"
    repo.commit({"pyproject.toml": pyproject(), "src/lib.py": "COST = 1", "src/gone.py": "", **BENCH})
    make_venv(repo.path / ".venv")
    repo.write({"src/staged.py": "COST = 2"})
    repo.git("add", "src/staged.py")
    repo.write({"src/untracked.py": "COST = 3", "src/lib.py": code, "src/gone.py": None})
    status, before = repo.git("status", "--porcelain"), contents(repo.path)
    run = abreast.ab()
    assert ratio(run) == 6
    assert run.sides[1]["environment"] == "the project's .venv"
    assert contents(repo.path) == before
    assert repo.git("status", "--porcelain") == status


@pytest.mark.full
def test_in_a_linked_work_tree_and_a_git_hook(repo, tmp_path, monkeypatch):
    repo.commit({"lib.py": "COST = 1", **BENCH})
    repo.git("worktree", "add", "-b", "feature", linked := tmp_path / "linked")
    (linked / "lib.py").write_text("COST = 2")
    before = contents(repo.path)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git" / "index"))
    assert ratio(abreast.ab(linked / "benchmarks")) == 2
    assert contents(repo.path) == before


@pytest.mark.full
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


@pytest.mark.full
@needs_compiler
@pytest.mark.parametrize(
    "build", [None, "python setup.py build_ext --inplace", "pip install .", "pip wheel . -w {out}"]
)
def test_compiled_extensions(repo, build):
    repo.commit({"setup.py": EXTENSION_SETUP, "lib.c": EXTENSION, "cost.h": "#define COST 1", **BENCH})
    repo.write({"cost.h": "#define COST 2"})
    assert ratio(abreast.ab(build=build)) == 2
    assert not any(os.path.exists(f"{folder}/lib-0.0.0.dist-info") for folder in sys.path)


@pytest.mark.full
def test_builds_are_cached_by_content(repo):
    repo.commit({"pyproject.toml": pyproject(), "lib.py": "COST = 1  # a cached build", **BENCH})
    repo.write({"lib.py": "COST = 2  # a cached build"})
    assert ab_with_stages(smoke=True)[1].count("Building") == 2
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK + "    # edited"})
    run, stages = ab_with_stages(base="HEAD~1", head="HEAD")
    assert ratio(run) == 2
    assert "Building" not in stages


@pytest.mark.full
def test_a_build_command_is_incremental_at_a_stable_path(repo, tmp_path):
    repo.commit({"cost.txt": "1", **BENCH})
    repo.write({"cost.txt": "2"})
    command = f"echo COST = $(cat cost.txt) > lib.py; echo . >> built; echo $PWD $(wc -l < built) >> {tmp_path}/log"
    assert ratio(abreast.ab(build=command)) == ratio(abreast.ab(build=command)) == 2
    first, second = (line.rsplit(" ", 1) for line in (tmp_path / "log").read_text().splitlines())
    assert first[0] == second[0]
    assert first[1] == "1"
    assert second[1] == "2"


@pytest.mark.full
def test_a_build_command_may_fetch_a_wheel_for_the_commit(repo, tmp_path):
    for cost in (1, 2):
        make_wheel(tmp_path / repo.commit(BENCH), "lib", "1.0", f"COST = {cost}")
    command = f"cp {tmp_path}/{{commit}}/*.whl {{out}}"
    assert ratio(abreast.ab(base="HEAD~1", build=command)) == 2
    repo.commit({"code.c": ""})
    repo.write({"code.c": "edited"})
    with pytest.raises(abreast.BuildError, match="working tree has edits"):
        abreast.ab(base="HEAD~1", build=command)


@pytest.mark.full
def test_a_version_taken_from_git_tags(repo):
    setup = "import setuptools, subprocess\nv = subprocess.getoutput('git describe --tags')\n"
    setup += "setuptools.setup(name='lib', version=v, py_modules=['lib'])"
    repo.commit({"setup.py": setup, "lib.py": "import importlib.metadata as m\nCOST = int(m.version('lib'))", **BENCH})
    repo.git("tag", "1")
    repo.commit({"news": ""})
    repo.git("tag", "-a", "2", "-m", "Two")
    assert ratio(abreast.ab(base="1", head="2")) == 2


@pytest.mark.full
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


@pytest.mark.full
def test_a_requirements_file_that_changed(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "wheels"))
    for version in (1, 2):
        make_wheel(tmp_path / "wheels", "abreast_test_listed", version, f"COST = {version}")
        listed = f"-e .\nabreast_test_never_needed\nabreast_test_listed=={version}  # pinned"
        repo.commit(
            {
                "requirements.txt": "-r pins/base.txt",
                "pins/base.txt": listed,
                "lib.py": "from abreast_test_listed import COST",
                **BENCH,
            }
        )
    assert ratio(abreast.ab(base="HEAD~1")) == 2


@pytest.mark.full
def test_shell_commands_run_in_each_revision(repo):
    repo.commit({"job.sh": "true"})
    repo.write({"job.sh": "sleep 0.1"})
    by_command = rows(abreast.ab(command=["sh job.sh", "echo oh dear >&2; exit 4"]))
    assert by_command["sh job.sh"]["verdict"] == "worse"
    assert by_command["echo oh dear >&2; exit 4"]["reason"] == "The command exited with status 4. oh dear"


@pytest.mark.full
def test_the_cache_keeps_to_its_limit(repo, tmp_path):
    repo.commit({"lib.py": "COST = 1", **BENCH})
    for cost in (2, 3, 4):
        repo.write({"lib.py": f"COST = {cost}"})
        abreast.ab(build="true", smoke=True, cache_dir=tmp_path / "small", cache_size="1kB")
    assert len(list(tmp_path.glob("small/*/entries/build-*"))) == 2


@pytest.mark.full
@needs_compiler
def test_a_library_is_not_loaded_from_where_it_was_built(repo):
    makefile = "libouter.so: outer.c libinner.so\n\tcc -shared -fPIC $< -o $@ -L. -linner -Wl,-rpath,$(CURDIR)\n"
    makefile += "libinner.so: inner.o\n\tcc -shared $< -o $@\n"
    library = "import ctypes, os\nCOST = ctypes.CDLL(os.path.dirname(__file__) + '/libouter.so').outer()"
    sources = {"outer.c": "int inner(); int outer() { return inner(); }", "cost.h": "#define COST 1"}
    sources["inner.c"] = '#include "cost.h"\nint inner() { return COST; }'
    repo.commit({"Makefile": makefile, "lib.py": library, **sources, **BENCH})
    repo.write({"cost.h": "#define COST 2"})  # which the Makefile does not know to watch
    assert ratio(abreast.ab(build="make")) == 2


@pytest.mark.full
def test_what_the_last_build_left_is_not_imported(repo):
    repo.commit({"pyproject.toml": pyproject(), "lib/__init__.py": "from .core import COST", **BENCH})
    repo.commit({"lib/core/__init__.py": "COST = 1"})
    repo.write({"lib/core/__init__.py": None, "lib/core.py": "COST = 2"})
    assert ratio(abreast.ab(build="pip wheel --no-deps -w {out} .")) == 2


@pytest.mark.full
@pytest.mark.parametrize("folder", ["lib/performance/tests", "lib/performance"])
def test_a_subpackage_with_a_benchmarks_name_is_still_each_sides_own(repo, folder):
    files = {"lib/__init__.py": "from .performance import COST", "lib/performance/__init__.py": "COST = 1"}
    repo.commit({**files, f"{folder}/bench_it.py": COST_BENCHMARK})
    repo.write({"lib/performance/__init__.py": "COST = 2"})
    assert ratio(abreast.ab(folder)) == 2


@pytest.mark.full
@pytest.mark.parametrize("install", [None, [], ["-e"]])
def test_the_repositorys_other_packages_are_each_sides_own(repo, install):
    name = "abreast_test_sibling"
    project = pyproject(name, extra="[tool.setuptools]\npy-modules = ['lib']")
    sibling = {
        "libs/core/pyproject.toml": pyproject().replace('"lib"', f'"{name}"'),
        f"libs/core/{name}.py": "COST = 1",
    }
    repo.commit({"pyproject.toml": project, "lib.py": f"from {name} import COST", **sibling, **BENCH})
    if install is not None:
        make_venv(repo.path / ".venv", *install, repo.path / "libs/core")
    repo.write({f"libs/core/{name}.py": "COST = 2"})
    run = abreast.ab()
    assert ratio(run) == 2
    assert run.sides[0]["added_packages"] == {}


def test_a_private_dependency_is_not_fetched_from_the_index(repo):
    extra = "[tool.uv]\npackage = false\n[tool.uv.sources]\nabreast_test_private = {path = '../elsewhere'}"
    repo.commit({"pyproject.toml": pyproject("abreast_test_private", extra=extra), "lib.py": "COST = 1", **BENCH})
    with pytest.raises(abreast.UsageError, match="Install it into the environment"):
        abreast.ab()


@pytest.mark.full
def test_a_packaged_helper_does_not_displace_the_root(repo):
    helper = {"plugins/helper/pyproject.toml": pyproject().replace('"lib"', '"helper"'), "plugins/helper/helper.py": ""}
    repo.commit({"src/lib.py": "COST = 1", **helper, **BENCH})
    repo.write({"src/lib.py": "COST = 2"})
    assert ratio(abreast.ab()) == 2


def test_a_link_from_the_benchmarks_to_the_code(repo):
    repo.commit({"code/lib.py": "COST = 1", **BENCH})
    (repo.path / "benchmarks/lib.py").symlink_to("../code/lib.py")
    repo.commit({})
    repo.write({"code/lib.py": "COST = 2"})
    assert ratio(abreast.ab()) == 2


def test_a_package_that_only_the_base_needs_and_lacks_is_a_failure(repo):
    repo.change(COST_BENCHMARK, "import abreast_test_absent\nCOST = 1", "COST = 2")
    run = abreast.ab()
    assert only(run, "base")["status"] == "failed"
    assert run.exit_status == 3


def test_credentials_in_commands_stay_out_of_the_run(repo):
    repo.commit({"job.sh": ""})
    command = "HF_TOKEN=s3cret-s3cret true https://me:s3cret@example.org; echo api_key=s3cret-s3cret >&2; false"
    assert "s3cret" not in str(abreast.ab(command=command, smoke=True).to_dict())


@pytest.mark.full
def test_the_base_and_the_reasons_for_builds_are_logged(repo, caplog, monkeypatch):
    base = repo.commit({"lib.py": "COST = 1  # a logged build", **BENCH})
    repo.write({"lib.py": "COST = 2  # a logged build"})

    def log_of_ab():
        caplog.clear()
        with caplog.at_level(logging.INFO, "abreast"):
            abreast.ab(build="true", smoke=True)
        return caplog.text

    log = log_of_ab()
    assert f"The base is {base}, because the head forked from main there." in log
    assert "is not in the cache, because no earlier build of this project is recorded." in log
    assert "working tree is not in the cache, because the source changed since the last build." in log
    assert "The build of working tree is taken from the cache" in log_of_ab()
    monkeypatch.setenv("CFLAGS", "-DABREAST_TEST")
    assert "a compiler variable changed since the last build." in log_of_ab()


@pytest.mark.full
def test_an_untracked_folder_is_not_mistaken_for_setuptools_output(repo):
    repo.commit({"cost.txt": "1", **BENCH})
    repo.write({"build/templates/cost.txt": "2"})
    command = "echo COST = $(cat build/templates/cost.txt || cat cost.txt) > lib.py"
    assert ratio(abreast.ab(build=command)) == 2


@pytest.mark.full
def test_a_generated_module_is_not_kept_because_its_folder_starts_with_build(repo):
    library = "import os\nCOST = 1 if os.path.exists(os.path.dirname(__file__) + '/builders/made.py') else 2"
    repo.commit({"lib.py": library, "make.sh": "mkdir builders; touch builders/made.py", **BENCH})
    repo.write({"make.sh": "true"})
    assert ratio(abreast.ab(build="sh make.sh")) == 2


def test_every_fact_about_a_side_survives_saving(repo):
    repo.change(COST_BENCHMARK, "COST = 1", "COST = 2")
    run = abreast.ab(smoke=True)
    run.save("run.json")
    assert abreast.open_run("run.json").sides == run.sides

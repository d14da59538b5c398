"""What a side gets besides its imports: its Python, its current folder, its compiler caches and its locked packages."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from helpers import COST_BENCHMARK, make_venv, make_wheel, only, pyproject, ratio, rows, write

import abreast
from abreast.environments.project import Project, benchmark_groups

BENCH = {"benchmarks/bench_it.py": COST_BENCHMARK}


def observing(*expressions):
    """Return a benchmark file that logs the values of these expressions once in each worker."""
    return f"""
        import abreast, json, os, subprocess, sys, lib
        from pathlib import Path

        def output(*command, **options):
            return subprocess.check_output(command, text=True, **options).strip()

        with open(os.environ["LOG"], "a") as log:
            print(json.dumps([lib.COST, [{", ".join(expressions)}]]), file=log)

        @abreast.benchmark
        def nothing():
            return int
    """


@pytest.fixture
def observed(tmp_path, monkeypatch):
    """Return a function that runs `ab`, and returns what the benchmark logged by each side's `lib.COST`."""
    log = tmp_path / "log"
    monkeypatch.setenv("LOG", str(log))

    def run_ab(**options):
        log.write_text("")
        run = abreast.ab(smoke=True, **options)
        assert run.exit_status == 0, run
        return dict(map(json.loads, log.read_text().splitlines()))

    return run_ab


def editable_venv(repo, *folders):
    """Make a `.venv` that imports from the checkout's folders, as an editable install does."""
    python = make_venv(repo.path / ".venv")
    site_packages = next((repo.path / ".venv").glob("lib/*/site-packages"))
    (site_packages / "editable.pth").write_text("\n".join(str(repo.path / folder) for folder in folders))
    return python


def test_a_child_python_gets_its_side_whatever_its_flags(repo, observed, monkeypatch):
    code = "'-c', 'import lib; print(lib.COST)'"
    calls = [f"output(sys.executable, '{flag}', {code})" for flag in ("-I", "-E", "-S", "-IB")]
    calls += [f"output('{python}', '-I', {code})" for python in ("python", "python3")]
    calls += [f"output(sys.executable, {code}, env={{}}, cwd='/')"]
    repo.commit({"src/lib.py": "COST = 1", "benchmarks/bench_it.py": observing(*calls)})
    repo.write({"src/lib.py": "COST = 2"})
    editable_venv(repo, "src")
    monkeypatch.setenv("PYTHONPATH", str(repo.path / "src"))
    assert observed() == {1: ["1"] * 7, 2: ["2"] * 7}


@pytest.mark.full
def test_a_command_that_names_the_environments_python_by_its_path(repo, tmp_path):
    repo.commit({"src/lib.py": "COST = 1"})
    repo.write({"src/lib.py": "COST = 2"})
    python = make_venv(tmp_path / "env")
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("editable.pth").write_text(str(repo.path / "src"))
    abreast.ab(command=f"{python} -I -c 'import lib; print(lib.COST)' >> {tmp_path}/log", python=python, smoke=True)
    assert set((tmp_path / "log").read_text().split()) == {"1", "2"}


def test_a_child_python_has_the_modules_and_the_prefix_of_the_users(repo, observed, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    code = "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}), sys.prefix)"
    calls = [f"output(sys.executable, '{flag}', '-c', {code!r})" for flag in ("-I", "-B")]
    repo.change(observing(*calls), "COST = 1", "COST = 2")
    python = editable_venv(repo, ".")
    expected = [subprocess.check_output([python, flag, "-c", code], text=True).strip() for flag in ("-I", "-B")]
    assert observed()[1] == expected


def test_benchmark_helpers_on_pythonpath_stay_the_heads(repo, observed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repo.path / "benchmarks" / "support"))
    benchmark = observing("__import__('sizes').SIZE")
    repo.commit({"lib.py": "COST = 1", "benchmarks/support/sizes.py": "SIZE = 1", "benchmarks/bench_it.py": benchmark})
    repo.write({"lib.py": "COST = 2", "benchmarks/support/sizes.py": "SIZE = 5"})
    assert observed() == {1: [5], 2: [5]}


def test_a_changed_data_file_is_each_sides_own_and_all_else_is_shared(repo, observed):
    names = ["data/changed.txt", "benchmarks/sizes.txt", "data/raw/ignored.txt", "untracked.txt"]
    reads = [f"Path({name!r}).read_text()" for name in names]
    reads += ["open(Path(__file__).parents[1] / 'data/changed.txt').read()"]
    reads += ["Path('log.txt').write_text('same') and open('log.txt', 'r+').read()", "Path('log.txt').read_text()"]
    places = ["os.getcwd()", "sys.executable", "open('data/changed.txt').name"]
    files = {"data/changed.txt": "old", "benchmarks/sizes.txt": "old", "log.txt": "old", ".gitignore": "raw/"}
    repo.commit({**files, "lib.py": "COST = 1", "benchmarks/bench_it.py": observing(*places, *reads)})
    repo.write({"lib.py": "COST = 2", **dict.fromkeys([*names, "log.txt"], "new")})
    values = observed(one_at_a_time=True)
    assert values[1][:3] == values[2][:3]
    assert values[1][3:] == ["old", "new", "new", "new", "old", "same", "same"]
    assert values[2][3:] == ["new"] * 5 + ["same", "same"]


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_ignored_extension_serves_both_sides_unless_its_source_differs(repo):
    fallback = "try:\n from .fast import COST\nexcept ImportError:\n COST = 1\nCOST *= {}"
    source = """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
        PyMODINIT_FUNC PyInit_fast(void) {
            PyObject *made = PyModule_Create(&module);
            PyModule_AddIntConstant(made, "COST", 10);
            return made;
        }
    """
    repo.commit({"lib/__init__.py": fallback.format(1), "lib/fast.c": source, ".gitignore": "*.so", **BENCH})
    include = next(Path(sys.base_prefix).glob("include/python*"))
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", "lib/fast.c", "-o", "lib/fast.so"], check=True)
    repo.write({"lib/__init__.py": fallback.format(2)})
    assert [row["metrics"]["time"]["mean"] for row in abreast.ab().rows] == pytest.approx([10, 20])
    repo.write({"lib/fast.c": source.replace("10", "11")})
    with pytest.raises(abreast.UsageError, match=r"lib/fast\.c is different .* --build"):
        abreast.ab()


@pytest.mark.full
def test_compiler_caches_follow_the_source(repo, observed, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "shared")
    names = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR"]
    names += ["JAX_COMPILATION_CACHE_DIR", "XLA_PYTHON_CLIENT_PREALLOCATE"]
    repo.change(observing(*(f"os.environ[{name!r}]" for name in names)), "COST = 1", "COST = 2")
    first = observed()
    assert set(first[1]) & set(first[2]) == {"false"}
    repo.write({"results.json": "{}"})
    assert observed() == first
    repo.write({"lib.py": "COST = 3"})
    edited = observed()
    assert edited[1] == first[1]
    assert set(edited[3]) & set(first[2]) == {"false"}


@pytest.mark.parametrize(
    ("settings", "module", "root"),
    [
        ("[tool.maturin]\npython-source = 'py'", "py/other/__init__.py", "py"),
        ("[tool.setuptools.packages.find]\nwhere = ['a/b']", "a/b/other/__init__.py", "a/b"),
        ("[tool.setuptools]\npackage-dir = {'' = 'code'}", "code/other.py", "code"),
        ("", "python/lib/__init__.py", "python"),
        ("", "examples/lib/__init__.py", "."),
        ("[tool.maturin]\npython-source = '..'", "lib.py", "."),
    ],
)
def test_the_folder_of_a_projects_source(tmp_path, settings, module, root):
    write(".", {"pyproject.toml": pyproject(extra=settings), module: ""})
    assert Project.read(tmp_path).import_roots[0] == tmp_path / root


@pytest.fixture
def workspace(repo, tmp_path):
    """A project whose sibling keeps its source in `python/`, cannot be built, and is installed."""
    sibling = "[build-system]\nrequires = []\nbuild-backend = 'absent'\n[project]\nname = 'core'\nversion = '1.0'"
    project = pyproject("core", extra="[tool.setuptools]\npy-modules = ['lib']")
    files = {"core/pyproject.toml": sibling, "core/python/core/__init__.py": "COST = 1"}
    repo.commit({"pyproject.toml": project, "lib.py": "from core import COST", **files, **BENCH})
    make_venv(repo.path / ".venv", make_wheel(tmp_path / "wheels", "core", "1.0", "COST = 1"))
    return repo


@pytest.mark.full
def test_an_edited_sibling_is_run_without_a_build(workspace):
    workspace.write({"core/python/core/__init__.py": "COST = 2"})
    assert ratio(abreast.ab(build=False)) == 2


@pytest.mark.full
def test_an_unchanged_sibling_is_built_only_if_the_installed_copy_is_stale(workspace):
    workspace.write({"lib.py": "import core\nCOST = 2 * core.COST"})
    assert ratio(abreast.ab()) == 2
    workspace.commit({"core/python/core/__init__.py": "COST = 3"})
    with pytest.raises(abreast.BuildError, match="core"):
        abreast.ab()


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Three releases of `dep`, which needs `inner` and `shared`, and no other index."""
    folder = tmp_path / "wheels"
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    for version in (1, 2, 3):
        make_wheel(folder, "inner", version, f"COST = {version}")
        make_wheel(folder, "dep", version, f"import inner\nCOST = {version} * inner.COST", ["inner", "shared"])
    make_wheel(folder, "shared", 1, "")
    return folder


def lock(*arguments):
    options = ["-q", "--no-index", "--find-links=../wheels", "--python", sys.executable]
    subprocess.run([uv.find_uv_bin(), *arguments, *options], check=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_change_to_the_lock_file_alone(repo, index, name):
    def lock_inner(version):
        command = ["lock"] if name == "uv.lock" else ["pip", "compile", "pyproject.toml", "-o", name]
        lock(*command, "-P", "dep==2", "-P", f"inner=={version}")

    project = "[project]\nname = 'lib'\nversion = '1'\nrequires-python = '>=3.10'\ndependencies = ['dep']"
    repo.write({"pyproject.toml": project, "lib.py": "from dep import COST", **BENCH})
    lock_inner(1)
    repo.commit({})
    lock_inner(2)
    make_venv(repo.path / ".venv", "--no-deps", *index.glob("inner-2*"), *index.glob("shared*"))
    run = abreast.ab()
    assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx([2, 4])
    assert [side["added_packages"] for side in run.sides] == [{"dep": "2", "inner": "1"}, {"dep": "2"}]
    assert run.note_codes == []


@pytest.mark.full
def test_dependency_groups_are_installed_as_far_as_they_can_be(repo, index):
    groups = "[dependency-groups]\nbench = [{include-group = 'some'}]\nsome = ['inner==%d']\ndocs = ['absent']"
    repo.commit({"pyproject.toml": groups % 1, "lib.py": "from inner import COST", **BENCH})
    repo.write({"pyproject.toml": groups % 3})
    assert ratio(abreast.ab()) == 3
    repo.commit({"pyproject.toml": "[dependency-groups]\ndev = ['absent']", "lib.py": "COST = 1"})
    assert abreast.ab(smoke=True).exit_status == 0


def test_a_dependency_group_that_is_not_valid(tmp_path):
    write(".", {"pyproject.toml": "[dependency-groups]\ndev = [{include-group = 'dev'}]"})
    with pytest.raises(abreast.UsageError, match="dependency group that is not valid"):
        benchmark_groups(tmp_path)


def test_the_resolver_backtracks_and_keeps_what_is_installed(index):
    make_wheel(index, "app", 1, "", ["inner<3", "private"])
    make_wheel(index, "app", 2, "", ["inner==3", "private"])
    make_venv(".venv", "--no-deps", make_wheel("elsewhere", "private", "1+local", "", ["absent"]))
    write(".", {"bench_it.py": "import abreast\n@abreast.benchmark\ndef f(): return int"})
    run = abreast.run(requirements=["app", "inner==2"], smoke=True)
    assert run.sides[0]["added_packages"] == {"app": "1", "inner": "2"}


@pytest.mark.full
@pytest.mark.parametrize("packages", ["['lib']", "['lib', 'lib.tests']"])
def test_a_command_runs_the_tests_inside_a_built_package(repo, packages):
    test = "import lib\ndef test_cost(limit): assert lib.COST < limit"
    conftest = "import pytest\n@pytest.fixture\ndef limit(): return 2"
    tests = {"lib/tests/__init__.py": "", "lib/tests/conftest.py": conftest, "lib/tests/test_it.py": test}
    project = pyproject(extra=f"[tool.setuptools]\npackages = {packages}")
    repo.commit({"pyproject.toml": project, "lib/__init__.py": "COST = 1", **tests})
    repo.write({"lib/__init__.py": "COST = 2"})
    run = abreast.ab(command="python -m pytest -q lib/tests", smoke=True)
    assert only(run, "base")["status"] == "ok"
    [reason] = [row["reason"] for row in rows(run).values()]
    assert "FAILED lib/tests/test_it.py::test_cost" in reason

"""Ways in which comparisons of revisions go wrong. Those about noise alone are in test_engine.py."""

import re

import pytest
from helpers import COST_BENCHMARK, cli, make_venv, make_wheel, only, pyproject, ratio, rows

import abreast


@pytest.mark.full
def test_two_commits_with_one_version_number(repo):
    repo.commit({"pyproject.toml": pyproject(), "src/lib.py": "COST = 1", "benchmarks/bench_it.py": COST_BENCHMARK})
    repo.commit({"src/lib.py": "COST = 2"})
    assert ratio(abreast.ab(base="HEAD~1")) == 2
    repo.write({"src/lib.py": "COST = 3"})
    assert ratio(abreast.ab(base="HEAD~1")) == 3


@pytest.mark.full
@pytest.mark.parametrize("package", ["lib", "src/lib"])
@pytest.mark.parametrize("other_copy", ["editable", "release", "PYTHONPATH", "sys.path"])
def test_the_import_finds_another_copy(repo, tmp_path, monkeypatch, package, other_copy):
    folder = (repo.path / package).parent
    hack = f"import sys; sys.path.insert(0, {str(folder)!r})" if other_copy == "sys.path" else ""
    benchmark = f"\n    {hack}{COST_BENCHMARK}"
    repo.commit(
        {"pyproject.toml": pyproject(), f"{package}/__init__.py": "COST = 1", "benchmarks/bench_it.py": benchmark}
    )
    repo.write({f"{package}/__init__.py": "COST = 2"})
    if other_copy == "editable":
        make_venv(repo.path / ".venv", "-e", repo.path)
    elif other_copy == "release":
        make_venv(repo.path / ".venv", make_wheel(tmp_path, "lib", "1.0", "COST = 7"))
    elif other_copy == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(folder))
    run = abreast.ab()
    assert ratio(run) == 2
    assert only(run, "base")["metrics"]["time"]["mean"] == 1
    assert run.sides[0]["modules"]["lib"] != run.sides[1]["modules"]["lib"]


def test_a_copy_that_cannot_be_redirected_is_refused(repo):
    benchmark = """
        import abreast, importlib.util, pathlib, sys
        spec = importlib.util.spec_from_file_location("lib", pathlib.Path(__file__).parents[1] / "lib.py")
        lib = sys.modules["lib"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(lib)

        @abreast.benchmark
        def cost():
            return lambda: abreast.Timed(lib.COST)
    """
    repo.change(benchmark, "COST = 1", "COST = 2")
    run = abreast.ab()
    assert run.exit_status == 3
    assert "not this side's code" in only(run, "base")["reason"]


@pytest.mark.full
def test_main_got_faster_after_the_fork(repo):
    fork = repo.commit({"lib.py": "COST = 2", "benchmarks/bench_it.py": COST_BENCHMARK})
    repo.commit({"lib.py": "COST = 1"})
    repo.git("switch", "-c", "feature", fork)
    repo.commit({"notes.txt": "unrelated"})
    run = abreast.ab()
    assert ratio(run) == 1
    assert run.sides[0]["commit"] == fork
    assert ratio(abreast.ab(base="main...")) == 1
    literal = abreast.ab(base="main")
    assert ratio(literal) == 2
    assert "--base main..." in literal.notes[0]


@pytest.mark.full
@pytest.mark.parametrize("arguments", [[], ["--base", "HEAD~1"], ["--base", "origin/main"]])
def test_a_shallow_clone_lacks_the_base(repo, tmp_path, arguments):
    repo.commit({"lib.py": "COST = 1", "benchmarks/bench_it.py": COST_BENCHMARK})
    repo.git("switch", "-c", "feature")
    repo.commit({"lib.py": "COST = 2"})
    repo.git("clone", "--depth=1", repo.path.as_uri(), clone := tmp_path / "clone")
    done = cli("ab", *arguments, cwd=clone)
    assert done.returncode == 2
    assert "shallow clone" in done.stderr
    repo.git("-C", clone, *re.search("git (fetch .*)", done.stderr)[1].replace("'", "").split())
    assert cli("ab", *arguments, cwd=clone).returncode == 1


@pytest.mark.full
def test_a_slowdown_in_every_twentieth_call(repo):
    work = """
        import itertools, time
        calls = itertools.count(1)

        def work():
            time.sleep(0.1 if next(calls) % 20 == 0 and {} else 0.001)
    """
    benchmark = "import abreast, lib\n@abreast.benchmark\ndef work(): return lib.work"
    repo.change(benchmark, work.format(False), work.format(True))
    time = only(abreast.ab())["metrics"]["time"]
    assert time["verdict"] == "worse"
    assert time["mean"] > 1.5 * time["median"]


@pytest.mark.full
def test_cases_that_misbehave_fail_alone(repo):
    benchmark = """
        import abreast, lib

        @abreast.benchmark(params={"how": ["raises", "hangs", "exits", "quits", "crashes", "floods", "drowns", "fine"]})
        def work(how):
            return lambda: lib.work(how) or abreast.Timed(1.0)
    """
    broken = """
        import ctypes, os, sys, time

        def work(how):
            if how == "raises": raise ValueError("no such luck")
            if how == "hangs": time.sleep(1000)
            if how == "exits": sys.exit(0)
            if how == "quits": os._exit(5)
            if how == "crashes": ctypes.string_at(0)
            if how == "floods": print("x" * 10**5); os.write(2, b"\\xff" * 10**4)
            while how == "drowns": print("x" * 10**4, file=sys.stderr)
    """
    repo.change(benchmark, "def work(how): pass", broken)
    done = cli("ab", "--timeout", 2, "-o", "out.json")
    assert done.returncode == 3
    assert len(done.stdout + done.stderr) < 5000
    run = abreast.open_run("out.json")
    outcomes = {row["params"]["how"]: (row["status"], row["reason"] or row["verdict"]) for row in rows(run).values()}
    assert outcomes.pop("drowns")[0] == "timeout"
    assert re.fullmatch(r"The process crashed: Segmentation fault.* \(__init__\.py:\d+\)\.", outcomes.pop("crashes")[1])
    assert outcomes == {
        "raises": ("failed", "ValueError: no such luck (lib.py:5)"),
        "hangs": ("timeout", "The case did not finish within 2 s (lib.py:6)."),
        "exits": ("failed", "called exit(0) (lib.py:7)"),
        "quits": ("failed", outcomes["quits"][1]),
        "floods": ("ok", "same"),
        "fine": ("ok", "same"),
    }
    assert "status 5" in outcomes["quits"][1]
    assert {row["status"] for row in rows(run, "base").values()} == {"ok"}


@pytest.mark.full
@pytest.mark.parametrize("fault", ["raise ImportError('gone')", "import os; os.abort()"])
def test_a_file_that_cannot_be_imported_fails_alone(repo, fault):
    repo.change(COST_BENCHMARK, "COST = 1", "COST = 1.0")
    repo.write({"benchmarks/bench_broken.py": f"import abreast\n{fault}\n@abreast.benchmark\ndef f(): pass"})
    run = abreast.ab()
    assert {name: row["status"] for name, row in rows(run).items()} == {"cost": "ok", "bench_broken.py": "failed"}
    assert run.exit_status == 3


@pytest.mark.full
def test_cases_that_exist_or_run_only_on_the_head(repo):
    repo.change(COST_BENCHMARK, "COST = 1\nSIZES = [1]", "COST = 1\nSIZES = [1, 2]\nnew = int")
    repo.write(
        {
            "fresh.py": "work = int",
            "benchmarks/bench_module.py": "import abreast, fresh\n@abreast.benchmark\ndef module(): return fresh.work",
            "benchmarks/bench_more.py": """
                import abreast, lib

                @abreast.benchmark
                def function():
                    return lambda: lib.new()

                @abreast.benchmark(params={"n": lib.SIZES})
                def sized(n):
                    return lambda: abreast.Timed(n)
            """,
        }
    )
    run = abreast.ab()
    new = {name for name, row in rows(run, "base").items() if row["status"] == "skipped" and row.get("is_new")}
    assert new == {"module", "function", "sized[n=2]"}
    assert {row["status"] for row in rows(run).values()} == {"ok"}
    assert run.exit_status == 0
    assert len(re.findall(r"  new$", repr(run), re.MULTILINE)) == 3


def test_microseconds_against_milliseconds(repo):
    suite = "import lib\ndef track_latency(): return lib.VALUE\ntrack_latency.unit = lib.UNIT"
    repo.commit({"asv.conf.json": "{}", "benchmarks/suite.py": suite, "lib.py": "VALUE, UNIT = 1500, 'µs'"})
    repo.write({"lib.py": "VALUE, UNIT = 1.5, 'ms'"})
    value = only(abreast.ab())["metrics"]["value"]
    assert value["value"] == pytest.approx(0.0015)
    assert value["unit"] == "s"
    assert value["verdict"] == "same"


@pytest.mark.full
def test_peak_memory_does_not_depend_on_order(repo):
    benchmark = """
        import abreast, lib

        @abreast.benchmark(params={"mib": [200, 0, 20, 21]})
        def allocate(mib):
            def work():
                if not done:
                    done.append(len(b"x" * (lib.size(mib) << 20)))
                return abreast.Timed(1.0)

            done = []
            return work
    """
    repo.change(benchmark, "def size(mib): return mib", "def size(mib): return 42 if mib == 21 else mib")
    run = abreast.ab()
    for row in run.rows:
        mib = 42 if (row["params"]["mib"], row["variant"]) == (21, "head") else row["params"]["mib"]
        assert row["metrics"]["peak_memory"]["value"] == pytest.approx(mib << 20, abs=2 << 20)
    assert [row["verdict"] for row in rows(run).values()] == ["same", "same", "same", "worse"]
    assert run.exit_status == 1
    assert "more memory" in repr(run)


@pytest.mark.full
def test_outputs_that_are_random_by_nature(repo):
    benchmark = """
        import abreast, os, random, numpy, lib

        SOURCES = {
            "entropy": lambda: os.urandom(8),
            "seeded": random.random,
            "numpy": lambda: numpy.random.rand(3),
            "process": os.getpid,
            "partly": lambda: {"noise": random.random(), "answer": lib.ANSWER},
            "shape": lambda: numpy.random.rand(lib.ANSWER),
        }

        @abreast.benchmark(params={"source": list(SOURCES)})
        def draw(source):
            return lambda: abreast.Timed(1.0, SOURCES[source]())
    """
    repo.change(benchmark, "ANSWER = 1", "ANSWER = 2")
    by_source = {row["params"]["source"]: row for row in rows(abreast.ab()).values()}
    assert [by_source.pop(name)["outputs"] for name in ("partly", "shape")] == ["differ", "differ"]
    assert {(row["outputs"], "disagrees with itself" in row["outputs_reason"]) for row in by_source.values()} == {
        ("unchecked", True)
    }

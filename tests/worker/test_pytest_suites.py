import pytest
from helpers import contents, make_venv, only, rows, write

import abreast

CONFTEST = """
    import os, pytest

    def log(event):
        with open(os.environ["LOG"], "a") as file:
            print(os.getpid(), event, file=file)

    @pytest.fixture(scope="session")
    def server():
        log("up")
        yield 5
        log("down")

    def pytest_benchmark_update_json(config, benchmarks, output_json):
        pass
"""
TESTS = """
    import pytest, time, lib

    @pytest.mark.benchmark(group="g", min_rounds=3)
    @pytest.mark.parametrize("n", [1, 2])
    def test_plain(benchmark, server, tmp_path, n):
        benchmark.extra_info["n"] = n
        assert benchmark(lib.add, server, function=n) == server + n
        assert benchmark.stats["mean"] > 0

    class TestClass:
        def test_decorated(self, benchmark):
            @benchmark
            def result():
                return lib.ANSWER

    def test_pedantic(benchmark):
        def consume(items):
            items.pop()
        ended = []
        benchmark.pedantic(consume, setup=lambda: (([1],), {}), teardown=ended.append, rounds=3)
        assert ended and not any(ended)

    def test_once(benchmark):
        benchmark.pedantic(iter([1]).__next__, rounds=1, iterations=1)

    def test_asserts(benchmark):
        assert benchmark(lambda: lib.ANSWER) == 1

    @pytest.mark.skip(reason="not today")
    def test_skipped(benchmark):
        pass

    def test_ordinary():
        raise AssertionError
"""


def test_a_suite_runs_unchanged(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    options = "[pytest]\naddopts = -n2 --benchmark-skip --benchmark-autosave --benchmark-columns min -m 'not benchmark'"
    library = "ANSWER = {}\ndef add(a, function): return a + function"
    repo.commit(
        {"pytest.ini": options, "tests/conftest.py": CONFTEST, "tests/test_it.py": TESTS, "lib.py": library.format(1)}
    )
    repo.write({"lib.py": library.format(2)})
    before = contents(repo.path)
    run = abreast.ab(threshold="900%", max_pairs=5)
    assert {name: (row["status"], row["outputs"]) for name, row in rows(run).items()} == {
        "test_plain[1]": ("ok", "match"),
        "test_plain[2]": ("ok", "match"),
        "TestClass::test_decorated": ("ok", "differ"),
        "test_pedantic": ("ok", "match"),
        "test_once": ("ok", "match"),
        "test_asserts": ("failed", "differ"),
        "test_skipped": ("skipped", "unchecked"),
    }
    plain = rows(run)["test_plain[2]"]
    assert (plain["id"], plain["params"]) == ("tests/test_it.py::test_plain[2]", {"n": 2})
    assert "assert benchmark(lambda: lib.ANSWER) == 1 (test_it.py:" in rows(run)["test_asserts"]["reason"]
    assert contents(repo.path) == before
    events = (tmp_path / "log").read_text().splitlines()
    assert len(events) == len(set(events)) == 2 * sum("down" in event for event in events)


@pytest.mark.parametrize("place", ["tests/test_it.py", "test_it.py", "lib/test_it.py", "lib/tests/test_it.py"])
def test_each_side_is_measured_wherever_the_tests_stand(repo, place):
    test = "import abreast, lib\ndef test_cost(benchmark): benchmark(lambda: abreast.Timed(lib.COST * {}))"
    packages = {"lib/__init__.py": "COST = 1", "lib/tests/__init__.py": "", "conftest.py": "import lib"}
    repo.commit({**packages, place: test.format(1)})
    repo.write({"lib/__init__.py": "COST = 2", place: test.format(5)})
    run = abreast.ab(place)
    assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx([5, 10])


def test_pytest_is_added_to_an_environment_that_lacks_it(tmp_path):
    write(".", {"tests/test_it.py": "def test_it(benchmark): benchmark(int)"})
    run = abreast.run("tests", python=make_venv(tmp_path / "bare"), smoke=True)
    assert (run.exit_status, "pytest-benchmark" in run.sides[0]["added_packages"]) == (0, True)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tests/conftest.py": "import absent"}, "No module named 'absent'"),
        ({"tests/test_it.py": "import absent\ndef test_it(benchmark): pass"}, "No module named 'absent'"),
        ({"tests/test_it.py": "def test_it(benchmark, absent): pass"}, "No fixture 'absent'"),
        ({"pytest.ini": "[pytest]\naddopts = --absent"}, "unrecognized arguments: --absent"),
    ],
)
def test_what_pytest_cannot_run_says_why(files, reason):
    write(".", {"tests/test_it.py": "def test_it(benchmark): benchmark(int)", **files})
    row = only(abreast.run("tests", smoke=True), "default")
    assert (row["status"], reason in row["reason"]) == ("failed", True)


def test_wrapped_fixtures_other_file_names_and_deselected_tests():
    files = {
        "pytest.ini": "[pytest]\naddopts = -p no:benchmark --import-mode=importlib -m 'not slow'",
        "tests/conftest.py": "import pytest\n@pytest.fixture\ndef timed(benchmark): return benchmark",
        "tests/test_wrapped.py": "def test_wrapped(timed): timed(int)",
        "tests/speed.py": "import pytest\n@pytest.mark.slow\ndef test_slow(benchmark): benchmark(int)",
    }
    write(".", files)
    found = rows(abreast.run(smoke=True), "default")
    assert {name: row["status"] for name, row in found.items()} == {"test_wrapped": "ok", "test_slow": "skipped"}

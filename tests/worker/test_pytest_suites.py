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
REWORDED_IMPORT = "try: import absent\nexcept ImportError as error: raise ImportError('Install it') from error\n"


@pytest.mark.full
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
    assert plain["id"] == "tests/test_it.py::test_plain[2]"
    assert plain["params"] == {"n": 2}
    assert "assert benchmark(lambda: lib.ANSWER) == 1 (test_it.py:" in rows(run)["test_asserts"]["reason"]
    assert contents(repo.path) == before
    events = (tmp_path / "log").read_text().splitlines()
    assert len(events) == len(set(events))
    assert len(events) == 2 * sum("down" in event for event in events)


@pytest.mark.parametrize("path", ["tests/test_it.py", "test_it.py", "lib/test_it.py", "lib/tests/test_it.py"])
@pytest.mark.full
def test_each_side_is_measured_wherever_the_tests_are(repo, path):
    test = "import abreast, lib\ndef test_cost(benchmark): benchmark(lambda: abreast.Timed(lib.COST * {}))"
    packages = {"lib/__init__.py": "COST = 1", "lib/tests/__init__.py": "", "conftest.py": "import lib"}
    repo.commit({**packages, path: test.format(1)})
    repo.write({"lib/__init__.py": "COST = 2", path: test.format(5)})
    run = abreast.ab(path)
    assert [row["metrics"]["time"]["mean"] for row in run.rows] == pytest.approx([5, 10])


@pytest.mark.full
def test_pytest_is_added_to_an_environment_that_lacks_it(tmp_path):
    write(".", {"tests/test_it.py": "def test_it(benchmark): benchmark(int)"})
    run = abreast.run("tests", python=make_venv(tmp_path / "bare"), smoke=True)
    assert run.exit_status == 0
    assert "pytest-benchmark" in run.sides[0]["added_packages"]


@pytest.mark.parametrize(
    ("files", "reason", "code"),
    [
        ({"tests/conftest.py": "import absent"}, "No module named 'absent'", "missing-package"),
        (
            {"tests/test_it.py": "import absent\ndef test_it(benchmark): pass"},
            "No module named 'absent'",
            "missing-package",
        ),
        ({"tests/test_it.py": "def test_it(benchmark, absent): pass"}, "No fixture 'absent'", "error"),
        ({"tests/conftest.py": REWORDED_IMPORT}, "Install it", "missing-package"),
        ({"tests/test_it.py": REWORDED_IMPORT + "def test_it(benchmark): pass"}, "Install it", "missing-package"),
        ({"pytest.ini": "[pytest]\naddopts = --absent"}, "unrecognized arguments: --absent", "error"),
    ],
)
def test_what_pytest_cannot_run_says_why(files, reason, code):
    write(".", {"tests/test_it.py": "def test_it(benchmark): benchmark(int)", **files})
    row = only(abreast.run("tests", smoke=True), "default")
    assert row["status"] == "failed"
    assert reason in row["reason"]
    assert row["reason_code"] == code


def test_wrapped_fixtures_other_file_names_and_deselected_tests():
    files = {
        "pytest.ini": "[pytest]\naddopts = -p no:benchmark --import-mode=importlib -m 'not slow'",
        "tests/conftest.py": "import pytest\n@pytest.fixture\ndef timed(benchmark): return benchmark",
        "tests/test_wrapped.py": "def test_wrapped(timed): timed(int)",
        "tests/speed.py": "import pytest\n@pytest.mark.slow\ndef test_slow(benchmark): benchmark(int)",
    }
    write(".", files)
    rows_by_name = rows(abreast.run(smoke=True), "default")
    assert {name: row["status"] for name, row in rows_by_name.items()} == {"test_wrapped": "ok", "test_slow": "skipped"}


CODSPEED_TESTS = """
    import os, pytest, unittest

    def log(name):
        with open(os.environ["LOG"], "a") as file:
            print(name, file=file)

    @pytest.mark.benchmark(group="g", max_rounds=50, max_time=1)
    def test_marked(tmp_path):
        log("marked")

    @pytest.mark.codspeed_benchmark(max_rounds=1)
    def test_once():
        log("once")

    @pytest.mark.benchmark
    class TestUnit(unittest.TestCase):
        def test_fails(self):
            self.assertEqual(1, 2)

    def test_own_fixture(codspeed_benchmark, request):
        assert request.config.getoption("--codspeed")
        assert codspeed_benchmark.pedantic(abs, args=(-1,), setup=lambda number: None, rounds=2) == 1
"""


@pytest.mark.full
def test_a_codspeed_suite_runs_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    options = """
        [pytest]
        addopts = --codspeed --codspeed-mode=walltime --strict-markers
        required_plugins = pytest-codspeed
        faulthandler_timeout = 0.001
        faulthandler_exit_on_timeout = true
        filterwarnings = error
    """
    write(".", {"pytest.ini": options, "tests/test_it.py": CODSPEED_TESTS})
    run = abreast.run(max_pairs=5)
    assert {name: row["status"] for name, row in rows(run, "default").items()} == {
        "test_marked": "ok",
        "test_once": "ok",
        "TestUnit::test_fails": "failed",
        "test_own_fixture": "ok",
    }
    calls = (tmp_path / "log").read_text().split()
    assert calls.count("marked") > 5 * calls.count("once")


@pytest.mark.full
def test_async_tests_are_measured_on_their_own_loop():
    tests = """
        import asyncio, pytest

        pytestmark = pytest.mark.anyio

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.fixture
        async def loop():
            return asyncio.get_running_loop()

        async def fetch(is_on_loop):
            assert is_on_loop()
            await asyncio.sleep(0.005)
            return 1

        async def test_awaited(benchmark, loop):
            assert await benchmark(fetch, lambda: asyncio.get_running_loop() is loop) == 1

        async def test_lambda(benchmark, loop):
            assert await benchmark(lambda: fetch(lambda: asyncio.get_running_loop() is loop)) == 1

        async def test_not_awaited(benchmark):
            benchmark(fetch, lambda: True)

        @pytest.mark.benchmark
        async def test_marked(loop):
            await fetch(lambda: asyncio.get_running_loop() is loop)
    """
    write(".", {"tests/test_it.py": tests})
    run = abreast.run(max_pairs=5)
    assert [row["reason"] for row in run.rows] == [None] * 4
    assert min(row["metrics"]["time"]["min"] for row in run.rows) > 0.004


@pytest.mark.full
def test_fixtures_patch_the_work_and_not_the_worker():
    tests = """
        import pytest, time

        @pytest.fixture(autouse=True)
        def patched(monkeypatch):
            for name in ("time.perf_counter", "time.thread_time", "time.monotonic", "os.getpid"):
                monkeypatch.setattr(name, lambda: 7)
            for name in ("pickle.dump", "os.open", "builtins.open"):
                monkeypatch.setattr(name, None)

        def test_it(benchmark):
            assert benchmark(lambda: time.sleep(0.005) or time.perf_counter()) == 7
    """
    write(".", {"tests/test_it.py": tests})
    row = only(abreast.run(max_pairs=5, timeout=20), "default")
    assert row["reason"] is None
    assert row["metrics"]["time"]["min"] > 0.004


@pytest.mark.full
def test_a_conftest_inside_the_package_is_the_heads(repo):
    conftest = "import pytest\n@pytest.fixture\ndef size(): return {}"
    test = "def test_size(benchmark, size): assert benchmark(abs, size) == 5"
    tests = {"lib/tests/__init__.py": "", "lib/tests/test_it.py": test, "pytest.ini": ""}
    repo.commit({"lib/__init__.py": "", "lib/conftest.py": conftest.format(1), **tests})
    repo.write({"lib/conftest.py": conftest.format(5)})
    assert [row["status"] for row in abreast.ab(smoke=True).rows] == ["ok", "ok"]

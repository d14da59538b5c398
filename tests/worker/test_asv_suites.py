import pytest
from helpers import only, rows, write

import abreast

CONFIG = """
    // Comments and trailing commas, as asv allows.
    {"version": 1, "benchmark_dir": "cases", "matrix": {"env_nobuild": {"FLAVOUR": ["mint"]}},}
"""
SUITE = """
    import os, pathlib, lib
    from .common import Base

    class Sizes(Base):
        params = ([1, 2, 3], ["a"])
        param_names = ["n"]

        def setup(self, n, letter):
            if n == 2:
                raise NotImplementedError("too even")
            self.items = [n]

        def time_consume(self, n, letter):
            return self.items.pop()

        time_consume.skip_params = [(3, "a")]

    class Cached:
        def setup_cache(self):
            with open(os.environ["LOG"], "a") as log:
                print("cached", file=log)
            pathlib.Path("data").write_text("4")
            return 10

        def track_value(self, cached):
            return cached * int(pathlib.Path("data").read_text()) * lib.FACTOR

    def peakmem_bytes():
        b"x" * (lib.FACTOR * 30 << 20)

    def timeraw_sleep():
        assert os.environ["FLAVOUR"] == "mint"
        return "lib.FACTOR", "import lib"

    def track_zero():
        return lib.FACTOR - 1

    def time_hidden():
        raise AssertionError

    time_hidden.skip_benchmark = True

    def helper():
        raise AssertionError
"""


@pytest.mark.full
def test_a_suite_runs_unchanged(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    files = {"cases/__init__.py": "", "cases/common.py": "class Base: timeout = 5", "cases/suite.py": SUITE}
    repo.commit(
        {f"asv_bench/{name}": text for name, text in {"asv.conf.json": CONFIG, **files}.items()}
        | {"lib.py": "FACTOR = 1"}
    )
    repo.write({"lib.py": "FACTOR = 2"})
    run = abreast.ab(threshold="50%", max_pairs=5)
    head_rows = rows(run)
    assert {name: row["reason"] or next(iter(row["metrics"])) for name, row in head_rows.items()} == {
        "Sizes.time_consume[n=1,param2=a]": "time",
        "Sizes.time_consume[n=2,param2=a]": "too even",
        "Sizes.time_consume[n=3,param2=a]": "The suite skips these parameters.",
        "Cached.track_value": "value",
        "peakmem_bytes": "peak_memory",
        "timeraw_sleep": "time",
        "track_zero": "value",
    }
    tracked = head_rows["Cached.track_value"]["metrics"]["value"]
    assert tracked["value"] == 80
    assert tracked["ratio"] == 2
    assert tracked["verdict"] == "worse"
    assert head_rows["track_zero"]["verdict"] == "worse"
    assert head_rows["track_zero"]["metrics"]["value"]["ratio"] is None
    assert head_rows["peakmem_bytes"]["metrics"]["peak_memory"]["ratio"] == pytest.approx(2, abs=0.1)
    assert head_rows["peakmem_bytes"]["verdict"] == "worse"
    assert (tmp_path / "log").read_text().count("cached") == 2
    assert repo.git("status", "--porcelain") == "M lib.py"


@pytest.mark.parametrize("path", [None, ".", "asv.conf.json", "benchmarks", "benchmarks/bench_it.py"])
def test_a_suite_is_found_by_its_configuration(path):
    write(".", {"asv.conf.json": "{}", "benchmarks/__init__.py": "", "benchmarks/bench_it.py": "def time_it(): pass"})
    assert only(abreast.run(path, smoke=True), "default")["id"] == "bench_it.py::time_it"


def test_asvs_own_decorators_and_object_sizes():
    suite = """
        from asv_runner.benchmarks.mark import SkipNotImplemented, parameterize

        @parameterize({"n": [1000]})
        def mem_list(n):
            return [None] * n

        def time_later():
            raise SkipNotImplemented("later")
    """
    write(".", {"asv.conf.json": "{}", "benchmarks/suite.py": suite})
    size, later = abreast.run().rows
    assert size["metrics"]["value"]["value"] == pytest.approx(8000, abs=100)
    assert later["status"] == "skipped"
    assert later["reason"] == "later"


def test_a_broken_configuration():
    write(".", {"asv.conf.json": '{"benchmark_dir": '})
    with pytest.raises(abreast.UsageError, match="not a valid asv configuration"):
        abreast.run()


@pytest.mark.full
def test_a_slow_setup_is_repeated_only_where_calls_depend_on_it():
    suite = """
        import time

        class SlowSetup:
            params = ["steady", "cached", "used up"]

            def setup(self, kind):
                time.sleep(0.05)
                self.calls = 0

            def time_it(self, kind):
                self.calls += 1
                assert kind != "used up" or self.calls < 5
                return abreast.Timed(0.001 if kind == "cached" and self.calls > 1 else 0.01, self.calls)

        import abreast
    """
    write(".", {"asv.conf.json": "{}", "benchmarks/suite.py": suite})
    times = [row["metrics"]["time"] for row in abreast.run().rows]
    assert [time["min"] for time in times] == [0.01] * 3
    assert [time["calls"] > 200 for time in times] == [True, False, False]


def test_variables_inherited_caches_broken_classes_and_nan(repo):
    suite = """
        import os, pathlib
        from lib import SCORE, Route

        class _Table:
            def setup_cache(self):
                return self.size

            def track_size(self, size):
                return size

        class Small(_Table):
            size = 10

        class Large(_Table):
            size = 5000

        class Broken:
            def __init__(self, needed):
                pass

            def track_it(self):
                return 1

        def track_data():
            assert (os.environ["ASV"], os.environ["ASV_PROJECT"], len(os.environ["ASV_COMMIT"])) == ("true", "p", 40)
            return int(pathlib.Path(os.environ["ASV_CONF_DIR"], "data.txt").read_text())

        def track_score():
            return SCORE
    """
    library = "SCORE = float('{}')\nclass Route:\n def __init__(self, km): pass\n def time_to_arrive(self): pass"
    files = {"asv.conf.json": '{"project": "p"}', "benchmarks/suite.py": suite}
    repo.commit({**files, "lib.py": library.format(1), "data.txt": "3"})
    repo.write({"lib.py": library.format("nan"), "data.txt": "4"})
    run = abreast.ab(max_pairs=5)

    def outcomes(variant):
        return {
            name: row["metrics"]["value"]["value"] if row["status"] == "ok" else row["status"]
            for name, row in rows(run, variant).items()
        }

    same = {"Small.track_size": 10, "Large.track_size": 5000, "Broken.track_it": "failed"}
    assert outcomes("base") == same | {"track_data": 3, "track_score": 1}
    assert outcomes("head") == same | {"track_data": 4, "track_score": "failed"}

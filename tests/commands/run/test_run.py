import inspect
import json
import logging

import pytest
from helpers import cli, only, write

import abreast
from abreast.commands.shared.settings import Settings

SUITE = """
    import abreast

    @abreast.benchmark(
        params={"n": [1, 2, 3]},
        variants={"impl": ["plain", "tiled"]},
        knobs={"block": [16, 64]},
        constraint=lambda n: n < 3,
    )
    def scaled(n, impl, block=64):
        seconds = n * block / (1 if impl == "plain" else 4)
        return abreast.Work(abreast.Timed, args=(seconds, n), items=n * 64, flops=n * 64e9, bytes=n * 32e9)
"""


def write_suite(text):
    write(".", {"benchmarks/bench_it.py": text})


@pytest.mark.full
def test_rows_hold_every_size_and_variant():
    write_suite(SUITE)
    run = abreast.run()
    assert [(row["id"], row["case"], row["variant"], row["verdict"]) for row in run.rows] == [
        ("bench_it.py::scaled[n=1,impl=plain]", "scaled[n=1]", "plain", None),
        ("bench_it.py::scaled[n=1,impl=tiled]", "scaled[n=1]", "tiled", "better"),
        ("bench_it.py::scaled[n=2,impl=plain]", "scaled[n=2]", "plain", None),
        ("bench_it.py::scaled[n=2,impl=tiled]", "scaled[n=2]", "tiled", "better"),
    ]
    metrics = run.rows[3]["metrics"]
    assert [metrics["time"][key] for key in ("mean", "median", "p99", "stdev", "ratio")] == pytest.approx(
        [32, 32, 32, 0, 0.25]
    )
    assert [metrics[name]["value"] for name in ("items_per_s", "gflop_per_s", "gb_per_s")] == pytest.approx([4, 4, 2])
    assert metrics["items_per_s"]["ratio"] == pytest.approx(4)
    samples = run.samples[3]
    assert set(samples["seconds"]) == {32}
    assert samples["round"] == sorted(samples["round"])
    assert samples["use"].count("kept") == metrics["time"]["calls"]
    assert run.to_pandas()["time.mean"].tolist() == pytest.approx([64, 16, 128, 32])
    assert run.exit_status == 0


@pytest.mark.full
def test_the_printed_the_written_and_the_stored_run_are_equal(tmp_path):
    write_suite(SUITE)
    process = cli("run", "-k", "n=2", "--set", "block=16", "--metadata", "pr=7", "--format", "json", "-o", "a/b.json")
    [stored] = tmp_path.glob(".abreast/runs/*.json")
    printed = json.loads(process.stdout)
    assert printed == abreast.open_run("a/b.json").to_dict()
    assert printed == abreast.open_run(stored).to_dict()
    assert printed["metadata"] == {"pr": "7"}
    assert printed["rows"][0]["params"] == {"n": 2, "impl": "plain", "block": 16}
    assert printed["rows"][0]["metrics"]["time"]["mean"] == pytest.approx(32)


def test_the_api_prints_nothing(capfd):
    write_suite("import abreast\nprint('loud')\n@abreast.benchmark\ndef loud(): return lambda: print('louder')")
    assert abreast.run(smoke=True).exit_status == 0
    assert capfd.readouterr() == ("", "")


def test_a_smoke_test_calls_once_and_generators_clean_up(tmp_path):
    write_suite("""
        import abreast

        def log(event):
            with open("log", "a") as file:
                print(event, file=file)

        @abreast.benchmark
        def logged(device="cpu"):
            log(device)
            yield lambda: log("call")
            log("done")
    """)
    row = only(abreast.run(smoke=True, device="cuda:1"), "default")
    assert row["status"] == "ok"
    assert row["metrics"] == {}
    assert (tmp_path / "log").read_text().split() == ["cuda:1", "call", "done"]


@pytest.mark.full
def test_asynchronous_work_is_waited_for():
    write_suite("""
        import abreast, asyncio, time
        from concurrent.futures import ThreadPoolExecutor

        @abreast.benchmark
        async def coroutine():
            loop = asyncio.get_running_loop()

            async def work():
                assert asyncio.get_running_loop() is loop
                await asyncio.sleep(0.01)

            yield work

        @abreast.benchmark
        def future():
            with ThreadPoolExecutor() as pool:
                yield lambda: [pool.submit(time.sleep, 0.01)]
    """)
    assert [row["metrics"]["time"]["min"] >= 0.0099 for row in abreast.run(threshold=0.9).rows] == [True, True]


def test_sides_that_run_out_of_memory_together_take_turns():
    write_suite("""
        import abreast, fcntl

        @abreast.benchmark(variants={"cost": [1, 2]})
        def large(cost):
            with open("memory", "w") as memory:
                try:
                    fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    raise RuntimeError("CUDA out of memory") from None
                yield lambda: abreast.Timed(cost, "result")
    """)
    row = only(abreast.run(), "2")
    assert row["verdict"] == "worse"
    assert row["outputs"] == "match"
    assert "one at a time" in row["notes"][0]


def test_the_idle_side_is_paused():
    write_suite("""
        import abreast, os, pathlib, psutil

        @abreast.benchmark(variants={"me": "a b".split()})
        def watch(me):
            def work():
                siblings = [p for p in psutil.Process().parent().children() if "serve" in str(p.cmdline())]
                return abreast.Timed(1, sorted(p.status() == "stopped" for p in siblings))
            return abreast.Work(work, reference=lambda: [False, True])
    """)
    assert [row["outputs"] for row in abreast.run(smoke=True).rows] == ["match", "match"]


@pytest.mark.full
def test_time_runs_out_with_what_was_measured():
    write_suite("""
        import abreast, time

        @abreast.benchmark(params={"n": range(100)})
        def slow(n):
            return lambda: time.sleep(0.05)
    """)
    run = abreast.run(max_time="4s")
    assert run.ending == "out of time"
    assert run.seconds < 10
    assert run.exit_status == 3
    assert "Allow more time" in repr(run)
    assert {(row["status"], row["reason"]) for row in run.rows} == {
        ("ok", None),
        ("skipped", "--max-time ran out before this case was measured."),
    }


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("return 5", "failed", "must return the work to time"),
        ("return abreast.Work(abs, args=5)", "failed", "Write args=(x,)"),
        ("return lambda: abreast.Timed(-1)", "failed", "cannot be -1"),
        ("raise abreast.Skip('no GPU')", "skipped", "no GPU"),
        ("raise ValueError('\\udc80')", "failed", "ValueError: \\udc80"),
    ],
)
def test_mistakes_in_a_benchmark(body, status, reason):
    write_suite(f"import abreast\n@abreast.benchmark\ndef it():\n    {body}")
    row = only(abreast.run(), "default")
    assert row["status"] == status
    assert reason in row["reason"]


def test_awkward_parameters_get_stable_distinct_names():
    write_suite("""
        import abreast, numpy

        @abreast.benchmark(params={"x": [object(), object(), numpy.float32, numpy.ones((2, 3)), (1, 2), float("nan")]})
        def it(x):
            return int
    """)
    labels = ["<object>", "<object>#2", "float32", "2x3", [1, 2], "nan"]
    assert [row["params"]["x"] for row in abreast.run(smoke=True).rows] == labels


def test_every_setting_of_a_suite_is_a_keyword():
    keywords = inspect.signature(abreast.run).parameters
    assert set(Settings._fields) - set(keywords) == {"goldens", "golden_size", "goldens_size"}


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(abreast.UsageError, match="Did you mean 'threshold'"):
        abreast.run(treshold="5%")


def test_a_config_of_models_gets_only_the_settings_that_were_given(monkeypatch, caplog):
    monkeypatch.setattr(abreast, "model", lambda config, **keywords: (config, keywords))
    with caplog.at_level(logging.INFO, "abreast"):
        config, keywords = abreast.run("models.yaml", smoke=False, device="cpu")
    assert config == "models.yaml"
    assert keywords == {"python": None, "progress": None, "smoke": False, "device": "cpu"}
    assert "models.yaml is a config of models" in caplog.text

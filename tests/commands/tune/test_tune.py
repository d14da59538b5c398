"""`abreast tune` on benchmarks. Work that returns `Timed` gives exact figures from real workers."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from helpers import cli, write

import abreast
from abreast.worker import winners

pytestmark = pytest.mark.full  # Each test starts tens of worker processes.

EXAMPLES = Path(__file__).parents[3] / "examples"


def write_benchmark(body, knobs="{'tile': range(1, 9)}", arguments="tile=1", options=""):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    head = "import abreast, itertools, os, pathlib, time\nfrom abreast import Timed, Work\n"
    Path("bench_it.py").write_text(f"{head}@abreast.benchmark(knobs={knobs}, {options})\ndef it({arguments}):\n{lines}")


def outcomes(run):
    return {trial["knobs"]["tile"]: trial["outcome"] for trial in run.searches[0]["trials"]}


def winning_row(run):
    return next(row for row in run.rows if row["knobs"] == run.best["it"])


def test_the_command_finds_reports_and_keeps_the_winner():
    write_benchmark(
        "return lambda: Timed(1 + abs(tile - 5) + (kind is not float) / 2, 7)",
        "{'tile': range(1, 9), 'kind': [int, float]}",
        "kind, tile=1",
    )
    process = cli("tune", "--trials", "99", "-o", "r.json", "-o", "r.html", "-o", "r.xlsx")
    printed = " ".join(process.stdout.split())
    assert process.returncode == 0
    assert "16 trials by surrogate" in printed
    assert "which knobs mattered" in printed
    assert "The best for it is tile=5, kind=float, at 1.00 s: 5.50× as fast as the default (5.50 to 5.50)" in printed
    run = abreast.open_run("r.json")
    assert run.best == {"it": {"tile": 5, "kind": "float"}}
    assert next(iter(run.searches[0]["importance"])) == "tile"
    assert len(run.rows) == 4
    assert run.rows[0]["variant"] == "default"
    assert abreast.tuned("it") == run.best["it"]
    assert "it: best so far" in Path("r.html").read_text()
    assert any(sheet._charts for sheet in openpyxl.load_workbook("r.xlsx"))
    assert run.to_dict() == json.loads(Path("r.json").read_text())


def test_each_fault_fails_its_own_trial(caplog):
    caplog.set_level(logging.INFO, "abreast")
    body = """
if tile == 2: raise ValueError("no such tile")
if tile == 3: os.abort()
if tile == 4: time.sleep(99)
if tile == 5: return lambda: Timed(0.01, 8)
if tile == 6:
    calls = itertools.count()
    return lambda: Timed(0.01, 7) if next(calls) < 11 else time.sleep(99)
if tile == 7: raise abreast.Skip("not here")
return lambda: Timed({1: 2, 8: 1, 9: 9}[tile], 7)"""
    write_benchmark(body, "{'tile': range(1, 10)}")
    run = abreast.tune(strategy="grid", timeout=1, setup_timeout=2)
    kinds = ["ok", "error", "crash", "set-up timeout", "wrong output", "timeout", "skipped", "ok", "dropped"]
    assert outcomes(run) == dict(enumerate(kinds, 1))
    assert run.best == {"it": {"tile": 8}}
    assert run.exit_status == 0
    assert "no such tile" in repr(run)
    assert "The trial tile=9 is dropped, because it is steady" in caplog.text


def test_a_wrong_default_is_not_the_standard_where_there_is_a_reference():
    write_benchmark("return Work(lambda: Timed(tile, tile > 1), reference=lambda: True)", "{'tile': [1, 2, 3]}")
    run = abreast.tune()
    assert outcomes(run)[1] == "wrong output"
    assert run.best["it"] == {"tile": 2}
    assert "as fast as" not in repr(run)


def test_a_search_in_which_nothing_works_fails():
    write_benchmark("1 / 0", "{'tile': [1, 2]}")
    run = abreast.tune()
    assert run.exit_status == 3
    assert run.best == {}
    assert "No configuration of it worked" in repr(run)


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1]])
def test_the_winner_does_not_depend_on_order_on_a_machine_that_warms_up(order):
    body = """
calls = itertools.count()
def work():
    with open("clock", "a") as clock:
        clock.write(".")
        machine = 1 + 3 * max(0, 1 - clock.tell() / 150)
    return Timed(machine * (1 + abs(tile - 2) / 10) * (3 if next(calls) < 8 else 1))
return work"""
    write_benchmark(body.replace("Timed(machine", "time.sleep(0.003) or Timed(machine"), f"{{'tile': {order}}}", "tile")
    run = abreast.tune(strategy="grid")
    assert min(run.searches[0]["trials"], key=lambda trial: trial["value"])["knobs"] == run.best["it"] == {"tile": 2}


def test_luck_in_the_search_is_not_reported():
    body = """
is_first = not (seen := pathlib.Path(f"seen{tile}")).exists()
seen.touch()
return lambda: Timed(0.1 if tile == 3 and is_first else {1: 4, 2: 2, 3: 3}[tile])"""
    write_benchmark(body, "{'tile': [1, 2, 3]}")
    run = abreast.tune(strategy="grid")
    assert min(trial["value"] for trial in run.searches[0]["trials"]) == pytest.approx(0.1)
    assert run.best["it"] == {"tile": 2}
    assert winning_row(run)["metrics"]["time"]["ratio"] == pytest.approx(0.5)


def test_inputs_are_restored_and_no_buffer_is_shared():
    body = """
import numpy as np
out = it.__dict__.setdefault("buffer", np.zeros(4))
def work(x):
    is_fresh = x[0] < 1
    x += 1
    part = {1: slice(4), 2: slice(2), 3: slice(2, 4), 4: slice(4)}[tile]
    out[part] = x[part]
    return Timed((5 - tile / 2) if is_fresh else 99, out)
return Work(work, (np.random.default_rng().random(4),))"""
    write_benchmark(body, "{'tile': [1, 2, 3, 4]}")
    run = abreast.tune(strategy="grid")
    assert outcomes(run) == {1: "ok", 2: "wrong output", 3: "wrong output", 4: "ok"}
    assert winning_row(run)["metrics"]["time"]["mean"] == pytest.approx(3)


def test_a_winner_holds_for_its_source_toolchain_and_device(monkeypatch, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    about = "Metadata-Version: 2.1\nName: kiln\nVersion: {}\n"
    write(site, {"kiln.py": "", "kiln.dist-info/top_level.txt": "kiln", "kiln.dist-info/METADATA": about.format(1)})
    monkeypatch.syspath_prepend(site)
    sources = {"lib.py": "BEST = 2", "kernel.cu": "// one"}
    write(".", sources)
    body = (
        f"import sys; sys.path.append({str(site)!r}); import kiln, lib\nreturn lambda: Timed(1 + abs(tile - lib.BEST))"
    )
    write_benchmark(body, "{'tile': [1, 2]}", "n, tile=1", "params={'n': [4]}")
    abreast.tune()
    assert abreast.tuned("it", {"n": 4}) == {"tile": 2}
    assert abreast.tuned("it", {"n": 5}) is None
    for name in sources:
        write(".", {name: "BEST = 1"})
        assert abreast.tuned("it", {"n": 4}) is None
        write(".", sources)
    with monkeypatch.context() as other:
        other.setattr(winners, "device", lambda device=winners.device(): device | {"gpus": ["another"]})  # noqa: B008
        assert abreast.tuned("it", {"n": 4}) is None
    assert abreast.tuned("bench_it.py::it", {"n": 4}) == {"tile": 2}
    assert abreast.tune().searches[0]["resumed"] == 2
    write(site, {"kiln.dist-info/METADATA": about.format(2)})
    assert abreast.tuned("it", {"n": 4}) is None
    assert abreast.tune().searches[0]["resumed"] == 0


def test_a_killed_search_resumes():
    write_benchmark("open('set-ups', 'a').write(f'{tile} ')\nreturn lambda: Timed(tile)", "{'tile': range(1, 500)}")
    process = subprocess.Popen([sys.executable, "-m", "abreast", "tune", "--trials", "400"], stderr=subprocess.DEVNULL)
    while sum(file.read_text().count("\n") for file in Path().glob(".abreast/trials/*")) < 6:
        assert process.poll() is None
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    [log] = Path().glob(".abreast/trials/*")
    done = log.read_text().count("\n")
    log.write_text(log.read_text() + '\n{"knobs": {"ti')
    [search] = abreast.tune(trials=done + 2).searches
    assert search["resumed"] == done
    assert len({trial["knobs"]["tile"] for trial in search["trials"]}) == done + 2
    assert abreast.tune(trials=1, fresh=True).searches[0]["resumed"] == 0


def test_a_size_starts_from_its_neighbours_even_where_its_default_is_forbidden():
    options = "params={'n': [64, 32]}, constraint=lambda n, tile: tile <= n"
    write_benchmark("return lambda: Timed(tile)", "{'tile': range(1, 33)}", "n, tile=64", options)
    first, second = abreast.tune(trials=4).searches
    assert second["trials"][0]["knobs"] == min(first["trials"], key=lambda trial: trial["value"])["knobs"]


def test_set_ups_overlap_each_other_and_never_a_timing():
    body = """
note = lambda word: open("events", "a").write(word + " ")
note("begin"); time.sleep(0.3); note("end")
calls = itertools.count()
return lambda: Timed(tile, (next(calls) > 1 and note("timed")) * 0)"""
    write_benchmark(body, "{'tile': range(1, 8)}")
    abreast.tune(jobs=3, strategy="grid")
    active = 0
    events = Counter()
    for word in Path("events").read_text().split():
        active += {"begin": 1, "end": -1}.get(word, 0)
        events[word, active] += 1
    assert events["begin", 3]
    assert {active for word, active in events if word == "timed"} == {0}


def test_each_metric_has_its_own_winner():
    body = """
sizes = iter([abs(tile - 2) * 30 << 20])  # Allocating in every call would make the test slow.
return Work(lambda: Timed(tile, len(b'x' * next(sizes, 0)) * 0), items=tile**2)"""
    write_benchmark(body, "{'tile': [1, 2, 3]}")
    best_tiles = [abreast.tune(metric=name).best["it"]["tile"] for name in ("time", "peak_memory", "items_per_s")]
    assert best_tiles == [1, 2, 3]
    with pytest.raises(abreast.UsageError, match="flops"):
        abreast.tune(metric="gflop_per_s")


def test_run_takes_the_first_of_each_kind_of_knob_and_set_fixes_one():
    knobs = "{'a': abreast.Float(1, 2), 'b': abreast.Permutation('xy'), 'tile': lambda a: [int(a) + 2, 1]}"
    write_benchmark("assert b in [('x', 'y'), ('y', 'x')]\nreturn lambda: Timed(a * tile)", knobs, "a, b, tile")
    assert abreast.run().rows[0]["metrics"]["time"]["mean"] == pytest.approx(3)
    assert abreast.tune(set={"a": 2}).best["it[a=2]"]["tile"] == 1


def test_roofline(monkeypatch):
    write_benchmark(
        "return Work(lambda: Timed(0.5), flops=flops, bytes=1e9)", "{}", "flops", "params={'flops': [1e6, 1e13]}"
    )
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(Path("cache").resolve()))
    monkeypatch.setattr("abreast.commands.shared.roofline._MAX_BUSY_SHARE", -9)
    busy = abreast.run()
    assert "bound" not in busy.rows[0]
    assert "too busy" in busy.notes[0]
    monkeypatch.setattr("abreast.commands.shared.roofline._MAX_BUSY_SHARE", 9)
    run = abreast.run()
    moving, computing = run.rows
    assert moving["bound"]["limit"] == "memory"
    assert computing["bound"]["limit"] == "compute"
    assert 1e8 < moving["bound"]["bytes_per_s"] < 1e13
    assert 1e8 < moving["bound"]["flop_per_s"] < 1e14
    shares = [row["metrics"]["share_of_bound"]["value"] for row in run.rows]
    assert shares == pytest.approx([2e11 / moving["bound"]["bytes_per_s"], 2e15 / moving["bound"]["flop_per_s"]])
    run.save("r.html")
    assert "Roofline, float32" in Path("r.html").read_text()


def test_the_iree_example():
    write(".", {"bench_iree.py": (EXAMPLES / "kernels/bench_iree.py").read_text()})
    run = abreast.run(
        smoke=True, select=["[n=128,dtype=float64", "[side=16,dtype=float32", "[n=256,dtype=float32", "tiled_"]
    )
    assert Counter((row["status"], row["outputs"]) for row in run.rows) == {("ok", "match"): 17}


def test_no_winner_where_trials_disagree_and_none_is_known_to_be_right():
    write_benchmark(
        "return lambda: Timed(1 / tile, tile < 4)", "{'tile': [1, 2, 3, 4]}", options="constraint=lambda tile: tile > 1"
    )
    run = abreast.tune()
    assert run.best == {}
    assert abreast.tuned("it") is None
    assert run.exit_status == 3
    assert "disagree" in repr(run)


def test_a_wrong_variant_is_not_tuned():
    write_benchmark(
        "return lambda: Timed(tile, way == 'mine')", "{'tile': [1, 2]}", "way, tile", "variants={'way': ['np', 'mine']}"
    )
    run = abreast.tune(select="mine")
    assert run.best == {}
    assert run.exit_status == 3
    assert "Against np" in repr(run)


def test_a_candidate_that_goes_wrong_after_a_few_calls_loses():
    write_benchmark(
        "calls = itertools.count()\nreturn lambda: Timed(1 / tile, tile < 3 or next(calls) < 4)", "{'tile': [1, 2, 3]}"
    )
    assert abreast.tune().best["it"] == {"tile": 2}


def test_a_run_that_is_out_of_time_leaves_the_winner_alone(monkeypatch):
    write_benchmark("time.sleep(float(os.environ.get('PAUSE', 0)))\nreturn lambda: Timed(1 / tile)", "{'tile': [1, 2]}")
    abreast.tune()
    monkeypatch.setenv("PAUSE", "0.7")
    run = abreast.tune(max_time=4)
    assert run.ending == "out of time"
    assert run.best == {}
    assert abreast.tuned("it") == {"tile": 2}


def test_trials_are_not_resumed_past_an_edit_or_a_raised_limit():
    write_benchmark("if tile == 2: import fast\nreturn lambda: Timed(1 / tile)", "{'tile': [1, 2]}")
    write(".", {"fast.py": "1 / 0"})
    assert outcomes(abreast.tune())[2] == "error"
    write(".", {"fast.py": "import time; time.sleep(1)"})
    assert [outcomes(abreast.tune(setup_timeout=limit, threshold=0.5))[2] for limit in (0.5, 30)] == [
        "set-up timeout",
        "ok",
    ]
    write(".", {"fast.py": "open('bench_it.py', 'a').write(' ')"})
    with pytest.raises(abreast.AbreastError, match="changed during the search"):
        abreast.tune()


def test_trials_read_the_time_of_real_calls_of_any_length():
    body = (
        "def spin(end):\n    while time.thread_time() < end: pass\nreturn lambda: spin(time.thread_time() + tile / 1e6)"
    )
    write_benchmark(f"import time\n{body}", "{'tile': [1500, 600, 150, 20]}")
    trials = abreast.tune(strategy="grid", threshold="30%").searches[0]["trials"]
    assert [trial["value"] * 1e6 for trial in trials[1:]] == pytest.approx([1500, 600, 150, 20], rel=0.5)


def test_a_trials_rare_slow_calls_count():
    body = "calls = itertools.count(1)\nreturn lambda: Timed({1: 8, 5: 2}.get(tile) or (1 if next(calls) % 5 else 100))"
    write_benchmark(body, "{'tile': range(1, 6)}")
    assert abreast.tune(strategy="grid").best == {"it": {"tile": 5}}


def test_a_result_that_cannot_be_compared_does_not_win():
    write_benchmark("return lambda: Timed(1 / tile, map(abs, [1]) if tile == 3 else [1])", "{'tile': [1, 2, 3]}")
    run = abreast.tune(strategy="grid")
    assert outcomes(run)[3] == "wrong output"
    assert run.best == {"it": {"tile": 2}}


def test_a_saved_timeout_is_tried_again_only_if_its_limit_is_different_or_unknown():
    write_benchmark("if tile == 2: time.sleep(99)\nreturn lambda: Timed(tile)", "{'tile': [1, 2]}")

    def resumed_trials():
        return abreast.tune(setup_timeout=1).searches[0]["resumed"]

    assert resumed_trials() == 0
    assert resumed_trials() == 2
    [log] = Path().glob(".abreast/trials/*")
    log.write_text(log.read_text().replace(',"timeout":1.0', ""))  # as earlier releases wrote it
    assert resumed_trials() == 1

"""Exporting winners, and looking them up."""

import json
import math
from pathlib import Path

import openpyxl
import pytest
from helpers import cli, write

import abreast
from abreast.commands.tune import export
from abreast.commands.tune.result import TuneRun
from abreast.results.row import new_metric, new_row
from abreast.worker import winners


def winner(params, tile, **fields):
    device = {"cpu": winners.device()["cpu"]}
    about = {"file": "bench.py", "benchmark": "matmul", "metric": "time", "device": device}
    return about | {"params": params, "knobs": {"tile": tile}} | fields


@pytest.fixture
def file():
    shapes = [({"n": 256, "dtype": "f32"}, 8), ({"n": 4096, "dtype": "f32"}, 64), ({"n": 1000, "dtype": "f16"}, 32)]
    export.add_winners(Path("winners.json"), [winner(*shape) for shape in shapes])
    return Path("winners.json")


@pytest.mark.parametrize(("n", "tile"), [(256, 8), (1000, 8), (1100, 64), (10**400, 64)])
def test_the_nearest_shape_has_the_same_dtype(file, n, tile):
    assert abreast.tuned("matmul", {"dtype": "f32", "n": n}, file=file, nearest=True) == {"tile": tile}


@pytest.mark.parametrize(
    ("name", "params", "options", "reason"),
    [
        ("matmol", {}, {}, "never tuned. Did you mean 'matmul'"),
        ("matmul", {"n": 300, "dtype": "f32"}, {}, "The closest has {'n': 256"),
        ("matmul", {"n": 256, "dtype": "f64"}, {"nearest": True}, "No case has the params"),
        ("matmul", {"n": 256}, {"nearest": True}, "No case has the params"),
        ("matmul", {"n": 256, "dtype": "f32"}, {"metric": "peak_memory"}, "tuned for time, and not for peak_memory"),
    ],
)
def test_a_missing_winner_has_a_reason(file, name, params, options, reason):
    assert abreast.tuned(name, params, file=file, **options) is None
    with pytest.raises(abreast.UsageError, match=reason):
        abreast.tuned(name, params, file=file, required=True, **options)


def test_one_file_serves_several_machines():
    file = Path("winners.json")
    export.add_winners(file, [winner({}, 1, device={"cpu": "another"})])
    with pytest.raises(abreast.UsageError, match="other hardware: cpu another, not"):
        abreast.tuned("matmul", file=file, required=True)
    export.add_winners(file, [winner({}, 2)])
    export.add_winners(file, [winner({}, 3)])
    assert abreast.tuned("matmul", file=file) == {"tile": 3}
    assert len(winners.read_export(file)) == 2


def test_a_file_that_an_editor_saved_again(file):
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert abreast.tuned("matmul", {"n": 256, "dtype": "f32"}, file=file) == {"tile": 8}


@pytest.mark.parametrize(
    "text", ["", "[]", '{"name": "app"}', '{"format": "abreast-winners", "version": 1, "winners": [{}]}']
)
def test_another_file_is_neither_read_nor_overwritten(text):
    Path("other.json").write_text(text)
    with pytest.raises(abreast.UsageError, match="not a file of winners"):
        abreast.tuned("matmul", file="other.json")
    with pytest.raises(abreast.UsageError, match="not a file of winners"):
        abreast.tune(lambda tile: tile, {"tile": [1]}, export="other.json")
    assert Path("other.json").read_text() == text


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 10**400], ids=["nan", "inf", "-inf", "huge"])
def test_a_special_value_is_searched_saved_and_returned(special):
    def cost(fill, tile):
        return 10 * (repr(fill) != repr(special)) + tile

    space = {"fill": [0.0, special, -1.0], "tile": range(1, 4)}
    abreast.tune(cost, space, trials=9, log="trials.jsonl")
    run = abreast.tune(cost, space, trials=9, log="trials.jsonl", export="winners.json")
    run.save("run.xlsx")
    assert run.searches[0]["resumed"] == 9
    assert json.loads(run.render("json"))["best"] == run.best
    assert repr(abreast.tuned("cost", file="winners.json")) == repr({"fill": special, "tile": 1})


def test_the_workbook_lists_every_trial():
    abreast.tune(lambda tile, kind: 1 / (tile - 2), {"tile": [1, 2, 4], "kind": ["=a"]}, strategy="grid").save(
        "run.xlsx"
    )
    heading, *trials = openpyxl.load_workbook("run.xlsx")["Trials"].values
    assert heading[:6] == ("case", "trial", "tile", "kind", "outcome", "estimate")
    assert [trial[1:6] for trial in trials] == [
        (1, 1, "=a", "ok", -1),
        (2, 2, "=a", "error", None),
        (3, 4, "=a", "ok", 0.5),
    ]


def test_each_cause_of_failure_is_shown():
    def cost(tile):
        if tile > 2:
            raise MemoryError(f"{tile} is too large") if tile > 3 else ValueError("odd")
        return tile

    text = " ".join(repr(abreast.tune(cost, {"tile": range(1, 7)}, strategy="grid")).split())
    assert "3 such as tile=4: MemoryError: 4 is too large" in text
    assert "tile=3: ValueError: odd" in text


def test_a_tie_with_the_winner_is_named():
    def row(tile, ratio, interval):
        time = new_metric("time", mean=ratio) | {"ratio": ratio, "interval": interval, "verdict": "better"}
        return new_row("it", {"time": time}, variant=f"tile={tile}", knobs={"tile": tile}, baseline=False)

    default = new_row("it", {"time": new_metric("time", mean=1.0)}, knobs={"tile": 1})
    rows = [default, row(2, 0.43, [0.36, 0.5]), row(3, 0.435, [0.43, 0.44]), row(4, 0.7, [0.69, 0.71])]
    search = {"case": "it", "metric": "time", "unit": "s", "better": "lower", "trials": [], "importance": {}}
    run = TuneRun(started="", ending="complete", rows=rows, best={"it": {"tile": 2}}, searches=[search])
    assert run.report().closing.endswith("That ties with tile=3.")


@pytest.mark.full
def test_an_exported_winner_needs_neither_the_project_nor_its_source(monkeypatch, tmp_path):
    benchmark = """
        import abreast

        @abreast.benchmark(params={"n": [64]}, knobs={"tile": [1, 2]})
        def kernel(n, tile=1):
            return lambda: abreast.Timed(1 / tile, 7)
    """
    write(".", {"bench_it.py": benchmark})
    done = cli("tune", "--strategy=grid", "--export", "package/winners.json")
    assert done.returncode == 0, done.stderr
    assert abreast.tuned("kernel", {"n": 100}, nearest=True) == {"tile": 2}

    write(".", {"bench_it.py": benchmark + "# An edit."})
    with pytest.raises(abreast.UsageError, match=r"have changed since the case was tuned: bench_it\.py"):
        abreast.tuned("kernel", {"n": 64}, required=True)
    monkeypatch.chdir(tmp_path.parent)
    assert abreast.tuned("kernel", {"n": 64}, file=tmp_path / "package/winners.json") == {"tile": 2}

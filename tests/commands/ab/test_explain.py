"""`abreast ab --explain`."""

from pathlib import Path

import pytest
from helpers import COST_BENCHMARK, only, pyproject

import abreast
from abreast.commands.ab import profiling
from abreast.common.errors import OutOfTime

PYTHON = """
import json
def parse(): return [json.loads("[1, 2]") for _ in range(300)]
def planted(): return json.dumps(list(range({} * 3000)))
def work(): parse(), planted()
"""
TORCH = """
import torch
torch.set_num_threads(1)
class Planted(torch.nn.Module):
    def forward(self, x):
        for _ in range({}): x = x.sort().values.flip(0)
        return x
model, x = torch.nn.Sequential(torch.nn.Linear(128, 128), Planted()), torch.randn(128, 128)
def work(): model(x)
"""


@pytest.mark.parametrize(
    ("library", "first"),
    [
        (PYTHON, {"function": "planted (lib.py)"}),
        (TORCH, {"function": "Planted.forward (lib.py)", "operator": "aten::sort"}),
    ],
    ids=["python", "torch"],
)
@pytest.mark.full
def test_explain_ranks_the_planted_function_first(repo, library, first):
    if library is PYTHON:
        repo.write({"pyproject.toml": pyproject()})
    repo.change(COST_BENCHMARK.replace("abreast.Timed(lib.COST)", "lib.work()"), library.format(1), library.format(12))
    run = abreast.ab(base="HEAD", explain=True, threshold="30%")
    assert {growth["kind"]: growth["name"] for growth in reversed(only(run)["explanation"])} == first
    for name in ("run.md", "run.html"):
        run.save(name)
        assert "Functions that grew: " in Path(name).read_text()
    assert "Functions that grew: " in repr(run)


@pytest.mark.full
def test_explain_sees_rare_calls_and_past_a_rename(repo):
    library = """
        import itertools, time
        calls = itertools.count()
        def {}(): time.sleep(0.01)
        def flush(): time.sleep({})
        def work(): {}(), next(calls) % 5 or flush()
    """
    benchmark = "import abreast, lib\n@abreast.benchmark\ndef it(): return lib.work"
    repo.change(benchmark, library.format("old", 0, "old"), library.format("new", 0.04, "new"))
    run = abreast.ab(explain=True, threshold="20%")
    assert [growth["name"] for growth in only(run)["explanation"]][:1] == ["flush (lib.py)"]


@pytest.mark.full
def test_ctrl_c_during_profiling_keeps_the_finished_timings(repo):
    def interrupt(progress):
        if progress.case.startswith("Profiling"):
            raise KeyboardInterrupt

    repo.change(COST_BENCHMARK, "COST = 1", "COST = 2")
    with pytest.raises(abreast.Interrupted) as interrupted:
        abreast.ab(explain=True, progress=interrupt)
    assert interrupted.value.run.ending == "complete"
    assert only(interrupted.value.run)["verdict"] == "worse"


@pytest.mark.full
def test_running_out_of_time_during_profiling_adds_a_note(repo, monkeypatch):
    def run_out_of_time(*_):
        raise OutOfTime

    monkeypatch.setattr(profiling, "_profile", run_out_of_time)
    repo.change(COST_BENCHMARK, "COST = 1", "COST = 2")
    run = abreast.ab(explain=True)
    assert run.ending == "complete"
    assert run.note_codes == ["not-profiled"]

"""Bisection on real repositories."""

import json
import logging
import os
from pathlib import Path

import pytest
from helpers import COST_BENCHMARK, cli, make_wheel, write

import abreast
from abreast.commands.bisect.probes import ProbeRunner
from abreast.common.errors import OutOfTime


def history(repo, texts, benchmark=COST_BENCHMARK):
    repo.write({"benchmarks/bench_it.py": benchmark})
    return [repo.commit({"lib.py": f"{text}\n# {number}"}) for number, text in enumerate(texts)]


@pytest.mark.full
def test_two_culprits_and_a_broken_stretch(repo):
    commits = history(
        repo, ["COST = 1"] * 3 + ["COST = 2"] * 2 + ["COST = ("] * 3 + ["COST = 2"] * 2 + ["COST = 3"] * 2
    )
    done = cli("bisect", commits[0], "HEAD", "-o", "run.json", "-o", "run.html")
    culprits = [
        (culprit["commit"], culprit["case"], culprit["metric"], round(culprit["ratio"], 6))
        for culprit in json.loads(Path("run.json").read_text())["culprits"]
    ]
    assert done.returncode == 0
    assert culprits == [(commits[3], "cost", "time", 2), (commits[10], "cost", "time", 1.5)]
    assert f"The change came with {commits[3][:7]}, {commits[10][:7]}." in done.stdout


@pytest.mark.full
def test_cases_that_share_a_culprit_share_its_search(repo):
    benchmark = COST_BENCHMARK.replace("k\n    def cost()", "k(params={'n': range(9)})\n    def cost(n)")
    commits = history(
        repo, ["COST = [1, 1]", "COST = [2, 1]", "COST = [2, 3]"], benchmark.replace("COST", "COST[n % 2]")
    )
    stages = []
    run = abreast.bisect(commits[0], "HEAD", progress=stages.append)
    assert sorted((culprit["case"], culprit["commit"]) for culprit in run.culprits) == [
        (f"cost[n={n}]", commits[1 + n % 2]) for n in range(9)
    ]
    assert sum(stage.case.startswith("Comparison") for stage in stages) <= 9


@pytest.mark.full
def test_outputs_that_share_a_culprit_share_its_search_and_a_second_change_is_still_found(repo):
    benchmark = COST_BENCHMARK.replace("k\n    def cost()", "k(params={'n': range(9)})\n    def cost(n)")
    texts = ["OUT = [0, 0]"] * 2 + ["OUT = [1, 1]"] * 2 + ["OUT = [1, 2]"]
    commits = history(repo, texts, benchmark.replace("lib.COST", "1, lib.OUT[n == 8]"))
    stages = []
    run = abreast.bisect(commits[0], "HEAD", smoke=True, progress=stages.append)
    assert sorted((culprit["case"], commits.index(culprit["commit"])) for culprit in run.culprits) == [
        *((f"cost[n={n}]", 2) for n in range(9)),
        ("cost[n=8]", 4),
    ]
    assert sum(stage.case.startswith("Comparison") for stage in stages) <= 22


@pytest.mark.full
def test_a_culprit_among_broken_builds_is_a_range(repo):
    commits = history(repo, ["COST = 1", "COST = 1", "(", "(", "COST = 2", "COST = 2"])
    run = abreast.bisect(commits[0], "HEAD", build="python -c 'import lib'")
    assert [(culprit["commit"], culprit["suspects"]) for culprit in run.culprits] == [(None, commits[2:5])]
    assert "cannot be built or run" in " ".join(repr(run).split())


@pytest.mark.full
def test_ends_that_are_alike_name_no_commit(repo):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 1"])
    run = abreast.bisect(commits[0], "HEAD")
    assert run.culprits == []
    assert run.exit_status == 0
    assert "no commit is named" in repr(run)
    with pytest.raises(abreast.UsageError, match="not an ancestor"):
        abreast.bisect("HEAD", commits[0])


@pytest.mark.full
def test_a_merge_is_followed_into_its_branch(repo):
    [good] = history(repo, ["COST = 1"])
    repo.git("checkout", "-qb", "topic")
    branch = history(repo, ["COST = 1\n", "COST = 2", "COST = 2"])
    repo.git("checkout", "-q", "main")
    repo.commit({"other.py": ""})
    repo.git("merge", "-q", "--no-edit", "topic")
    repo.commit({"other.py": "#"})
    assert [culprit["commit"] for culprit in abreast.bisect(good, "HEAD").culprits] == [branch[1]]


@pytest.mark.full
@pytest.mark.parametrize(
    ("metric", "after"),
    [("outputs", "2"), ("peak_memory", "len(b'x' * 2**26) * 0"), ("timeout", "__import__('time').sleep(99)")],
)
def test_other_kinds_of_change(repo, metric, after):
    benchmark = COST_BENCHMARK.replace("lib.COST", "1, lib.f()")
    commits = history(repo, ["f = lambda: 0"] * 2 + [f"f = lambda: {after}"] * 2, benchmark)
    run = abreast.bisect(commits[0], "HEAD", timeout=1.5)
    assert [(culprit["commit"], culprit["metric"]) for culprit in run.culprits] == [(commits[2], metric)]
    assert run.exit_status == 0


@pytest.mark.full
def test_published_versions(tmp_path):
    for version in ("1.0", "1.1.dev1", "1.1.dev2", "1.1.dev3", "1.1", "1.2", "2.0"):
        make_wheel("wheels", "lib", version, f"COST = {1 if version in ('1.0', '1.1.dev1') else 2}")
    write(".", {"benchmarks/bench_it.py": COST_BENCHMARK})
    package = "lib --no-index --find-links wheels"
    assert [culprit["commit"] for culprit in abreast.bisect("1", "2.0", package=package).culprits] == ["1.1"]
    assert "The change came with 1.1.dev2." in cli("bisect", "1.0", "2", "--package", f"{package} --pre").stdout
    with pytest.raises(abreast.UsageError, match=r"no lib 1\.3 for this Python"):
        abreast.bisect("1.0", "1.3", package=package)


def test_a_change_of_the_same_size_within_a_second_is_not_run_from_old_bytecode(repo):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK})
    for cost in (1, 2):
        repo.write({"lib.py": f"COST = {cost}"})
        os.utime("lib.py", (4e9 + cost / 10,) * 2)
        assert abreast.run().rows[0]["metrics"]["time"]["mean"] == pytest.approx(cost)


@pytest.mark.full
def test_ab_says_how_to_find_the_commit(repo):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 2"])
    command = " ".join(repr(abreast.ab(base=commits[0])).split()).partition("Find the commit: abreast ")[2]
    output = cli(*command.split()).stdout
    assert f"came with {commits[1][:7]}." in output
    assert "import none" not in output


@pytest.mark.full
def test_an_interrupted_bisection_resumes(repo):
    commits = history(repo, ["COST = 1"] * 5 + ["COST = 2"] * 4)

    def interrupt(progress):
        if progress.case.startswith("Comparison 3"):
            raise KeyboardInterrupt

    with pytest.raises(abreast.Interrupted):
        abreast.bisect(commits[0], "HEAD", progress=interrupt)
    run = abreast.bisect(commits[0], "HEAD")
    assert run.culprits[0]["commit"] == commits[5]
    assert run.notes[-1].startswith("2 of ")
    assert not list(Path(".abreast/bisections").iterdir())


@pytest.mark.full
@pytest.mark.parametrize("by_git", [True, False])
def test_a_reverted_commit_does_not_hide_the_culprit(repo, by_git):
    files = {"lib.py": "import a, b\nCOST = a.X * b.X", "a.py": "X = 1", "b.py": "X = 1"}
    good = repo.commit(files | {"benchmarks/bench_it.py": COST_BENCHMARK})
    undone = repo.commit({"a.py": "X = 2"})
    for number in range(6):
        repo.commit({"notes": str(number)})
    if by_git:
        repo.git("revert", "--no-edit", undone)
    else:
        repo.commit({"a.py": "X = 1.0"})
    cause = repo.commit({"b.py": "X = 2"})
    assert [culprit["commit"] for culprit in abreast.bisect(good, "HEAD").culprits] == [cause]


@pytest.mark.full
@pytest.mark.parametrize("is_slow_first", [True, False])
def test_a_merge_is_not_blamed_for_a_branch_whose_tip_is_broken(repo, is_slow_first):
    [good] = history(repo, ["COST = 1"])
    repo.git("checkout", "-qb", "topic")
    branch = history(repo, [f"COST = {1 + is_slow_first}", "import other\nCOST = 2"])
    repo.git("checkout", "-q", "main")
    repo.commit({"other.py": ""})
    repo.git("merge", "-q", "--no-edit", "topic")
    suspects = branch[:1] if is_slow_first else [branch[1], repo.git("rev-parse", "HEAD")]
    assert [culprit["suspects"] for culprit in abreast.bisect(good, "HEAD").culprits] == [suspects]


@pytest.mark.full
def test_a_bisection_that_runs_out_of_time_is_saved_and_resumes(repo, monkeypatch):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 2"])
    measure = ProbeRunner._measure

    def measure_only_the_ends(runner, preparer, request):
        if request.case_ids:
            raise OutOfTime
        return measure(runner, preparer, request)

    with monkeypatch.context() as patch:
        patch.setattr(ProbeRunner, "_measure", measure_only_the_ends)
        unfinished = abreast.bisect(commits[0], "HEAD")
    assert unfinished.ending == "out of time"
    assert "not finished" in " ".join(repr(unfinished).split())

    run = abreast.bisect(commits[0], "HEAD")
    assert run.culprits[0]["commit"] == commits[1]
    assert run.note_codes == ["resumed"]
    assert run.sides == unfinished.sides


@pytest.mark.full
def test_each_step_of_a_bisection_is_logged(repo, caplog):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 2"])
    with caplog.at_level(logging.INFO, "abreast"):
        abreast.bisect(commits[0], "HEAD")
    assert "Searching for the change in the time of bench_it.py::cost." in caplog.messages
    assert f"{commits[1][:7]} has 100% of the change." in caplog.messages
    assert f"A full comparison confirms the change from {commits[0][:7]} to {commits[1][:7]}." in caplog.messages


def test_a_misspelt_keyword_of_bisect_gets_a_suggestion():
    with pytest.raises(abreast.UsageError, match="max_pairs"):
        abreast.bisect("HEAD~1", "HEAD", max_pair=4)

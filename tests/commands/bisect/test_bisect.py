"""Bisection, on synthetic readings and on real repositories; and `--explain`."""

import json
import os
import random
from pathlib import Path

import pytest
from helpers import COST_BENCHMARK, cli, make_wheel, only, pyproject, write
from hypothesis import given
from hypothesis import strategies as st

import abreast
from abreast.commands.bisect.search import Reading, hunt

LINE = [str(number) for number in range(129)]


def meter(steps, broken=(), noise=0.0, lies=0.0, seed=0):
    draw, asked = random.Random(seed), []

    def compare(old, new, whole):
        asked.append(new)
        if int(new) in broken:
            return None
        size = sum(step for at, step in steps.items() if int(old) < at <= int(new))
        if not whole:
            return Reading(size > 0.02, size, noise / 2)
        return Reading(False, (0.05 - size if draw.random() < lies else size) + draw.gauss(0, noise), 2 * noise)

    return compare, asked


def named(compare):
    return [(int(step.commits[0]), int(step.commits[-1])) for step in hunt(LINE, compare, 0.02)]


@given(st.dictionaries(st.integers(1, 128), st.floats(0.03, 1), max_size=3))
def test_every_culprit_is_found_and_nobody_else(steps):
    assert named(meter(steps)[0]) == [(at - 1, at) for at in sorted(steps)]


@given(st.integers(1, 128), st.integers(1, 127), st.integers(1, 60))
def test_broken_commits_are_stepped_round(at, start, length):
    broken = range(start, min(start + length, 128))
    is_hidden = at in broken or at - 1 in broken
    assert named(meter({at: 0.05}, broken)[0]) == [(start - 1, broken.stop) if is_hidden else (at - 1, at)]


def test_wrong_readings_are_survived_at_little_cost():
    hits, asked = 0, 0
    for seed in range(200):
        at = 1 + seed * 37 % 128
        compare, own = meter({at: 0.05}, noise=0.008, lies=0.1, seed=seed)
        found = named(compare)
        assert all(old < at <= new for old, new in found)
        hits, asked = hits + (found == [(at - 1, at)]), asked + len(own)
    assert hits >= 194 and asked / 200 < 18


@given(st.lists(st.integers(1, 128), min_size=3, max_size=3, unique=True))
def test_a_change_that_was_undone_is_not_named(places):
    at, *rest = places

    def compare(old, new, whole):
        before, after = (0.1 * (int(n) >= at) + (min(rest) <= int(n) < max(rest)) for n in (old, new))
        return Reading(after - before > 0.02, after - before)

    assert named(compare) == [(at - 1, at)]


def test_a_gradual_change_names_no_commit():
    steps = hunt(LINE, meter(dict.fromkeys(range(1, 129), 0.0003))[0], 0.02)
    assert steps and not any(step.is_located for step in steps)


def history(repo, texts, benchmark=COST_BENCHMARK):
    repo.write({"benchmarks/bench_it.py": benchmark})
    return [repo.commit({"lib.py": f"{text}\n# {number}"}) for number, text in enumerate(texts)]


def test_two_culprits_and_a_broken_stretch(repo):
    commits = history(
        repo, ["COST = 1"] * 3 + ["COST = 2"] * 2 + ["COST = ("] * 3 + ["COST = 2"] * 2 + ["COST = 3"] * 2
    )
    done = cli("bisect", commits[0], "HEAD", "-o", "run.json", "-o", "run.html")
    found = [
        (own["commit"], own["case"], own["metric"], round(own["ratio"], 6))
        for own in json.loads(Path("run.json").read_text())["culprits"]
    ]
    assert (done.returncode, found) == (0, [(commits[3], "cost", "time", 2), (commits[10], "cost", "time", 1.5)])
    assert f"The change came with {commits[3][:7]}, {commits[10][:7]}." in done.stdout


def test_cases_that_share_a_culprit_share_its_search(repo):
    benchmark = COST_BENCHMARK.replace("k\n    def cost()", "k(params={'n': range(9)})\n    def cost(n)")
    commits = history(
        repo, ["COST = [1, 1]", "COST = [2, 1]", "COST = [2, 3]"], benchmark.replace("COST", "COST[n % 2]")
    )
    stages = []
    run = abreast.bisect(commits[0], "HEAD", progress=stages.append)
    assert sorted((own["case"], own["commit"]) for own in run.culprits) == [
        (f"cost[n={n}]", commits[1 + n % 2]) for n in range(9)
    ]
    assert sum(stage.case.startswith("Comparison") for stage in stages) <= 9


def test_outputs_that_share_a_culprit_share_its_search_and_a_second_change_is_still_found(repo):
    benchmark = COST_BENCHMARK.replace("k\n    def cost()", "k(params={'n': range(9)})\n    def cost(n)")
    texts = ["OUT = [0, 0]"] * 2 + ["OUT = [1, 1]"] * 2 + ["OUT = [1, 2]"]
    commits = history(repo, texts, benchmark.replace("lib.COST", "1, lib.OUT[n == 8]"))
    stages = []
    run = abreast.bisect(commits[0], "HEAD", smoke=True, progress=stages.append)
    assert sorted((own["case"], commits.index(own["commit"])) for own in run.culprits) == [
        *((f"cost[n={n}]", 2) for n in range(9)),
        ("cost[n=8]", 4),
    ]
    assert sum(stage.case.startswith("Comparison") for stage in stages) <= 22


def test_a_culprit_among_broken_builds_is_a_range(repo):
    commits = history(repo, ["COST = 1", "COST = 1", "(", "(", "COST = 2", "COST = 2"])
    run = abreast.bisect(commits[0], "HEAD", build="python -c 'import lib'")
    assert [(own["commit"], own["suspects"]) for own in run.culprits] == [(None, commits[2:5])]
    assert "cannot be built or run" in " ".join(repr(run).split())


def test_ends_that_are_alike_name_nobody(repo):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 1"])
    run = abreast.bisect(commits[0], "HEAD")
    assert (run.culprits, run.exit_status, "no commit is named" in repr(run)) == ([], 0, True)
    with pytest.raises(abreast.UsageError, match="not an ancestor"):
        abreast.bisect("HEAD", commits[0])


def test_a_merge_is_followed_into_its_branch(repo):
    [good] = history(repo, ["COST = 1"])
    repo.git("checkout", "-qb", "topic")
    branch = history(repo, ["COST = 1\n", "COST = 2", "COST = 2"])
    repo.git("checkout", "-q", "main")
    repo.commit({"other.py": ""})
    repo.git("merge", "-q", "--no-edit", "topic")
    repo.commit({"other.py": "#"})
    assert [own["commit"] for own in abreast.bisect(good, "HEAD").culprits] == [branch[1]]


@pytest.mark.parametrize(
    ("metric", "after"),
    [("outputs", "2"), ("peak_memory", "len(b'x' * 2**26) * 0"), ("timeout", "__import__('time').sleep(99)")],
)
def test_other_kinds_of_change(repo, metric, after):
    benchmark = COST_BENCHMARK.replace("lib.COST", "1, lib.f()")
    commits = history(repo, ["f = lambda: 0"] * 2 + [f"f = lambda: {after}"] * 2, benchmark)
    run = abreast.bisect(commits[0], "HEAD", timeout=1.5)
    assert ([(own["commit"], own["metric"]) for own in run.culprits], run.exit_status) == ([(commits[2], metric)], 0)


def test_published_versions(tmp_path):
    for version in ("1.0", "1.1.dev1", "1.1.dev2", "1.1.dev3", "1.1", "1.2", "2.0"):
        make_wheel("wheels", "lib", version, f"COST = {1 if version in ('1.0', '1.1.dev1') else 2}")
    write(".", {"benchmarks/bench_it.py": COST_BENCHMARK})
    package = "lib --no-index --find-links wheels"
    assert [own["commit"] for own in abreast.bisect("1", "2.0", package=package).culprits] == ["1.1"]
    assert "The change came with 1.1.dev2." in cli("bisect", "1.0", "2", "--package", f"{package} --pre").stdout
    with pytest.raises(abreast.UsageError, match=r"no lib 1\.3 for this Python"):
        abreast.bisect("1.0", "1.3", package=package)


def test_a_change_of_the_same_size_within_a_second_is_not_run_from_old_bytecode(repo):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK})
    for cost in (1, 2):
        repo.write({"lib.py": f"COST = {cost}"})
        os.utime("lib.py", (4e9 + cost / 10,) * 2)
        assert abreast.run().rows[0]["metrics"]["time"]["mean"] == pytest.approx(cost)


def test_ab_says_how_to_find_the_commit(repo):
    commits = history(repo, ["COST = 1", "COST = 2", "COST = 2"])
    command = " ".join(repr(abreast.ab(base=commits[0])).split()).partition("Find the commit: abreast ")[2]
    told = cli(*command.split()).stdout
    assert f"came with {commits[1][:7]}." in told and "import none" not in told


def test_it_resumes(repo):
    commits = history(repo, ["COST = 1"] * 5 + ["COST = 2"] * 4)

    def interrupt(progress):
        if progress.case.startswith("Comparison 3"):
            raise KeyboardInterrupt

    with pytest.raises(abreast.Interrupted):
        abreast.bisect(commits[0], "HEAD", progress=interrupt)
    run = abreast.bisect(commits[0], "HEAD")
    assert (run.culprits[0]["commit"], run.notes[-1][:5]) == (commits[5], "2 of ")
    assert not list(Path(".abreast/bisections").iterdir())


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
def test_explain_ranks_the_planted_function_first(repo, library, first):
    repo.write({"pyproject.toml": pyproject()} if library is PYTHON else {})
    repo.change(COST_BENCHMARK.replace("abreast.Timed(lib.COST)", "lib.work()"), library.format(1), library.format(12))
    run = abreast.ab(base="HEAD", explain=True, threshold="30%")
    assert {own["kind"]: own["name"] for own in reversed(only(run)["explanation"])} == first
    for name in ("run.md", "run.html"):
        run.save(name)
        assert "Functions that grew: " in Path(name).read_text()
    assert "Functions that grew: " in repr(run)


@pytest.mark.parametrize("by_git", [True, False])
def test_a_reverted_commit_does_not_hide_the_culprit(repo, by_git):
    files = {"lib.py": "import a, b\nCOST = a.X * b.X", "a.py": "X = 1", "b.py": "X = 1"}
    good = repo.commit(files | {"benchmarks/bench_it.py": COST_BENCHMARK})
    undone = repo.commit({"a.py": "X = 2"})
    for number in range(6):
        repo.commit({"notes": str(number)})
    repo.git("revert", "--no-edit", undone) if by_git else repo.commit({"a.py": "X = 1.0"})
    culprit = repo.commit({"b.py": "X = 2"})
    assert [own["commit"] for own in abreast.bisect(good, "HEAD").culprits] == [culprit]


@pytest.mark.parametrize("is_slow_first", [True, False])
def test_a_merge_is_not_blamed_for_a_branch_whose_tip_is_broken(repo, is_slow_first):
    [good] = history(repo, ["COST = 1"])
    repo.git("checkout", "-qb", "topic")
    branch = history(repo, [f"COST = {1 + is_slow_first}", "import other\nCOST = 2"])
    repo.git("checkout", "-q", "main")
    repo.commit({"other.py": ""})
    repo.git("merge", "-q", "--no-edit", "topic")
    suspects = branch[:1] if is_slow_first else [branch[1], repo.git("rev-parse", "HEAD")]
    assert [own["suspects"] for own in abreast.bisect(good, "HEAD").culprits] == [suspects]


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
    assert [own["name"] for own in only(run)["explanation"]][:1] == ["flush (lib.py)"]

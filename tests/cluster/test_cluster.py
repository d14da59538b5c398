"""Shards, and a real Dask scheduler with two workers on loopback, one of which is killed."""

import contextlib
import itertools
import json
from pathlib import Path

import psutil
import pytest
import servers
from helpers import Repo, cli, rows

import abreast

SUITE = """
    import abreast, lib, os, psutil, time

    @abreast.benchmark(params={"n": [1, 2, 3, 10, 20]})
    def cost(n):
        assert "OMP_NUM_THREADS" not in os.environ and "MALLOC_TRIM_THRESHOLD_" not in os.environ
        lib.watch(n == 3)
        return lambda: abreast.Timed(n * lib.COST)
"""
# In its turn, the first to get here kills the Dask worker that it runs under, and its nanny.
LIBRARY = """
import os, psutil, time
COST = {cost}
def watch(kills):
    agents = [own for own in psutil.Process().parents() if "cluster.agent" in " ".join(own.cmdline())]
    if agents:
        with open({log!r}, "a") as log:
            print(agents[0].pid, file=log)
    if agents and kills and not os.path.exists({log!r} + ".killed"):
        open({log!r} + ".killed", "w").close()
        for own in agents[0].parents()[1::-1]:
            own.kill()
        time.sleep(60)
"""
KERNEL = """
    import abreast, lib

    @abreast.benchmark(knobs={"tile": list(range(1, 9))})
    def kernel(tile=1):
        lib.watch(tile == 4)
        return lambda: abreast.Timed(1 + abs(tile - 6), "wrong" if tile == 5 else "right")
"""


def library(cost, tmp_path):
    return LIBRARY.format(cost=cost, log=str(tmp_path / "agents"))


def check_agents(tmp_path):
    """One was killed, they took turns, and none is left."""
    turns = [int(pid) for pid, _ in itertools.groupby((tmp_path / "agents").read_text().split())]
    assert (tmp_path / "agents.killed").exists() and len(turns) == len(set(turns)) > 2
    assert not [pid for pid in turns if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_shards_hold_each_case_once_and_merge_in_the_suites_order(repo, tmp_path):
    repo.change(SUITE.replace("assert", "#"), library(1, tmp_path), library(2, tmp_path))
    for number in (1, 2):
        assert (
            cli(
                "ab",
                "--base=HEAD",
                "-k",
                "n=1",
                "-k",
                "n=2]",
                f"--shard={number}/2",
                f"--output=../shards/{number}.json",
            ).returncode
            == 1
        )
    whole = abreast.report("../shards")
    assert list(rows(whole)) == ["cost[n=1]", "cost[n=2]", "cost[n=10]"] and "3 regressions" in repr(whole)
    done = cli("report", "../shards/2.json", "--fail-on=outputs")
    assert done.returncode == 3 and "It lacks shard 1 of 2." in done.stdout
    empty = abreast.run(shard="9/9")
    assert (empty.rows, empty.exit_status, "This shard has no case." in repr(empty)) == ([], 0, True)
    with pytest.raises(abreast.UsageError, match="counting from 1"):
        abreast.run(shard="0/2")


def test_a_suite_is_sent_to_hosts_that_cannot_see_it_and_survives_a_lost_worker(cluster, repo, tmp_path, monkeypatch):
    inner = Repo(tmp_path / "inner")
    inner.commit({"data.txt": ""})
    repo.git("submodule", "add", inner.path, "inner")
    repo.change(
        SUITE + "    assert os.path.exists('inner/data.txt') and 'parcel-' in os.getcwd()",
        library(1, tmp_path),
        library(2, tmp_path),
    )
    monkeypatch.setattr(Path, "touch", lambda *_: None)  # the file by which a host knows the checkout
    run = abreast.ab(base="main", cluster=cluster)
    found = [(row["params"]["n"], round(row["metrics"]["time"]["ratio"], 6)) for row in run.rows[1::2]]
    assert (found, len(run.rows), run.exit_status) == ([(n, 2) for n in (1, 2, 3, 10, 20)], 10, 1), run
    assert repr(run).startswith(f"main ({repo.git('rev-parse', 'HEAD')[:7]}) → working tree")
    [saved] = Path(".abreast/runs").iterdir()
    assert abreast.open_run(saved).rows == run.rows
    check_agents(tmp_path)
    with pytest.raises(abreast.UsageError, match=r"On 127\.0\.0\.1: -k 'none' selects no case"):
        abreast.run(select="none", cluster=cluster)


def test_a_search_survives_a_lost_worker(cluster, repo, tmp_path):
    repo.write({"benchmarks/bench_it.py": KERNEL, "lib.py": library(1, tmp_path)})
    done = cli("tune", "--strategy=grid", "--jobs=3", "--cluster", cluster, "--format=json")
    run = json.loads(done.stdout or done.stderr)
    trials = [(trial["knobs"]["tile"], trial["value"]) for trial in run["searches"][0]["trials"]]
    assert trials == [(tile, None if tile == 5 else pytest.approx(1 + abs(tile - 6))) for tile in range(1, 9)]
    assert run["best"] == {"kernel": {"tile": 6}} and abreast.tuned("kernel") == {"tile": 6}
    assert len(list(Path(".abreast/runs").iterdir())) == 1
    check_agents(tmp_path)


def test_load_comes_from_every_worker_and_a_point_is_measured_again_without_a_lost_one(cluster, tmp_path):
    def kill_a_worker(progress):
        if "concurrency 6" in progress.case and len(workers) == 2:
            for own in [*workers[-1].children(), workers.pop()]:
                own.kill()

    workers = [own for own in psutil.Process().children() if own.cmdline()[2:4] == ["dask", "worker"]]
    with contextlib.closing(servers.Mock(lambda body: servers.whole(body, 0.05))) as server:
        run = abreast.load(
            server.url,
            input_len=20,
            output_len=4,
            concurrency=[4, 6],
            requests=36,
            cluster=cluster,
            progress=kill_a_worker,
        )
        prompts = server.prompts
    found = [(row["runtime"]["processes"], row["metrics"]["completed"]["value"]) for row in run.rows]
    assert found == [(2, 36), (1, 36)] and len(prompts) == len(set(prompts)) and "was lost" in run.notes[-1]
    assert 3 < run.rows[0]["metrics"]["achieved_concurrency"]["value"] <= 4


def test_what_every_shard_reports_is_counted_once(repo):
    benchmark = "import abreast, lib\n@abreast.benchmark(params={{'n': range({})}})\ndef it(n): return lambda: n"
    repo.commit({"benchmarks/bench_it.py": benchmark.format(3), "lib.py": ""})
    repo.write({"benchmarks/bench_it.py": benchmark.format(2)})
    for number in (1, 2):
        abreast.ab(smoke=True, shard=f"{number}/2").save(f"../{number}.json")
    assert "1 dropped case." in repr(abreast.report(["../1.json", "../2.json"]))

"""Shards, and a real Dask scheduler with two workers on loopback, one of which is killed."""

import contextlib
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import servers
from helpers import COST_BENCHMARK, Repo, cli, rows

import abreast
from abreast.commands.shared import hosts
from abreast.common.errors import AbreastError, OutOfTime

SUITE = """
    import abreast, lib, os, psutil, time

    @abreast.benchmark(params={"n": [1, 2, 3, 10, 20]})
    def cost(n):
        assert "OMP_NUM_THREADS" not in os.environ and "MALLOC_TRIM_THRESHOLD_" not in os.environ
        lib.watch(n == 3)
        return lambda: abreast.Timed(n * lib.COST)
"""
# The first process to reach a case that `kills` ends the Dask worker that it runs under, and its nanny.
LIBRARY = """
import os, psutil, time
COST = {cost}
def watch(kills):
    agents = [process for process in psutil.Process().parents() if "cluster.agent" in " ".join(process.cmdline())]
    if agents:
        with open({log!r}, "a") as log:
            print(agents[0].pid, file=log)
    if agents and kills and not os.path.exists({log!r} + ".killed"):
        open({log!r} + ".killed", "w").close()
        for process in agents[0].parents()[1::-1]:
            process.kill()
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
    """Check that one agent was killed, that they ran one at a time, and that none is left."""
    agents = [int(pid) for pid, _ in itertools.groupby((tmp_path / "agents").read_text().split())]
    assert (tmp_path / "agents.killed").exists()
    assert len(agents) == len(set(agents)) > 2
    assert not [pid for pid in agents if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


@pytest.mark.full
def test_shards_hold_each_case_once_and_merge_in_the_suites_order(repo, tmp_path):
    repo.change(SUITE.replace("assert", "#"), library(1, tmp_path), library(2, tmp_path))
    for number in (1, 2):
        done = cli("ab", "--base=HEAD", "-k", "n=1", "-k", "n=2]", f"--shard={number}/2", f"-o../shards/{number}.json")
        assert done.returncode == 1
    whole = abreast.report("../shards")
    assert list(rows(whole)) == ["cost[n=1]", "cost[n=2]", "cost[n=10]"]
    assert "3 regressions" in repr(whole)
    done = cli("report", "../shards/2.json", "--fail-on=outputs")
    assert done.returncode == 3
    assert "It lacks shard 1 of 2." in done.stdout
    empty = abreast.run(shard="9/9")
    assert empty.rows == []
    assert empty.exit_status == 0
    assert "This shard has no case." in repr(empty)
    with pytest.raises(abreast.UsageError, match="counting from 1"):
        abreast.run(shard="0/2")


@pytest.mark.full
def test_a_suite_is_sent_to_hosts_that_cannot_see_it_and_survives_a_lost_worker(cluster, repo, tmp_path, monkeypatch):
    inner = Repo(tmp_path / "inner")
    inner.commit({"data.txt": ""})
    repo.git("submodule", "add", inner.path, "inner")
    repo.change(
        SUITE + "    assert os.path.exists('inner/data.txt') and 'bundle-' in os.getcwd()",
        library(1, tmp_path),
        library(2, tmp_path),
    )
    monkeypatch.setattr(Path, "touch", lambda *_: None)  # the file by which a host knows the checkout
    run = abreast.ab(base="main", cluster=cluster)
    results = [(row["params"]["n"], round(row["metrics"]["time"]["ratio"], 6)) for row in run.rows[1::2]]
    assert results == [(n, 2) for n in (1, 2, 3, 10, 20)], run
    assert len(run.rows) == 10
    assert run.exit_status == 1
    assert repr(run).startswith(f"main ({repo.git('rev-parse', 'HEAD')[:7]}) → working tree")
    [saved] = Path(".abreast/runs").iterdir()
    assert abreast.open_run(saved).rows == run.rows
    check_agents(tmp_path)
    with pytest.raises(abreast.UsageError, match=r"On 127\.0\.0\.1: -k 'none' selects no case"):
        abreast.run(select="none", cluster=cluster)


@pytest.mark.full
def test_a_search_survives_a_lost_worker(cluster, repo, tmp_path):
    repo.write({"benchmarks/bench_it.py": KERNEL, "lib.py": library(1, tmp_path)})
    done = cli("tune", "--strategy=grid", "--jobs=3", "--cluster", cluster, "--format=json")
    run = json.loads(done.stdout or done.stderr)
    trials = [(trial["knobs"]["tile"], trial["value"]) for trial in run["searches"][0]["trials"]]
    assert trials == [(tile, None if tile == 5 else pytest.approx(1 + abs(tile - 6))) for tile in range(1, 9)]
    assert run["best"] == {"kernel": {"tile": 6}}
    assert abreast.tuned("kernel") == {"tile": 6}
    assert len(list(Path(".abreast/runs").iterdir())) == 1
    check_agents(tmp_path)


@pytest.mark.full
def test_load_comes_from_every_worker_and_a_point_is_measured_again_without_a_lost_one(cluster, tmp_path):
    def kill_a_worker(progress):
        if "concurrency 6" in progress.case and len(workers) == 2:
            for process in [*workers[-1].children(), workers.pop()]:
                process.kill()

    workers = [process for process in psutil.Process().children() if process.cmdline()[2:4] == ["dask", "worker"]]
    with contextlib.closing(servers.MockServer(lambda body: servers.full_reply(body, 0.05))) as server:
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
    results = [(row["runtime"]["processes"], row["metrics"]["completed"]["value"]) for row in run.rows]
    assert results == [(2, 36), (1, 36)]
    assert len(prompts) == len(set(prompts))
    assert "was lost" in run.notes[-1]
    assert 3 < run.rows[0]["metrics"]["achieved_concurrency"]["value"] <= 4


def test_what_every_shard_reports_is_counted_once(repo):
    benchmark = "import abreast, lib\n@abreast.benchmark(params={{'n': range({})}})\ndef it(n): return lambda: n"
    repo.commit({"benchmarks/bench_it.py": benchmark.format(3), "lib.py": ""})
    repo.write({"benchmarks/bench_it.py": benchmark.format(2)})
    for number in (1, 2):
        abreast.ab(smoke=True, shard=f"{number}/2").save(f"../{number}.json")
    assert "1 dropped case." in repr(abreast.report(["../1.json", "../2.json"]))


def run_until(error, repo, monkeypatch):
    """Run a suite on a stand-in for a cluster, which finishes the first shard and then raises `error`."""

    def each(tasks, on_poll):
        yield 0, "host", tasks[0]()
        raise error

    cluster = SimpleNamespace(hosts=lambda: ["host"], run_tasks=each)
    monkeypatch.setattr(hosts, "connect_with_project", lambda *_: contextlib.nullcontext(cluster))
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    return abreast.run(smoke=True, cluster="stand-in")


def test_ctrl_c_keeps_the_finished_shards(repo, monkeypatch):
    with pytest.raises(abreast.Interrupted) as caught:
        run_until(KeyboardInterrupt(), repo, monkeypatch)
    [saved] = Path(".abreast/runs").iterdir()
    assert abreast.open_run(saved) == caught.value.run
    assert caught.value.run.ending == "interrupted"
    assert len(caught.value.run.rows) == 1


def test_running_out_of_time_keeps_the_finished_shards(repo, monkeypatch):
    run = run_until(OutOfTime(), repo, monkeypatch)
    assert run.ending == "out of time"
    assert len(run.rows) == 1


def test_a_failed_shard_fails_the_run_and_keeps_the_others(repo, monkeypatch):
    run = run_until(AbreastError("The host is gone."), repo, monkeypatch)
    assert run.coded_notes()[-1] == ("shard-failed", "The host is gone.")
    assert len(run.rows) == 1
    assert run.exit_status == 3

"""Steps in synthetic series, and histories in folders and in a real S3 server."""

import itertools
import json
import logging
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import foreign
import fsspec
import numpy as np
import pytest
from helpers import COST_BENCHMARK, cli
from histories import saved_run, wandering_series
from hypothesis import given
from hypothesis import strategies as st

import abreast
from abreast.commands.history import steps


def series(count, seed, noise=0.01, memory=0.0, outliers=0.0):
    generator = np.random.default_rng(seed)
    shocks, values = generator.normal(0, noise * (1 - memory**2) ** 0.5, count), [0.0]
    for shock in shocks:
        values.append(memory * values[-1] + shock)
    return np.exp(np.array(values[1:]) + (generator.random(count) < outliers) * generator.exponential(0.3, count))


@given(st.integers(40, 6000), st.floats(0.25, 0.75), st.sampled_from([1.05, 0.95, 2]), st.integers(0, 99))
def test_a_step_is_found_where_it_is(count, share, ratio, seed):
    values, position = series(count, seed, outliers=0.01), int(count * share)
    values[position:] *= ratio
    [step] = steps.find(values, 0.02, 0.01)
    assert abs(step.position - position) <= 5
    assert step.after / step.before == pytest.approx(ratio, rel=0.015)


@pytest.mark.parametrize("position", range(1512, 1518))
def test_a_large_step_inside_a_block_is_reported_once(position):
    values = series(2552, 3, outliers=0.01)
    values[position:] *= 2
    assert [step.position for step in steps.find(values, 0.02, 0.01)] == [position]


@pytest.mark.parametrize("count", [6, 12, 60, 400, 3000])
@pytest.mark.parametrize(
    "kind", [{}, {"noise": 0.05}, {"outliers": 0.03}, {"outliers": 0.2}, {"noise": 0.015, "memory": 0.5}], ids=str
)
def test_noise_alone_seldom_gives_a_step(count, kind):
    assert sum(bool(steps.find(series(count, seed, **kind), 0.02, 0.01)) for seed in range(100)) <= 3


@pytest.mark.parametrize("count", [12, 30, 60])
def test_noise_that_wanders_seldom_gives_a_step_and_hides_no_large_one(count):
    generator = np.random.default_rng(1)
    samples = [wandering_series(generator, count, 0.03, 0.8) for _ in range(150)]
    assert sum(bool(steps.find(values, 0.02, 0.01)) for values in samples) <= 6
    step = np.where(np.arange(count) < count // 2, 1, 1.2)
    assert all(steps.find(values * step, 0.02, 0.01) for values in samples[:20])


@given(st.integers(3, 80), st.integers(1, 3), st.floats(0.5, 20), st.integers(0, 999))
def test_the_segmentation_is_the_best_one(count, shortest, penalty, seed):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=count) + np.cumsum((generator.random(count) < 0.1) * generator.normal(0, 3, count))

    def cost(start, end):
        return points[start:end].var() * (end - start) + penalty if end - start >= shortest else np.inf

    best = [0.0]
    for end in range(1, count + 1):
        best.append(min(best[start] + cost(start, end) for start in range(end)))
    bounds = [0, *steps.segment(points, shortest, penalty), count]
    assert sum(itertools.starmap(cost, itertools.pairwise(bounds))) == pytest.approx(best[-1])


def test_a_creep_is_no_step_and_a_recent_or_undone_one_is():
    assert not steps.find(series(3000, 0) * np.linspace(1, 1.3, 3000), 0.02, 0.01)
    assert not steps.find(series(100, 0, 0.005) * np.linspace(1, 1.3, 100), 0.02, 0.01)
    assert not steps.find(series(24, 0) * ([1] * 22 + [3] * 2), 0.02, 0.01)  # too fresh to be placed
    values = series(3000, 1)
    values[1000:1060] *= 1.1
    values[-3:] *= 1.2
    assert [step.position for step in steps.find(values, 0.02, 0.01)] == [1000, 1060, 2997]


def save_runs(folder, commits, times, **more):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (commit, seconds) in enumerate(zip(commits, times, strict=True)):
        run = saved_run(commit, len(times) - number, {"a.py::work": seconds, "a.py::flat": 1.0}, **more)
        Path(folder, f"{commit}{number}{more}.json").write_bytes(run)


@pytest.mark.full
def test_runs_follow_the_branch_and_machines_stay_apart(repo):
    commits = [repo.commit({}) for _ in range(12)]
    save_runs(".abreast/runs", commits, [1.0] * 7 + [1.2] * 5)
    save_runs(".abreast/runs", commits, [5.0] * 12, cpu="Other")
    save_runs(".abreast/runs", ["f" * 40], [9.0])
    Path(".abreast/runs/cut.json").write_text('{"format": "abre')
    run = abreast.history()
    [change] = run.changes
    assert [change[key] for key in ("case", "good", "commit", "verdict")] == ["work", *commits[6:8], "worse"]
    assert change["ratio"] == pytest.approx(1.2)
    assert len(run.rows) == 4
    assert "cut.json is truncated" in run.notes[0]
    assert "other branches" in run.notes[1]
    assert run.note_codes == ["unreadable-file", "other-branches"]
    assert [step["verdict"] for step in abreast.history(by_time=True, machine="some").changes] == ["better"]
    done = cli("history", *(f"--output=run.{end}" for end in ("json", "html", "xlsx", "md", "csv")))
    assert done.returncode == 0
    assert f"abreast bisect {commits[6][:7]} {commits[7][:7]} -k work" in " ".join(done.stdout.split())
    assert abreast.open_run("run.json").to_dict()["changes"] == json.loads(Path("run.json").read_text())["changes"]


def test_the_index_follows_the_folder(tmp_path):
    save_runs("store", [None] * 3, [1.0, 2.0, 3.0])

    def values():
        return abreast.history("store", select="work").trends[0]["values"]

    assert values() == [3, 2, 1]
    first, second, _ = sorted(Path("store").iterdir())
    first.unlink()
    second.write_bytes(saved_run(None, 9, {"a.py::work": 7.25}))
    shutil.copy(second, "store/copy.json")
    assert values() == [3, 7.25]
    for index in tmp_path.parent.glob("cache/v1/entries/history-*/*"):
        index.write_bytes(index.read_bytes()[:99])
    assert values() == [3, 7.25]


def test_a_case_that_is_no_longer_measured_gets_one_note():
    save_runs("store", ["a" * 40], [1.0])
    Path("store/later.json").write_bytes(saved_run("b" * 40, 9, {"a.py::flat": 1.0}))
    [row] = abreast.history("store", select="work").rows
    assert row["notes"] == ["This case was last measured at aaaaaaa."]
    assert row["note_codes"] == ["last-measured"]


def test_the_log_says_what_the_index_holds_and_how_the_runs_are_ordered(caplog):
    save_runs("store", [None] * 3, [1.0, 2.0, 3.0])
    abreast.history("store")
    with caplog.at_level(logging.INFO, "abreast"):
        abreast.history("store")
    assert "The index has 3 of the 3 files" in caplog.text
    assert "Ordering the runs by date" in caplog.text


@pytest.mark.full
def test_real_runs_and_other_tools_results_are_added_once(repo):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    head = repo.commit({"lib.py": "COST = 2"})
    abreast.ab(base="HEAD~1", head="HEAD", store="../team")
    repo.write({"lib.py": "COST = 30"})
    abreast.run(store="../team")
    Path("hyperfine.json").write_text(json.dumps({"results": [{"command": "ls", "mean": 2.0, "times": [2.0, 2.0]}]}))
    with pytest.raises(abreast.UsageError, match="Give --commit"):
        abreast.history("../team", add="hyperfine.json")
    for _ in range(2):
        abreast.history("../team", add="hyperfine.json", commit="HEAD")
    run = abreast.history("../team", add=".abreast/runs")
    times = {trend["id"]: trend["values"] for trend in run.trends if trend["metric"] == "time"}
    assert times == {"bench_it.py::cost": pytest.approx([1, 2]), "ls": [2]}
    assert run.timeline[-1]["commit"] == head
    assert len(list(Path("../team/runs").iterdir())) == 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("seaweedfs is not installed")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "for-the-tests")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "s3").mkdir()
    command = ["weed", "server", "-s3", "-dir=s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=8"]
    command += ["-s3.port.iceberg=0", "-master.raftHashicorp", "-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
    with subprocess.Popen(
        [*command, *(f"-{name}={port}" for name, port in ports.items())],
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    ) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", ports["s3.port"])):
                assert server.poll() is None
                time.sleep(0.1)
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("team")
            yield "s3://team/lib"
        finally:
            server.kill()


@pytest.mark.full
def test_many_jobs_write_to_s3_at_once(bucket, repo):
    commits = [repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"}) for _ in range(40)]
    save_runs("../results", commits, [1.0] * 20 + [1.05] * 20)
    files = sorted(Path("../results").iterdir())
    with ThreadPoolExecutor(8) as jobs:
        list(jobs.map(lambda share: abreast.history(bucket, add=share), [files[n::8] for n in range(8)]))
    assert abreast.run(store=bucket).exit_status == 0
    run = abreast.history(bucket)
    assert len(run.timeline) == 41
    assert len(fsspec.filesystem("s3", skip_instance_cache=True).find(bucket)) == 41
    assert [step["commit"] for step in run.changes] == [commits[20]]


@pytest.mark.full
def test_a_store_with_wrong_credentials_is_refused_before_measuring(bucket, repo, monkeypatch):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1"})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-one")
    with pytest.raises(abreast.UsageError, match="cannot be used"):
        abreast.run(store=bucket)
    assert not Path(".abreast/runs").exists()


def save_asv(number, seconds, machine="one", python="3.12", version="abc"):
    document = foreign.asv(seconds, version) | {"commit_hash": f"{number:040x}", "date": 1.7e12 + number * 1e8}
    document["params"] |= {"machine": machine, "python": python}
    foreign.save(f"results/{machine}/{-number % 7}-{number}-{python}.json", document)


def test_each_of_asvs_machines_and_environments_has_its_own_series():
    for number in range(16):
        save_asv(number, 1.2 if number >= 10 else 1.0)
        save_asv(number, 3.0, python="3.9")
        if number >= 8:
            save_asv(number, 2.0, machine="two")
    run = abreast.history("results")
    [change] = run.changes
    assert change["machine"] == "one, A CPU, Python 3.12, by asv"
    assert change["ratio"] == pytest.approx(1.2)
    assert run.reports()[0].trends()["each"][0]["steps"] == [[22, f"{10:040x}"[:7]]]


def test_a_rewritten_benchmark_starts_a_new_series():
    for number in range(16):
        save_asv(number, 1.0 if number < 8 else 2.0, version="old" if number < 8 else "new")
    run = abreast.history("results", select="time_sort")
    assert run.changes == []
    assert sorted(trend["id"].rpartition(" ")[2] for trend in run.trends) == ["new", "old"]


@pytest.mark.full
def test_a_store_that_fails_loses_nothing(repo):
    repo.commit({"benchmarks/bench_it.py": COST_BENCHMARK, "lib.py": "COST = 1", "team/runs": ""})
    with pytest.raises(abreast.UsageError, match=r"nowhere://.*Protocol not known"):
        abreast.run(store="nowhere://me:password@host/runs")
    with pytest.raises(abreast.UsageError, match="would be gone"):
        abreast.run(store="memory://runs")
    with pytest.raises(abreast.UsageError, match="Cannot write to"):
        abreast.run(store="team")
    Path("team/runs").unlink()
    run = abreast.run(store="team", progress=lambda _: Path("team/runs").touch())
    assert run.exit_status == 3
    assert Path(run.notes[-1].partition("--add ")[2]).exists()

"""`abreast machine`, on a fake tree of the kernel's files and a fake NVML; and pinning."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from helpers import cli, contents, only, write

import abreast
from abreast.commands.machine import quieting
from abreast.engine import gpus, pinning
from abreast.results import statistics
from abreast.worker.system.switches import SETTINGS

CPUS = "root/sys/devices/system/cpu"
NOISY = {f"{CPUS}/cpufreq/policy{n}/scaling_governor": "powersave" for n in (0, 1)}
NOISY |= {f"{CPUS}/intel_pstate/no_turbo": "0", f"{CPUS}/smt/control": "on", f"{CPUS}/smt/active": "1"}
NOISY |= {
    f"{CPUS}/cpu0/cpuidle/state{n}/{name}": text
    for n in (0, 1)
    for name, text in (("disable", "0"), ("latency", f"{n}00"))
}
NOISY |= {f"{CPUS}/online": "0-1", f"{CPUS}/isolated": "1", "root/proc/self/cgroup": "0::/job/step"}
NOISY |= {"root/sys/fs/cgroup/job/cpu.max": "50000 100000", "root/sys/fs/cgroup/job/step/cpu.max": "max 100000"}


@pytest.fixture(autouse=True)
def fake_machine(monkeypatch, tmp_path):
    write(".", NOISY)
    monkeypatch.setenv("ABREAST_SYSTEM_ROOT", str(tmp_path / "root"))
    monkeypatch.delenv("SUDO_UID", raising=False)
    locks = {}
    monkeypatch.setattr(gpus, "_handles", lambda: ["a", "b"])
    fakes = {
        "GetUUID": lambda handle: f"GPU-{handle}",
        "GetName": lambda _: "Fake",
        "GetClockInfo": lambda *_: 1400,
        "GetMaxClockInfo": lambda *_: 1980,
        "GetCurrentClocksEventReasons": lambda handle: pynvml.nvmlClocksEventReasonSwPowerCap * (handle == "b"),
        "GetComputeRunningProcesses": lambda _: [],
        "SetGpuLockedClocks": lambda handle, *ends: locks.update({handle: ends}),
        "ResetGpuLockedClocks": lambda handle: locks.pop(handle, None),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", fake)
    return locks


def test_each_source_of_noise_has_its_remedy_and_nothing_is_changed(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    before = contents("root")
    run = abreast.machine(max_pairs=5)
    remedies = {own["check"]: own["remedy"] for own in run.noise if own["remedy"] and own["check"] != "other load"}
    assert list(remedies) == [
        *SETTINGS,
        "isolated cores",
        "CPU limit",
        "debug variables",
        "GPU 0 clock",
        "GPU 1 clock",
        "GPU 1 throttling",
    ]
    assert "--cpus 1" in remedies["isolated cores"] and "--threads 1" in remedies["CPU limit"]
    assert [row["metrics"]["resolution"]["value"] > 0 for row in run.rows] == [True, True]
    assert "nine times in ten" in " ".join(repr(run).split()) and contents("root") == before


def test_the_resolution_is_what_the_engine_can_show():
    draw, question = random.Random(0), statistics.Question.about_ratios(0.001, statistics.FALSE_ALARM_RATE)
    shown = 0
    for _ in range(400):
        size = statistics.resolution([draw.gauss(0, 0.03) for _ in range(24)])
        pairs = [draw.gauss(size, 0.03) for _ in range(24)]
        shown += any(statistics.judge(pairs[:n], question).verdict == "worse" for n in range(5, 25))
    assert 0.8 < shown / 400 < 0.97


def test_settings_change_only_on_request_and_while_the_command_runs():
    before = contents("root/sys")
    done = cli("machine", "quiet", "true", stdin=subprocess.DEVNULL)
    assert (done.returncode, contents("root/sys")) == (2, before)
    assert "= performance (was powersave)" in done.stderr and "policy0/scaling_governor and 1 more" in done.stderr
    files = "cpufreq/*/scaling_governor intel_pstate/no_turbo cpu0/cpuidle/*/disable smt/control"
    done = cli("machine", "quiet", "--yes", "sh", "-c", f"cd {CPUS}; cat {files}; exit 5")
    assert (done.returncode, done.stdout, contents("root/sys")) == (5, "performanceperformance101off", before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_they_are_undone_however_it_ends(number):
    before = contents("root/sys")
    with subprocess.Popen(
        [sys.executable, "-m", "abreast", "machine", "quiet", "--yes"], stderr=subprocess.PIPE
    ) as held:
        next(line for line in held.stderr if b"Ctrl-C" in line)
        assert contents("root/sys") != before and "holds the settings" in cli("machine", "restore").stderr
        held.send_signal(number)
    if number == signal.SIGKILL:
        assert "never undone" in cli("machine", "quiet", "--yes", "true").stderr
        assert "= powersave (was performance)" in cli("machine", "restore").stderr
    assert contents("root/sys") == before and not quieting.is_pending()


def test_gpu_clocks_are_unlocked_when_a_later_change_is_refused(fake_machine):
    changes, before = quieting.planned(["turbo", "smt"], 1200), contents("root/sys")
    with quieting.applied(changes):
        assert fake_machine == {"a": (1200, 1200), "b": (1200, 1200)}
    refused = changes[-1]._replace(target=str(Path("root/absent/control").resolve()))
    with pytest.raises(abreast.AbreastError, match="Leave smt out"), quieting.applied([*changes[:-1], refused]):
        pass
    assert (fake_machine, contents("root/sys"), quieting.is_pending()) == ({}, before, False)


def test_a_run_is_pinned_with_its_threads(monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    monkeypatch.setenv("GOMP_CPU_AFFINITY", "0")
    benchmark = f"""
        import abreast, numpy, os, sklearn.cluster, threadpoolctl
        @abreast.benchmark
        def pinned():
            assert {{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}} == {{1}}
            assert all(os.sched_getaffinity(int(own)) == {{{cpu}}} for own in os.listdir("/proc/self/task"))
            assert os.environ["OMP_PLACES"] == "{{{cpu}}}" and "GOMP_CPU_AFFINITY" not in os.environ
            return int
    """
    write(".", {"benchmarks/bench_it.py": benchmark})
    run = abreast.run(cpus=cpu, smoke=True)
    assert (only(run, "default")["reason"], run.machine["cores"]) == (None, 1)
    assert pinning.variables([], 3)["MKL_NUM_THREADS"] == "3"
    for cpus, told in (("9000", "core 9000"), ("3-1", "such as 0-3,8")):
        with pytest.raises(abreast.UsageError, match=told):
            abreast.run(cpus=cpus)

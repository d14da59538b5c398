"""`abreast machine`, on a fake tree of the kernel's files and a fake NVML; and pinning."""

import logging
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
from abreast.worker.system.switches import KERNEL_SETTINGS

CPU_FOLDER = "root/sys/devices/system/cpu"
NOISY_FILES = {f"{CPU_FOLDER}/cpufreq/policy{n}/scaling_governor": "powersave" for n in (0, 1)}
NOISY_FILES |= {
    f"{CPU_FOLDER}/intel_pstate/no_turbo": "0",
    f"{CPU_FOLDER}/smt/control": "on",
    f"{CPU_FOLDER}/smt/active": "1",
}
NOISY_FILES |= {
    f"{CPU_FOLDER}/cpu0/cpuidle/state{n}/{name}": text
    for n in (0, 1)
    for name, text in (("disable", "0"), ("latency", f"{n}00"))
}
NOISY_FILES |= {f"{CPU_FOLDER}/online": "0-1", f"{CPU_FOLDER}/isolated": "1", "root/proc/self/cgroup": "0::/job/step"}
NOISY_FILES |= {"root/sys/fs/cgroup/job/cpu.max": "50000 100000", "root/sys/fs/cgroup/job/step/cpu.max": "max 100000"}


@pytest.fixture(autouse=True)
def fake_machine(monkeypatch, tmp_path):
    write(".", NOISY_FILES)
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


@pytest.mark.full
def test_each_source_of_noise_has_its_remedy_and_nothing_is_changed(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    before = contents("root")
    run = abreast.machine(max_pairs=5)
    remedies = {check["check"]: check["remedy"] for check in run.noise if check["remedy"]}
    remedies.pop("other load", None)
    assert list(remedies) == [
        *KERNEL_SETTINGS,
        "isolated cores",
        "CPU limit",
        "debug variables",
        "GPU 0 clock",
        "GPU 1 clock",
        "GPU 1 throttling",
    ]
    assert "--cpus 1" in remedies["isolated cores"]
    assert "--threads 1" in remedies["CPU limit"]
    assert [row["metrics"]["resolution"]["value"] > 0 for row in run.rows] == [True, True]
    assert "nine times in ten" in " ".join(repr(run).split())
    assert contents("root") == before


def test_the_resolution_is_what_the_engine_can_show():
    rng = random.Random(0)
    question = statistics.VerdictCriteria.for_ratios(0.001, statistics.FALSE_ALARM_RATE)
    detected = 0
    for _ in range(400):
        size = statistics.resolution([rng.gauss(0, 0.03) for _ in range(24)])
        pairs = [rng.gauss(size, 0.03) for _ in range(24)]
        detected += any(statistics.judge(pairs[:n], question).verdict == "worse" for n in range(5, 25))
    assert 0.8 < detected / 400 < 0.97


def test_settings_change_only_on_request_and_while_the_command_runs():
    before = contents("root/sys")
    process = cli("machine", "quiet", "true", stdin=subprocess.DEVNULL)
    assert process.returncode == 2
    assert contents("root/sys") == before
    assert "= performance (was powersave)" in process.stderr
    assert "policy0/scaling_governor and 1 more" in process.stderr
    files = "cpufreq/*/scaling_governor intel_pstate/no_turbo cpu0/cpuidle/*/disable smt/control"
    process = cli("machine", "quiet", "--yes", "sh", "-c", f"cd {CPU_FOLDER}; cat {files}; exit 5")
    assert process.returncode == 5
    assert process.stdout == "performanceperformance101off"
    assert contents("root/sys") == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_settings_are_restored_after_any_signal(number):
    before = contents("root/sys")
    with subprocess.Popen(
        [sys.executable, "-m", "abreast", "machine", "quiet", "--yes"], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"Ctrl-C" in line)
        assert contents("root/sys") != before
        assert "holds the settings" in cli("machine", "restore").stderr
        process.send_signal(number)
    if number == signal.SIGKILL:
        assert "never undone" in cli("machine", "quiet", "--yes", "true").stderr
        assert "= powersave (was performance)" in cli("machine", "restore").stderr
    assert contents("root/sys") == before
    assert not quieting.has_unrestored_changes()


def test_gpu_clocks_are_unlocked_when_a_later_change_is_refused(fake_machine):
    changes = quieting.plan_changes(["turbo", "smt"], 1200)
    before = contents("root/sys")
    with quieting.applied(changes):
        assert fake_machine == {"a": (1200, 1200), "b": (1200, 1200)}
    refused = changes[-1]._replace(target=str(Path("root/absent/control").resolve()))
    with pytest.raises(abreast.AbreastError, match="Leave smt out"), quieting.applied([*changes[:-1], refused]):
        pass
    assert fake_machine == {}
    assert contents("root/sys") == before
    assert not quieting.has_unrestored_changes()


def test_the_plan_is_logged(caplog):
    with caplog.at_level(logging.INFO, "abreast"):
        quieting.plan_changes(["c-states"], None)
    assert caplog.messages == ["c-states has 2 visible files, of which 1 need a change."]


def test_a_record_that_cannot_be_read_does_not_count_as_nothing_to_restore():
    Path("root/run").mkdir()
    Path("root/run/abreast").symlink_to("abreast")  # Unlike a lack of permission, a loop stops root too.
    with pytest.raises(abreast.UsageError, match=r"Cannot read .*changed\.json"):
        quieting.restore()


def test_ctrl_c_keeps_the_checks():
    def interrupt_when_measuring(progress):
        if progress.total:
            raise KeyboardInterrupt

    with pytest.raises(abreast.Interrupted) as raised:
        abreast.machine(progress=interrupt_when_measuring)
    run = raised.value.run
    assert run.ending == "interrupted"
    assert [row["status"] for row in run.rows] == ["skipped", "skipped"]
    assert "sources of noise" in repr(run)


@pytest.mark.full
def test_a_run_is_pinned_with_its_threads(monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    monkeypatch.setenv("GOMP_CPU_AFFINITY", "0")
    benchmark = f"""
        import abreast, numpy, os, sklearn.cluster, threadpoolctl
        @abreast.benchmark
        def pinned():
            assert {{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}} == {{1}}
            assert all(os.sched_getaffinity(int(thread)) == {{{cpu}}} for thread in os.listdir("/proc/self/task"))
            assert os.environ["OMP_PLACES"] == "{{{cpu}}}" and "GOMP_CPU_AFFINITY" not in os.environ
            return int
    """
    write(".", {"benchmarks/bench_it.py": benchmark})
    run = abreast.run(cpus=cpu, smoke=True)
    assert only(run, "default")["reason"] is None
    assert run.machine["cores"] == 1
    assert pinning.variables([], 3)["MKL_NUM_THREADS"] == "3"
    for cpus, message in (("9000", "core 9000"), ("3-1", "such as 0-3,8")):
        with pytest.raises(abreast.UsageError, match=message):
            abreast.run(cpus=cpus)

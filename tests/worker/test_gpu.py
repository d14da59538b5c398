"""GPU timing. Its logic is tested on a simulated card, and its figures on a real one if there is one."""

import contextlib
import gc
import shutil
import subprocess
import sys
import time
from collections import namedtuple
from types import SimpleNamespace

import pynvml
import pytest
from helpers import write
from models import NETS, by_variant, doubler, outcomes
from pytest import approx

import abreast
from abreast.common.errors import AbreastError
from abreast.engine import gpus
from abreast.worker import gpu, waiting
from abreast.worker.backends import torch_tensorrt
from abreast.worker.protocol import GpuTiming

needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="There is no NVIDIA GPU.")


class FakeCuda:
    """`torch.cuda` with two devices, of which the second is in use. Time passes only in kernels."""

    def __init__(self):
        self.now = 0.0
        self.other_stream_seconds = 0.0
        self.cold = False
        self.captured = None
        self.waited = []
        self.device = 0
        self.is_initialized = lambda: True
        self.device_count = lambda: 2
        self.memory_reserved = lambda index: index
        self.Stream = self.current_stream = lambda: SimpleNamespace(wait_stream=lambda _: None)
        self.stream = lambda _: contextlib.nullcontext()

    def kernel(self):
        if self.captured is not None:
            self.captured.append(self.kernel)
        else:
            self.now, self.cold = self.now + (3e-5 if self.cold else 1e-5), False

    def flush(self):
        self.now, self.cold = self.now + 1, True

    def _sleep(self, cycles):
        self.now += 1

    def set_device(self, index):
        self.device = index

    def synchronize(self, index=None):
        self.waited.append(index)
        time.sleep(self.other_stream_seconds)

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: (end.at - event.at) * 1e3)
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def CUDAGraph(self):
        graph = SimpleNamespace(kernels=[], replay=lambda: [kernel() for kernel in graph.kernels])
        return graph

    @contextlib.contextmanager
    def graph(self, graph):
        self.captured = graph.kernels
        yield
        self.captured = None


@pytest.fixture
def card(monkeypatch):
    cuda = FakeCuda()
    empty = lambda *_, **__: SimpleNamespace(zero_=cuda.flush)  # noqa: E731
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, empty=empty, int32=None))
    return cuda


@pytest.mark.parametrize("timer", ["events", "graph"])
@pytest.mark.parametrize(("l2", "seconds"), [("warm", 1e-5), ("cold", 3e-5)])
def test_only_the_work_lies_between_the_events(card, timer, l2, seconds):
    timed_call = gpu.timed_by_events(card.kernel, GpuTiming(timer, l2), may_repeat=True)
    assert timed_call().seconds == approx(seconds)
    assert card.device == 1


def test_the_device_in_use_is_the_one_waited_for(card):
    waiting.wait_for_setup(())
    assert card.waited == [1]


def test_work_that_events_would_miss_is_refused(card):
    card.other_stream_seconds = 0.002
    with pytest.raises(abreast.Unsupported, match="other streams"):
        gpu.timed_by_events(card.kernel, GpuTiming("events"), may_repeat=True)


def test_no_garbage_is_collected_during_a_capture(card):
    is_collecting = []
    gpu.capture_graph(lambda: is_collecting.append(gc.isenabled()))
    assert is_collecting == [True, True, True, False]
    assert gc.isenabled()


def test_work_on_a_gpu_through_jax_or_timed_names_its_device(monkeypatch):
    for library in ("torch", "jax"):
        monkeypatch.delitem(sys.modules, library, raising=False)
    assert gpu.other_runtime(is_self_timed=False) is None
    assert gpu.other_runtime(is_self_timed=True) == {"self_timed": True}
    device = namedtuple("Device", "platform id")("gpu", 1)
    jax = SimpleNamespace(live_arrays=lambda: [SimpleNamespace(devices=lambda: {device})])
    monkeypatch.setitem(sys.modules, "jax", jax)
    assert gpu.other_runtime(is_self_timed=False) == {"device": "cuda:1"}


def test_nvml_gives_the_memory_of_one_process_and_the_throttling_of_one_card(monkeypatch):
    processes = [SimpleNamespace(pid=7, usedGpuMemory=100), SimpleNamespace(pid=8, usedGpuMemory=10**10)]
    monkeypatch.setattr(gpus, "_handles", lambda: ["a", "b"])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: processes * (handle == "b"))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-{handle}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, _: {"a": 200, "b": 1400}[handle])
    reasons = pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonGpuIdle
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: reasons)
    assert gpus.memory_of(7) == 100
    assert gpus.memory_of(9) is None
    assert gpus.clock("GPU-b") == (1400, {"heat"})


def test_torch_tensorrt_must_make_an_engine():
    split = SimpleNamespace(named_children=lambda: [("_run_on_acc_0", None), ("_run_on_gpu_1", None)])
    whole = SimpleNamespace(named_children=list)
    assert torch_tensorrt._count_parts([split, whole]) == (1, 2)
    with pytest.raises(AbreastError, match="no part"):
        torch_tensorrt._fallback_note(*torch_tensorrt._count_parts([whole]))


@pytest.mark.full
def test_a_graph_is_not_captured_in_a_graph():
    run = abreast.model(
        doubler(), backend="cudagraph,compile:reduce-overhead", device="cuda", timer="graph", smoke=True
    )
    assert [(row["status"], "--timer events" in row["reason"]) for row in run.rows] == [("unsupported", True)] * 2


def test_warm_and_cold_timings_are_not_compared():
    for l2 in ("warm", "cold"):
        run = abreast.measure(lambda: abreast.Timed(1.0))
        run.rows[0]["runtime"] = GpuTiming(l2=l2)._asdict()
        run.save(f"{l2}.json")
    with pytest.raises(abreast.UsageError, match="--l2 cold and with warm"):
        abreast.compare("warm.json", "cold.json")


KERNELS = """
    import abreast, torch

    @abreast.benchmark(variants={"cycles": [2_000_000, 4_000_000]})
    def spin(cycles):
        torch.ones(1, device="cuda")
        return lambda: torch.cuda._sleep(cycles)

    @abreast.benchmark
    def add():
        x = torch.ones(2**22, device="cuda")
        return lambda: x + x
"""


@pytest.mark.full
@needs_gpu
@pytest.mark.parametrize("timer", ["wall", "events", "graph"])
def test_twice_the_cycles_take_twice_the_time(timer):
    write(".", {"bench_it.py": KERNELS})
    _, double = abreast.run(select="spin", timer=timer).rows
    assert double["metrics"]["time"]["ratio"] == approx(2, rel=0.03)
    assert double["runtime"]["timer"] == timer


@pytest.mark.full
@needs_gpu
def test_a_neighbours_memory_changes_nothing():
    write(".", {"bench_it.py": KERNELS})
    hold = "import sys, torch; x = torch.ones(2**28, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        [row] = abreast.run(select="add").rows
    assert row["metrics"]["device_memory"]["value"] == approx(2 * 2**24, rel=0.01)


@pytest.mark.full
@needs_gpu
def test_tf32_is_a_precision_of_its_own():
    write(".", {"nets.py": NETS})
    run = abreast.model(
        "nets.py:dense", inputs="(256,32)", backend="eager,cudagraph", precision="fp32,tf32", smoke=True
    )
    errors = {name: row["metrics"]["relative_error"]["value"] for name, row in by_variant(run).items()}
    assert set(outcomes(run).values()) == {"match"}
    assert errors["cudagraph/fp32"] < 1e-6 < errors["cudagraph/tf32"]

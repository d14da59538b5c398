"""Finds what adds noise on this machine, and says how to remove it. Nothing here changes a setting."""

import logging
import os
import time
from collections.abc import Iterator, Sequence

import psutil

from abreast.commands.machine import quieting
from abreast.commands.machine.details import NOT_VISIBLE, NoiseCheck
from abreast.common.errors import UsageError
from abreast.engine import gpus
from abreast.worker.system import kernel, processor
from abreast.worker.system.kernel import CPU_FOLDER
from abreast.worker.system.switches import KERNEL_SETTINGS

logger = logging.getLogger(__name__)

_IDLE_LOAD_CORES = 0.1  # An idle machine's background tasks use less than this.
_LOAD_SAMPLE_SECONDS = 0.5  # The kernel counts CPU time in ticks of 10 ms, so a shorter sample would be too coarse.
_BUSY_TIME_FIELDS = ("user", "nice", "system", "steal")
_MAX_NAMED_PROCESSES = 3
_DEBUG_VARIABLES = (
    "DEBUG",
    "MKLDNN_VERBOSE",
    "DNNL_VERBOSE",
    "ONEDNN_VERBOSE",
    "MKL_VERBOSE",
    "PYTORCH_JIT_LOG_LEVEL",
    "TORCH_LOGS",
    "TORCH_COMPILE_DEBUG",
    "TORCHDYNAMO_DISABLE",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TRITON_INTERPRET",
    "JAX_DISABLE_JIT",
    "JAX_DEBUG_NANS",
    "PYTHONDEVMODE",
    "PYTHONMALLOC",
    "PYTHONTRACEMALLOC",
    "COVERAGE_PROCESS_START",
    "MALLOC_CHECK_",
    "MALLOC_PERTURB_",
)


def check_all(cpus: Sequence[int]) -> list[NoiseCheck]:
    """Return the result of every check. `cpus` are the cores that the work is pinned to, if any."""
    checks = [
        *map(_check_kernel_setting, KERNEL_SETTINGS),
        _check_isolated_cores(cpus),
        _check_other_load(),
        _check_cpu_limit(cpus),
        _check_debug_variables(),
        *_check_gpus(),
        *_check_unrestored_settings(),
    ]
    for check in checks:
        if check["remedy"]:
            logger.info("Counting %s as a source of noise. Its state is: %s", check["check"], check["state"])
    return checks


def _result(name: str, state: str, remedy: str | None = None) -> NoiseCheck:
    return NoiseCheck(check=name, state=state, remedy=remedy)


def _check_kernel_setting(name: str) -> NoiseCheck:
    setting = KERNEL_SETTINGS[name]
    switches = setting.read_switches()
    if not switches:
        return _result(name, NOT_VISIBLE)
    noisy_values = {switch.value for switch in switches if switch.value != switch.quiet_value}
    if not noisy_values:
        return _result(name, setting.quiet_state)
    state = setting.noisy_state or ", ".join(sorted(noisy_values))
    return _result(name, state, f"{setting.effect} Run under: sudo abreast machine quiet --only {name}")


def _check_isolated_cores(cpus: Sequence[int]) -> NoiseCheck:
    name = "isolated cores"
    if not kernel.read(f"{CPU_FOLDER}/online"):
        return _result(name, NOT_VISIBLE)
    isolated = kernel.read(f"{CPU_FOLDER}/isolated")
    if not isolated:
        remedy = "Any task can take a core. Boot with isolcpus=LIST, and give the same list to --cpus."
        return _result(name, "none", remedy)
    if cpus and set(cpus) <= set(kernel.isolated_cores()):
        return _result(name, isolated)
    return _result(name, isolated, f"The isolated cores are not in use. Give --cpus {isolated}.")


def _check_other_load() -> NoiseCheck:
    """Measure the whole machine's load, since on a shared one not every busy process is visible."""
    fields = ["name", "cpu_percent"]
    # psutil gives each process's `cpu_percent` since the last time that it was asked, so ask before and after.
    others = {process for process in psutil.process_iter(fields) if process.pid != os.getpid()}
    busy_cores = _sample_busy_cores()
    state = f"{busy_cores:.1f} cores"
    if busy_cores <= _IDLE_LOAD_CORES:
        return _result("other load", state)
    usage = [
        (process.info["cpu_percent"] or 0, process.info["name"])
        for process in psutil.process_iter(fields)
        if process in others
    ]
    busiest = sorted(usage, reverse=True)[:_MAX_NAMED_PROCESSES]
    names = ", ".join(dict.fromkeys(name for percent, name in busiest if percent > 100 * _IDLE_LOAD_CORES))
    remedy = f"Stop {names or 'what else runs here'}, or keep it off the cores that you measure on."
    return _result("other load", state, remedy)


def _sample_busy_cores() -> float:
    start = time.monotonic()
    before = psutil.cpu_times()
    time.sleep(_LOAD_SAMPLE_SECONDS)
    after = psutil.cpu_times()
    busy_seconds = sum(getattr(after, field, 0.0) - getattr(before, field, 0.0) for field in _BUSY_TIME_FIELDS)
    return busy_seconds / (time.monotonic() - start)


def _check_cpu_limit(cpus: Sequence[int]) -> NoiseCheck:
    quota = kernel.cpu_quota()
    if quota is None:
        return _result("CPU limit", "none")
    remedy = None
    if quota < (len(cpus) or processor.cores()):
        remedy = f"Work with more threads is paused in bursts. Lift the limit, or give --threads {max(1, int(quota))}."
    return _result("CPU limit", f"{quota:.3g} cores", remedy)


def _check_debug_variables() -> NoiseCheck:
    names = [name for name in _DEBUG_VARIABLES if os.environ.get(name, "").lower() not in ("", "0", "false")]
    if not names:
        return _result("debug variables", "none")
    remedy = f"These variables slow the work down. Run: unset {' '.join(names)}"
    return _result("debug variables", f"{len(names)} set", remedy)


def _check_gpus() -> Iterator[NoiseCheck]:
    for index, uuid in enumerate(gpus.uuids()):
        if clock := gpus.clock(uuid):
            # NVML does not tell whether a clock is locked, so this remedy is always given.
            remedy = (
                "A clock that is not locked changes with the temperature. "
                "Run under: sudo abreast machine quiet --gpu-clock MHZ"
            )
            yield _result(f"GPU {index} clock", f"{clock.megahertz} of {gpus.max_megahertz(uuid) or '?'} MHz", remedy)
            if clock.throttles:
                causes = ", ".join(sorted(clock.throttles))
                yield _result(f"GPU {index} throttling", causes, "Cool the card, or lock its clock lower.")
            else:
                yield _result(f"GPU {index} throttling", "none")
        processes = gpus.process_count(uuid)
        stop_them = "Stop these processes, or choose another card."
        yield _result(f"GPU {index} processes", str(processes), stop_them if processes else None)


def _check_unrestored_settings() -> Iterator[NoiseCheck]:
    try:
        if quieting.has_unrestored_changes():
            remedy = "Unless `abreast machine quiet` is still running, run: sudo abreast machine restore"
            yield _result("changed settings", "not undone", remedy)
    except UsageError:  # Only root may read the record.
        yield _result("changed settings", NOT_VISIBLE)

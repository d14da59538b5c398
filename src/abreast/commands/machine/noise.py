"""What adds noise on this machine, and the settings that would remove it. Nothing here changes one."""

import os
import time
from collections.abc import Iterator, Sequence

import psutil

from abreast.commands.machine.details import NoiseCheck
from abreast.engine import gpus
from abreast.worker.system import kernel, processor
from abreast.worker.system.kernel import CPUS
from abreast.worker.system.switches import SETTINGS

_BUSY = 0.1  # cores
_WATCH_SECONDS = 0.5
_DEBUGGING = (
    *(
        "DEBUG",
        "MKLDNN_VERBOSE",
        "DNNL_VERBOSE",
        "ONEDNN_VERBOSE",
        "MKL_VERBOSE",
        "PYTORCH_JIT_LOG_LEVEL",
        "TORCH_LOGS",
    ),
    *("TORCH_COMPILE_DEBUG", "TORCHDYNAMO_DISABLE", "CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("TRITON_INTERPRET", "JAX_DISABLE_JIT", "JAX_DEBUG_NANS", "PYTHONDEVMODE", "PYTHONMALLOC", "PYTHONTRACEMALLOC"),
    *("COVERAGE_PROCESS_START", "MALLOC_CHECK_", "MALLOC_PERTURB_"),
)


def checks(cpus: Sequence[int]) -> list[NoiseCheck]:
    found = [*map(_setting, SETTINGS), _isolation(cpus), _load(), _quota(cpus), _variables(), *_cards()]
    return [NoiseCheck(check=check, state=state, remedy=remedy) for check, state, remedy in found]


_Found = tuple[str, str, str | None]


def _setting(name: str) -> _Found:
    setting = SETTINGS[name]
    if not (switches := setting.switches()):
        return name, "not visible", None
    if not (noisy := {switch.now for switch in switches if switch.now != switch.quiet}):
        return name, setting.quiet, None
    state = ", ".join(sorted(noisy)) if name == "governor" else setting.noisy
    return name, state, f"{setting.harm} Run under: sudo abreast machine quiet --only {name}"


def _isolation(cpus: Sequence[int]) -> _Found:
    name, listed = "isolated cores", kernel.read(f"{CPUS}/isolated")
    if not kernel.read(f"{CPUS}/online"):
        return name, "not visible", None
    if not listed:
        return name, "none", "Any task can take a core. Boot with isolcpus=LIST, and give the same list to --cpus."
    is_used = cpus and set(cpus) <= set(kernel.isolated())
    return name, listed, None if is_used else f"They are not in use. Give --cpus {listed}."


def _load() -> _Found:
    """Where the machine is shared, its load may be more than the processes that are in sight."""
    others = [process for process in psutil.process_iter(["name", "cpu_percent"]) if process.pid != os.getpid()]
    began, before = time.monotonic(), psutil.cpu_times()
    time.sleep(_WATCH_SECONDS)
    after = psutil.cpu_times()
    working = ("user", "nice", "system", "steal")
    cores = sum(getattr(after, name, 0) - getattr(before, name, 0) for name in working) / (time.monotonic() - began)
    shares = [
        (own.info["cpu_percent"] or 0, own.info["name"])
        for own in psutil.process_iter(["name", "cpu_percent"])
        if own in others
    ]
    names = ", ".join(dict.fromkeys(name for share, name in sorted(shares, reverse=True)[:3] if share > 100 * _BUSY))
    remedy = f"Stop {names or 'what else runs here'}, or keep it off the cores that you measure on."
    return "other load", f"{cores:.1f} cores", remedy if cores > _BUSY else None


def _quota(cpus: Sequence[int]) -> _Found:
    if (quota := kernel.cpu_quota()) is None:
        return "CPU limit", "none", None
    remedy = f"Work with more threads is paused in bursts. Lift the limit, or give --threads {max(1, int(quota))}."
    return "CPU limit", f"{quota:.3g} cores", remedy if quota < (len(cpus) or processor.cores()) else None


def _variables() -> _Found:
    names = [name for name in _DEBUGGING if os.environ.get(name, "").lower() not in ("", "0", "false")]
    remedy = f"They slow the work down. Run: unset {' '.join(names)}"
    return "debug variables", f"{len(names)} set" if names else "none", remedy if names else None


def _cards() -> Iterator[_Found]:
    """NVML does not tell whether a clock is locked."""
    for number, uuid in enumerate(gpus.uuids()):
        if clock := gpus.clock(uuid):
            remedy = (
                "Unless it is locked, it follows the temperature. Run under: sudo abreast machine quiet --gpu-clock MHZ"
            )
            yield f"GPU {number} clock", f"{clock.megahertz} of {gpus.top_megahertz(uuid) or '?'} MHz", remedy
            remedy = "Cool the card, or lock its clock lower."
            yield (
                f"GPU {number} throttling",
                ", ".join(sorted(clock.throttles)) or "none",
                remedy if clock.throttles else None,
            )
        users = gpus.users(uuid)
        yield f"GPU {number} processes", str(users), "Stop them, or choose another card." if users else None

"""The kernel's settings that add noise, and the values that make them quiet."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abreast.worker.system import kernel
from abreast.worker.system.kernel import CPU_FOLDER

_MAX_WAKE_MICROSECONDS = 10  # A core that sleeps more deeply than this wakes slowly enough to show in a timing.


class Switch(NamedTuple):
    """One of the kernel's files, with its present value and its quiet value."""

    path: Path
    value: str
    quiet_value: str


def _switches(pattern: str, quiet_value: str) -> list[Switch]:
    return [Switch(path, value, quiet_value) for path, value in kernel.read_matching(f"{CPU_FOLDER}/{pattern}").items()]


def _governors() -> list[Switch]:
    return _switches("cpufreq/policy*/scaling_governor", "performance")


def _turbo() -> list[Switch]:
    return _switches("intel_pstate/no_turbo", "1") + _switches("cpufreq/boost", "0")


def _sleep_states() -> list[Switch]:
    switches = []
    for path, value in kernel.read_matching(f"{CPU_FOLDER}/cpu[0-9]*/cpuidle/state*/disable").items():
        is_deep = int(kernel.read(path.with_name("latency")) or 0) > _MAX_WAKE_MICROSECONDS
        switches.append(Switch(path, value, "1" if is_deep else value))
    return switches


def _smt() -> list[Switch]:
    is_active = kernel.read(f"{CPU_FOLDER}/smt/active") == "1"
    controls = kernel.read_matching(f"{CPU_FOLDER}/smt/control")
    return [Switch(path, value, "off" if is_active else value) for path, value in controls.items()]


class KernelSetting(NamedTuple):
    read_switches: Callable[[], list[Switch]]
    quiet_state: str  # how a report words it
    noisy_state: str | None  # if None, a report shows the values of the switches
    effect: str  # why it adds noise


KERNEL_SETTINGS = {
    "governor": KernelSetting(_governors, "performance", None, "The clock speed changes with the load."),
    "turbo": KernelSetting(_turbo, "off", "on", "The clock speed changes with the temperature."),
    "c-states": KernelSetting(_sleep_states, "shallow", "deep", "Idle cores are slow to wake."),
    "smt": KernelSetting(_smt, "off", "on", "Another process can take part of a core."),
}
"""They are changed in this order. SMT is last, because turning it off removes cores and their files."""

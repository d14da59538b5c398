"""The kernel's settings that add noise, and their quiet values."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abreast.worker.system import kernel
from abreast.worker.system.kernel import CPUS

_SLOW_WAKING = 10  # microseconds


class Switch(NamedTuple):
    """One of the kernel's files."""

    path: Path
    now: str
    quiet: str


def _governors() -> list[Switch]:
    return [Switch(*one, "performance") for one in kernel.each(f"{CPUS}/cpufreq/policy*/scaling_governor").items()]


def _turbo() -> list[Switch]:
    files = {"intel_pstate/no_turbo": "1", "cpufreq/boost": "0"}
    return [Switch(*one, quiet) for name, quiet in files.items() for one in kernel.each(f"{CPUS}/{name}").items()]


def _sleep_states() -> list[Switch]:
    return [
        Switch(path, now, "1" if int(kernel.read(path.with_name("latency")) or 0) > _SLOW_WAKING else now)
        for path, now in kernel.each(f"{CPUS}/cpu[0-9]*/cpuidle/state*/disable").items()
    ]


def _siblings() -> list[Switch]:
    is_active = kernel.read(f"{CPUS}/smt/active") == "1"
    return [Switch(path, now, "off" if is_active else now) for path, now in kernel.each(f"{CPUS}/smt/control").items()]


class Setting(NamedTuple):
    switches: Callable[[], list[Switch]]
    quiet: str
    noisy: str
    harm: str


SETTINGS = {
    "governor": Setting(_governors, "performance", "on demand", "The clock follows the load."),
    "turbo": Setting(_turbo, "off", "on", "The clock follows the temperature."),
    "c-states": Setting(_sleep_states, "shallow", "deep", "Idle cores are slow to wake."),
    "smt": Setting(_siblings, "off", "on", "A neighbour can take part of a core."),
}
"""In the order in which they are changed: the last takes cores offline, with their files."""

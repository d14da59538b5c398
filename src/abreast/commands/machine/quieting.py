"""Changes the machine's noisy settings for a while, and puts them back.

The old values are recorded in a file before anything changes, so that they can be restored after a kill. Only root can
write to its folder. A reboot empties that folder, and resets the settings too.
"""

import contextlib
import fcntl
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from abreast.common.errors import AbreastError, UsageError
from abreast.common.files import write_atomically
from abreast.engine import gpus
from abreast.worker.system import kernel
from abreast.worker.system.switches import KERNEL_SETTINGS

logger = logging.getLogger(__name__)

GPU = "gpu"
"""The `setting` of a change to a GPU's clock."""
_RESTORE_FIRST = "An earlier change was never undone. First run: sudo abreast machine restore"
_MAX_NAMED_FAILURES = 3  # A setting can have a file for every core.


class SettingChange(NamedTuple):
    setting: str  # a key of `KERNEL_SETTINGS`, or `GPU`
    target: str  # a file, or a GPU's UUID
    old: str  # empty for a GPU, whose clock is taken to be unlocked
    new: str


def plan_changes(setting_names: Collection[str], gpu_megahertz: int | None) -> list[SettingChange]:
    """Return the changes that would make these settings quiet, and lock each GPU's clock if a speed is given."""
    if has_unrestored_changes():
        with _lock():  # If their owner is still running, this raises the more exact error.
            raise UsageError(_RESTORE_FIRST)
    changes = []
    if gpu_megahertz:
        changes = [SettingChange(GPU, uuid, "", str(gpu_megahertz)) for uuid in gpus.uuids()]
        if not changes:
            raise UsageError("--gpu-clock needs an NVIDIA GPU, and none was found.")
    for name, setting in KERNEL_SETTINGS.items():
        if name not in setting_names:
            continue
        switches = setting.read_switches()
        noisy = [switch for switch in switches if switch.value != switch.quiet_value]
        logger.info("%s has %d visible files, of which %d need a change.", name, len(switches), len(noisy))
        changes += [SettingChange(name, str(switch.path), switch.value, switch.quiet_value) for switch in noisy]
    return changes


def has_unrestored_changes() -> bool:
    try:
        _record_file().stat()  # `exists` would also answer False for a record that this user may not see.
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise UsageError(f"Cannot read {_record_file()}: {error.strerror}. Run the command with sudo.") from None
    return True


@contextlib.contextmanager
def applied(changes: Sequence[SettingChange]) -> Iterator[None]:
    """Make the changes, and undo them when the context ends, or when one of them fails."""
    with _lock():
        if has_unrestored_changes():
            raise UsageError(_RESTORE_FIRST)
        try:
            _apply(changes)
            yield
        finally:
            _undo_recorded_changes()


def restore() -> list[SettingChange]:
    """Undo the changes that a killed process left behind, and return them."""
    if not has_unrestored_changes():
        return []
    with _lock():
        return _undo_recorded_changes()


def _record_file() -> Path:
    return kernel.root() / "run" / "abreast" / "changed.json"


def _write_record(changes: Sequence[SettingChange]) -> None:
    write_atomically(_record_file(), msgspec.json.encode(changes))


def _read_record() -> list[SettingChange]:
    if not has_unrestored_changes():
        return []
    try:
        return msgspec.json.decode(_record_file().read_bytes(), type=list[SettingChange])
    except msgspec.DecodeError:
        raise AbreastError(f"{_record_file()} is damaged. A reboot restores the settings, and removes it.") from None


@contextlib.contextmanager
def _lock() -> Iterator[None]:
    """Make sure that no other abreast process is changing the settings."""
    try:
        _record_file().parent.mkdir(parents=True, exist_ok=True)
        file = _record_file().with_suffix(".lock").open("a")
    except PermissionError:
        raise UsageError("Changing the machine's settings needs root. Run the command with sudo.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("Another `abreast machine quiet` holds the settings, and will restore them.") from None
        yield


def _apply(changes: Sequence[SettingChange]) -> None:
    _write_record(changes)
    for index, change in enumerate(changes):
        try:
            _set(change, change.new)
        except OSError as error:
            _write_record(changes[:index])
            message = f"Cannot change {change.target}: {error.strerror}."
            if change.setting != GPU:
                message += f" Leave {change.setting} out with --only."
            raise AbreastError(message) from None


def _undo_recorded_changes() -> list[SettingChange]:
    """Undo the changes in reverse order, and return them. Any that cannot be undone stay in the record."""
    changes = _read_record()
    failures = {}
    for change in reversed(changes):
        try:
            _set(change, change.old)
        except OSError as error:
            failures[change] = f"{change.target} ({error.strerror})"
    if failures:
        _write_record(list(reversed(failures)))
        targets = ", ".join(list(failures.values())[:_MAX_NAMED_FAILURES])
        raise AbreastError(f"Cannot restore {targets}. Try: sudo abreast machine restore")
    _record_file().unlink(missing_ok=True)
    return changes


def _set(change: SettingChange, value: str) -> None:
    logger.debug("Setting %s to %r.", change.target, value)
    if change.setting == GPU:
        gpus.lock_clock(change.target, int(value) if value else None)
    elif kernel.read(change.target) != value:
        Path(change.target).write_text(value)

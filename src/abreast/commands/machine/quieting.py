"""Changes the machine's settings for a while.

What they were is written down before each change, in a folder that only root can write to and that a reboot
empties, as it resets the settings.
"""

import contextlib
import fcntl
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from abreast.common.errors import AbreastError, UsageError
from abreast.common.files import write_atomically
from abreast.engine import gpus
from abreast.worker.system import kernel
from abreast.worker.system.switches import SETTINGS

GPU = "gpu"
_PENDING = "An earlier change was never undone. First run: sudo abreast machine restore"


class SettingChange(NamedTuple):
    setting: str
    target: str  # a file, or a card's id
    old: str
    new: str


def planned(settings: Collection[str], megahertz: int | None) -> list[SettingChange]:
    if is_pending():
        with _alone():
            raise UsageError(_PENDING)
    if megahertz and not gpus.uuids():
        raise UsageError("--gpu-clock needs an NVIDIA GPU, and none was found.")
    cards = [SettingChange(GPU, uuid, "", str(megahertz)) for uuid in gpus.uuids() if megahertz]
    return cards + [
        SettingChange(name, str(path), now, quiet)
        for name, setting in SETTINGS.items()
        for path, now, quiet in (setting.switches() if name in settings else ())
        if now != quiet
    ]


def _record() -> Path:
    return kernel.root() / "run" / "abreast" / "changed.json"


def is_pending() -> bool:
    return _record().exists()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    try:
        _record().parent.mkdir(parents=True, exist_ok=True)
        file = _record().with_suffix(".lock").open("a")
    except PermissionError:
        raise UsageError("Changing the machine's settings needs root. Run it with sudo.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("Another `abreast machine quiet` holds the settings, and will restore them.") from None
        yield


@contextlib.contextmanager
def applied(changes: Sequence[SettingChange]) -> Iterator[None]:
    with _alone():
        if is_pending():
            raise UsageError(_PENDING)
        try:
            write_atomically(_record(), msgspec.json.encode(changes))
            for done, change in enumerate(changes):
                try:
                    _set(change, change.new)
                except OSError as error:
                    write_atomically(_record(), msgspec.json.encode(changes[:done]))
                    advice = f"Leave {change.setting} out with --only." if change.setting != GPU else ""
                    raise AbreastError(f"Cannot change {change.target}: {error.strerror}. {advice}".strip()) from None
            yield
        finally:
            _undo()


def restore() -> list[SettingChange]:
    """What was undone."""
    with _alone() if is_pending() else contextlib.nullcontext():
        return _undo()


def _undo() -> list[SettingChange]:
    """All that can be is undone. The rest stays on record."""
    try:
        changes = msgspec.json.decode(_record().read_bytes(), type=list[SettingChange]) if is_pending() else []
    except msgspec.DecodeError:
        raise AbreastError(f"{_record()} is damaged. A reboot restores the settings, and removes it.") from None
    faults = {}
    for change in reversed(changes):
        try:
            _set(change, change.old)
        except OSError as error:
            faults[change] = f"{change.target} ({error.strerror})"
    if faults:
        write_atomically(_record(), msgspec.json.encode(list(reversed(faults))))
        raise AbreastError(f"Cannot restore {', '.join(list(faults.values())[:3])}. Try: sudo abreast machine restore")
    _record().unlink(missing_ok=True)
    return changes


def _set(change: SettingChange, value: str) -> None:
    if change.setting == GPU:
        gpus.lock(change.target, int(value) if value else None)
    elif kernel.read(change.target) != value:
        Path(change.target).write_text(value)

"""`abreast machine`, and its commands that change settings."""

import contextlib
import itertools
import operator
import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import abreast
from abreast.commands.shared import options
from abreast.commands.shared.options import Texts, option
from abreast.common.errors import UsageError, suggest

if TYPE_CHECKING:
    from abreast.commands.machine.quieting import SettingChange
    from abreast.common.progress import ProgressCallback

app = typer.Typer(rich_markup_mode=None)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)  # A terminal sends these to the child process too.
_KILLED_STATUS = 128  # A shell reports this plus the number of the signal.
_GPU_MEGAHERTZ_RANGE = (100, 10_000)  # A value outside this is most likely in another unit.


@app.callback(invoke_without_command=True)
def check(
    context: typer.Context,
    cpus: options.Cpus = None,
    threads: options.Threads = None,
    max_pairs: options.MaxPairs = None,
    format: options.OutputFormat = options.Format.table,
    output: options.Output = None,
) -> None:
    """Check this machine for noise, and measure the smallest change that it can resolve."""
    if context.invoked_subcommand:
        return
    from abreast.commands.shared.output import run_and_report

    def measure(progress: ProgressCallback | None) -> abreast.Run:
        return abreast.machine(cpus=cpus, threads=threads, max_pairs=max_pairs, progress=progress)

    raise typer.Exit(run_and_report(measure, format, output or []))


@app.command(context_settings={"allow_interspersed_args": False})
def quiet(
    command: Annotated[
        Texts, typer.Argument(help="The command to run. Without one, wait for Ctrl-C.", show_default=False)
    ] = None,
    only: Annotated[
        Texts, option("--only", metavar="LIST", help="Change only these: governor, turbo, c-states, smt, or none.")
    ] = None,
    gpu_clock: Annotated[int | None, option("--gpu-clock", metavar="MHZ", help="Lock every GPU's clock too.")] = None,
    yes: Annotated[bool, option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Change the settings that add noise while a command runs. The changes are shown and confirmed first."""
    from abreast.commands.machine import quieting

    changes = _plan_changes(only, gpu_clock)
    if changes:
        _print("This will change:", *_describe(changes))
        if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
            raise UsageError("Nothing was changed. Give --yes to change the settings without being asked.")
    else:
        _print("There is nothing to change.")
        if not command:
            return
    _handle_signals(_STOP_SIGNALS, signal.default_int_handler)
    with quieting.applied(changes) if changes else contextlib.nullcontext():
        try:
            status = _run_command(command) if command else _wait_for_ctrl_c()
        finally:
            _handle_signals(_STOP_SIGNALS, signal.SIG_IGN)  # Nothing may interrupt restoring the settings.
    if changes:
        _print("The settings are as they were.")
    raise typer.Exit(status)


@app.command()
def restore() -> None:
    """Undo the changes of an `abreast machine quiet` that was killed."""
    from abreast.commands.machine import quieting

    if changes := quieting.restore():
        _print("Restored:", *_describe(changes, is_undone=True))
    else:
        _print("There is nothing to restore.")


def _plan_changes(only: Sequence[str] | None, gpu_clock: int | None) -> list[SettingChange]:
    """Check the options of `quiet`, and return the changes that they ask for."""
    from abreast.commands.machine import quieting
    from abreast.commands.shared import values
    from abreast.worker.system.switches import KERNEL_SETTINGS

    names = values.words(only, "--only") if only else list(KERNEL_SETTINGS)
    for name in names:
        if name not in KERNEL_SETTINGS and name != "none":
            raise UsageError(f"--only has no {name!r}. {suggest(name, KERNEL_SETTINGS)}")
    megahertz = None if gpu_clock is None else values.count(gpu_clock, "--gpu-clock", *_GPU_MEGAHERTZ_RANGE)
    return quieting.plan_changes(names, megahertz)


def _handle_signals(numbers: Iterable[int], handler: Callable[[int, Any], object] | signal.Handlers) -> None:
    """Set the handler of these signals. One that is ignored, as under nohup, stays ignored."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _describe(changes: Sequence[SettingChange], is_undone: bool = False) -> list[str]:
    """Return one line for each group of equal changes, such as the governors of all the cores."""
    from abreast.commands.machine.quieting import GPU

    lines = []
    for (setting, old, new), group in itertools.groupby(changes, operator.attrgetter("setting", "old", "new")):
        first, *others = group
        targets = f"{first.target} and {len(others)} more" if others else first.target
        if setting == GPU:
            old, new = "unlocked", f"{new} MHz"
        if is_undone:
            old, new = new, old
        lines.append(f"  {setting}: {targets} = {new} (was {old})")
    return lines


def _print(*lines: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have been closed.
        sys.stderr.writelines(f"{line}\n" for line in lines)


def _wait_for_ctrl_c() -> int:
    """Wait for a signal to stop, and return the exit status."""
    with contextlib.suppress(KeyboardInterrupt):
        _print("Press Ctrl-C to undo the changes.")
        while True:
            signal.pause()
    return 0


def _run_command(command: Sequence[str]) -> int:
    """Run the command, pass signals on to it, and return its exit status as a shell would."""
    try:
        child = subprocess.Popen(command, **_as_sudo_caller())
    except OSError as error:
        raise UsageError(f"Cannot run {command[0]}: {error.strerror}. sudo has a PATH of its own.") from None
    if sys.stdin.isatty():
        _handle_signals(_TERMINAL_SIGNALS, signal.SIG_IGN)
    _handle_signals(_STOP_SIGNALS, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else _KILLED_STATUS - status


def _as_sudo_caller() -> dict[str, Any]:
    """Return the arguments that make `Popen` run a command as the user who called sudo. Only the settings need root."""
    if os.geteuid() != 0:
        return {}
    caller_id = int(os.environ.get("SUDO_UID") or 0)
    if caller_id == 0:
        return {}
    user = pwd.getpwuid(caller_id)
    variables = os.environ | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups, "env": variables}


def register(parent: typer.Typer) -> None:
    parent.add_typer(app, name="machine")

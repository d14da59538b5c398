"""`abreast machine`, and its commands that change settings."""

import contextlib
import itertools
import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import abreast
from abreast.commands.shared import options
from abreast.commands.shared.options import Texts, option
from abreast.common.errors import UsageError, suggest

if TYPE_CHECKING:
    from abreast.commands.machine.quieting import SettingChange

app = typer.Typer(rich_markup_mode=None)
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@app.callback(invoke_without_command=True)
def check(
    context: typer.Context,
    cpus: options.Cpus = None,
    threads: options.Threads = None,
    max_pairs: options.MaxPairs = None,
    format: options.Printed = options.Format.table,
    output: options.Output = None,
) -> None:
    """Check this machine for noise, and measure the smallest change that it can resolve."""
    if not context.invoked_subcommand:
        from abreast.commands.shared.output import deliver

        given: dict[str, Any] = {"cpus": cpus, "threads": threads, "max_pairs": max_pairs}
        raise typer.Exit(deliver(lambda progress: abreast.machine(progress=progress, **given), format, output or []))


@app.command(context_settings={"allow_interspersed_args": False})
def quiet(
    command: Annotated[Texts, typer.Argument(help="Without one, it waits for Ctrl-C.", show_default=False)] = None,
    only: Annotated[
        Texts, option("--only", metavar="LIST", help="Of governor, turbo, c-states and smt; or none.")
    ] = None,
    gpu_clock: Annotated[int | None, option("--gpu-clock", metavar="MHZ", help="Lock every GPU's clock too.")] = None,
    yes: Annotated[bool, option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Change the settings that add noise while a command runs. It shows the changes, and asks first."""
    from abreast.commands.machine import quieting
    from abreast.commands.shared import values
    from abreast.worker.system.switches import SETTINGS

    names = values.words(only, "--only") if only else list(SETTINGS)
    for name in set(names) - {*SETTINGS, "none"}:
        raise UsageError(f"--only has no {name!r}. {suggest(name, SETTINGS)}")
    changes = quieting.planned(
        names, None if gpu_clock is None else values.count(gpu_clock, "--gpu-clock", 100, 10_000)
    )
    _tell("This will change:" if changes else "There is nothing to change.", changes, False)
    if changes and not yes and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
        raise UsageError("Nothing was changed. Give --yes to change it without being asked.")
    if not (changes or command):
        return
    _handle(lambda _: signal.default_int_handler)
    with quieting.applied(changes) if changes else contextlib.nullcontext():
        try:
            status = _run(command)
        finally:
            _handle(lambda _: signal.SIG_IGN)  # the settings are being put back
    _tell("The settings are as they were." * bool(changes), [], True)
    raise typer.Exit(status)


@app.command()
def restore() -> None:
    """Undo what a `quiet` that was killed had changed."""
    from abreast.commands.machine import quieting

    changes = quieting.restore()
    _tell("Restored:" if changes else "There is nothing to restore.", changes, True)


def _handle(handler: Callable[[int], Any]) -> None:
    """What is ignored, as under nohup, stays so."""
    for number in _ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler(number))


def _tell(lead: str, changes: Sequence[SettingChange], back: bool) -> None:
    lines = [lead] * bool(lead)
    for (setting, old, new), alike in itertools.groupby(changes, lambda own: (own.setting, own.old, own.new)):
        first, *more = alike
        values = [old or "unlocked", new if old else f"{new} MHz"][:: -1 if back else 1]
        where = first.target + f" and {len(more)} more" * bool(more)
        lines.append(f"  {setting}: {where} = {values[1]} (was {values[0]})")
    with contextlib.suppress(OSError):  # the terminal has gone
        sys.stderr.writelines(f"{line}\n" for line in lines)


def _run(command: Sequence[str] | None) -> int:
    if not command:
        _tell("Press Ctrl-C to undo it.", [], False)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()
        return 0
    try:
        child = subprocess.Popen(command, **_as_caller())
    except OSError as error:
        raise UsageError(f"Cannot run {command[0]}: {error.strerror}. sudo has a PATH of its own.") from None
    shared = (signal.SIGINT, signal.SIGQUIT) if sys.stdin.isatty() else ()  # a terminal sends these to both
    _handle(lambda number: signal.SIG_IGN if number in shared else lambda *_: child.send_signal(number))
    return status if (status := child.wait()) >= 0 else 128 - status


def _as_caller() -> dict[str, Any]:
    """Only the settings need root."""
    if os.geteuid() or not int(os.environ.get("SUDO_UID") or 0):
        return {}
    user = pwd.getpwuid(int(os.environ["SUDO_UID"]))
    variables = os.environ | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups, "env": variables}


def register(parent: typer.Typer) -> None:
    parent.add_typer(app, name="machine")

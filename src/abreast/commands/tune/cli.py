"""`abreast tune`."""

from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared.options import Paths, Python, option
from abreast.commands.shared.suite_command import BUILD_OPTIONS, SELECTION_OPTIONS, TIMING_OPTIONS, shared_command


@shared_command((*SELECTION_OPTIONS, *BUILD_OPTIONS, *TIMING_OPTIONS, "cluster"))
def command(
    path: Paths = None,
    trials: Annotated[
        int | None, option("--trials", metavar="N", help="Trials for each case. Default: 50, or until --max-time.")
    ] = None,
    strategy: Annotated[
        str, option("--strategy", metavar="NAME", help="surrogate, random, grid, optuna, opentuner or FILE.py:NAME.")
    ] = "surrogate",
    metric: Annotated[
        str | None,
        option("--metric", metavar="NAME", help="time, peak_memory, device_memory or a rate. Default: time."),
    ] = None,
    maximize: Annotated[bool, option("--maximize", help="Seek a plain objective's highest value.")] = False,
    seed: Annotated[int, option("--seed", metavar="N", help="The strategy's random seed.")] = 0,
    jobs: Annotated[
        int | None, option("--jobs", metavar="N", help="Candidates to set up at once. Default: the cores, up to 4.")
    ] = None,
    setup_timeout: Annotated[
        str | None, option("--setup-timeout", metavar="TIME", help="The limit for a trial's set-up and first call.")
    ] = None,
    fresh: Annotated[bool, option("--fresh", help="Start over, without the saved trials and winners.")] = False,
    log: Annotated[
        str | None, option("--log", metavar="FILE", help="Keep a plain objective's trials, and resume.")
    ] = None,
    export: Annotated[
        str | None, option("--export", metavar="FILE", help="Add the winners to a file that can be shipped.")
    ] = None,
    python: Python = None,
    **settings: Any,
) -> abreast.Run:
    """Search the benchmarks' knobs, or those of a plain objective given as FILE.py:NAME.

    Unless they are given, the timeouts are shortened to suit the default configuration.
    """
    return abreast.tune(
        path,
        trials=trials,
        strategy=strategy,
        metric=metric,
        maximize=maximize,
        seed=seed,
        jobs=jobs,
        setup_timeout=setup_timeout,
        fresh=fresh,
        log=log,
        export=export,
        python=python,
        **settings,
    )


def register(app: typer.Typer) -> None:
    app.command("tune")(command)

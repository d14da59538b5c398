"""Gives every command the option `--verbose`, which logs each decision and its reason to standard error."""

import functools
import logging
from collections.abc import Callable
from typing import Annotated, Any

import typer

from abreast.commands.shared.signatures import with_options

_Verbose = Annotated[bool, typer.Option("--verbose", help="Log each decision and its reason to standard error.")]


def with_option(command: Callable[..., Any]) -> Callable[..., Any]:
    @with_options(command, {"verbose": _Verbose})
    @functools.wraps(command)
    def run(verbose: bool, **options: Any) -> Any:
        if verbose:
            _start_logging()
        return command(**options)

    return run


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("abreast")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)

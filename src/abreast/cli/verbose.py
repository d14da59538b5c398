"""Gives every command the option `--verbose`, which logs each decision and its reason to standard error."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Annotated, Any

import typer

_Verbose = Annotated[bool, typer.Option("--verbose", help="Log each decision and its reason to standard error.")]


def with_option(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(verbose: bool, **options: Any) -> Any:
        if verbose:
            _start_logging()
        return command(**options)

    option = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose)
    parameters = [*inspect.signature(command).parameters.values(), option]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("abreast")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)

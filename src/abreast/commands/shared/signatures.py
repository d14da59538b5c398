"""Commands whose options are declared in more than one place."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args, get_origin


def with_options(
    declared: Callable[..., Any], more: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command the help and the parameters of `declared`, followed by `more`.

    `more` holds the annotation of each further option, by its name.
    """
    parameters = [
        parameter
        for parameter in inspect.signature(declared).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    for name, annotation in more.items():
        is_flag = get_origin(annotation) is Annotated and get_args(annotation)[0] is bool
        default = (defaults or {}).get(name, False if is_flag else None)
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )

    def declare(command: Callable[..., None]) -> Callable[..., None]:
        command.__doc__ = declared.__doc__
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return declare

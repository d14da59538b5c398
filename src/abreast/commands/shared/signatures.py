"""Commands whose options are declared in more than one place."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args, get_origin


def with_options(
    declared: Callable[..., Any], more: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the help and the parameters of `declared`, followed by `more`, annotations by name."""
    own = [one for one in inspect.signature(declared).parameters.values() if one.kind is not one.VAR_KEYWORD]
    for name, kind in more.items():
        is_flag = get_origin(kind) is Annotated and get_args(kind)[0] is bool
        default = (defaults or {}).get(name, False if is_flag else None)
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))

    def declare(command: Callable[..., None]) -> Callable[..., None]:
        command.__doc__ = declared.__doc__
        command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return declare

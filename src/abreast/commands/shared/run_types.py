"""Finds the class of a saved run."""

from functools import cache
from importlib import import_module

from abreast.commands import COMMANDS
from abreast.commands.shared import combination
from abreast.commands.shared.run import Run


@cache
def run_type(kind: str) -> type[Run]:
    """Return the class whose `kind` this is, or `Run` itself if no command has it."""
    modules = [combination, *(import_module(f"abreast.commands.{package}.result") for package in COMMANDS)]
    for module in modules:
        for value in vars(module).values():
            is_defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if is_defined_here and issubclass(value, Run) and value(started="").kind == kind:
                return value  # type: ignore[no-any-return]
    return Run

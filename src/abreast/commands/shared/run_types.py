"""Finds the class of a saved run."""

from functools import cache
from importlib import import_module

from abreast.commands import COMMANDS
from abreast.commands.shared.combination import MixedRun
from abreast.commands.shared.run import Run


@cache
def run_type(kind: str) -> type[Run]:
    """Return the class whose `kind` this is, or `Run` itself if no command has it."""
    known: list[type[Run]] = [MixedRun]
    for package in COMMANDS:
        known += import_module(f"abreast.commands.{package}.result").RUN_TYPES
    return next((candidate for candidate in known if candidate(started="").kind == kind), Run)  # type: ignore[call-arg]

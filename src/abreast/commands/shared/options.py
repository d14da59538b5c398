"""Options that mean the same in every command."""

import ast
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from abreast.common.errors import UsageError


class Format(StrEnum):
    table = "table"
    json = "json"
    md = "md"
    csv = "csv"


def option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Texts = list[str] | None
Paths = Annotated[
    Texts,
    typer.Argument(
        metavar="PATH",
        help="Benchmark files or folders, or builtin:models. Default: benchmarks/, or where they are found.",
        show_default=False,
    ),
]
Select = Annotated[Texts, option("-k", metavar="TEXT", help="Only cases whose id contains TEXT. Repeatable.")]
Command = Annotated[Texts, option("--command", metavar="COMMAND", help="Benchmark a shell command. Repeatable.")]
Smoke = Annotated[bool, option("--smoke", help="Check each case's outputs, without timing.")]
Threshold = Annotated[
    str | None, option("--threshold", metavar="PERCENT", help="The smallest change that matters. Default: 2%.")
]
Timeout = Annotated[
    str | None, option("--timeout", metavar="TIME", help="The longest that a set-up or a call may take. Default: 10m.")
]
MaxTime = Annotated[str | None, option("--max-time", metavar="TIME", help="The limit for the whole run, such as 20m.")]
MaxPairs = Annotated[
    int | None,
    option("--max-pairs", metavar="N", help="Pairs of processes before a case is inconclusive. Default: 24."),
]
OneAtATime = Annotated[bool, option("--one-at-a-time", help="Never keep two sides in memory together.")]
Cpus = Annotated[str | None, option("--cpus", metavar="LIST", help="Run on these cores only, such as 2-5.")]
Threads = Annotated[
    int | None, option("--threads", metavar="N", help="For torch, BLAS and OpenMP. Default: one for each core.")
]
Store = Annotated[str | None, option("--store", metavar="URL", help="Also add the run to a team's folder or bucket.")]
Shard = Annotated[str | None, option("--shard", metavar="I/N", help="Run the Ith of N parts of the suite.")]
Cluster = Annotated[str | None, option("--cluster", metavar="ADDRESS", help="Run on the hosts of this Dask scheduler.")]
Python = Annotated[str | None, option("--python", metavar="PATH", help="The interpreter to run on.")]
Timer = Annotated[
    str | None, option("--timer", metavar="NAME", help="For work on a GPU: wall (the default), events or graph.")
]
L2 = Annotated[
    str | None, option("--l2", metavar="STATE", help="The GPU's cache at each call: warm (the default) or cold.")
]
Set = Annotated[Texts, option("--set", metavar="NAME=VALUE", help="Fix a knob or a parameter. Repeatable.")]
Device = Annotated[str | None, option("--device", metavar="NAME", help="Fix the benchmarks' parameter `device`.")]
PytestArgs = Annotated[Texts, option("--pytest-args", metavar="TEXT", help="More arguments for pytest suites.")]
Build = Annotated[
    str | None,
    option("--build", metavar="COMMAND", help="Build with this command. It may use {commit}, {out} and {python}."),
]
With = Annotated[Texts, option("--with", metavar="PACKAGE", help="A package that the benchmarks need. Repeatable.")]
NoBuild = Annotated[bool, option("--no-build", help="Import the project from its source.")]
Project = Annotated[
    str | None, option("--project", metavar="FOLDER", help="The package to build, in a larger repository.")
]
CacheDir = Annotated[str | None, option("--cache-dir", metavar="FOLDER", help="Where builds and indexes are kept.")]
Metadata = Annotated[
    Texts, option("--metadata", metavar="KEY=VALUE", help="Save this with each run that is made or added. Repeatable.")
]
Weight = Annotated[
    Texts, option("--weight", metavar="TEXT=N", help="The suite score's weight for each id with TEXT. Repeatable.")
]
FailOn = Annotated[
    str | None,
    option(
        "--fail-on",
        metavar="LIST",
        help="The findings that give exit status 1: regression, outputs, requests, slo, golden, inconclusive, "
        "improvement, removed, loosened, or none. A command that measures or compares takes the first five by default.",
    ),
]
OutputFormat = Annotated[Format, typer.Option("--format", help="What standard output gets.")]
Output = Annotated[
    list[Path] | None,
    option("-o", "--output", metavar="FILE", help="Also write a .json, .xlsx, .html, .md or .csv file. Repeatable."),
]


def as_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Return a command's options as keywords for its Python function.

    Options that were not given are left out, so that the project's settings apply to them.
    """
    keywords = {name: value for name, value in given.items() if value is not None and value is not False}
    if keywords.pop("no_build", False):
        if "build" in keywords:
            raise UsageError("Give --build or --no-build, not both.")
        keywords["build"] = False
    if "metadata" in keywords:
        keywords["metadata"] = _assignments(keywords["metadata"], "--metadata")
    if "set" in keywords:
        keywords["set"] = {name: _literal(text) for name, text in _assignments(keywords["set"], "--set").items()}
    if "weights" in keywords:
        weights = _assignments(keywords["weights"], "--weight", split_at_last=True)  # An id may hold equals signs.
        keywords["weights"] = {name: _literal(text) for name, text in weights.items()}
    return keywords


def _assignments(texts: list[str], option_name: str, split_at_last: bool = False) -> dict[str, str]:
    """Parse texts of the form NAME=VALUE."""
    values = {}
    for text in texts:
        name, equals, value = text.rpartition("=") if split_at_last else text.partition("=")
        if not (name and equals):
            raise UsageError(f"{option_name} {text!r} is not of the form NAME=VALUE.")
        values[name] = value
    return values


def _literal(text: str) -> Any:
    """Return the Python value that the text spells, such as a number, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return text

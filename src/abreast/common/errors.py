"""The errors that users meet, and how an exception in their code is told in one line."""

import os
import shlex
import sys
from collections.abc import Iterable

from abreast.common.libraries import is_library


class AbreastError(Exception):
    """A fault whose message gives the cause and the remedy, so it is shown without a traceback."""

    exit_status = 3


class UsageError(AbreastError, ValueError):
    """Bad usage or input."""

    exit_status = 2


class BuildError(AbreastError):
    """A side could not be built or installed."""


class Skip(Exception):
    """Raise this in a benchmark's set-up to skip the case, with the reason as its message."""


class Unsupported(Skip):
    """Raise this where a case cannot run on this machine or runtime, with the reason as its message."""


def require(*packages: str) -> None:
    """Refuse, with the command that installs them, unless these packages can be imported."""
    from importlib.util import find_spec

    def is_missing(package: str) -> bool:
        module = package.replace("scikit-", "sk").replace("-base-", ".").replace("-", "_")
        return not (find_spec(module.partition(".")[0]) and find_spec(module))

    if absent := " ".join(filter(is_missing, packages)):
        raise Unsupported(missing(absent))


def missing(packages: str) -> str:
    """The command that installs them here. An environment that uv has made has no pip."""
    from importlib.util import find_spec

    python = shlex.quote(sys.executable)
    uv = f"{python} -m uv" if find_spec("uv") else "uv"
    installer = f"{python} -m pip install" if find_spec("pip") else f"{uv} pip install --python {python}"
    return f"It needs {packages}. Install with: {installer} {packages}"


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown word."""
    import difflib

    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return (
        f"Choose from: {', '.join(choices[:40])}{', …' if len(choices) > 40 else '.'}"
        if choices
        else "There are none to choose from."
    )


def describe(error: BaseException) -> str:
    """The exception, and the last place in the user's own code that it passed through."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    ours = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in ("common", "worker"))
    theirs = [frame for frame in frames if not frame.filename.startswith((*ours, "<"))]
    own = [f for f in theirs if not is_library(f.filename)]
    place = next(reversed(own or theirs), None)
    message = " ".join(str(error).split())[:500]
    if isinstance(error, SystemExit):
        text = f"called exit({error.code!r})"
    elif isinstance(error, AbreastError):
        text = message
    elif isinstance(error, AssertionError) and place and not message:
        text = f"AssertionError: {place.line}"
    else:
        text = f"{type(error).__name__}: {message}".removesuffix(": ")
    return f"{text} ({os.path.basename(place.filename)}:{place.lineno})" if place else text


class OutOfTime(Exception):
    """The time for the whole run is up."""

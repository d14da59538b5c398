"""The errors that users meet, and one-line descriptions of the exceptions in their code."""

import os
import shlex
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from abreast.common.libraries import is_library
from abreast.common.redaction import redact, sanitize

if TYPE_CHECKING:
    from traceback import FrameSummary

_MAX_CHOICES_LISTED = 40
_MAX_MESSAGE_LENGTH = 500


class AbreastError(Exception):
    """The base of the errors that are shown without a traceback. The message gives the cause and the remedy."""

    exit_status = 3

    def __str__(self) -> str:
        return sanitize(super().__str__())


class UsageError(AbreastError, ValueError):
    """An option, a setting or an input file is not valid."""

    exit_status = 2


class BuildError(AbreastError):
    """A side could not be built or installed."""


class Skip(Exception):
    """Raise this in a benchmark's set-up to skip the case, with the reason as its message."""


class Unsupported(Skip):
    """Raise this where a case cannot run on this machine or runtime, with the reason as its message."""


class OutOfTime(Exception):
    """The time for the whole run, which `--max-time` sets, is up."""


def require(*packages: str) -> None:
    """Raise `Unsupported`, with the command that installs them, unless these packages can be imported."""
    from importlib.util import find_spec

    def is_missing(package: str) -> bool:
        # scikit-learn is imported as sklearn, and iree-base-compiler as iree.compiler.
        module = package.replace("scikit-", "sk").replace("-base-", ".").replace("-", "_")
        return not (find_spec(module.partition(".")[0]) and find_spec(module))

    if absent := " ".join(filter(is_missing, packages)):
        raise Unsupported(install_advice(absent))


def install_advice(packages: str) -> str:
    """Return a message that says how to install packages in this environment. Spaces separate their names."""
    from importlib.util import find_spec

    # In a worker, `sys.executable` is abreast's launcher, which must not get the packages.
    is_in_environment = sys.executable.startswith(os.path.join(sys.prefix, ""))
    python = shlex.quote(sys.executable if is_in_environment else os.path.join(sys.prefix, "bin", "python3"))
    if find_spec("pip"):
        installer = f"{python} -m pip install"
    else:  # An environment that uv has made has no pip.
        uv = f"{python} -m uv" if find_spec("uv") else "uv"
        installer = f"{uv} pip install --python {python}"
    names = packages.split()
    verb = "is" if len(names) == 1 else "are"
    return f"{' and '.join(names)} {verb} not installed. Install with: {installer} {packages}"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word closest to an unknown one, or else lists the known words."""
    import difflib

    choices = sorted(known)
    if not choices:
        return "There are none to choose from."
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    end = ", …" if len(choices) > _MAX_CHOICES_LISTED else "."
    return f"Choose from: {', '.join(choices[:_MAX_CHOICES_LISTED])}{end}"


def describe_error(error: BaseException) -> str:
    """Return one line with the exception and the last place in the user's code that it passed through."""
    frame = _last_user_frame(error)
    message = " ".join(redact(str(error)).split())[:_MAX_MESSAGE_LENGTH]
    if isinstance(error, SystemExit):
        text = f"called exit({error.code!r})"
    elif isinstance(error, AbreastError):
        text = message
    elif isinstance(error, AssertionError) and frame and not message:
        text = f"AssertionError: {frame.line}"
    else:
        text = f"{type(error).__name__}: {message}".removesuffix(": ")
    return f"{text} ({os.path.basename(frame.filename)}:{frame.lineno})" if frame else text


def _last_user_frame(error: BaseException) -> "FrameSummary | None":
    """Return the innermost frame in the measured project or, if there is none, in a library."""
    import traceback

    package_folder = os.path.dirname(os.path.dirname(__file__))
    ignored = (os.path.join(package_folder, "common"), os.path.join(package_folder, "worker"), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ignored)]
    project_frames = [frame for frame in frames if not is_library(frame.filename)]
    return next(reversed(project_frames or frames), None)

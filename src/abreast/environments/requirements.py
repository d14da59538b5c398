"""Reads requirements as users write them: after `--env`, in files and in metadata."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from abreast.common.errors import UsageError
from abreast.environments.interpreters import Interpreter

_FLAGS = {"--pre", "--no-index", "--no-deps", "--upgrade", "-U"}  # options of `--env` that take no value
_INCLUDES = ("-r", "--requirement")
_CONSTRAINTS = ("-c", "--constraint")
_SPACED_OPERATOR = re.compile(r"\s*(,|[<>=!~]=|[<>]|\s@\s)\s*")
_URL = re.compile(r"[\w+]+://")
_LOCAL_PATH = re.compile(r"[.~]|[^@]*/|[^@]*\.(whl|tar\.gz|zip)$")
_COMMENT_OR_HASH = re.compile(r"(^|\s)#.*|\s--hash[= ]\S+")


class PackageRequest(NamedTuple):
    """The packages to install, as the arguments of `pip install` give them."""

    requirements: Sequence[Requirement] = ()
    locations: Sequence[str] = ()  # wheels, folders and URLs
    options: Sequence[str] = ()  # for the installer


def parse_env(text: str) -> PackageRequest:
    """Parse the text of `--env`, such as `torch==2.12 'numpy<2'`, as it would follow `pip install`."""
    where = f"--env {text!r}"
    try:
        words = shlex.split(_SPACED_OPERATOR.sub(lambda match: match[1].strip(), text))  # `a >= 1` is one word.
    except ValueError as error:
        raise UsageError(f"{where}: {error}.") from None
    requirements: list[Requirement] = []
    locations: list[str] = []
    options: list[str] = []
    while words:
        word = words.pop(0)
        if word in _INCLUDES and words:
            words[:0] = _words_in_file(Path(words.pop(0)))
        elif word in ("-e", "--editable"):  # The next word is a folder, which is installed like any other.
            continue
        elif word.startswith("-"):
            options.append(word)
            if word not in _FLAGS and "=" not in word and words:
                value = words.pop(0)
                options.append(str(Path(value).resolve()) if Path(value).exists() else value)
        elif _URL.match(word):
            locations.append(word)
        elif _LOCAL_PATH.match(word):
            path = Path(word).expanduser()
            if not path.exists():
                raise UsageError(f"{where}: there is no {word}.")
            locations.append(str(path.resolve()))
        else:
            requirements += parse_requirements([word], where)
    return PackageRequest(requirements, locations, options)


def _words_in_file(file: Path) -> list[str]:
    """Return the content of a requirements file as arguments of `pip install`."""
    words = []
    for line in _read_lines(file, _INCLUDES):
        words += line.split() if line.startswith("-") else [line]
    return words


def _read_lines(file: Path, followed_options: tuple[str, ...], parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield a requirements file's lines, and those of the files that it names after one of the options."""
    try:
        text = file.read_text(encoding="utf-8-sig").replace("\\\n", " ")
    except OSError as error:
        raise UsageError(f"Cannot read the requirements file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    for raw_line in text.splitlines():
        line = _COMMENT_OR_HASH.sub("", raw_line).strip()
        option, _, name = line.partition(" ")
        if option in followed_options:
            included = (file.parent / name.strip()).resolve()
            if included not in parents and "://" not in name:
                yield from _read_lines(included, followed_options, (*parents, included))
        elif line:
            yield line


def listed_requirements(file: Path) -> list[Requirement]:
    """Return the named packages of a requirements file and of those it includes, without its options and paths."""
    requirements = []
    for line in _read_lines(file, _INCLUDES + _CONSTRAINTS):
        with contextlib.suppress(InvalidRequirement):
            requirements.append(Requirement(line))
    return requirements


def parse_requirements(texts: Iterable[str], where: str) -> list[Requirement]:
    try:
        return [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        raise UsageError(f"{where} holds a requirement that is not valid: {error}") from None


def applicable(
    requirements: Iterable[Requirement], interpreter: Interpreter, extras: Iterable[str] = ()
) -> list[Requirement]:
    """Return the requirements whose markers hold, without the markers. abreast is left out, since workers have it."""
    environments = [interpreter.markers | {"extra": extra} for extra in ("", *extras)]
    selected = []
    for requirement in requirements:
        if requirement.name == "abreast":
            continue
        if not requirement.marker or any(map(requirement.marker.evaluate, environments)):
            unmarked = Requirement(str(requirement))
            unmarked.marker = None
            selected.append(unmarked)
    return selected

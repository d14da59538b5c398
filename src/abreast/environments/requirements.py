"""Reads requirements as users write them: after `--env`, in files and in metadata."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from abreast.common.errors import UsageError
from abreast.common.redaction import redact
from abreast.environments.interpreters import Interpreter

_FLAGS = {"--pre", "--no-index", "--upgrade", "-U"}  # options of `--env` that take no value
_INCLUDES = ("-r", "--requirement")
_CONSTRAINTS = ("-c", "--constraint")


class Wanted(NamedTuple):
    requirements: Sequence[Requirement] = ()
    locations: Sequence[str] = ()  # wheels, folders and URLs
    options: Sequence[str] = ()  # for the installer


def parse_env(text: str) -> Wanted:
    """`torch==2.12 'numpy<2'`, as it would follow `pip install`."""
    where = f"--env {redact(text)!r}"
    try:
        words = shlex.split(re.sub(r"\s*(,|[<>=!~]=|[<>]|\s@\s)\s*", lambda match: match[1].strip(), text))
    except ValueError as error:
        raise UsageError(f"{where}: {error}.") from None
    requirements, locations, options = [], [], []
    while words:
        word = words.pop(0)
        if word in _INCLUDES and words:
            lines = _lines(Path(words.pop(0)), _INCLUDES)
            words[:0] = [part for line in lines for part in (line.split() if line[0] == "-" else [line])]
        elif word in ("-e", "--editable"):  # the next word is its folder
            continue
        elif word in _FLAGS or (word.startswith("-") and ("=" in word or not words)):
            options.append(word)
        elif word.startswith("-"):
            value = words.pop(0)
            options += [word, str(Path(value).resolve()) if Path(value).exists() else value]
        elif re.match(r"[\w+]+://", word):
            locations.append(word)
        elif re.match(r"[.~]|[^@]*/|[^@]*\.(whl|tar\.gz|zip)$", word):
            if not (path := Path(word).expanduser()).exists():
                raise UsageError(f"{where}: there is no {word}.")
            locations.append(str(path.resolve()))
        else:
            requirements += parse_requirements([word], where)
    return Wanted(requirements, locations, options)


def _lines(file: Path, follow: tuple[str, ...], within: tuple[Path, ...] = ()) -> Iterator[str]:
    try:
        text = file.read_text(encoding="utf-8-sig").replace("\\\n", " ")
    except OSError as error:
        raise UsageError(f"Cannot read the requirements file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    for line in filter(None, (re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip() for raw in text.splitlines())):
        option, _, name = line.partition(" ")
        if option not in follow:
            yield line
        elif (inner := (file.parent / name.strip()).resolve()) not in within and "://" not in name:
            yield from _lines(inner, follow, (*within, inner))


def listed_requirements(file: Path) -> list[Requirement]:
    """The named packages of a requirements file and those it includes. Options and paths are the environment's."""
    found = []
    for line in _lines(file, _INCLUDES + _CONSTRAINTS):
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(line))
    return found


def parse_requirements(texts: Iterable[str], where: str) -> list[Requirement]:
    try:
        return [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        raise UsageError(f"{where} holds a requirement that is not valid: {redact(str(error))}") from None


def applying(requirements: Iterable[Requirement], interpreter: Interpreter, extras: Iterable[str]) -> list[Requirement]:
    """Those whose markers hold, without the markers. abreast itself is always at hand."""
    found = []
    settings = [interpreter.markers | {"extra": extra} for extra in ("", *extras)]
    for need in requirements:
        if need.name != "abreast" and (not need.marker or any(map(need.marker.evaluate, settings))):
            found.append(plain := Requirement(str(need)))
            plain.marker = None
    return found

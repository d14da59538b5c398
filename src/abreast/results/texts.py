"""Describes how two texts or other small values differ, without giving a credential away."""

import reprlib

from abreast.common.redaction import redact
from abreast.worker.goldens.leaves import names_credential

_QUOTED_LENGTH = 30
_CREDENTIAL_SEARCH_LENGTH = 10_000
"""A message quotes a little of two texts that differ. Credentials are looked for this far on either side."""


def describe_values(expected: object, actual: object) -> str:
    return f"{reprlib.repr(actual)}, expected {reprlib.repr(expected)}"


def describe_texts(expected: str | bytes, actual: str | bytes, path: str) -> str:
    """Quote two texts from where they differ.

    Credentials are masked first, because they can no longer be recognised in a short excerpt.
    """
    position = _first_difference(expected, actual)
    if names_credential(path):
        return f"from position {position}: a credential differs"
    nearby = slice(max(0, position - _CREDENTIAL_SEARCH_LENGTH), position + _CREDENTIAL_SEARCH_LENGTH)
    expected, actual = _mask(expected[nearby]), _mask(actual[nearby])
    if expected == actual:
        return f"from position {position}: a credential differs"
    if max(len(expected), len(actual)) <= _QUOTED_LENGTH:
        return describe_values(expected, actual)
    start = _first_difference(expected, actual)
    quoted = slice(start, start + _QUOTED_LENGTH)
    return f"from position {position}: {actual[quoted]!r}, expected {expected[quoted]!r}"


def _first_difference(expected: str | bytes, actual: str | bytes) -> int:
    length = min(len(expected), len(actual))
    return next((index for index in range(length) if expected[index] != actual[index]), length)


def _mask(text: str | bytes) -> str | bytes:
    if isinstance(text, bytes):
        return redact(text.decode("latin-1")).encode("latin-1")
    return redact(text)

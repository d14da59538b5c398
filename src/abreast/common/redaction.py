"""Keeps credentials out of what is saved and shown.

A credential is recognised by its place in a text (see `credential_patterns.py`), or by its value, if the environment or
the command line holds it. Text is redacted where it leaves the program, so other code need not think of it:

    results/masking.py     runs, and with them every report, the resume logs and the cache
    cli/streams.py         standard error
    AbreastError           the messages of errors
    worker/labels.py       the names of cases

Code that shortens a text must call `redact` first, because a part of a credential may not be recognised.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from abreast.common import credential_patterns as patterns
from abreast.common.credential_patterns import MASK, Span

_MIN_UNMISTAKABLE_LENGTH = 16  # A shorter secret is masked only as a whole word, since it could be part of a hash.
_MIN_CUT_LENGTH = 8  # The start of a secret is recognised before an ellipsis if it has this many characters.

_protected_values: set[str] = set()


class Redactor:
    """Redacts texts with the secrets that are known when it is made. This is quicker than many calls of `redact`."""

    def __init__(self) -> None:
        self._secrets = _known_secrets(tuple(os.environ.items()), frozenset(_protected_values))

    def redact(self, text: str) -> str:
        """Return the text with `***` in place of each credential."""
        pieces: list[str] = []
        position = 0
        for start, end in sorted([*patterns.find(text), *self._find_values(text)]):
            if start > position or not pieces:  # Otherwise it overlaps the credential before it.
                pieces += [text[position:start], MASK]
            position = max(position, end)
        return "".join(pieces) + text[position:]

    def sanitize(self, text: str) -> str:
        """Return the text without credentials, and without characters that cannot be saved as UTF-8."""
        return self.redact(text).encode(errors="backslashreplace").decode()

    def sanitize_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the sanitized form of each name. Names that would become equal are numbered, as in `name#2`."""
        sanitized = {name: self.sanitize(name) for name in dict.fromkeys(names)}
        taken = {name for name, new_name in sanitized.items() if new_name == name}
        last_numbers: dict[str, int] = {}
        for name, stem in sanitized.items():
            if stem == name:
                continue
            while sanitized[name] in taken:
                last_numbers[stem] = last_numbers.get(stem, 1) + 1
                sanitized[name] = f"{stem}#{last_numbers[stem]}"
            taken.add(sanitized[name])
        return sanitized

    def _find_values(self, text: str) -> Iterator[Span]:
        for secret in self._secrets:
            start = -1
            while (start := text.find(secret[:_MIN_CUT_LENGTH], start + 1)) >= 0:
                end = start + len(secret)
                is_word = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
                kept, ellipsis, _ = text[start:end].partition("…")
                if ellipsis and secret.startswith(kept):
                    yield start, start + len(kept)
                elif text.startswith(secret, start) and (is_word or len(secret) >= _MIN_UNMISTAKABLE_LENGTH):
                    yield start, end


def redact(text: str) -> str:
    """Return the text with `***` in place of each credential."""
    return Redactor().redact(text)


def sanitize(text: str) -> str:
    """Return the text without credentials, and without characters that cannot be saved as UTF-8."""
    return Redactor().sanitize(text)


def credentials(text: str) -> list[str]:
    """Return the words that their place in the text marks as credentials."""
    hidden = " ".join(text[start:end] for start, end in patterns.find(text))
    return re.findall(r"""[^\s"'\\\[\],]+""", hidden)


def protect(*texts: str) -> None:
    """From now on, mask these texts' credentials wherever they appear. A program may print what it was given."""
    for text in texts:
        _protected_values.update(_passwords(text))


def _passwords(text: str) -> list[str]:
    """Return the credentials in a text, without the user's name of each `user:password`."""
    return [word.partition(":")[2] or word for word in credentials(text) if not word.startswith("$")]


@functools.lru_cache(maxsize=1)
def _known_secrets(variables: tuple[tuple[str, str], ...], protected: frozenset[str]) -> frozenset[str]:
    """Return the values to search for, as they are and as a URL or a `repr` spells them."""
    values = set(protected)
    for name, value in variables:
        values.update(_passwords(value))  # DATABASE_URL, for example, holds one.
        if patterns.is_secret_variable(name) and not os.path.exists(value):
            values.add(value.strip())
            # A message may quote one line of a private key, or one key of a list.
            values.update(part for part in re.split(r"[\s,]+", value) if len(part) >= _MIN_UNMISTAKABLE_LENGTH)
    return frozenset(
        spelling
        for value in filter(patterns.is_distinctive, values)
        for spelling in (value, quote(value, safe="", errors="surrogateescape"), repr(value)[1:-1])
    )

"""Notes: remarks about a row or a run that are not failures."""

from typing import NamedTuple


class Note(NamedTuple):
    """Programs test the `code`, such as `two-modes`. Only people read the `text`, so it can be reworded freely."""

    code: str
    text: str


UNCODED = "other"
"""The code of a note that was saved in format version 1, which had no codes."""

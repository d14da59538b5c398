"""What `abreast ab` adds to a run."""

from typing import TypedDict


class Loosened(TypedDict):
    """A threshold or tolerance that the head raised, or a change to a setting that chooses or judges cases."""

    case: str  # an id, or the settings table
    setting: str
    base: float | str | None
    head: float | str | None

"""What `abreast ab` adds to a run."""

from typing import TypedDict


class Loosened(TypedDict):
    case: str  # an id, or the settings table
    setting: str
    base: float | str | None
    head: float | str | None

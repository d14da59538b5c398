"""What `abreast machine` adds to a run."""

from typing import TypedDict


class NoiseCheck(TypedDict):
    check: str
    state: str
    remedy: str | None  # where it adds noise

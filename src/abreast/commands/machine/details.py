"""What `abreast machine` adds to a run."""

from typing import TypedDict

NOT_VISIBLE = "not visible"
"""The state of a check that cannot be made on this machine. Saved runs hold this value, so it must not change."""


class NoiseCheck(TypedDict):
    """One possible source of noise."""

    check: str  # its name
    state: str
    remedy: str | None  # None if it adds no noise

"""What `abreast load` adds to a run."""

from typing import TypedDict


class Capacity(TypedDict):
    """The highest load that met the SLO twice. Its `id` and load are None if none did."""

    variant: str
    block: str
    id: str | None
    concurrency: int | None
    rate: float | None
    is_limit: bool  # a little more missed; otherwise the client or the search ran out first

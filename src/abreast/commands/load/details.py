"""What `abreast load` adds to a run."""

from typing import TypedDict


class Capacity(TypedDict):
    """The highest load that met the SLO twice. Its `id` and load are None if none did."""

    variant: str
    block: str  # the name of its points, without their load
    id: str | None
    concurrency: int | None
    rate: float | None
    is_limit: bool  # false if the client or the search reached its own limit before the server did

"""What a run records about each of its sides."""

from typing import TypedDict


class SideFacts(TypedDict, total=False):
    """A side is a revision, an environment or a server. It has only the keys that apply to it."""

    label: str
    # The code.
    commit: str | None
    uncommitted: bool | None
    project: str  # how the project was made importable
    benchmark_code: list[str]
    has_these_benchmarks: bool  # false for a base that ran the head's changed benchmarks
    commits_ahead: int  # of the base
    # The environment.
    python: str
    python_version: str
    environment: str  # why this interpreter was chosen
    added_packages: dict[str, str]
    packages: dict[str, str]  # its versions of the packages that were named, or added to any side
    # Read back from the workers.
    modules: dict[str, str]
    versions: dict[str, str]
    torch_threads: int
    # A server.
    url: str
    endpoint: str
    command: str
    log: str  # the file with a launched server's output
    model: str
    software: str
    context: str
    tokenizer: str
    length_forced_by: str
    # A saved run that is one side of `abreast compare`.
    facts: dict[str, str]

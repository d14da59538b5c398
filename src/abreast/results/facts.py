"""The facts of a run, such as its CPU and its package versions, as text for reports and for `compare`."""

import re
from typing import TypedDict

from abreast.results.run import RunRecord
from abreast.results.sides import SideFacts

HARDWARE = ("CPU", "Cores", "GPU", "Architecture")
"""Facts whose change explains any change of speed."""

STARTED = "Started"

_MACHINE_LABELS = {"cpu": "CPU", "gpu": "GPU"}
_SIDE_LABELS = {
    "python_version": "Python",
    "environment": "Environment",
    "torch_threads": "torch threads",
    "model": "model",
    "tokenizer": "tokenizer",
    "url": "Server",
    "software": "Server's software",
    "command": "Command",
    "endpoint": "Endpoint",
    "context": "Context",
    "length_forced_by": "Length forced by",
}
_SHORT_COMMIT_LENGTH = 7


class FactDifference(TypedDict):
    fact: str
    base: str
    head: str


def facts(run: RunRecord, side: SideFacts) -> dict[str, str]:
    """Return the facts of one side of a run, by their labels."""
    if "facts" in side:  # A side of `abreast compare` is a saved run, and carries that run's facts.
        return dict(side["facts"])
    values: dict[str, object] = {
        "Measured by": run.tool,
        f"{run.tool} version": run.machine.get(run.tool),
        STARTED: run.started.replace("T", " ").replace("+00:00", " UTC"),
    }
    if commit := side.get("commit"):
        values["Commit"] = f"{commit} with uncommitted changes" if side.get("uncommitted") else commit
    # A load test records the client's machine, which is not the one that it measures.
    values |= _machine_facts(run, prefix="Client's " if "url" in side else "")
    values |= {label: side.get(name) for name, label in _SIDE_LABELS.items()}
    values |= package_versions(side) | side.get("versions", {})
    values |= {f"{name} (metadata)" if values.get(name) else name: value for name, value in run.metadata.items()}
    return {label: str(value) for label, value in values.items() if value not in (None, "")}


def _machine_facts(run: RunRecord, prefix: str) -> dict[str, object]:
    machine = {name: value for name, value in run.machine.items() if name != run.tool}
    if isinstance(memory := machine.get("memory"), int):
        machine["memory"] = f"{memory / 2**30:.3g} GiB"
    return {
        prefix + _MACHINE_LABELS.get(name, name.replace("_", " ").capitalize()): value
        for name, value in machine.items()
    }


def package_versions(side: SideFacts) -> dict[str, str]:
    """Return a side's versions of the packages that were named or added. Some runs record only the added ones."""
    return dict(side.get("packages") or side.get("added_packages", {}))


def short_revision(revision: str) -> str:
    """Abbreviate a commit's hash. Any other revision, such as a package's version, stays whole."""
    return revision[:_SHORT_COMMIT_LENGTH] if re.fullmatch(r"[0-9a-f]{40,}", revision) else revision

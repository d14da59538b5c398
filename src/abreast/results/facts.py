"""What is known of where a run was measured and of what it ran, as plain text by name."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

from abreast.results.run import RunRecord

HARDWARE = ("CPU", "Cores", "GPU", "Architecture")
"""Facts whose change explains any change of speed."""

_MACHINE = {"cpu": "CPU", "gpu": "GPU"}
_SIDE = {"python_version": "Python", "environment": "Environment", "torch_threads": "torch threads"}
_SERVER = {name: name for name in ("model", "tokenizer")} | {"url": "Server", "software": "Server's software"}
_SERVER |= {"command": "Command", "endpoint": "Endpoint", "context": "Context", "length_forced_by": "Length forced by"}


def facts(run: RunRecord, side: Mapping[str, Any]) -> dict[str, str]:
    """A side of a comparison of saved runs carries all of its own."""
    if "facts" in side:
        return dict(side["facts"])
    machine = dict(run.machine)
    found: dict[str, Any] = {"Measured by": run.tool, f"{run.tool} version": machine.pop(run.tool, None)}
    found["Started"] = run.started.replace("T", " ").replace("+00:00", " UTC")
    if side.get("commit"):
        found["Commit"] = f"{side['commit']}{' with uncommitted changes' if side.get('uncommitted') else ''}"
    if isinstance(memory := machine.get("memory"), int):
        machine["memory"] = f"{memory / 2**30:.3g} GiB"
    owner = "Client's " * ("url" in side)  # which is not what a load test measures
    found |= {owner + _MACHINE.get(name, name.replace("_", " ").capitalize()): fact for name, fact in machine.items()}
    found |= {label: side.get(name) for name, label in (_SIDE | _SERVER).items()}
    found |= package_versions(side) | side.get("versions", {})
    found |= {f"{name} (metadata)" if found.get(name) else name: fact for name, fact in run.metadata.items()}
    return {name: str(fact) for name, fact in found.items() if fact not in (None, "")}


def package_versions(side: Mapping[str, Any]) -> dict[str, str]:
    """Return a side's versions of the packages that were named or added. Some runs record only the added ones."""
    return dict(side.get("packages") or side.get("added_packages", {}))


def short(revision: str) -> str:
    """A commit as people write it. A package's version stays whole."""
    return revision[:7] if re.fullmatch(r"[0-9a-f]{40,}", revision) else revision


class FactDifference(TypedDict):
    fact: str
    base: str
    head: str

"""Sends a session's project and options to the hosts of a cluster."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import Unsupported, UsageError, require
from abreast.environments.source import Source
from abreast.environments.suite import BUILTIN

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster


@contextlib.contextmanager
def connected(address: str) -> Iterator[Cluster]:
    try:
        require("distributed")
    except Unsupported as error:
        raise UsageError(f"--cluster cannot be used. {error}") from None
    from abreast.cluster.client import Cluster

    with contextlib.closing(Cluster(address)) as found:
        yield found


@contextlib.contextmanager
def cluster(session: SuiteSession, address: str, sources: Sequence[Source] = ()) -> Iterator[Cluster]:
    root, home, git = session.location
    session.recorder.announce(f"Connecting to {address}")
    with connected(address) as found, found.working_in(root, home, git, _folder(session), sources):
        yield found


def options(session: SuiteSession, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a host, where the checkout may lie elsewhere."""
    settings, folder = session.settings, _folder(session)
    found = {**given, "store": ""}
    if given.get("path"):
        found["path"] = [own if own.startswith(BUILTIN) else os.path.relpath(own, folder) for own in settings.path]
    if given.get("project") and settings.project:
        found["project"] = os.path.relpath(settings.project, folder)
    if settings.max_time:
        found["max_time"] = max(1.0, session.recorder.began + settings.max_time - time.monotonic())
    return found


def _folder(session: SuiteSession) -> Path:
    here = Path.cwd().resolve()
    return here if here.is_relative_to(session.location.root) else session.location.home

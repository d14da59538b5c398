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
from abreast.environments.suite import BUILTIN_PREFIX

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

_MIN_HOST_SECONDS = 1.0  # A host would refuse a --max-time of zero or less.


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Connect to a Dask scheduler, without sending a project to its hosts."""
    try:
        require("distributed")
    except Unsupported as error:
        raise UsageError(f"--cluster cannot be used. {error}") from None
    from abreast.cluster.client import Cluster

    with contextlib.closing(Cluster(address)) as connection:
        yield connection


@contextlib.contextmanager
def connect_with_project(session: SuiteSession, address: str, sources: Sequence[Source] = ()) -> Iterator[Cluster]:
    """Connect to a Dask scheduler whose tasks will run in the session's project."""
    root, home, git = session.location
    session.recorder.announce(f"Connecting to {address}")
    with connect(address) as connection, connection.working_in(root, home, git, _working_folder(session), sources):
        yield connection


def options_for_host(session: SuiteSession, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a command's options for a host. Paths become relative, because its checkout may lie elsewhere."""
    settings = session.settings
    folder = _working_folder(session)
    host_options = {**given, "store": ""}  # Only the client adds the run to the store.
    if given.get("path"):
        host_options["path"] = [
            path if path.startswith(BUILTIN_PREFIX) else os.path.relpath(path, folder) for path in settings.path
        ]
    if given.get("project") and settings.project:
        host_options["project"] = os.path.relpath(settings.project, folder)
    if settings.max_time:
        seconds_left = session.recorder.start_time + settings.max_time - time.monotonic()
        host_options["max_time"] = max(_MIN_HOST_SECONDS, seconds_left)
    return host_options


def _working_folder(session: SuiteSession) -> Path:
    """Return the current folder if it is inside the checkout, and otherwise the project's folder."""
    current = Path.cwd().resolve()
    return current if current.is_relative_to(session.location.root) else session.location.project_dir

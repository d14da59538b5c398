"""The agent: a fresh process that runs one task on a host, apart from the Dask worker that starts it."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from abreast.cluster.source_bundle import SourceBundle, unpack
from abreast.common.digests import digest_bytes
from abreast.common.errors import AbreastError, describe_error
from abreast.environments.cache import DEFAULT_SIZE, Cache, default_folder

RESULT_PREFIX = b"done"
"""The start of an agent's last message, which holds a TaskResult."""


class Checkout(NamedTuple):
    """The client's project, by its paths on the client."""

    root: Path
    working_folder: Path
    marker: Path  # a file that only the client's own checkout has
    environments: dict[str, str]  # the variables that name the client's activated environment, which a host may have


class AgentTask(NamedTuple):
    function: Callable[..., Any]
    checkout: Checkout | None
    takes_pipe: bool  # the function is called with a pipe, through which it talks to the client


class TaskResult(NamedTuple):
    value: Any
    error: AbreastError | None


def _enter_checkout(checkout: Checkout, bundle: SourceBundle | None, stack: contextlib.ExitStack) -> None:
    """Change into the client's checkout if this host can see it, and otherwise into a copy that `bundle` holds."""
    root = checkout.root
    if not checkout.marker.exists():
        if bundle is None:
            raise AbreastError(f"This host joined the cluster after the run began, and cannot see {root}.")
        name = f"bundle-{digest_bytes(pickle.dumps(bundle))}"
        cache = Cache(Path(default_folder()), DEFAULT_SIZE, stack)
        root = cache.entry(name, lambda entry: unpack(bundle, entry / checkout.root.name)) / root.name
    folder = root / checkout.working_folder.relative_to(checkout.root)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    if any(map(os.path.isdir, checkout.environments.values())):
        os.environ.update({"VIRTUAL_ENV": "", **checkout.environments})


def main() -> None:
    """Receive a task through the pipe whose descriptor is the first argument, run it, and send back its result."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    task: AgentTask = pickle.loads(pipe.recv_bytes())
    bundle: SourceBundle | None = pipe.recv()
    try:
        with contextlib.ExitStack() as stack:
            if task.checkout:
                _enter_checkout(task.checkout, bundle, stack)
            result = TaskResult(task.function(pipe) if task.takes_pipe else task.function(), None)
    except AbreastError as error:
        result = TaskResult(None, error)
    except Exception as error:
        result = TaskResult(None, AbreastError(describe_error(error)))
    pipe.send_bytes(RESULT_PREFIX + pickle.dumps(result))

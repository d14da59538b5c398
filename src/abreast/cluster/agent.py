"""The process that carries out one task on a host."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from abreast.cluster.source_bundle import SourceBundle, unpack
from abreast.common.digests import of_bytes
from abreast.common.errors import AbreastError, describe
from abreast.environments.cache import DEFAULT_SIZE, Cache, default_folder

DONE = b"done"
"""Starts its last message."""


class Checkout(NamedTuple):
    root: Path
    folder: Path  # to work in
    token: Path  # a file that only the client's own checkout has
    environments: dict[str, str]  # the client's activated ones, which a host may have too


class Task(NamedTuple):
    function: Callable[..., Any]
    checkout: Checkout | None
    talks: bool  # so that it is called with the pipe


class Done(NamedTuple):
    result: Any
    error: AbreastError | None


def _enter(checkout: Checkout, parcel: SourceBundle | None, held: contextlib.ExitStack) -> None:
    root = checkout.root
    if not checkout.token.exists():
        if parcel is None:
            raise AbreastError(f"It joined the cluster late, and cannot see {root}.")
        name = f"parcel-{of_bytes(pickle.dumps(parcel))}"
        cache = Cache(Path(default_folder()), DEFAULT_SIZE, held)
        root = cache.entry(name, lambda entry: unpack(parcel, entry / checkout.root.name)) / root.name
    (folder := root / checkout.folder.relative_to(checkout.root)).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    if any(map(os.path.isdir, checkout.environments.values())):
        os.environ.update({"VIRTUAL_ENV": "", **checkout.environments})


def main() -> None:
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    pipe = Connection(descriptor)
    task: Task = pickle.loads(pipe.recv_bytes())
    parcel: SourceBundle | None = pipe.recv()
    try:
        with contextlib.ExitStack() as held:
            if task.checkout:
                _enter(task.checkout, parcel, held)
            done = Done(task.function(pipe) if task.talks else task.function(), None)
    except Exception as error:
        done = Done(None, error if isinstance(error, AbreastError) else AbreastError(describe(error)))
    pipe.send_bytes(DONE + pickle.dumps(done))

"""Runs a window in this process, or divides it among several."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from abreast.commands.load.client.connection import resolve
from abreast.commands.load.client.driver import LoadDriver, StopMode, Tick, Watcher, WindowSpec
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.common.errors import AbreastError

_SPARE_FILES = 64  # for everything but the connections
_MACOS_MAX_FILES = 10_240  # macOS reports no hard limit, but refuses more than this.
_START_DELAY_SECONDS = 0.01  # enough for every process to receive the start time

# The parent decides what Ctrl-C does, so its children ignore it.
_CHILD_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {__name__} import child_main
child_main(int(sys.argv[1]))
"""
_CHILD_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # Each child gets one core.


def raise_connection_limit() -> int:
    """Raise the limit on open files as far as it goes, and return how many connections one process can have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = hard if hard > 0 else max(soft, _MACOS_MAX_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES


def run_window(spec: WindowSpec, processes: int, watch: Watcher) -> RequestStatistics:
    if processes > 1:
        return _run_in_children(spec, processes, watch)
    gc.freeze()  # Collecting every object that is loaded would make reads late.
    try:
        with contextlib.closing(LoadDriver(spec)) as driver:
            driver.connect()
            return driver.run(watch)
    finally:
        gc.unfreeze()


def _run_in_children(spec: WindowSpec, processes: int, watch: Watcher) -> RequestStatistics:
    with contextlib.ExitStack() as cleanup:
        pipes = [_start_child(cleanup) for _ in range(processes)]
        turn_order = deque(pipes)

        def receive() -> tuple[int, Any]:
            ready = wait(turn_order)
            pipe = next(pipe for pipe in turn_order if pipe in ready)
            turn_order.remove(pipe)  # It goes to the back, so that every process is heard.
            turn_order.append(pipe)
            return pipes.index(pipe), pipe.recv()

        def broadcast(message: object) -> None:
            for pipe in pipes:
                pipe.send(message)

        try:
            pickled_spec = pickle.dumps(spec)
            for rank, pipe in enumerate(pipes):
                pipe.send((pickled_spec, rank, processes))
            return coordinate(processes, receive, broadcast, watch, share_clock=True)
        except EOFError, ConnectionError:
            raise AbreastError("One of the client's processes died.") from None


def _start_child(cleanup: contextlib.ExitStack) -> Connection:
    """Start a new interpreter, and return the pipe to it.

    Forking can deadlock if the caller has threads, as it does after importing JAX. The other start methods of
    `multiprocessing` would run the caller's script again.
    """
    pipe, child_pipe = multiprocessing.Pipe()
    cleanup.enter_context(pipe)
    with child_pipe:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM, str(child_pipe.fileno()), *map(str, sys.path)],
            pass_fds=[child_pipe.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | _CHILD_VARIABLES,
        )
    cleanup.callback(child.wait)
    cleanup.callback(child.kill)
    return pipe


def child_main(pipe_fd: int) -> None:
    """Run one share of a window in a child process. It ends when its pipe closes, so it never outlives abreast."""
    with contextlib.suppress(EOFError, ConnectionError), Connection(pipe_fd) as pipe:
        pickled_spec, rank, processes = pipe.recv()
        pipe.send(_run_share(pickle.loads(pickled_spec), rank, processes, pipe))
        while True:  # Exiting with a message unread would reset the pipe before the parent has read the statistics.
            pipe.recv()


def run_remote_share(spec: WindowSpec, rank: int, processes: int, pipe: Connection) -> RequestStatistics:
    """Run one share of a window on another host, which may reach the server at another address."""
    raise_connection_limit()
    return _run_share(spec._replace(address=resolve(spec.target)), rank, processes, pipe)


def _run_share(spec: WindowSpec, rank: int, processes: int, pipe: Connection) -> RequestStatistics:
    """Connect, report that this process is ready, and run from the time that `coordinate` sends."""

    def watch(tick: Tick) -> StopMode | None:
        pipe.send(tick)
        return pipe.recv() if pipe.poll() else None

    gc.freeze()
    driver = LoadDriver(spec, rank, processes)
    driver.connect()
    pipe.send(None)
    return driver.run(watch, pipe.recv())


def coordinate(
    processes: int,
    receive: Callable[[], tuple[int, Any]],
    broadcast: Callable[[Any], None],
    watch: Watcher,
    share_clock: bool,
) -> RequestStatistics:
    """Start the processes together, and return their merged statistics.

    `receive` returns a process's rank and its next message. That is None once it is ready, then a Tick at a time, and
    finally its RequestStatistics.
    """
    for _ in range(processes):
        receive()
    began = time.time()
    broadcast(began + _START_DELAY_SECONDS if share_clock else None)
    merged = RequestStatistics()
    ticks = [Tick()] * processes
    running = set(range(processes))
    sent: set[StopMode] = set()
    while running:
        rank, message = receive()
        if isinstance(message, RequestStatistics):
            if not share_clock:
                message.shift_clock(began)
            merged.merge(message, is_simultaneous=True)
            running.remove(rank)
            continue
        ticks[rank] = message
        if rank == min(running):  # The watcher is called once for each round of ticks.
            stop = watch(_combine(ticks))
            has_counted_all = all(ticks[each].has_finished_counting for each in running)
            orders: list[StopMode | None] = [stop, "release" if has_counted_all else None]
            for order in orders:
                if order and order not in sent:
                    sent.add(order)
                    broadcast(order)
    return merged


def _combine(ticks: Sequence[Tick]) -> Tick:
    return Tick(
        completed=sum(tick.completed for tick in ticks),
        failed=sum(tick.failed for tick in ticks),
        ttft_sum=sum(tick.ttft_sum for tick in ticks),
        e2e_sum=sum(tick.e2e_sum for tick in ticks),
        busy=max(tick.busy for tick in ticks),
        seconds=max(tick.seconds for tick in ticks),
        counting_seconds=max(tick.counting_seconds for tick in ticks),
        not_good=sum(tick.not_good for tick in ticks),
        has_paused=any(tick.has_paused for tick in ticks),
        has_finished_counting=all(tick.has_finished_counting for tick in ticks),
    )

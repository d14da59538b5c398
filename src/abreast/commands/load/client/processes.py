"""Runs an order in this process, or shares it out among several."""

import contextlib
import gc
import multiprocessing
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from abreast.commands.load.client.connection import resolve
from abreast.commands.load.client.driver import Driver, LoadOrder, Tick, Watcher
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.common.errors import AbreastError

_SPARE_FILES = 64


def most_connections() -> int:
    """For one process, with its limit on open files raised as far as it goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := hard if hard > 0 else max(soft, 10_240), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES


def carry_out(order: LoadOrder, processes: int, watch: Watcher) -> RequestStatistics:
    gc.freeze()  # a collection of all that is loaded would make reads late
    try:
        if processes > 1:
            return _share_out(order, processes, watch)
        with contextlib.closing(Driver(order)) as driver:
            driver.connect()
            return driver.run(watch)
    finally:
        gc.unfreeze()


def _share_out(order: LoadOrder, count: int, watch: Watcher) -> RequestStatistics:
    """Forks, so that the prompts are shared and no caller needs a main guard."""
    context = multiprocessing.get_context("fork")
    children: dict[Any, Any] = {}
    try:
        for share in range(count):
            ours, theirs = context.Pipe()
            children[ours] = context.Process(target=_work, args=(order, share, count, theirs, list(children), ours))
            children[ours].start()
            theirs.close()
        pipes = list(children)

        def hear() -> tuple[int, Any]:
            ready: Any = wait(pipes)[0]
            pipes.append(pipes.pop(pipes.index(ready)))  # so that none is starved
            return list(children).index(ready), ready.recv()

        def tell(answer: object) -> None:
            for pipe in pipes:
                pipe.send(answer)

        return lead(count, hear, tell, watch, lambda: time.time() + 0.01)
    except EOFError, ConnectionError:
        raise AbreastError("One of the client's processes died.") from None
    finally:
        for child in children.values():
            child.kill()
            child.join()


def lead(
    count: int,
    hear: Callable[[], tuple[int, Any]],
    tell: Callable[[Any], None],
    watch: Watcher,
    start: Callable[[], float | None],
) -> RequestStatistics:
    """Starts so many shares together, and sums them up. Where they have no clock in common, `start` gives None."""
    for _ in range(count):
        hear()
    began = time.time()
    tell(shared := start())
    whole, ticks, answer, running = RequestStatistics(), [Tick(0, 0, 0.0, 0.0, 0.0)] * count, None, set(range(count))
    while running:
        share, message = hear()
        if isinstance(message, RequestStatistics):
            if shared is None:
                message.began, message.ended = began, began + message.duration
            whole.merge(message, at_once=True)
            running.remove(share)
            continue
        ticks[share] = message
        if share == min(running):
            *counts, busy, seconds = zip(*ticks, strict=True)
            if (heard := watch(Tick._make([*map(sum, counts), max(busy), max(seconds)]))) and not answer:
                tell(answer := heard)
    return whole


def follow(order: LoadOrder, share: int, shares: int, pipe: Connection) -> RequestStatistics:
    """The other end of `lead`."""

    def watch(tick: Tick) -> str | None:
        pipe.send(tick)
        return pipe.recv() if pipe.poll() else None

    driver = Driver(order, share, shares)
    driver.connect()
    pipe.send(None)
    return driver.run(watch, pipe.recv())


def follow_elsewhere(order: LoadOrder, share: int, shares: int, pipe: Connection) -> RequestStatistics:
    """On another host, which may reach the server by another address."""
    most_connections()
    gc.freeze()
    return follow(order._replace(address=resolve(order.target)), share, shares, pipe)


def _work(
    order: LoadOrder, share: int, shares: int, pipe: Connection, others: list[Connection], ours: Connection
) -> None:
    """It ends when its pipe does, so it never outlives abreast."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in (*others, ours):
        other.close()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(follow(order, share, shares, pipe))
        while True:  # leaving with an answer unread would cut the tally short
            pipe.recv()

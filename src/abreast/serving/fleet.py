"""Runs an order in this process, or shares it out among several."""

import contextlib
import gc
import multiprocessing
import resource
import signal
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from abreast.serving.driver import Driver, Order, Tick, Watcher
from abreast.serving.tally import Tally
from abreast.worker.errors import AbreastError

_SPARE_FILES = 64


def most_connections() -> int:
    """For one process, with its limit on open files raised as far as it goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := hard if hard > 0 else max(soft, 10_240), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES


def carry_out(order: Order, processes: int, watch: Watcher) -> Tally:
    gc.freeze()  # a collection of all that is loaded would make reads late
    try:
        if processes > 1:
            return _share_out(order, processes, watch)
        with contextlib.closing(Driver(order)) as driver:
            driver.connect()
            return driver.run(watch)
    finally:
        gc.unfreeze()


def _share_out(order: Order, count: int, watch: Watcher) -> Tally:
    """Forks, so that the prompts are shared and no caller needs a main guard."""
    context = multiprocessing.get_context("fork")
    children: dict[Any, Any] = {}
    try:
        for share in range(count):
            ours, theirs = context.Pipe()
            children[ours] = context.Process(target=_work, args=(order, share, count, theirs, list(children), ours))
            children[ours].start()
            theirs.close()
        for pipe in children:
            pipe.recv()
        start = time.time() + 0.01
        for pipe in children:
            pipe.send(start)
        return _gather(list(children), watch)
    except EOFError:
        raise AbreastError("One of the client's processes died.") from None
    finally:
        for child in children.values():
            child.kill()
            child.join()


def _gather(pipes: list[Any], watch: Watcher) -> Tally:
    whole, ticks, answer = Tally(), dict.fromkeys(pipes, Tick(0, 0, 0.0, 0.0, 0.0)), None
    while pipes:
        ready: list[Any] = wait(pipes)
        for pipe in ready:
            if isinstance(message := pipe.recv(), Tally):
                whole.merge(message, at_once=True)
                pipes.remove(pipe)
                continue
            ticks[pipe] = message
            if pipe is pipes[0] and not answer:
                *counts, busy, seconds = zip(*ticks.values(), strict=True)
                if answer := watch(Tick._make([*map(sum, counts), max(busy), max(seconds)])):
                    for other in pipes:
                        with contextlib.suppress(BrokenPipeError):  # it has finished
                            other.send(answer)
    return whole


def _work(order: Order, share: int, shares: int, pipe: Connection, others: list[Connection], ours: Connection) -> None:
    """It ends when its pipe does, so it never outlives abreast."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in (*others, ours):
        other.close()

    def watch(tick: Tick) -> str | None:
        pipe.send(tick)
        return pipe.recv() if pipe.poll() else None

    with contextlib.suppress(EOFError, ConnectionError):
        driver = Driver(order, share, shares)
        driver.connect()
        pipe.send(None)
        pipe.send(driver.run(watch, pipe.recv()))
        while True:  # leaving with an answer unread would cut the tally short
            pipe.recv()

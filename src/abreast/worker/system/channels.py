"""What Linux adds to sockets and pipes."""

import contextlib
import fcntl
import select
import socket
from collections.abc import Callable
from typing import Any

from abreast.worker.system import LINUX

HAS_STAMPS = LINUX
"""Whether a read can carry the time at which the kernel received it."""

_SO_TIMESTAMPNS = 35


def ask_for_stamps(channel: socket.socket) -> None:
    if LINUX:
        channel.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def acknowledge(channel: socket.socket, at_once: bool) -> None:
    """Acknowledging every other packet saves a quarter of a read's cost, but a server may be waiting for it."""
    if LINUX:
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, at_once)


def make_poller() -> tuple[Any, Callable[[float], list[tuple[int, int]]]]:
    """Something to register descriptors with, and a function that waits so many seconds for them."""
    if LINUX:
        fast = select.epoll()
        return fast, fast.poll
    portable = select.poll()
    return portable, lambda seconds: portable.poll(1000 * seconds)


def widen(pipe: int) -> None:
    """For large outputs."""
    if LINUX:
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)

"""Uses the features that Linux adds to sockets and pipes."""

import contextlib
import fcntl
import select
import socket
from collections.abc import Callable
from typing import Any

from abreast.worker.system import LINUX

HAS_TIMESTAMPS = LINUX
"""Whether a read can carry the time at which the kernel received it."""

_SO_TIMESTAMPNS = 35  # Python's socket module has no name for this option.
_PIPE_BYTES = 1 << 20  # By default, this is the most that Linux allows without root.


def enable_timestamps(channel: socket.socket) -> None:
    """Ask the kernel to give each read the time at which its data arrived."""
    if LINUX:
        channel.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def set_quick_ack(channel: socket.socket, at_once: bool) -> None:
    """Choose whether TCP acknowledges each packet at once, or only every other one.

    Every other one saves a quarter of a read's cost, but a server may be waiting for the acknowledgement.
    """
    if LINUX:
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, at_once)


def make_poller() -> tuple[Any, Callable[[float], list[tuple[int, int]]]]:
    """Return an object to register descriptors with, and a function that waits so many seconds for them."""
    if LINUX:
        epoll = select.epoll()
        return epoll, epoll.poll
    poll = select.poll()
    return poll, lambda seconds: poll.poll(1000 * seconds)


def enlarge_pipe(pipe: int) -> None:
    """Enlarge a pipe's buffer, so that large outputs pass through it more quickly."""
    if LINUX:
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

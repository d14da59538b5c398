"""A non-blocking connection, whose reads carry the time at which the kernel received them."""

import contextlib
import os
import select
import socket
import ssl
import struct
import time
from typing import Any

from abreast.commands.load.client.endpoint import Endpoint
from abreast.worker.system import channels

STAMP = struct.Struct("qq")
"""Seconds and nanoseconds on the wall clock."""
READ, WRITE = select.POLLIN, select.POLLOUT
_READ_BYTES = 1 << 16
Address = tuple[socket.AddressFamily, Any]


def stamp_now() -> bytes:
    return STAMP.pack(*divmod(time.time_ns(), 10**9))


def nanoseconds(stamps: bytes | bytearray, offset: int = 0) -> int:
    seconds, rest = STAMP.unpack_from(stamps, offset)
    return seconds * 10**9 + rest  # type: ignore[no-any-return]


def resolve(target: Endpoint) -> Address:
    """The address that answers, among those of the host's name."""
    found = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
    for family, *_, address in found[:-1]:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.settimeout(2)
            probe.connect(address)
            return family, address
    return found[-1][0], found[-1][4]


class Connection:
    def __init__(self, target: Endpoint, address: Address) -> None:
        self.socket = socket.socket(address[0], socket.SOCK_STREAM)
        self.fd = self.socket.fileno()
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channels.ask_for_stamps(self.socket)
        self.socket.connect_ex(address[1])
        self.is_connected = self.is_ready = False
        self.served, self.idle_since, self.watched = 0, time.monotonic(), READ | WRITE
        self._unsent = memoryview(b"")
        self._held = b""  # until the handshake is over
        self._tls = None
        if target.tls:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = target.tls.wrap_bio(self._incoming, self._outgoing, server_hostname=target.host)

    @property
    def wants(self) -> int:
        return READ | WRITE if self._unsent or not self.is_connected else READ

    def send(self, data: bytes) -> None:
        if not self.is_ready:
            self._held = data
        elif self._tls:
            self._tls.write(data)
            self._push(self._outgoing.read())
        else:
            self._push(data)

    def on_writable(self) -> None:
        if self.is_connected:
            return self._push(b"")
        if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        self.is_connected = True
        return self._shake_hands()

    def _push(self, data: bytes) -> None:
        self._unsent = memoryview(bytes(self._unsent) + data if self._unsent and data else self._unsent or data)
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent[self.socket.send(self._unsent) :] if self._unsent else self._unsent

    def _shake_hands(self) -> None:
        if self._tls:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return
            finally:
                self._push(self._outgoing.read())
        self.is_ready = True
        if self._held:
            self.send(self._held)
            self._held = b""

    def receive(self) -> tuple[bytes | None, bytes]:
        """The data, and its stamp. Empty data is the end, and None is nothing yet."""
        try:
            data, extra, _, _ = self.socket.recvmsg(_READ_BYTES, 32)
        except BlockingIOError:
            return None, b""
        stamp = extra[0][2] if extra else stamp_now()
        return (self._decrypt(data) if self._tls and data else data), stamp

    def _decrypt(self, data: bytes) -> bytes | None:
        assert self._tls
        self._incoming.write(data)
        if not self.is_ready:
            self._shake_hands()
        parts = []
        with contextlib.suppress(ssl.SSLWantReadError):
            while self.is_ready and (part := self._tls.read(_READ_BYTES)):
                parts.append(part)
        return b"".join(parts) or None

"""A non-blocking connection, whose reads carry the time at which the kernel received them."""

import contextlib
import os
import select
import socket
import ssl
import struct
import time
from typing import Any

from abreast.commands.load.client.target import ServerTarget
from abreast.worker.system import channels

STAMP = struct.Struct("qq")
"""A timestamp as the kernel gives it: seconds and nanoseconds on the wall clock."""
READ, WRITE = select.POLLIN, select.POLLOUT
_READ_BYTES = 1 << 16
_CONTROL_BYTES = 32  # room for one control message with a timestamp
SocketAddress = tuple[socket.AddressFamily, Any]


def stamp_now() -> bytes:
    return STAMP.pack(*divmod(time.time_ns(), 10**9))


def nanoseconds(stamps: bytes | bytearray, offset: int = 0) -> int:
    """Return the timestamp at this offset as nanoseconds."""
    seconds, rest = STAMP.unpack_from(stamps, offset)
    return seconds * 10**9 + rest  # type: ignore[no-any-return]


def resolve(target: ServerTarget) -> SocketAddress:
    """Return the first of the host's addresses that answers, or else the last one."""
    *candidates, last = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
    for family, *_, address in candidates:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.settimeout(2)
            probe.connect(address)
            return family, address
    family, *_, address = last
    return family, address


class ServerConnection:
    def __init__(self, target: ServerTarget, address: SocketAddress) -> None:
        self.socket = socket.socket(address[0], socket.SOCK_STREAM)
        self.fd = self.socket.fileno()
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channels.enable_timestamps(self.socket)
        self.socket.connect_ex(address[1])
        self.is_connected = False
        self.is_ready = False  # connected, and past any TLS handshake
        self.requests_served = 0
        self.idle_since = time.monotonic()
        self.polled_events = READ | WRITE
        self._unsent = memoryview(b"")
        self._early_request = b""  # kept until the connection is ready
        self._tls = None
        if target.tls:  # TLS works on buffers, because reading through an SSL socket would lose the timestamps.
            self._incoming = ssl.MemoryBIO()
            self._outgoing = ssl.MemoryBIO()
            self._tls = target.tls.wrap_bio(self._incoming, self._outgoing, server_hostname=target.host)

    @property
    def needed_events(self) -> int:
        return READ | WRITE if self._unsent or not self.is_connected else READ

    def send(self, data: bytes) -> None:
        if not self.is_ready:
            self._early_request = data
        elif self._tls:
            self._tls.write(data)
            self._write(self._outgoing.read())
        else:
            self._write(data)

    def on_writable(self) -> None:
        if self.is_connected:
            self._write(b"")
            return
        if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        self.is_connected = True
        self._continue_handshake()

    def _write(self, data: bytes) -> None:
        """Send as much as the socket takes of what is still unsent and then of `data`."""
        if data:
            self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def _continue_handshake(self) -> None:
        if self._tls:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return
            finally:
                self._write(self._outgoing.read())
        self.is_ready = True
        if self._early_request:
            self.send(self._early_request)
            self._early_request = b""

    def receive(self) -> tuple[bytes | None, bytes]:
        """Return the data and its timestamp. The data is empty at the end, and None if there is nothing yet."""
        try:
            data, control, _, _ = self.socket.recvmsg(_READ_BYTES, _CONTROL_BYTES)
        except BlockingIOError:
            return None, b""
        stamp = control[0][2] if control else stamp_now()
        return (self._decrypt(data) if self._tls and data else data), stamp

    def _decrypt(self, data: bytes) -> bytes | None:
        assert self._tls
        self._incoming.write(data)
        if not self.is_ready:
            self._continue_handshake()
        parts = []
        with contextlib.suppress(ssl.SSLWantReadError):
            while self.is_ready and (part := self._tls.read(_READ_BYTES)):
                parts.append(part)
        return b"".join(parts) or None

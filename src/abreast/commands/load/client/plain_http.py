"""Single requests that are not timed, such as the one for a server's metrics."""

import contextlib
import http.client
import time
from typing import NamedTuple

from abreast.commands.load.client.target import ServerTarget

MAX_BYTES = 16 << 20
NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Response(NamedTuple):
    status: int
    body: bytes


def fetch(target: ServerTarget, path: str, timeout: float, body: bytes | None = None) -> Response:
    """Send a GET, or a POST if there is a body. Raise one of `NETWORK_ERRORS` if no whole answer comes in time."""
    connection = http.client.HTTPConnection(target.host, target.port, timeout=timeout)
    if target.tls:
        connection = http.client.HTTPSConnection(target.host, target.port, timeout=timeout, context=target.tls)
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, body, dict(target.headers))
        with connection.getresponse() as response:
            deadline = time.monotonic() + timeout
            content = bytearray()
            while data := response.read1(1 << 16):
                content += data
                if len(content) > MAX_BYTES or time.monotonic() > deadline:
                    raise http.client.HTTPException("the answer does not end")
                if content.rstrip().endswith(b"data: [DONE]"):  # Some servers leave a finished stream open.
                    break
            return Response(response.status, bytes(content))

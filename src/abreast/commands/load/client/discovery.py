"""Waits for a server, and asks it what it serves."""

import contextlib
import http.client
import json
import ssl
import time
from collections.abc import Callable
from typing import Any

from abreast.commands.load.client.endpoint import Endpoint
from abreast.common.errors import AbreastError

_STARTING = (502, 503, 504)
_MOST_BYTES = 1 << 20


class Unreachable(AbreastError):
    pass


def _get(target: Endpoint, path: str, timeout: float) -> tuple[int, Any]:
    connection = http.client.HTTPConnection(target.host, target.port, timeout=timeout)
    if target.tls:
        connection = http.client.HTTPSConnection(target.host, target.port, timeout=timeout, context=target.tls)
    with contextlib.closing(connection):
        connection.request("GET", target.root + path, headers=dict(target.headers))
        response, body, end = connection.getresponse(), b"", time.monotonic() + timeout
        while len(body) < _MOST_BYTES and time.monotonic() < end and (more := response.read1(_MOST_BYTES)):
            body += more
    with contextlib.suppress(ValueError, RecursionError):
        return response.status, json.loads(body)
    return response.status, None


def answers(target: Endpoint) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException):
        return bool(_get(target, "/v1/models", 2))
    return False


def models(target: Endpoint, wait: float, meanwhile: Callable[[], object]) -> tuple[int, list[dict[str, Any]]]:
    """The status of its list of models, and the list. A server that is up may lack one."""
    end = time.monotonic() + wait
    while True:
        try:
            status, listing = _get(target, "/v1/models", min(max(wait, 1), 10))
            cause = f"HTTP {status}"
        except ssl.SSLError as error:
            hint = " Give its authority's with --ca-file." if isinstance(error, ssl.SSLCertVerificationError) else ""
            raise Unreachable(
                f"TLS with {target.label} failed: {getattr(error, 'verify_message', error.reason)}.{hint}"
            ) from None
        except (http.client.HTTPException, TimeoutError, ConnectionResetError) as error:
            if (
                not isinstance(error, OSError) or time.monotonic() > end
            ):  # it is up, and its requests will say what is wrong
                return 0, []
            status, cause = _STARTING[0], "no answer"
        except OSError as error:
            status, cause = _STARTING[0], error.strerror or str(error)
        if status not in _STARTING:
            entries = listing.get("data") if isinstance(listing, dict) else None
            listed = entries if isinstance(entries, list) else []
            return status, [entry for entry in listed if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        if time.monotonic() > end:
            raise Unreachable(f"{target.label} was not ready within {wait:g} s: {cause}.")
        meanwhile()
        time.sleep(0.2)

"""Waits for a server, and asks it what it serves."""

import http.client
import json
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from abreast.commands.load.client import plain_http
from abreast.commands.load.client.target import ServerTarget
from abreast.common.errors import AbreastError

_STARTING_STATUSES = (502, 503, 504)
_MIN_TIMEOUT = 1.0  # seconds for one try, however short the wait is
_MAX_TIMEOUT = 10.0
_RETRY_SECONDS = 0.2


class Unreachable(AbreastError):
    """The server did not come up, or does not let the client in."""


class ModelList(NamedTuple):
    status: int | None  # None if the server did not answer in HTTP
    entries: list[dict[str, Any]]  # each has an `id`


def is_answering(target: ServerTarget) -> bool:
    try:
        _get_models(target, timeout=2)
    except plain_http.NETWORK_ERRORS:
        return False
    return True


def wait_for_models(target: ServerTarget, wait: float, while_waiting: Callable[[], object]) -> ModelList:
    """Wait until the server is up, and return its list of models, which may be empty."""
    deadline = time.monotonic() + wait
    while True:
        try:
            models = _get_models(target, min(max(wait, _MIN_TIMEOUT), _MAX_TIMEOUT))
            if models.status not in _STARTING_STATUSES:
                return models
            cause = f"HTTP {models.status}"
        except ssl.SSLError as error:
            raise Unreachable(_tls_failure(target, error)) from None
        except (http.client.HTTPException, TimeoutError, ConnectionResetError) as error:
            if not isinstance(error, OSError) or time.monotonic() > deadline:
                return ModelList(None, [])  # The server is up, and the failures of its requests will say what is wrong.
            cause = "no answer"
        except OSError as error:
            cause = error.strerror or str(error)
        if time.monotonic() > deadline:
            raise Unreachable(f"{target.label} was not ready within {wait:g} s: {cause}.")
        while_waiting()
        time.sleep(_RETRY_SECONDS)


def _tls_failure(target: ServerTarget, error: ssl.SSLError) -> str:
    message = f"TLS with {target.label} failed: {getattr(error, 'verify_message', error.reason)}."
    if isinstance(error, ssl.SSLCertVerificationError):
        message += " Give the certificate of the server's authority with --ca-file."
    return message


def _get_models(target: ServerTarget, timeout: float) -> ModelList:
    response = plain_http.fetch(target, f"{target.root}/v1/models", timeout)
    return ModelList(response.status, _entries(response.body))


def _entries(body: bytes) -> list[dict[str, Any]]:
    try:
        document = json.loads(body)
    except ValueError, RecursionError:
        return []
    entries = document.get("data") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]

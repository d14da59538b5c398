"""A server's address and credentials."""

import base64
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from abreast.commands.load.client.endpoints import DEFAULT_ENDPOINT, ENDPOINTS, Endpoint, endpoint_at
from abreast.common.errors import UsageError
from abreast.common.redaction import redact

KEY_VARIABLE = "OPENAI_API_KEY"
_RESERVED_HEADERS = ("content-length", "transfer-encoding", "connection")
_CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|cookie|pass|pin|sig|cred|code", re.IGNORECASE)
_HARMLESS_VALUE = re.compile(r"\d{1,6}|true|false|(application/)?json", re.IGNORECASE)
_SHORTEST_SECRET = 4  # Masking shorter words would garble ordinary text.


class ConnectionOptions(NamedTuple):
    """The options that say how every server of a run is reached."""

    endpoint: str | None = None  # an endpoint's name, or a path
    headers: Mapping[str, str] = {}
    api_key_env: str | None = None
    ca_file: str | os.PathLike[str] | None = None
    insecure: bool = False


class TlsSettings(NamedTuple):
    """What a TLS context is made from. The context itself cannot be sent to another process."""

    authorities: str | None  # certificates to trust in place of the system's
    insecure: bool


@cache
def _tls_context(settings: TlsSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=settings.authorities)
    if settings.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class ServerTarget(NamedTuple):
    label: str  # the URL without credentials
    host: str
    port: int
    root: str  # the path before /v1
    path: str  # of the requests, with its query
    endpoint: Endpoint
    headers: Mapping[str, str]
    tls_settings: TlsSettings | None
    secrets: tuple[str, ...] = ()

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _tls_context(self.tls_settings) if self.tls_settings else None

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)

    def with_secrets(self, words: Iterable[str]) -> ServerTarget:
        """Return a copy whose `scrub` masks these words too."""
        secrets = {*self.secrets, *(word for word in words if len(word) >= _SHORTEST_SECRET)} - {"Bearer", "Basic"}
        # The longest come first, because one secret may contain another.
        return self._replace(secrets=tuple(sorted(secrets, key=len, reverse=True)))

    def scrub(self, text: str) -> str:
        """Mask the credentials in a text. A server may quote what it was sent."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return redact(text)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback or host == "0.0.0.0"
    except ValueError:
        return host == "localhost"


def parse_target(url: str, options: ConnectionOptions) -> ServerTarget:
    """Return the target for a URL, which may include an endpoint's path."""
    parts, host = _split_url(url)
    is_https = parts.scheme == "https"
    root, path, endpoint = _route(quote(parts.path.rstrip("/"), safe="/%:@"), options.endpoint)
    if parts.query:
        path += f"?{quote(parts.query, safe='=&%')}"
    authority = f"[{host}]" if ":" in host else host
    if parts.port:
        authority += f":{parts.port}"

    headers = {"Host": authority, "Content-Type": "application/json", "User-Agent": "abreast"}
    if authorization := _authorization(parts, options.api_key_env, is_private=is_https or is_loopback(host)):
        headers["Authorization"] = authorization
    scheme, _, key = (authorization or "").partition(" ")
    headers |= endpoint.headers(key if scheme == "Bearer" else None)
    headers |= {name.title(): value for name, value in options.headers.items()}
    _check_headers(headers)

    target = ServerTarget(
        label=f"{parts.scheme}://{authority}{root}",
        host=host,
        port=parts.port or (443 if is_https else 80),
        root=root,
        path=path,
        endpoint=endpoint,
        headers=headers,
        tls_settings=_tls_settings(options) if is_https else None,
    )
    return target.with_secrets(_secret_words(parts, headers.get("Authorization", ""), options.headers))


def _split_url(url: str) -> tuple[SplitResult, str]:
    """Return the parts of a URL, and its host in ASCII."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        _ = parts.port  # This raises ValueError for a bad port.
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host):
            return parts, host
    except ValueError:
        pass
    raise UsageError(f"{redact(url)!r} is not a server's address. Give one such as http://127.0.0.1:8000.")


def _route(url_path: str, choice: str | None) -> tuple[str, str, Endpoint]:
    """Return the server's root, the path of its requests, and their endpoint. `choice` is `--endpoint`."""
    endings = [endpoint.path.removeprefix("/v1") for endpoint in ENDPOINTS.values()]
    ending = max((ending for ending in endings if url_path.endswith(ending)), key=len, default="")
    root = url_path.removesuffix(ending).removesuffix("/v1")
    if choice is None and ending:
        return root, url_path, endpoint_at(url_path)
    if choice is None:
        return root, root + DEFAULT_ENDPOINT.path, DEFAULT_ENDPOINT
    if choice in ENDPOINTS:
        return root, root + ENDPOINTS[choice].path, ENDPOINTS[choice]
    if re.fullmatch(r"/[!-~]*", choice):
        return root, root + choice, endpoint_at(root + choice)
    raise UsageError(f"--endpoint cannot be {choice!r}. Give {', '.join(ENDPOINTS)}, or a path that starts with /.")


def _authorization(parts: SplitResult, key_variable: str | None, is_private: bool) -> str | None:
    """Return the Authorization header. The default key crosses a network in the clear only if the user names it."""
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return f"Basic {base64.b64encode(login.encode()).decode()}"
    if key_variable and not os.environ.get(key_variable):
        raise UsageError("The variable that --api-key-env names is not set.")
    if not (key_variable or is_private):
        return None
    key = os.environ.get(key_variable or KEY_VARIABLE, "").strip()
    return f"Bearer {key}" if key else None


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        shown_name = name.partition(" ")[0]  # The rest of a malformed name may be a credential.
        if name.lower() in _RESERVED_HEADERS:
            raise UsageError(f"The header {shown_name!r} cannot be given, because abreast sets it.")
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[ -~]*", value)):
            raise UsageError(f"The header {shown_name!r} is not one line of ASCII.")


def _secret_words(parts: SplitResult, authorization: str, user_headers: Mapping[str, str]) -> list[str]:
    """Return each word of the URL and the headers that may be a credential."""
    texts = [authorization, parts.password or "", *parts.query.split("&")]
    for name, value in user_headers.items():
        if _CREDENTIAL_NAME.search(name) or not _HARMLESS_VALUE.fullmatch(value):
            texts.append(value)
    return [word for text in texts for word in re.split(r"[ =](?=[^=])", text)]


def _tls_settings(options: ConnectionOptions) -> TlsSettings:
    try:
        authorities = None
        if options.ca_file:
            # For an empty text, `ssl` would trust the system's authorities. A space makes it raise an error.
            authorities = Path(options.ca_file).read_text("ascii", "ignore") or " "
        settings = TlsSettings(authorities, options.insecure)
        _tls_context(settings)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot use --ca-file {options.ca_file}: {cause}.") from None
    return settings

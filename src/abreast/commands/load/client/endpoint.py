"""A server's address and credentials, and the requests that it is sent."""

import base64
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import msgspec

from abreast.commands.load.client.prompts import Prompt
from abreast.common.errors import UsageError
from abreast.common.redaction import redact

KEY_VARIABLE = "OPENAI_API_KEY"
_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_OWN_HEADERS = ("content-length", "transfer-encoding", "connection")
_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie|pass|pin|sig|cred|code", re.IGNORECASE)
_SETTING = re.compile(r"\d{1,6}|true|false|(application/)?json", re.IGNORECASE)


class Trust(NamedTuple):
    """What makes a TLS context, which itself cannot be sent to another host."""

    authorities: str | None  # in place of the system's
    insecure: bool


@cache
def _context(trust: Trust) -> ssl.SSLContext:
    made = ssl.create_default_context(cadata=trust.authorities)
    if trust.insecure:
        made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
    return made


class Endpoint(NamedTuple):
    label: str  # free of credentials
    host: str
    port: int
    root: str  # the path before /v1
    path: str
    headers: Mapping[str, str]
    trust: Trust | None
    secrets: tuple[str, ...]

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _context(self.trust) if self.trust else None

    @property
    def is_chat(self) -> bool:
        path = self.path.partition("?")[0]
        return "chat" in path or not path.endswith("completions")

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)

    def hiding(self, words: Iterable[str]) -> Endpoint:
        secrets = {*self.secrets, *(word for word in words if len(word) > 3)} - {"Bearer", "Basic"}
        return self._replace(secrets=tuple(sorted(secrets, key=len, reverse=True)))

    def scrub(self, text: str) -> str:
        """A server may quote what it was sent."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return redact(text)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback or host == "0.0.0.0"
    except ValueError:
        return host == "localhost"


def endpoint(
    url: str,
    route: str | None,
    headers: Mapping[str, str],
    key_variable: str | None,
    ca_file: str | None,
    insecure: bool,
) -> Endpoint:
    """`route` is `chat`, `completions` or a path. The URL may hold the path itself."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError:
        parts, host = urlsplit(""), ""
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host):
        raise UsageError(f"{redact(url)!r} is not a server's address. Give one such as http://127.0.0.1:8000.")
    given = quote(parts.path.rstrip("/"), safe="/%:@")
    root = re.sub(r"(/v1)?(/chat)?/completions$|/v1$", "", given)
    if route is not None and route not in _ROUTES and not re.fullmatch(r"/[!-~]*", route):
        raise UsageError(f"--endpoint cannot be {route!r}. Give chat, completions, or a path that starts with /.")
    path = (
        given if route is None and given.endswith("/completions") else root + _ROUTES.get(route or "chat", route or "")
    )
    path += f"?{quote(parts.query, safe='=&%')}" if parts.query else ""
    address = f"[{host}]" if ":" in host else host
    address += f":{port}" if port else ""
    sent = {"Host": address, "Content-Type": "application/json", "User-Agent": "abreast"}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    elif key := _key(key_variable, parts.scheme == "https" or is_loopback(host)):
        sent["Authorization"] = f"Bearer {key}"
    sent |= {name.title(): value for name, value in headers.items()}
    for name, value in sent.items():
        if (
            not re.fullmatch(r"[\w-]+", name, re.ASCII)
            or not re.fullmatch(r"[ -~]*", value)
            or name.lower() in _OWN_HEADERS
        ):
            raise UsageError(f"The header {name.partition(' ')[0]!r} is abreast's own, or is not one line of ASCII.")
    private = [sent.get("Authorization", ""), parts.password or "", *parts.query.split("&")]
    private += [value for name, value in headers.items() if _CREDENTIAL.search(name) or not _SETTING.fullmatch(value)]
    tls = _trust(ca_file, insecure) if parts.scheme == "https" else None
    found = Endpoint(f"{parts.scheme}://{address}{root}", host, port or (443 if tls else 80), root, path, sent, tls, ())
    return found.hiding(word for text in private for word in re.split(r"[ =](?=[^=])", text))


def _key(variable: str | None, is_safe: bool) -> str:
    """The usual variable is not sent in the clear across a network unless it is named."""
    if variable and not os.environ.get(variable):
        raise UsageError("The variable that --api-key-env names is not set.")
    return os.environ.get(variable or KEY_VARIABLE, "").strip() if variable or is_safe else ""


def _trust(ca_file: str | None, insecure: bool) -> Trust:
    try:
        _context(trust := Trust((Path(ca_file).read_text("ascii", "ignore") or " ") if ca_file else None, insecure))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot use --ca-file {ca_file}: {getattr(error, 'strerror', None) or error}.") from None
    return trust


class Dialect(NamedTuple):
    """What a server accepts."""

    forcing: str | None = "ignore_eos"  # the field that makes a reply as long as asked
    asks_for_usage: bool = True
    limit: str = "max_tokens"


DIALECTS = (
    *(Dialect(forcing) for forcing in ("ignore_eos", "min_tokens", "generation_config", None)),
    Dialect("ignore_eos", False),
    Dialect(None, False),
    Dialect(None, True, "max_completion_tokens"),
)


class Writer:
    """Makes a request's bytes, with no more work than joining them."""

    def __init__(self, target: Endpoint, dialect: Dialect, fields: Mapping[str, Any]) -> None:
        """`fields` outrank the dialect's, and None leaves one out."""
        lines = [f"POST {target.path} HTTP/1.1", *(f"{name}: {value}" for name, value in target.headers.items())]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()
        self._dialect, self._fields, self._is_chat = dialect, fields, target.is_chat
        self._openings: dict[int, bytes] = {}

    def request(self, prompt: Prompt) -> bytes:
        opening = self._openings.get(prompt.output_len) or self._opening(prompt.output_len)
        if self._is_chat and not prompt.is_conversation:
            body = (opening, b'[{"role":"user","content":', prompt.json, b"}]}")
        else:
            body = (opening, b"", prompt.json, b"}")
        return b"".join((self._head, b"%d\r\n\r\n" % sum(map(len, body)), *body))

    def _opening(self, tokens: int) -> bytes:
        forcings = {"ignore_eos": True, "min_tokens": tokens, "generation_config": f'{{"min_new_tokens": {tokens}}}'}
        forcing, asks_for_usage, limit = self._dialect
        fields: dict[str, Any] = {limit: tokens} | ({forcing: forcings[forcing]} if forcing else {})
        fields |= {"stream_options": {"include_usage": True}} if asks_for_usage and self._fields.get("stream") else {}
        chosen = {name: value for name, value in (fields | dict(self._fields)).items() if value is not None}
        self._openings[tokens] = msgspec.json.encode(chosen)[:-1] + (
            b',"messages":' if self._is_chat else b',"prompt":'
        )
        return self._openings[tokens]

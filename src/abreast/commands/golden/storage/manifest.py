"""A golden's text: one line for each argument and result, so that a change to it can be read."""

import json
from typing import Any, Literal

import msgspec

from abreast.common.errors import UsageError

FORMAT = "abreast-golden"
VERSION = 1


class Stored(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor. A result also has its tolerance, and figures for its reviewers."""

    dtype: str
    shape: tuple[int, ...]
    least: str | None = None
    mean: str | None = None
    most: str | None = None
    rtol: float = 0.0
    atol: float = 0.0
    digest: str | None = None  # of what must be exact, in a fingerprint
    file: str | None = None  # in tensors/: its values or, with a digest, its sketch


class Replacement(msgspec.Struct, frozen=True):
    reason: str
    change: str


class Owner(msgspec.Struct, frozen=True):
    """What must still exist for the golden to be of use."""

    kind: Literal["benchmark", "pytest"]
    file: str  # relative to the project
    name: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    id: str
    owner: Owner
    inputs: dict[str, Stored | str]
    upstream: dict[str, Stored] = {}
    results: dict[str, Stored | str]
    given: dict[str, float] = {}  # the tolerances that its author chose
    operators: dict[str, list[str]] = {}
    history: list[Replacement] = []

    @property
    def files(self) -> set[str]:
        entries = [*self.inputs.values(), *self.upstream.values(), *self.results.values()]
        return {entry.file for entry in entries if isinstance(entry, Stored) and entry.file}


def encode(manifest: Manifest) -> bytes:
    def part(name: str, value: Any) -> str:
        if name == "history" and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        if isinstance(value, dict) and value and name != "owner":
            return (
                "{\n"
                + ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
                + "\n  }"
            )
        return json.dumps(value)

    parts = [f'  "{name}": {part(name, value)}' for name, value in msgspec.to_builtins(manifest).items()]
    return ("{\n" + ",\n".join(parts) + "\n}\n").encode()


class _Heading(msgspec.Struct):
    format: object = None
    version: object = None


def decode(data: bytes, name: object) -> Manifest:
    try:
        text = data.decode("utf-8-sig")
        heading = msgspec.json.decode(text, type=_Heading)
        if (heading.format, heading.version) == (FORMAT, VERSION):
            return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = (
            "it has an unresolved merge conflict. Take either side, and record again" if b"\n=======" in data else error
        )
        raise UsageError(f"The golden {name} cannot be read: {cause}.") from None
    if heading.format != FORMAT:
        raise UsageError(f"{name} is among the goldens, but is not one.")
    raise UsageError(
        f"The golden {name} has format version {heading.version!r}, and this abreast reads {VERSION}. Upgrade abreast."
    )

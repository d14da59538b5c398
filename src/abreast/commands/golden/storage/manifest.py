"""A golden's JSON file. It has one line for each argument and result, so that a change is easy to review."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from abreast.common.digests import digest_bytes
from abreast.common.errors import UsageError
from abreast.common.redaction import sanitize
from abreast.results.floats import Outliers
from abreast.results.outputs import Tolerance
from abreast.worker.goldens.constants import FINGERPRINT_BUCKETS, MAX_FINGERPRINT_BUCKETS
from abreast.worker.goldens.leaves import mask_argument, mask_credentials

FORMAT = "abreast-golden"
VERSION = 2
"""Version 2 adds state, classes, order and private fields. An older golden is checked in what it holds."""
_READABLE_VERSIONS = (1, 2)
_ID_DIGEST_LENGTH = 8


class StoredTensor(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor's entry. A result also has its tolerance, and a summary of its values for reviewers."""

    dtype: str
    shape: tuple[int, ...]
    minimum: str | None = msgspec.field(name="least", default=None)
    mean: str | None = None
    maximum: str | None = msgspec.field(name="most", default=None)
    rtol: float = 0.0
    atol: float = 0.0
    outliers: Outliers | None = None  # the axis and the indices of the slices that `atol` is for
    ordinary_atol: float = 0.0  # for the elements outside the outliers
    digest: str | None = None  # only a fingerprint has one
    buckets: int = FINGERPRINT_BUCKETS  # how many sums a fingerprint has
    file: str | None = None  # in tensors/, with the values or a fingerprint's sums

    def __post_init__(self) -> None:
        if not 0 < self.buckets <= MAX_FINGERPRINT_BUCKETS:
            raise ValueError(f"a fingerprint cannot have {self.buckets} buckets")
        if self.outliers:
            axis, indices = self.outliers
            if not (0 <= axis < len(self.shape) and all(0 <= index < self.shape[axis] for index in indices)):
                raise ValueError("the outliers lie outside the tensor")

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol, outliers=self.outliers, ordinary_atol=self.ordinary_atol)


class Replacement(msgspec.Struct, frozen=True):
    """One time that a golden was replaced."""

    reason: str  # the user's words
    change: str  # how the results differed


class Owner(msgspec.Struct, frozen=True):
    """The benchmark or test that a golden belongs to. `golden prune` removes the golden when it is gone."""

    kind: Literal["benchmark", "pytest"]
    file: str  # relative to the project
    name: str  # empty if any test in the file may use the golden


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    id: str  # A stored one has its credentials masked.
    id_digest: str = ""  # of the id before masking, if that changed it
    owner: Owner
    inputs: dict[str, StoredTensor | str]
    upstream: dict[str, StoredTensor] = {}  # the gradients that are fed into the backward pass
    results: dict[str, StoredTensor | str]
    state: dict[str, str] = {}  # about the state that the call leaves
    user_tolerance: dict[str, float] = msgspec.field(name="given", default_factory=dict)
    operators: dict[str, list[str]] = {}  # torch's, under `forward` and `backward`
    submodules: dict[str, str] = {}  # figures about the output of each torch submodule
    history: list[Replacement] = []

    @property
    def key(self) -> str:
        """What identifies this golden, whether or not its id has been masked."""
        return self.id_digest or id_digest(self.id)

    @property
    def files(self) -> set[str]:
        """The names of the tensor files that this golden needs."""
        entries = [*self.inputs.values(), *self.upstream.values(), *self.results.values()]
        return {entry.file for entry in entries if isinstance(entry, StoredTensor) and entry.file}


def id_digest(golden_id: str) -> str:
    return digest_bytes(golden_id.encode(errors="backslashreplace"))[:_ID_DIGEST_LENGTH]


def masked_owner(owner: Owner) -> Owner:
    return Owner(owner.kind, owner.file, sanitize(owner.name))


def encode(manifest: Manifest) -> bytes:
    masked_id = sanitize(manifest.id)
    if masked_id != manifest.id:
        manifest = msgspec.structs.replace(manifest, id=masked_id, id_digest=manifest.key)
    content = msgspec.to_builtins(msgspec.structs.replace(manifest, owner=masked_owner(manifest.owner)))
    for name in ("id_digest", "state", "submodules"):
        if not content[name]:
            del content[name]
    fields = [f'  "{name}": {_encode_field(name, value)}' for name, value in content.items()]
    return ("{\n" + ",\n".join(fields) + "\n}\n").encode()


def _encode_field(name: str, value: Any) -> str:
    """Return a field as JSON, with each item of a collection on its own line."""
    if isinstance(value, list) and value:
        lines = [f"    {json.dumps(item)}" for item in value]
        return "[\n" + ",\n".join(lines) + "\n  ]"
    if isinstance(value, dict) and value and name != "owner":
        lines = [f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + "\n  }"
    return json.dumps(value)


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def decode(data: bytes, file: Path | str) -> Manifest:
    """Parse a manifest, or raise a `UsageError` that names the file and says what is wrong with it."""
    try:
        text = data.decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format == FORMAT and header.version in _READABLE_VERSIONS:
            return _with_masked_credentials(msgspec.json.decode(text, type=Manifest))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error)
        if b"\n=======" in data:
            cause = "it has an unresolved merge conflict. Take either side, and record again"
        raise UsageError(f"The golden {file} cannot be read: {cause}.") from None
    if header.format != FORMAT:
        raise UsageError(f"{file} is in the folder of goldens, but is not a golden.")
    raise UsageError(
        f"The golden {file} has format version {header.version!r}, and this abreast reads up to {VERSION}. "
        "Upgrade abreast."
    )


def _with_masked_credentials(manifest: Manifest) -> Manifest:
    """Mask what an older abreast stored in full, so that it compares equal to the masked values of a new call."""
    inputs = {
        mask_credentials(path): mask_argument(path, entry) if isinstance(entry, str) else entry
        for path, entry in manifest.inputs.items()
    }
    results = {
        mask_credentials(path): mask_credentials(entry) if isinstance(entry, str) else entry
        for path, entry in manifest.results.items()
    }
    return msgspec.structs.replace(manifest, inputs=inputs, results=results)

"""The JSON form of a run: writing the present format version, and reading every released one."""

from collections.abc import Callable
from typing import Any

import msgspec

from abreast.common.errors import UsageError
from abreast.common.notes import UNCODED
from abreast.results.masking import masked_run
from abreast.results.run import VERSION, RunRecord
from abreast.results.score import scores

_ALWAYS_WRITTEN: dict[str, object] = {
    "removed": [],
    "loosened": [],
    "accepted": {},
    "differences": [],
    "capacities": [],
    "best": {},
    "searches": [],
    "culprits": [],
    "timeline": [],
    "trends": [],
    "changes": [],
    "noise": [],
    "plan": "",
}
"""Version 1 wrote these keys in every run, whichever command they belong to, so programs may rely on them."""

_SAMPLE_COLUMNS = ("seconds", "calls", "process", "round", "use")


def document(run: RunRecord) -> dict[str, Any]:
    """Return the run's JSON object. Its scores follow from its rows, so they are written but never read back."""
    run = masked_run(run)
    fields = _fields(run)
    bulk = {name: fields.pop(name) for name in ("rows", "samples")}  # Last, so that the top of the file is readable.
    return fields | {"scores": [score for section in run.sections() for score in scores(section)]} | bulk


def _fields(run: RunRecord) -> dict[str, Any]:
    fields = msgspec.structs.asdict(run) | {"sources": [_fields(source) for source in run.sources]}
    return fields | {name: empty for name, empty in _ALWAYS_WRITTEN.items() if name not in fields}


def encode(run: RunRecord) -> bytes:
    return msgspec.json.encode(document(run)) + b"\n"


def decode[R: RunRecord](text: str | msgspec.Raw, run_type: Callable[[str], type[R]], samples: bool = True) -> R:
    """Read a run of any released version. `run_type` gives the class for a `kind`.

    Leaving out the `samples` saves most of the time. The message of a UsageError continues the file's name.
    """
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    version = msgspec.json.decode(fields.pop("version", b"null"))
    if version not in range(1, VERSION + 1):
        raise UsageError(f"has format version {version!r}, and this abreast reads up to {VERSION}. Upgrade abreast.")
    if not samples:
        fields.pop("samples", None)
    try:
        kind = msgspec.json.decode(fields.get("kind", b"null"), type=str)
        sources = msgspec.json.decode(fields.pop("sources", b"[]"), type=list[msgspec.Raw])
        run = msgspec.json.decode(msgspec.json.encode(fields), type=run_type(kind))
        run.sources.extend(decode(source, run_type) for source in sources)
    except msgspec.ValidationError as error:
        raise UsageError(f"is not a whole abreast run: {error}.") from None
    _check_consistency(run)
    if version == 1:
        _add_codes(run)
    return run


def _check_consistency(run: RunRecord) -> None:
    for samples in run.samples:
        if len({len(samples[name]) for name in _SAMPLE_COLUMNS}) > 1:  # type: ignore[literal-required]
            raise UsageError("is not a whole abreast run: the columns of its samples differ in length.")
    labels = {source.label for source in run.sources}
    if labels and not labels.issuperset(part.get("source") for part in [*run.rows, *run.samples]):
        raise UsageError("is not a whole abreast run: a row names a source that it does not list.")


def _add_codes(run: RunRecord) -> None:
    """Migrate from version 1, which had no codes. Its texts are fixed for good, so the codes follow from them."""
    run.note_codes[:] = [UNCODED for _ in run.notes]
    for row in run.rows:
        if row["notes"]:
            row["note_codes"] = ["two-modes" if "two modes" in text else UNCODED for text in row["notes"]]
        if row["status"] == "failed" and "ModuleNotFoundError" in (row["reason"] or ""):
            row["reason_code"] = "missing-package"

"""Names the values of parameters and knobs, in a way that is the same in every process and on every side."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.common.names import number_repeats
from abreast.common.redaction import Redactor
from abreast.worker import tensors
from abreast.worker.origins import without_side_folders
from abreast.worker.protocol import CaseInfo

_MAX_LABEL_LENGTH = 60  # A longer label would not fit in a table.
_MAX_LISTED_ITEMS = 16  # A longer sequence is data, not a shape or a list of options.


class ParameterValue(NamedTuple):
    """One value of a parameter."""

    value: Any
    label: str  # the same in every process

    @property
    def for_json(self) -> Any:
        """The value as JSON holds it."""
        return json_value(self.value, self.label)


def _is_short_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) and len(value) <= _MAX_LISTED_ITEMS


def json_value(value: Any, fallback: str) -> Any:
    """Return a number, None or a short sequence as JSON holds it, and `fallback` for any other value."""
    if tensors.is_instance(value, "numpy", "number"):
        value = value.item()
    if _is_short_sequence(value):
        return [json_value(item, label(item)) for item in value]
    fits_json = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return value if fits_json else fallback


def label(value: Any) -> str:
    """Return a short text for a value, without memory addresses or the folders of a side."""
    if _is_short_sequence(value):
        text = f"({','.join(map(label, value))})"
    elif isinstance(value, (set, frozenset)):
        text = f"{{{','.join(sorted(map(label, value)))}}}"
    elif tensors.is_tensor(value) and value.shape:
        text = "x".join(map(str, value.shape))
    else:
        text = without_side_folders(str(getattr(value, "__name__", value)))
    text = re.sub(r" (object )?at 0x[0-9a-fA-F]+", "", " ".join(text.split()))
    text = text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate.
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def labelled_values(values: Sequence[Any]) -> list[ParameterValue]:
    """Return the values with labels that tell them apart."""
    return list(map(ParameterValue, values, number_repeats(map(label, values))))


def without_credentials(cases: Sequence[CaseInfo]) -> list[CaseInfo]:
    """Return a suite's cases under the names that may be saved. Cases that differ only in a credential are numbered."""
    names = Redactor().sanitize_names(
        name for case in cases for name in (case.id, case.name, case.problem, case.variant or "")
    )
    return [
        case._replace(
            id=names[case.id],
            name=names[case.name],
            problem=names[case.problem],
            variant=case.variant and names[case.variant],
        )
        for case in cases
    ]

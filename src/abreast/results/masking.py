"""Removes credentials, and characters that UTF-8 cannot hold, from data that is about to be saved or shown."""

from collections.abc import Iterable
from typing import Any, cast

import msgspec

from abreast.common.credential_patterns import MASK, is_secret_entry
from abreast.common.names import number_repeats
from abreast.common.redaction import Redactor
from abreast.results.run import RunRecord

_ROW_NAMES = ("id", "case", "comparison", "variant", "benchmark", "source")
_WITHOUT_TEXT = {int, float, bool, type(None)}


def masked_run[R: RunRecord](run: R) -> R:
    """Return the run without credentials. Rows that differ only in a credential keep different names."""
    names = [row.get(key) for row in run.rows for key in _ROW_NAMES]
    return masked(run, filter(None, cast(list[str | None], names)))


def masked[T](data: T, names: Iterable[str] = ()) -> T:
    """Return structs, dicts, lists and tuples without credentials. Parts that hold none are shared, not copied.

    `names` are the texts that must stay different from each other.
    """
    return cast(T, _Masker(names).mask(data))


class _Masker:
    def __init__(self, names: Iterable[str]) -> None:
        self._redactor = Redactor()
        self._texts = self._redactor.sanitize_names(names)  # A run repeats most texts, so each is searched once.

    def mask(self, value: Any) -> Any:
        """Return the value itself if there is nothing to mask in it."""
        if isinstance(value, str):
            if value not in self._texts:
                self._texts[value] = self._redactor.sanitize(value)
            return value if self._texts[value] == value else self._texts[value]
        if isinstance(value, dict):
            return self._mask_table(value)
        if isinstance(value, (list, tuple)):
            return self._mask_sequence(value)
        if isinstance(value, msgspec.Struct):
            fields = msgspec.structs.asdict(value)
            new_fields = self._mask_table(fields)
            return value if new_fields is fields else msgspec.structs.replace(value, **new_fields)
        return value

    def _mask_table(self, table: dict[Any, Any]) -> dict[Any, Any]:
        changes = {}
        for key, value in table.items():
            if type(value) in _WITHOUT_TEXT:
                continue
            is_secret = type(value) is str and type(key) is str and is_secret_entry(key, value)
            new_value = MASK if is_secret else self.mask(value)
            if new_value is not value:
                changes[key] = new_value
        if changes:
            table = table | changes
        if all(self._texts.get(key) == key or self.mask(key) is key for key in table):
            return table
        new_keys = number_repeats(str(self.mask(key)) for key in table)
        return dict(zip(new_keys, table.values(), strict=True))

    def _mask_sequence(self, items: list[Any] | tuple[Any, ...]) -> list[Any] | tuple[Any, ...]:
        # Samples and trends are long, so they are ruled out without a loop in Python.
        types = set(map(type, items))
        if types <= _WITHOUT_TEXT or (types == {str} and all(self.mask(text) is text for text in set(items))):
            return items
        new_items = [self.mask(item) for item in items]
        if all(new is old for new, old in zip(new_items, items, strict=True)):
            return items
        return getattr(items, "_make", type(items))(new_items)

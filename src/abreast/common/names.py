"""The names and ids of cases."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


def number_repeats(names: Iterable[str]) -> list[str]:
    """Return the names with each repeat numbered: the second `name` becomes `name#2`."""
    occurrences: Counter[str] = Counter()
    unique_names = []
    for name in names:
        occurrences[name] += 1
        unique_names.append(name if occurrences[name] == 1 else f"{name}#{occurrences[name]}")
    return unique_names


class CaseId(NamedTuple):
    """The parts of an id such as `bench_attention.py::attention[seq=128]`. An id without `::` has no file."""

    file: str  # bench_attention.py
    name: str  # attention[seq=128]

    @classmethod
    def parse(cls, text: str) -> "CaseId":
        file, _, name = text.partition("::")
        return cls(file, name) if name else cls("", text)

    def __str__(self) -> str:
        return f"{self.file}::{self.name}" if self.file else self.name


def without_params(name: str) -> str:
    """Return a case's name or id without its parameters: `attention[seq=128]` gives `attention`."""
    return name.partition("[")[0]

"""What happened to one golden, and the row that reports it."""

from typing import Any, NamedTuple

from abreast.results.row import GoldenState, Row, add_note, new_row


class GoldenOutcome(NamedTuple):
    state: GoldenState
    text: str = ""
    operators: dict[str, list[str]] | None = None  # torch's, if they were asked for
    is_partial: bool = False  # nothing differs, but the text names something that could not be compared

    @property
    def is_fault(self) -> bool:
        return self.state in ("differs", "missing", "refused")


def golden_row(name: str, outcome: GoldenOutcome, **fields: Any) -> Row:
    """Return the row of one golden. The outcome's text is the reason for a fault, and otherwise a note."""
    if outcome.is_partial:
        fields["outputs_reason"] = outcome.text
    elif outcome.state in ("matches", "unchanged"):
        fields["outputs"] = "match"
    elif outcome.state == "differs":
        fields["outputs"] = "differ"
    if outcome.is_fault:
        fields["outputs_reason"] = outcome.text
    row = new_row(name, {}, golden=outcome.state, **fields)
    if outcome.text and not outcome.is_fault:
        add_note(row, f"golden-{outcome.state}", outcome.text)
    return row

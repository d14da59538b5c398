"""`abreast.Run`, the result of every command."""

import os
from pathlib import Path
from typing import Any

import msgspec

from abreast.common.errors import UsageError, install_advice
from abreast.reporting import files, suites
from abreast.reporting.layout import Report
from abreast.results import formats
from abreast.results.masking import masked_run
from abreast.results.run import RunRecord


class Run(RunRecord, frozen=True, kw_only=True):
    """Everything that a command measured. It can be printed, saved in several formats, and opened again.

    >>> run = abreast.ab(base="HEAD~1")
    >>> run.exit_status, run.findings()["regression"]
    >>> run.save("report.html")
    """

    def report(self) -> Report:
        """Return the tables and sentences of this run. A command overrides this with its own."""
        return suites.report(self)

    def reports(self) -> list[Report]:
        """Return a report for each section. The last one also gets the notes that belong to no section."""
        return masked_run(self)._reports_as_they_are()

    def _reports_as_they_are(self) -> list[Report]:
        reports = [section.report() for section in self.sections()]
        shown = {note for report in reports for note in report.run.notes}
        reports[-1].notes.extend(note for note in self.notes if note not in shown)
        return reports

    def render(self, format: str) -> bytes:
        """Return the content of a `json`, `xlsx`, `html`, `md` or `csv` file."""
        masked = masked_run(self)
        return files.render(masked, masked._reports_as_they_are, format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run in the format that the file's ending names."""
        files.save(Path(path), self.render)

    def to_dict(self) -> dict[str, Any]:
        """Return exactly what `--format json` prints."""
        return msgspec.to_builtins(formats.document(self))  # type: ignore[no-any-return]

    def to_pandas(self) -> Any:
        """Return the rows as a flat table, with columns such as `params.seq` and `time.mean`."""
        try:
            import pandas
        except ImportError:
            raise UsageError(f"to_pandas cannot be used. {install_advice('pandas')}") from None
        flat = [{key: value for key, value in row.items() if key != "metrics"} | row["metrics"] for row in self.rows]
        return pandas.json_normalize(flat)

    def __repr__(self) -> str:
        from abreast.reporting.terminal import as_text  # Importing rich is slow.

        return as_text(self.reports())


class Interrupted(KeyboardInterrupt):
    """Ctrl-C was pressed during a run. `run` holds what had been measured."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

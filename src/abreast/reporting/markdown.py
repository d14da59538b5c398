"""A report as a pull-request comment."""

import re
from collections.abc import Iterator, Sequence

from abreast.reporting.layout import Report
from abreast.reporting.tables import Line, Table, printable

LIMIT = 65_536
"""The most characters in a GitHub comment. Sizes are counted in bytes here, which never gives fewer."""

_MAX_SECTIONS = 16
_MAX_DETAILS = 5  # for one line of a table
_MAX_TITLE_LENGTH = 200
_MAX_FOOTER_LENGTH = 300
_MAX_TEXT_LENGTH = 1000

# The bytes that are set aside for the text that joins the parts.
_BETWEEN_SECTIONS = 200
_WITHIN_A_SECTION = 400
_OMISSION_NOTICE = 50


def as_markdown(reports: Sequence[Report]) -> str:
    """Return the reports as one comment. What does not fit is left out and counted."""
    shown = reports[:_MAX_SECTIONS]
    sections = [_section(report, (LIMIT - _BETWEEN_SECTIONS) // len(shown)) for report in shown]
    if len(reports) > len(shown):
        sections.append(f"{len(reports) - len(shown):,} more runs are left out.")
    return "\n\n".join(sections) + "\n"


def _section(report: Report, room: int) -> str:
    """Return one report in at most `room` bytes. Findings get most of them, and unchanged cases what is left."""
    header = _truncated(_header(report), room // 4, "\n\n")
    about = "; ".join(filter(None, [report.environment, report.machine]))
    footer = _truncated([_escape(about, _MAX_FOOTER_LENGTH)], room // 8)
    room -= _size(header) + _size(footer) + _WITHIN_A_SECTION

    body = [
        _truncated([line for table in report.tables for line in _table(table.fit_to_page())], room * 2 // 3),
        _truncated(list(_table(report.scores)), room // 12),
        _truncated([f"- {_escape(note)}" for note in report.notes], room // 6),
    ]
    if report.folded.lines:
        folded = _truncated(list(_table(report.folded)), room - sum(map(_size, body)))
        body.append(f"<details><summary>{report.folded_summary}</summary>\n\n{folded}\n\n</details>")
    return "\n\n".join(filter(None, [header, *body, footer]))


def _header(report: Report) -> list[str]:
    paragraphs = [f"### abreast: {_escape(report.title, _MAX_TITLE_LENGTH)}" if report.title else "### abreast"]
    if report.conclusion:
        paragraphs.append(f"**{_escape(report.conclusion)}**")
    return paragraphs + [f"> {_escape(caveat)}" for caveat in report.caveats]


def _size(text: str) -> int:
    return len(text.encode())


def _escape(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Return a user's text with nothing in it that Markdown, HTML or GitHub would act on."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text[:max_length]))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An empty comment keeps mentions, issue numbers, emoji codes and addresses from becoming links.
    return re.sub(r"@|#|:(?=//|[\w+-]+:)|(?<=www)\.", r"\g<0><!---->", escaped)


def _case_name(text: str) -> str:
    """Return a name as code where that is safe, so that it can be copied into `-k` or `--accept`."""
    if re.fullmatch(r"[\w\[\]=,.:/() +-]{1,300}", text) and not text.startswith(" "):
        return f"`{text}`"
    return _escape(text.strip())


def _truncated(lines: list[str], room: int, separator: str = "\n") -> str:
    """Join as many lines as fit into `room` bytes, and say how many are left out."""
    for index, line in enumerate(lines):
        room -= _size(line + separator)
        if room < _OMISSION_NOTICE:
            return separator.join([*lines[:index], "", f"{len(lines) - index:,} more are in the saved run."]).strip()
    return separator.join(lines).strip()


def _table(table: Table) -> Iterator[str]:
    """Yield a table's head as one piece, so that it is never cut, and then each of its lines."""
    if not table.lines:
        return
    has_verdicts = table.has_verdicts
    headings = [table.subject, *(_escape(column.label) for column in table.columns)]
    alignments = [":--", *(":--" if column.is_text else "--:" for column in table.columns)]
    if has_verdicts:
        headings.append("verdict")
        alignments.append(":--")
    title = f"\n**{_escape(table.title)}**\n\n" if table.title else "\n"
    yield f"{title}{_row(headings)}\n{_row(alignments)}"
    for line in table.lines:
        cells = [_case_name(line.name) if line.number is None else line.name]
        cells += [_escape(cell.text) for cell in line.cells]
        if has_verdicts:
            cells.append(_verdict_cell(line))
        yield _row(cells)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _verdict_cell(line: Line) -> str:
    word = f"**{line.verdict}**" if line.tone == "bad" and line.verdict else line.verdict
    return "<br>".join(filter(None, [word, *map(_escape, line.details[:_MAX_DETAILS])]))

"""A report as a pull-request comment."""

import re
from collections.abc import Iterator, Sequence

from abreast.reporting.layout import Report
from abreast.reporting.tables import Line, Table, printable

LIMIT = 65_536
"""Characters in a GitHub comment."""

_MOST_SECTIONS = 16
_REMARK = 50  # room for saying what was left out


def as_markdown(reports: Sequence[Report]) -> str:
    """The limit is counted in bytes, of which a character never has fewer than one."""
    every = reports
    shown = every[:_MOST_SECTIONS]
    sections = [_section(said, (LIMIT - 200) // len(shown)) for said in shown]
    sections += [f"{len(every) - len(shown):,} more runs are left out."] if len(every) > len(shown) else []
    return "\n\n".join(sections) + "\n"


def _section(said: Report, room: int) -> str:
    """Findings get most of the room, and unchanged cases what is left."""
    lead = [f"### abreast{': ' + _text(said.title, 200) if said.title else ''}"]
    lead += [f"**{_text(said.conclusion)}**"] if said.conclusion else []
    lead += [f"> {_text(caveat)}" for caveat in said.caveats]
    footer = _text("; ".join(filter(None, [said.environment, said.machine])), 300)
    parts = [_fitted(lead, room // 4, "\n\n"), _fitted([footer], room // 8)]
    room -= sum(map(_size, parts)) + 400
    parts.insert(1, _fitted([line for table in said.tables for line in _table(table.for_a_page())], room * 2 // 3))
    parts.insert(2, _fitted(list(_table(said.scores)), room // 12))
    parts.insert(3, _fitted([f"- {_text(note)}" for note in said.notes], room // 6))
    if said.folded.lines:
        table = _fitted(list(_table(said.folded)), room - sum(map(_size, parts[1:4])))
        parts.insert(4, f"<details><summary>{said.folded_summary}</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(filter(None, parts))


def _size(text: str) -> int:
    return len(text.encode())


def _text(text: str, most: int = 1000) -> str:
    """Users' words, with nothing in them that Markdown, HTML or GitHub would act on."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text[:most]))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An empty comment keeps mentions, issue numbers, emoji codes and addresses from becoming links.
    return re.sub(r"@|#|:(?=//|[\w+-]+:)|(?<=www)\.", r"\g<0><!---->", escaped)


def _name(text: str) -> str:
    """As code where that is safe, so that it can be copied into `-k` or `--accept`."""
    return f"`{text}`" if re.fullmatch(r"[\w\[\]=,.:/() +-]{1,300}", text) and text[0] != " " else _text(text.strip())


def _fitted(lines: list[str], room: int, joint: str = "\n") -> str:
    for place, line in enumerate(lines):
        if (room := room - _size(line + joint)) < _REMARK:
            return joint.join([*lines[:place], "", f"{len(lines) - place:,} more are in the saved run."]).strip()
    return joint.join(lines).strip()


def _table(table: Table) -> Iterator[str]:
    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def verdict(line: Line) -> list[str]:
        word = f"**{line.verdict}**" if line.tone == "bad" and line.verdict else line.verdict
        return ["<br>".join(filter(None, [word, *map(_text, line.details[:5])]))] if table.has_verdicts else []

    if table.lines:
        last = ["verdict"] if table.has_verdicts else []
        rules = [":--" if column.is_text else "--:" for column in table.columns]
        title = f"\n**{_text(table.title)}**\n\n" if table.title else "\n"
        headings = row([table.subject, *(_text(column.label) for column in table.columns), *last])
        yield f"{title}{headings}\n{row([':--', *rules, *[':--'] * len(last)])}"
    for line in table.lines:
        name = _name(line.name) if line.number is None else line.name
        yield row([name, *(_text(cell.text) for cell in line.cells), *verdict(line)])

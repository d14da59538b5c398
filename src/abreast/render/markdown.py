"""A report as a pull-request comment."""

import re

from abreast.render.report import Line, Table, printable, report
from abreast.results.run import Run

LIMIT = 65_536
"""Characters in a GitHub comment."""


def as_markdown(run: Run) -> str:
    said = report(run)
    parts = [f"### abreast{': ' + _text(said.title) if said.title else ''}"]
    parts += [f"**{_text(said.closing)}**"] if said.closing else []
    parts.append(_table(said.table, LIMIT * 2 // 3))
    parts.append(_fitted([f"- {_text(note)}" for note in said.notes], LIMIT // 6))
    if said.folded.lines:
        table = _table(said.folded, LIMIT - sum(map(len, parts)) - 4000)
        parts.append(f"<details><summary>{said.folded_summary}</summary>\n\n{table}\n\n</details>")
    parts.append(_text(f"{said.environment}; {run.machine.get('cpu')}, {run.machine.get('cores')} cores."))
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(text: str) -> str:
    """Users' words, with nothing in them that Markdown, HTML or GitHub would act on."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text[:1000]))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An empty comment keeps mentions, issue numbers, emoji codes and addresses from becoming links.
    return re.sub(r"@|#|:(?=//|[\w+-]+:)|(?<=www)\.", r"\g<0><!---->", escaped)


def _name(text: str) -> str:
    """As code where that is safe, so that it can be copied into `-k` or `--accept`."""
    return f"`{text}`" if re.fullmatch(r"[\w\[\]=,.:/() +-]{1,300}", text) and text[0] != " " else _text(text.strip())


def _fitted(lines: list[str], room: int) -> str:
    for place, line in enumerate(lines):
        if (room := room - len(line) - 1) < 0:
            return "\n".join([*lines[:place], "", f"{len(lines) - place:,} more are in the saved run."])
    return "\n".join(lines)


def _table(table: Table, room: int) -> str:
    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def verdict(line: Line) -> str:
        word = f"**{line.verdict}**" if line.tone == "bad" else line.verdict
        return "<br>".join(filter(None, [word, *map(_text, line.details)]))

    if not table.lines:
        return ""
    lines = [row(["case", *table.headings, "verdict"]), row([":--", *["--:"] * len(table.headings), ":--"])]
    lines += [row([_name(line.name), *map(_text, line.cells), verdict(line)]) for line in table.lines]
    return _fitted(lines, room)

"""A report as one page that works offline. Its template, style and script are in `page/`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from abreast.common.version import VERSION
from abreast.reporting import samples
from abreast.reporting.facts import fact_table
from abreast.reporting.layout import Report
from abreast.reporting.tables import printable
from abreast.results.run import RunRecord

_PAGE = Path(__file__).with_name("page")
_MOST_FINDINGS = 50


def as_html(run: RunRecord, reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    sections = [_section(said) for said in reports]
    drawn = [
        {"charts": section["charts"], "plots": section["plots"], "trends": section["trends"]} for section in sections
    ]
    return environment.get_template("page.html").render(
        sections=sections,
        facts=fact_table(run),
        version=VERSION,
        data=Markup(msgspec.json.encode(_as_objects(drawn)).decode().replace("<", "\\u003c")),
        style=_asset(_PAGE / "page.css"),
        script=_asset(_PAGE / "page.js"),
        plotly=_asset(_plotly()) if any(any(section.values()) for section in drawn) else "",
    )


def _section(said: Report) -> dict[str, Any]:
    findings = []
    for table in said.tables:
        lines = [line for line in table.lines if line.tone == "bad" or (line.tone == "good" and said.run.is_test)]
        findings += [(table._replace(lines=lines[:_MOST_FINDINGS]).trimmed(), len(lines[_MOST_FINDINGS:]))] * bool(
            lines
        )
    drawn = {"charts": said.drawn_charts(), "plots": [own for _, own in samples.plots(said)], "trends": said.trends()}
    return {"said": said, "findings": findings, **drawn}


def _as_objects(value: Any) -> Any:
    """Named tuples as JSON objects. Lists of numbers are passed over quickly."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _as_objects(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], (int, float)):
        return [_as_objects(item) for item in value]
    return value


def _plotly() -> Path:
    """Found without importing the package, of which only this file is used."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def _asset(path: Path) -> Markup:
    return Markup(path.read_text(encoding="utf-8"))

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
from abreast.reporting.chart_types import line_names, series_colours
from abreast.reporting.facts import fact_table
from abreast.reporting.layout import Report
from abreast.reporting.tables import Line, Table, printable
from abreast.results.run import RunRecord

_PAGE = Path(__file__).with_name("page")
_MAX_FINDINGS = 50


def as_html(run: RunRecord, reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals["finding_words"] = _finding_words
    sections = [_section(report) for report in reports]
    chart_data = [
        {key: section[key] for key in ("charts", "plots", "trends", "views", "colours")} for section in sections
    ]
    has_charts = any(any(section.values()) for section in chart_data)
    return environment.get_template("page.html").render(
        sections=sections,
        facts=fact_table(run),
        version=VERSION,
        data=Markup(msgspec.json.encode(_as_objects(chart_data)).decode().replace("<", "\\u003c")),
        style=_asset(_PAGE / "page.css"),
        script=_asset(_PAGE / "page.js"),
        plotly=_asset(_plotly()) if has_charts else "",
    )


def _section(report: Report) -> dict[str, Any]:
    """Return the template's variables for one report."""
    charts, plots, views = report.drawn_charts(), list(samples.sample_plots(report)), report.views()
    names = [
        *([series.name for series in plot.series] for plot in plots),
        *line_names([*charts, *(chart for view in views for chart in view.charts)]),
    ]
    return {
        "report": report,
        "findings": _findings(report),
        "charts": charts,
        "plots": plots,
        "views": views,
        "trends": report.trends(),
        "colours": series_colours(names),
    }


def _finding_words(line: Line) -> str:
    """Return the closing sentence's words for a line's verdict, so that the filter finds the line by them too."""
    verdict = line.verdict.lower()
    if "differ" in verdict or "wrong" in verdict:
        return "wrong outputs"
    if "fail" in verdict or "timed out" in verdict:
        return "failures failed"
    if line.tone == "bad" and not line.is_fault:
        return "regressions worse"
    return "improvements better" if line.tone == "good" else ""


def _findings(report: Report) -> list[tuple[Table, int]]:
    """Return the findings of each table that has any, with the number of those that are left out."""
    findings = []
    for table in report.tables:
        lines = [line for line in table.lines if line.tone == "bad" or (line.tone == "good" and report.run.is_test)]
        if lines:
            findings.append(
                (table._replace(lines=lines[:_MAX_FINDINGS]).without_empty_columns(), len(lines[_MAX_FINDINGS:]))
            )
    return findings


def _as_objects(value: Any) -> Any:
    """Return the value with its named tuples as dicts. Lists of numbers are long, so they are not searched."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _as_objects(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], (int, float)):
        return [_as_objects(item) for item in value]
    return value


def _plotly() -> Path:
    """Return the path of Plotly's script, without the slow import of its package."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def _asset(path: Path) -> Markup:
    return Markup(path.read_text(encoding="utf-8"))

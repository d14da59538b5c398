import copy
import io
from pathlib import Path

import msgspec
import pytest
import samples
from markdown_it import MarkdownIt
from rich.console import Console

import abreast
from abreast.reporting import markdown, numbers, tables, terminal
from abreast.reporting.chart_types import series_colours
from abreast.results.row import add_note, new_metric

SAVED = Path(__file__).parents[1] / "runs" / "version-1.json"
HOSTILE = "<img src=x> **b** _i_ `c` [l](http://x.y) | @me #1 [red]\x1b[2J\nnext"


@pytest.fixture
def run():
    return abreast.open_run(SAVED)


def test_the_terminal_report(run):
    assert terminal.as_text(run.reports(), 80) == SAVED.with_suffix(".txt").read_text()


def test_colour_marks_findings_only(run):
    terminal.show(run.reports(), Console(file=(text := io.StringIO()), force_terminal=True, color_system="standard"))
    red = [part.partition("\x1b")[0] for part in text.getvalue().split("\x1b[1;31m")[1:]]
    assert red[:-1] == ["OUTPUT DIFFERS", "FAILED", "slower"]
    assert red[-1].split(",")[0] == " 1 regression"


def test_a_long_name_stays_whole_within_the_width(run):
    for row in run.rows:
        row["case"] = row["case"].replace("slow", "s" * 60)
    lines = terminal.as_text(run.reports(), 80).splitlines()
    assert max(map(len, lines)) <= 80
    assert f" work[kind={'s' * 60}]" in lines


def test_users_text_stays_text(run):
    for row in run.rows:
        row["case"] += HOSTILE
        row["reason"] = row["reason"] and HOSTILE
    run.sides[0]["label"] = HOSTILE
    assert "\x1b" not in terminal.as_text(run.reports())
    assert "[red]\\x1b[2J" in terminal.as_text(run.reports())
    page = MarkdownIt("commonmark").enable("table").render(run.render("md").decode())
    assert not [markup for markup in ("<img", "<em>", "<a ", "<strong>b", "<code>c", "@me", "#1") if markup in page]
    assert page.count("<tr>") == 8


def test_markdown_puts_findings_first_and_fits_a_comment(run):
    text = run.render("md").decode()
    assert (
        text.index("1 regression") < text.index("`work[kind=slow]`") < text.index("<details>") < text.index("kind=same")
    )
    many = [copy.copy(row) | {"comparison": f"{row['id']}{n}"} for n in range(2000) for row in run.rows]
    text = msgspec.structs.replace(run, rows=many, removed=["x" * 100] * 2000).render("md").decode()
    assert len(text) < markdown.LIMIT
    assert "more are in the saved run" in text


def test_a_note_of_the_base_is_shown_unless_the_head_has_its_code():
    run = samples.sized()
    base, head = run.rows[:2]
    add_note(base, "throttled", "Power was capped.")
    add_note(head, "throttled", "The GPU was too hot.")
    add_note(base, "first", "These two notes start with the same words: one.")
    add_note(head, "second", "These two notes start with the same words: two.")
    text = repr(run)
    assert "Power was capped." not in text
    assert "Base: These two notes start with the same words: one." in text


def test_notes_without_codes_are_matched_by_their_text():
    run = samples.sized()
    run.rows[0]["notes"] = ["Both have this.", "Only the base has this."]
    run.rows[1]["notes"] = ["Both have this."]
    text = repr(run)
    assert text.count("Both have this.") == 1
    assert "Base: Only the base has this." in text


@pytest.mark.parametrize("name", ["peak_memory", "device_memory"])
def test_a_case_that_needs_more_memory_is_not_folded_among_three_sides(name):
    run = samples.sized()
    run.sides.append({"label": "third"})
    run.rows[1]["metrics"][name] = new_metric(name, value=2**30) | {"ratio": 2.0, "verdict": "worse"}
    run.rows[1]["verdict"] = "worse"
    assert "same, more memory" in repr(run)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (4.1e-5, "s", "41.0 µs"),
        (0.99996, "s", "1.00 s"),
        (75, "s", "75.0 s"),
        (3 << 20, "B", "3.00 MiB"),
        (-2.5, "unit", "-2.50"),
        (1234, "unit", "1,234"),
    ],
)
def test_quantities(value, unit, text):
    assert numbers.quantity(value, unit) == text


@pytest.mark.parametrize(
    ("ratio", "interval", "text"),
    [
        (1.064, [1.053, 1.075], "+6.4% ±1.1%"),
        (0.54, [0.46, 0.62], "−46% ±8%"),
        (3.2, [3.15, 3.25], "3.20× ±0.05"),
        (1.2, None, "+20% ±?"),
        (0.65, [0.267, 1.594], "−35% (−73% to +59%)"),
        (1.9999999, [1.9999999, 1.9999999], "2.00× ±0.01"),
    ],
)
def test_changes(ratio, interval, text):
    assert numbers.change(ratio, interval) == text


@pytest.mark.parametrize(("margin", "text"), [(0.001, "406 µs"), (0.05, "406 µs"), (0.2, "410 µs")])
def test_only_the_digits_that_the_noise_supports(margin, text):
    metric = {"unit": "s", "mean": 406.3e-6, "mean_interval": [406.3e-6 * (1 - margin), 406.3e-6 * (1 + margin)]}
    assert tables.statistic(metric).text == text


def with_head(ratio, margin, verdict, base=134.9e-6):
    """Return a run whose first case has this change, and times too noisy for a third digit of their own."""
    run = samples.sized()
    for row, mean in zip(run.rows, (base, base * ratio), strict=False):
        row["metrics"]["time"] |= {"mean": mean, "mean_interval": [0.7 * mean, 1.3 * mean]}
    run.rows[1]["metrics"]["time"] |= {"ratio": ratio, "interval": [ratio - margin, ratio + margin], "verdict": verdict}
    run.rows[1]["verdict"] = verdict
    return run


def test_figures_agree_with_their_change():
    [line] = [line for line in with_head(1.002, 0.001, "same").report().folded.lines if line.name == "sort[10]"]
    assert [cell.text for cell in line.cells] == ["135 µs", "135 µs", "+0.2% ±0.1%"]


@pytest.mark.parametrize(("margin", "summary"), [(0.02, "1 inconclusive case changed by at most 3"), (0.2, "")])
def test_only_a_surely_small_inconclusive_case_is_folded(margin, summary):
    report = with_head(1.01, margin, "inconclusive").report()
    assert ("sort[10]" in [line.name for line in report.folded.lines]) == bool(summary)
    assert report.folded_summary.startswith(f"1 case is the same within 2%. {summary}".strip())
    assert "1 inconclusive case" in report.closing


def test_a_small_run_has_a_score_only_if_it_has_weights():
    run = samples.sized()
    assert not run.report().scores.lines
    run.rows[1]["weight"] = 2
    assert run.report().scores.lines


def test_a_series_keeps_its_colour_and_differs_from_its_neighbours():
    crowd = [f"n={number}" for number in range(7)]
    colours = series_colours([["base", "head"], ["head"], [*crowd, "head"]])
    assert len({colours[name] for name in [*crowd, "head"]}) == 8
    assert colours["base"] != colours["head"]

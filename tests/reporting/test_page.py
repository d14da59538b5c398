"""The page in a real browser, which has no network."""

import shutil
from pathlib import Path

import foreign
import pytest
import samples
from playwright.sync_api import sync_playwright
from pytest import approx

import abreast

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.full, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")]
TRACES = "elements => elements.map(element => element.data)"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def show(browser):
    context = browser.new_context(offline=True)
    errors = []

    def open_page(run):
        run.save("page.html")
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield open_page
    context.close()
    assert errors == []


def visible_cases(page):
    return page.locator(".results tbody tr:visible > th").all_inner_texts()


def test_findings_come_first_and_the_charts_hold_the_figures(show):
    page = show(samples.sized())
    order = page.locator("article > section").evaluate_all("all => all.map(element => element.className)")
    assert order == ["findings", "charts", "samples", "results"]
    assert page.inner_text(".closing") == "1 regression."
    forest, curves, distribution, in_order = page.locator(".js-plotly-plot").evaluate_all(TRACES)
    assert forest[0]["x"] == [1.5]
    assert forest[0]["error_x"]["array"] == approx([0.01])
    assert curves[1]["name"] == "head"
    assert curves[1]["x"] == [10, 100, 1000]
    assert curves[1]["y"] == approx([0.1, 0.99, 15])
    assert [sum(trace["y"]) for trace in distribution] == approx([1, 1], abs=0.03)
    assert [trace["x"][:2] for trace in in_order[::2]] == [[1, 3], [2, 4]]
    page.select_option(".samples select", "sort[10]")
    assert "µs" in page.locator(".order").text_content()
    assert (
        page.locator(".modebar-btn").evaluate_all("all => new Set(all.map(element => element.dataset.title)).size") == 2
    )


def test_the_table_sorts_by_value_and_filters(show):
    page = show(samples.sized())
    heading = page.locator(".results thead th", has_text="base")
    heading.click()
    assert visible_cases(page) == ["sort[10]", "sort[100]", "sort[1000]"]  # as text, 1.00 ms would precede 100 µs
    heading.press("Enter")
    assert visible_cases(page) == ["sort[1000]", "sort[100]", "sort[10]"]
    page.fill("header input", "SAME 100]")
    assert visible_cases(page) == ["sort[100]"]


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(show):
    page = show(samples.saved())
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('.chart').layout.paper_bgcolor === '#12161c'")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


VERDICTS_IN_VIEW = """verdicts => verdicts.map(verdict => {
    const box = verdict.getBoundingClientRect(), frame = verdict.closest('.scroll').getBoundingClientRect();
    return box.width > 0 && box.left >= 0 && box.right <= Math.min(frame.right + 1, innerWidth);
})"""


def test_every_kind_of_page_shows_its_verdicts_on_a_laptop_on_a_phone_and_on_paper(show):
    saved = samples.SAVED.with_name("version-1-mixed.json")
    samples.load_test().save("load.json")
    page = show(abreast.report([samples.SAVED, saved, "load.json"]))
    assert {"LOAD TEST", "BACKENDS AND PRECISIONS"} <= set(page.locator(".kind").all_inner_texts())
    for media, width in [("screen", 1280), ("screen", 390), ("print", 718)]:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        in_view = page.locator(".verdict > span:not(:empty)").evaluate_all(VERDICTS_IN_VIEW)
        assert len(in_view) > 10
        assert all(in_view), (media, width)
    widths = page.locator("table").evaluate_all("all => all.map(table => table.getBoundingClientRect().right)")
    assert max(widths) <= 718  # Paper cannot scroll.


def test_the_filter_knows_the_closing_sentences_words_and_a_line_shows_its_samples(show):
    page = show(samples.saved())
    assert page.locator("header input").bounding_box()["y"] < 200
    for word, case in {"regression": "work[kind=slow]", "wrong output": "work[kind=wrong]"}.items():
        page.fill("header input", word)
        assert visible_cases(page) == [case]
    page = show(samples.sized())
    page.fill("header input", "sort[10]")
    page.locator(".results tbody tr:visible").click()
    assert page.input_value(".samples select") == "sort[10]"
    assert page.locator(".distribution").is_visible()


def test_a_load_page_draws_its_slo_its_capacity_and_a_timeline(show):
    page = show(samples.load_test())
    chart = page.locator("figure", has_text="Time to the first token, p90").locator(".chart")
    line, limit = chart.evaluate("element => element.data")
    assert line["text"] == ["", "capacity", ""]
    assert (limit["name"], limit["y"]) == ("SLO: ttft.p90&lt;100ms", [100, 100])
    page.locator(".results tbody tr", has_text="capacity").click()
    assert page.input_value(".views select").endswith("concurrency 4")
    assert page.locator(".views .js-plotly-plot").evaluate_all(TRACES)[1][0]["y"] == [4, 4, 4]


def test_users_text_stays_text(show):
    page = show(samples.failing(samples.MARKUP))
    assert page.title() == f"main → {samples.MARKUP}"
    assert page.inner_text(".findings small") == samples.MARKUP
    assert page.locator("main img, main a[href], main b, svg a").count() == 0
    assert "</script><img" in page.locator(".forest .ytick").first.text_content()


def test_runs_of_every_tool_together(show):
    paths = [foreign.save(f"{tool}.json", document) for tool, document in foreign.ALL.items()]
    page = show(abreast.report([*paths, samples.SAVED]))
    assert page.locator("article").count() == 10  # ATOM's and SGLang's points share one.
    assert page.locator(".chart").count() == page.locator(".chart.js-plotly-plot").count() >= 8


@foreign.needs_published
def test_the_published_results(show):
    assert show(abreast.report(foreign.PUBLISHED)).locator(".results tbody tr").count() == 35

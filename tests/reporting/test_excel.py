import csv
import io
import zipfile
from pathlib import Path

import foreign
import openpyxl
import pytest
import samples
from pytest import approx

import abreast


def workbook_of(run):
    run.save("out.xlsx")
    return openpyxl.load_workbook("out.xlsx")


def lines(sheet):
    return [[value for value in line if value is not None] for line in sheet.values]


def test_the_summary_has_numbers_with_their_units_in_the_header():
    book = workbook_of(samples.sized())
    sheet = book["Summary"]
    assert [sheet.title for sheet in book if sheet.sheet_state == "visible"] == ["Summary", "Charts", "Data", "Machine"]
    assert lines(sheet)[:4] == [
        ["Side-by-side comparison: main → sort"],
        ["1 regression."],
        [],
        ["case", "base (ms)", "head (ms)", "change", "95% low", "95% high", "verdict"],
    ]
    assert lines(sheet)[4] == ["sort[1000]", *map(approx, [10, 15, 0.5, 0.49, 0.51]), "slower"]
    assert sheet.freeze_panes == "A5"
    assert sheet.auto_filter.ref == "A4:G7"
    assert "%" in sheet["D5"].number_format
    coloured = [
        cell.value for line in sheet["A4:G7"] for cell in line if cell.font.color and cell.font.color.type == "rgb"
    ]
    assert coloured == ["slower"]


def test_the_data_sheet_is_flat_and_its_columns_fit():
    sheet = workbook_of(samples.saved())["Data"]
    headings, *rest = sheet.values
    assert len(rest) == 14
    assert len(set(headings)) == len(headings)
    assert sheet.freeze_panes == "A2"
    assert sheet.merged_cells.ranges == set()
    assert sheet.auto_filter.ref == sheet.dimensions
    assert sheet.column_dimensions["A"].width > max(len(line[0]) for line in rest)
    failed = next(dict(zip(headings, line, strict=True)) for line in rest if "failed" in line)
    assert failed["reason"][:9] == "TypeError"
    assert failed["time.mean (s)"] is None


def test_charts_are_native_and_point_at_their_figures():
    book = workbook_of(samples.sized())
    bars, curves = book["Charts"]._charts
    cells = book["Chart figures"][bars.series[0].val.numRef.f.partition("!")[2].replace("$", "")]
    assert [cell.value for (cell,) in cells] == approx([0.5, 0, -0.01])
    assert len(curves.series) == 2


def test_a_column_never_mixes_units():
    document = foreign.asv()
    document["results"]["sorts.mem_list"] = [[2048], []]
    headings = next(
        line
        for line in lines(workbook_of(abreast.open_run(foreign.save("a.json", document)))["Summary"])
        if "case" in line
    )
    assert headings[:3] == ["case", "result (ms)", "result (MiB)"]


def test_a_folder_of_serving_results_becomes_blocks():
    for length in (2047, 1023):
        for concurrency in (1, 8, 4):
            keys = {"random_input_len": length, "random_output_len": 128}
            document = foreign.atom(concurrency, length * 0.9, 100, 79 if concurrency == 8 else None, **keys)
            foreign.save(f"sweep/{length}/{concurrency}.json", document)
    book = workbook_of(abreast.report("sweep"))
    summary = lines(book["Summary"])
    top = summary.index(["ISL=1023, OSL=128"])
    assert [line[:4] for line in summary[top + 1 : top + 7]] == [
        ["Concurrency", "Mean TTFT (ms)", "Mean TPOT (ms)", "Total Throughput (tok/s)"],
        approx([8, 400, 20, 79 * 1020.7 / 20], rel=1e-4),
        approx([4, 200, 20, 40 * 1020.7 / 20]),
        approx([1, 50, 20, 10 * 1020.7 / 20]),
        [],
        ["ISL=2047, OSL=128"],
    ]
    assert summary[top + 2][-2:] == [1, "FAILURES"]
    assert len(book["Charts"]._charts) == 4


@pytest.mark.parametrize("text", samples.FORMULAS)
def test_no_text_becomes_a_formula_or_a_link(text):
    run = samples.failing(text)
    book = workbook_of(run)
    cells = [cell for sheet in book for line in sheet.iter_rows() for cell in line]
    assert not [cell for cell in cells if cell.data_type == "f" or cell.hyperlink]
    assert text.replace("\t", "\\t") in [cell.value for cell in cells]
    with zipfile.ZipFile("out.xlsx") as archive:
        charts = "".join(archive.read(name).decode() for name in archive.namelist() if "charts/chart" in name)
    assert charts.count("<c:f>") == charts.count("<c:f>'Chart figures'!") > 0

    run.save("out.csv")
    fields = [field for line in csv.reader(io.StringIO(Path("out.csv").read_text())) for field in line]
    assert not [field for field in fields if field.startswith(("=", "+", "-", "@", "\t"))]

"""tests/runs/ holds runs in each released format. They must always open, whole."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast
from abreast.common import files
from abreast.results.run import VERSION

RUNS = sorted(Path(__file__).parents[2].glob("runs/version-*.json"))
TEXT = RUNS[-1].read_text()


def without_new_keys(opened, stored):
    """Return `opened` without the keys that a migration added, at any depth."""
    if isinstance(stored, dict):
        return {key: without_new_keys(opened[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [without_new_keys(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_every_format_opens_whole(path):
    stored = json.loads(path.read_text()) | {"version": VERSION}
    for source in stored.get("sources", []):
        source["version"] = VERSION
    assert without_new_keys(abreast.open_run(path).to_dict(), stored) == stored


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_every_format_can_be_shown_and_saved_again(path):
    run = abreast.open_run(path)
    assert run.render("md")
    run.save("again.json")
    assert abreast.open_run("again.json") == run


def test_the_present_format_has_a_saved_run():
    assert json.loads(TEXT)["version"] == VERSION


def test_version_2_keeps_the_codes_of_notes_and_failures():
    broken = abreast.open_run(RUNS[-1].with_name("version-2.json")).rows[-1]
    assert broken["note_codes"] == ["one-at-a-time"]
    assert broken["reason_code"] == "missing-package"


def test_a_run_that_an_editor_saved_again():
    Path("run é.json").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert abreast.open_run("run é.json") == abreast.open_run(RUNS[-1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (re.sub(r'"version": \d+', '"version": 99', TEXT).encode(), "format version 99"),
        (TEXT.replace('"status": "ok"', '"status": 5').encode(), r"not a whole abreast run.*status"),
        (b"PK\x03\x04\xff\xfe", "not UTF-8"),
        (b"name,time", "not JSON"),
        (b"", "is empty"),
        (b'{"benchmarks": []}', "not a result file of a known tool"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["newer", "edited", "binary", "csv", "empty", "foreign", "nested"],
)
def test_a_file_that_cannot_be_opened_says_why(data, message):
    Path("run.json").write_bytes(data)
    with pytest.raises(abreast.UsageError, match=message):
        abreast.open_run("run.json")


@given(st.integers(1, len(TEXT.rstrip()) - 1))
def test_a_truncated_file_is_never_taken_for_a_run(length):
    Path("run.json").write_text(TEXT[:length])
    with pytest.raises(abreast.UsageError, match="is truncated"):
        abreast.open_run("run.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    Path("run.json").write_text("old")
    monkeypatch.setattr(files.os, "fsync", disk_full)
    with pytest.raises(abreast.UsageError, match="No space left"):
        abreast.open_run(RUNS[-1]).save("run.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import UsageError
from abreast.commands.shared import values
from abreast.commands.shared.settings import Settings, resolve
from abreast.common import units
from abreast.common.redaction import redact
from abreast.environments.requirements import parse_env


@given(st.floats(1e-6, 1e6))
def test_quantities_read_back(number):
    assert units.parse_fraction(f"{number} %") == pytest.approx(number / 100)
    assert units.parse_duration(f"{number}m", "") == pytest.approx(number * 60)
    assert units.parse_duration(number, "") == units.parse_duration(f"{number} Seconds", "") == number


@given(st.text() | st.floats() | st.booleans())
def test_anything_else_is_a_positive_number_or_a_usage_error(text):
    for read in (units.parse_fraction, units.parse_duration):
        try:
            assert 0 < read(text, "it") < float("inf")
        except UsageError as error:
            assert str(error).startswith("it ")


@given(st.text("ab1=<>,.@ '\"-[]", max_size=20))
def test_any_env_is_read_or_refused(text):
    try:
        assert all(need.name in text for need in parse_env(text).requirements if text.isalnum())
    except UsageError as error:
        assert "--env" in str(error)


def test_env_as_people_type_it():
    wanted = parse_env("torch==2.12 numpy >= 1, <2 'a[b]' --index-url https://example.org/simple --pre")
    assert list(map(str, wanted.requirements)) == ["torch==2.12", "numpy<2,>=1", "a[b]"]
    assert wanted.options == ["--index-url", "https://example.org/simple", "--pre"]


def test_credentials_are_kept_out_of_runs():
    assert redact("a --index-url https://me:s3cret@example.org/x") == "a --index-url https://***@example.org/x"


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_the_caller_outranks_the_file(tmp_path, start):
    text = b'[tool.abreast]\r\nthreshold = "5%"\r\nmax-time = "2m"\r\npath = "perf"\r\n'
    (tmp_path / "pyproject.toml").write_bytes(start + text)
    settings = resolve(tmp_path, {"threshold": 0.1, "max_time": None})
    assert settings.threshold == 0.1
    assert settings.max_time == 120
    assert settings.path == [str(tmp_path / "perf")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("treshold = 0.1", "no setting 'treshold'. Did you mean 'threshold'"),
        ("threshold = 5", "ambiguous. Write 5% or 500%"),
        ("timeout = 'soon'", "timeout cannot be 'soon'"),
        ("fail-on = ['regresion']", "Did you mean 'regression'"),
        ("build = 3", "build must be a command"),
        ("smoke = 1", "smoke must be true or false, not 1"),
        ("max-pairs = 4", "max-pairs must be a whole number, 5 or more, not 4"),
        ("max-pairs = true", "max-pairs must be a whole number"),
        ("timer = 'cpu'", "timer cannot be 'cpu'. Choose from: wall, events, graph"),
        ("select = ['a', 1]", "select must be text, not 1"),
        ("set = 'n=1'", "set must be a table"),
        ("weights = {a = -1}", "weights must be numbers that are zero or more, not -1"),
        ("weights = {a = nan}", "weights must be numbers that are zero or more, not nan"),
        ('pytest-args = "\'"', "No closing quotation"),
        ("[project]\ndependencies = 'six'", "Expected `array`"),
        ("threshold = ", "not valid UTF-8 TOML"),
    ],
)
def test_mistakes_in_the_file(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.abreast]\n{line}\n")
    with pytest.raises(UsageError, match=message) as caught:
        resolve(tmp_path, {})
    assert "pyproject.toml" in str(caught.value)


@pytest.mark.parametrize("name", Settings._fields)
def test_every_setting_refuses_a_value_of_the_wrong_type(name):
    with pytest.raises(UsageError, match=name.replace("_", "-")):
        resolve(None, {name: object()})


def test_python_callers_may_give_paths_and_numpy_values(tmp_path):
    block = np.int64(32)
    settings = resolve(None, {"cache_dir": Path("cache"), "set": {"block": block}, "weights": {"a": np.float64(2)}})
    assert settings.cache_dir == str(tmp_path / "cache")
    assert settings.set["block"] is block
    assert settings.weights == {"a": 2}


def test_the_log_says_where_a_setting_comes_from(tmp_path, caplog):
    (tmp_path / "pyproject.toml").write_text("[tool.abreast]\nthreshold = '5%'\nsmoke = true")
    with caplog.at_level(logging.INFO, "abreast"):
        resolve(tmp_path, {"smoke": False})
    assert caplog.messages == [
        f"The setting threshold comes from {tmp_path}/pyproject.toml.",
        f"The setting smoke in {tmp_path}/pyproject.toml is overridden for this run.",
    ]


@pytest.mark.parametrize(("value", "number"), [(3, 3), (" 12 ", 12), ("08", 8)])
def test_a_count_may_be_text(value, number):
    assert values.count(value, "--jobs") == number


@pytest.mark.parametrize("value", [0, -1, 1.5, 2.0, "two", "", 101, "9" * 5000], ids=lambda value: str(value)[:9])
def test_a_bad_count_is_refused_with_its_range(value):
    with pytest.raises(UsageError, match=r"--jobs cannot be .* Give a whole number from 1 to 100\."):
        values.count(value, "--jobs", most=100)


@pytest.mark.parametrize(("value", "number"), [(2, 2), (".5", 0.5), ("1e-3", 0.001)])
def test_a_positive_number_may_be_text(value, number):
    assert values.positive(value, "--rate") == number


@pytest.mark.parametrize("value", [0, "-1", "nan", "inf", "1e999", "fast", "9" * 400], ids=lambda value: str(value)[:9])
def test_a_bad_positive_number_is_refused(value):
    with pytest.raises(UsageError, match="Give a number above zero"):
        values.positive(value, "--rate")

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import UsageError
from abreast.commands.shared.settings import resolve
from abreast.common import units
from abreast.common.redaction import redact
from abreast.environments.requirements import parse_env


@given(st.floats(1e-6, 1e6))
def test_quantities_read_back(number):
    assert units.fraction(f"{number} %") == pytest.approx(number / 100)
    assert units.duration(f"{number}m", "") == pytest.approx(number * 60)
    assert units.duration(number, "") == units.duration(f"{number} Seconds", "") == number


@given(st.text() | st.floats() | st.booleans())
def test_anything_else_is_a_positive_number_or_a_usage_error(text):
    for read in (units.fraction, units.duration):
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
    assert (settings.threshold, settings.max_time, settings.path) == (0.1, 120, [str(tmp_path / "perf")])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("treshold = 0.1", "no setting 'treshold'. Did you mean 'threshold'"),
        ("threshold = 5", "ambiguous. Write 5% or 500%"),
        ("timeout = 'soon'", "timeout cannot be 'soon'"),
        ("fail-on = ['regresion']", "Did you mean 'regression'"),
        ("build = 3", "build must be a command"),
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

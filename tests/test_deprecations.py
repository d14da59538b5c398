"""The tests notice a deprecation warning that abreast's code causes, in their own process and in any other."""

import subprocess
import sys

import pytest
from helpers import cli, write

import abreast.common.units

# Python attributes the warning to abreast, as it does when abreast calls a deprecated function.
DEPRECATED_CALL = f"""
import warnings
warnings.warn_explicit("old", %s, {abreast.common.units.__file__!r}, 1, "abreast.common.units")
"""
CATEGORIES = ["DeprecationWarning", "PendingDeprecationWarning", "FutureWarning"]


def take_text(log):
    """Returns the log's text, and empties the log so that this test does not fail for it."""
    text = log.read_text()
    log.write_text("")
    return text


@pytest.mark.parametrize("category", CATEGORIES)
def test_a_deprecation_is_an_error_in_this_process(category):
    with pytest.raises(Warning, match="old"):
        exec(DEPRECATED_CALL % category)


@pytest.mark.parametrize("category", CATEGORIES)
def test_a_deprecation_is_recorded_in_a_subprocess(category, deprecation_log):
    subprocess.run([sys.executable, "-c", DEPRECATED_CALL % category], check=True)
    assert f"units.py:1: {category}('old')" in take_text(deprecation_log)


def test_a_deprecation_is_recorded_in_a_worker(deprecation_log):
    benchmark = "import abreast\n@abreast.benchmark\ndef nothing():\n    return int\n"
    write(".", {"bench_it.py": benchmark + DEPRECATED_CALL % "DeprecationWarning"})
    assert cli("run", "bench_it.py", "--smoke").returncode == 0
    assert "units.py:1: DeprecationWarning('old')" in take_text(deprecation_log)


def test_a_warning_from_other_code_is_only_shown(deprecation_log):
    code = "import warnings; warnings.warn('from a library', FutureWarning)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "FutureWarning: from a library" in done.stderr
    assert deprecation_log.read_text() == ""

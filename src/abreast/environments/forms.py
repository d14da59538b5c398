"""Tells from a file's text which form of benchmark it holds: abreast's, pytest-benchmark's or asv's."""

import re
from pathlib import Path

from abreast.worker.protocol import SuiteFormat

_FUNCTION = re.compile(rb"def (\w+)\(((?:[^()]|\([^()]*\))*)\)")  # Its groups are the name and the parameters.
_ABREAST_DECORATOR = re.compile(rb"abreast\.benchmark\b|from abreast import [^#]*?\bbenchmark\b")
_ABREAST_HINT = re.compile(rb"@[\w.]*benchmark\b|import abreast")
_BENCHMARK_MARKER = re.compile(rb"\bmark\.(codspeed_)?benchmark\b")
_TEST_FILE = re.compile(r"test_|benchmark_|.*_(test|bench\w*)\.py")


def detect_form(
    file: Path, text: bytes, fixtures: frozenset[bytes], *, is_named: bool, in_asv: bool
) -> SuiteFormat | None:
    """Return the file's form, or None if it holds no benchmarks. `is_named` means that the user gave this very file."""
    is_benchmark_file = is_named or file.name.startswith("bench_")
    is_conftest = file.name == "conftest.py"
    if is_benchmark_file and _ABREAST_DECORATOR.search(text):
        return "abreast"
    if not is_conftest and _BENCHMARK_MARKER.search(text) and re.search(rb"def test", text):
        return "pytest"
    if not is_conftest and any(fixture in text for fixture in fixtures):
        is_test_file = is_benchmark_file or _TEST_FILE.match(file.name)
        if any(is_test_file or name.startswith(b"test") for name in _functions_using(fixtures, text)):
            return "pytest"
    if in_asv:
        is_module = not is_conftest and not file.name.startswith("__main")
        return "asv" if is_module and text.strip() else None
    # A script that merely has such a name must not be run by importing it.
    if is_benchmark_file and file.suffix == ".py" and _ABREAST_HINT.search(text):
        return "abreast"
    return None


def benchmark_fixtures(folder: Path, root: Path) -> frozenset[bytes]:
    """Return the names of pytest-benchmark's fixtures, and of those in the folder's conftests that wrap them."""
    fixtures = frozenset([b"benchmark", b"benchmark_weave", b"codspeed_benchmark"])
    parents = [parent for parent in reversed(folder.parents) if parent.is_relative_to(root)]
    for conftest in [parent / "conftest.py" for parent in [*parents, folder]]:
        if conftest.is_file() and b"benchmark" in (text := conftest.read_bytes()):
            fixtures |= _functions_using(fixtures, text)
    return fixtures


def _functions_using(fixtures: frozenset[bytes], text: bytes) -> set[bytes]:
    """Return the functions that take one of the fixtures, directly or through another of these functions."""
    functions = [(name, set(re.findall(rb"\w+", parameters))) for name, parameters in _FUNCTION.findall(text)]
    users: set[bytes] = set()
    while new_users := {name for name, parameters in functions if parameters & (fixtures | users)} - users:
        users |= new_users
    return users

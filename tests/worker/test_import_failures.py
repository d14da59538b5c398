"""The codes that say what a failed import was missing."""

import sys

import pytest
from helpers import rows, write

import abreast
from abreast.worker.boot.sitecustomize import SideFinder
from abreast.worker.failures import failure_of
from abreast.worker.import_failures import printed_import_failure_code


@pytest.fixture
def side_without_lib(tmp_path, monkeypatch):
    """Makes this process a side that lacks the project's module `newer_lib`."""
    rules = {name: [] for name in ("paths", "checkouts", "exempt", "benchmarks", "sources")}
    rules |= {"pins": {"newer_lib": [str(tmp_path)]}, "installed": {}, "tree": str(tmp_path)}
    monkeypatch.setattr(sys, "meta_path", [SideFinder(rules), *sys.meta_path])


def error_of(statement):
    try:
        exec(statement, {})
    except Exception as error:
        return error
    raise AssertionError(f"{statement!r} raised nothing")


STATEMENTS = [
    ("import absent_package", "missing-package"),
    ("import absent_package.part", "missing-package"),
    ("import newer_lib", "missing-module"),
    ("import json.absent", "missing-module"),
    ("from json import absent", "missing-name"),
    ("1 / 0", "error"),
]


@pytest.mark.parametrize(("statement", "code"), STATEMENTS)
def test_the_code_of_an_exception(side_without_lib, statement, code):
    assert failure_of(error_of(statement)).code == code


@pytest.mark.parametrize(("statement", "code"), STATEMENTS)
def test_the_code_of_a_printed_error(side_without_lib, statement, code):
    assert printed_import_failure_code(str(error_of(statement))) == code


def test_the_wording_of_a_missing_project_module_does_not_matter(side_without_lib):
    error = error_of("import newer_lib")
    error.msg = "No module named 'newer_lib'"
    assert failure_of(error).code == "missing-module"
    assert printed_import_failure_code(error.msg) == "missing-module"


def test_the_cause_of_a_reworded_error_counts():
    error = RuntimeError("Install the extra.")
    error.__cause__ = error_of("import absent_package")
    assert failure_of(error).code == "missing-package"


def test_a_shell_command_that_lacks_a_package():
    write(".", {"script.py": "import absent_package"})
    run = abreast.run(command=f"{sys.executable} script.py", smoke=True)
    assert [row["reason_code"] for row in rows(run, "default").values()] == ["missing-package"]

"""The package's names, as readers, editors and type checkers meet them."""

import ast
import inspect
from pathlib import Path

import pytest

import abreast
from abreast.commands import COMMANDS

PACKAGE = Path(abreast.__file__).parent
STUB = ast.parse((PACKAGE / "__init__.pyi").read_text())


def test_each_public_class_name_is_defined_once():
    files_by_name = {}
    for file in PACKAGE.rglob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_name.setdefault(node.name, []).append(str(file.relative_to(PACKAGE)))
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_the_stub_imports_each_name_from_the_same_module():
    imports = [node for node in STUB.body if isinstance(node, ast.ImportFrom)]
    in_stub = {alias.name: node.module for node in imports for alias in node.names}
    assert in_stub == {name: f"abreast.{module}" for name, module in abreast._MODULE_OF.items()}


def test_the_stub_exports_the_same_names():
    [exported] = [node.value for node in STUB.body if isinstance(node, ast.Assign) and node.targets[0].id == "__all__"]
    assert sorted(ast.literal_eval(exported)) == sorted(abreast.__all__)


def test_every_public_name_can_be_imported():
    assert [name for name in abreast.__all__ if not hasattr(abreast, name)] == []


@pytest.mark.parametrize("name", [name for functions in COMMANDS.values() for name in functions])
def test_a_commands_function_names_all_its_keywords(name):
    parameters = inspect.signature(getattr(abreast, name)).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD] == []

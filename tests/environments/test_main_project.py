"""Which package of a repository is measured."""

import pytest
from helpers import pyproject, write

from abreast.common.errors import UsageError
from abreast.environments.main_project import choose_main_project
from abreast.environments.project import find_subprojects


def chosen_folder(root, packages, build=True, named=None):
    write(root, {f"{folder}/pyproject.toml": pyproject() for folder in packages})
    project = choose_main_project(root, named and root / named, find_subprojects(root, []), [], build)
    return project.folder.relative_to(root).as_posix()


@pytest.mark.parametrize(
    ("packages", "options", "expected"),
    [
        ([], {}, "."),
        ([".", "a"], {}, "."),
        (["a", "deep/b"], {}, "a"),
        (["a", "deep/b"], {"build": "make"}, "."),
        (["a"], {"build": "make"}, "a"),
        (["a", "b"], {"build": False}, "."),
        (["a", "b"], {"named": "b"}, "b"),
        (["a"], {"named": "added_later"}, "a"),
    ],
)
def test_the_main_project(tmp_path, packages, options, expected):
    assert chosen_folder(tmp_path, packages, **options) == expected


def test_several_packages_at_one_depth_need_a_choice(tmp_path):
    with pytest.raises(UsageError, match=r"several packages here: a, b\."):
        chosen_folder(tmp_path, ["a", "b", "deep/c"])

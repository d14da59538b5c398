"""Goldens on disk, without an ML runtime."""

from functools import Placeholder, partial
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abreast import Work
from abreast.commands.golden import actions
from abreast.commands.golden.storage import manifest
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.worker.goldens.replay import replay

FORMAT_1 = Path(__file__).parents[2] / "formats" / "goldens-1"


def test_a_manifest_of_format_1_is_read_whole():
    [(file, golden)] = GoldenFolder(FORMAT_1, 0, 0).manifests().items()
    assert manifest.encode(golden).replace(b'  "given": {},\n', b"") == file.read_bytes()


@given(st.text(min_size=1, max_size=300), st.text(min_size=1, max_size=300))
def test_each_name_has_a_safe_file_of_its_own(first_name, second_name):
    folder = GoldenFolder(Path("goldens"), 0, 0)
    first, second = (folder.manifest_path(f"a.py::{name}") for name in (first_name, second_name))
    assert (str(first).lower() == str(second).lower()) == (first_name == second_name)
    assert len(first.parts) == 3
    assert len(first.name) < 100


def test_a_partial_with_a_placeholder_stores_its_arguments_in_order():
    def subject(work):
        return actions.GoldenCall("test_it.py::it", Owner("pytest", "test_it.py", "it"), partial(replay, work))

    folder = GoldenFolder(Path("goldens"), 10**6, 10**6)
    work = Work(partial(np.subtract, Placeholder, 2), (np.arange(3.0),))
    assert actions.record(folder, subject(work), None, False, "--reason").state == "recorded"
    assert actions.check(folder, subject(Work(np.subtract, (np.ones(3), 2)))).state == "matches"

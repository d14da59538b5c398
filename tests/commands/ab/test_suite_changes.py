"""What counts as a change to the suite."""

import pytest
from helpers import COST_BENCHMARK, only

import abreast


@pytest.mark.parametrize(
    ("file", "is_suite_unchanged"), [("benchmarks_notes.md", True), ("benchmarks/notes.md", False)]
)
def test_only_a_file_inside_the_suites_folder_changes_the_suite(repo, file, is_suite_unchanged):
    repo.change(COST_BENCHMARK, "import abreast_test_absent\nCOST = 1", "COST = 2")
    repo.write({file: "Some notes."})
    run = abreast.ab(smoke=True)
    assert run.sides[0]["has_these_benchmarks"] is is_suite_unchanged
    # A broken base is excused only if the head's benchmarks may be new to it.
    assert only(run, "base")["status"] == ("failed" if is_suite_unchanged else "skipped")


@pytest.mark.parametrize(("file", "codes"), [("Cargo.lock", []), ("CargoTools/uv.lock", ["lock-file"])])
def test_a_lock_file_that_is_not_applied_gets_a_note(repo, file, codes):
    repo.change(COST_BENCHMARK, "COST = 1", "COST = 1")
    repo.write({file: ""})
    assert abreast.ab(smoke=True).note_codes == codes

"""A short form of benchmarks/mishaps.py."""

import signal

import pytest
from mishaps import COMMANDS, Project, timed_run

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", ["ab", "golden record"])
def test_a_kill_or_a_concurrent_run_leaves_nothing_broken(name, tmp_path):
    project = Project(tmp_path / "project", cases=20, is_built=False)
    seconds = timed_run(project, COMMANDS[name])
    project.edit()
    project.kill(COMMANDS[name], 0.6 * seconds, signal.SIGKILL)
    project.twice(COMMANDS[name])
    assert list(project.folder.glob(".abreast/runs/*.json"))

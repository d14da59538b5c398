import os

import pytest
from helpers import Repo
from hypothesis import HealthCheck, settings

from abreast.worker.models.spec import QUIET

os.environ.update(QUIET)
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    deadline=None,
    database=None,
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, tmp_path_factory):
    """Work runs on the tests' own interpreter, in an empty folder, with one cache for the session."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "GITHUB_BASE_REF", "PYTHONPATH", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "tests")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tests@example.org")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    made = Repo(tmp_path / "my projéct")
    monkeypatch.chdir(made.path)
    return made

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import Repo, pythonpath
from hypothesis import HealthCheck, settings

from abreast.cluster.client import Cluster
from abreast.environments.project import PROJECT_FILES
from abreast.worker.models.spec import NO_TELEMETRY

os.environ.update(NO_TELEMETRY, OMP_NUM_THREADS="1")  # tests run side by side, and idle threads would spin
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    deadline=None,
    database=None,
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def outside_any_project(tmp_path_factory):
    """abreast looks upwards for a project. It would run that project's benchmarks in place of a test's own."""
    for folder in tmp_path_factory.getbasetemp().parents:
        for name in (*PROJECT_FILES, ".git"):
            if (folder / name).exists():
                pytest.fail(f"The tests cannot run below {folder / name}. Give --basetemp another folder.", False)


@pytest.fixture(scope="session", autouse=True)
def deprecation_log(tmp_path_factory):
    """Yield the file in which subprocesses record the deprecation warnings that abreast's code causes."""
    log = tmp_path_factory.mktemp("deprecations") / "log.txt"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPRECATION_LOG", str(log))
        patch.setenv("PYTHONPATH", pythonpath())
        yield log


@pytest.fixture(autouse=True)
def no_deprecations(deprecation_log):
    """Fail the test if abreast's code caused a deprecation warning in a subprocess."""
    yield
    if warnings := sorted(set(deprecation_log.read_text().splitlines())):
        deprecation_log.write_text("")
        pytest.fail("\n".join(["abreast uses something deprecated:", *warnings]), pytrace=False)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, tmp_path_factory):
    """Work runs on the tests' own interpreter, in an empty folder, with one cache for the session."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "GITHUB_BASE_REF", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "tests")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tests@example.org")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    repository = Repo(tmp_path / "my projéct")
    monkeypatch.chdir(repository.path)
    return repository


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Yield the address of a Dask scheduler with two workers."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    file = tmp_path / "scheduler.json"
    dask = [sys.executable, "-m", "dask"]
    commands = [[*dask, "scheduler", "--port=0", "--dashboard-address=127.0.0.1:0"]]
    commands += [[*dask, "worker", "--nthreads=2", "--dashboard-address=127.0.0.1:0"]] * 2
    common = ["--host=127.0.0.1", "--no-dashboard", f"--scheduler-file={file}"]
    processes = [
        subprocess.Popen([*command, *common], cwd=tmp_path, stderr=subprocess.DEVNULL, start_new_session=True)
        for command in commands
    ]
    try:
        while not (file.exists() and file.read_text().endswith("}")):
            time.sleep(0.05)
        with contextlib.closing(Cluster(str(file))) as connected:
            while len(connected.workers()) < 2:
                time.sleep(0.05)
        yield connected.address
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

"""All code that is specific to Linux is in `worker/system/`, and the commands work when that is turned off."""

import json
import re
import sys
from pathlib import Path

import pytest
import servers
from helpers import cli, write

import abreast

# Every Python that starts then lacks what macOS lacks, and abreast's code may not read the kernel's files.
WITHOUT_LINUX = """
    import fcntl, os, resource, socket, sys
    del os.sched_getaffinity, os.sched_setaffinity, resource.RUSAGE_THREAD, socket.TCP_QUICKACK, fcntl.F_SETPIPE_SZ

    def watch(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
            frame = sys._getframe(1)
            while "pathlib" in frame.f_code.co_filename:
                frame = frame.f_back
            if "abreast" in frame.f_globals["__name__"]:
                os._exit(99)

    sys.addaudithook(watch)
    sys.modules["abreast.worker.system"] = system = type(sys)("abreast.worker.system")
    system.LINUX, system.__path__ = False, [%r]
"""
SUITE = """
    import abreast, lib, os, time
    assert not hasattr(os, "sched_getaffinity")

    @abreast.benchmark(knobs={"parts": [1, 2]})
    def sleep(parts):
        return lambda: time.sleep(lib.SECONDS) or lib.ANSWER
"""
SOURCE = Path(abreast.__file__).parent


def test_only_the_system_package_uses_linux_features():
    linux = re.compile(r"""sched_|epoll|QUICKACK|SETPIPE|RUSAGE_THREAD|CDLL|["'/](proc|sys)/|"linux\"""")
    files = [file for file in SOURCE.rglob("*.py") if file.parent.name != "system"]
    assert len(files) > 100
    assert [file.name for file in files if linux.search(file.read_text())] == []


@pytest.mark.full
def test_the_commands_work_without_linux(repo, tmp_path, monkeypatch):
    write(tmp_path, {"elsewhere/sitecustomize.py": WITHOUT_LINUX % str(SOURCE / "worker/system")})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "elsewhere"))
    repo.change(SUITE, "SECONDS, ANSWER = 0.001, 1", "SECONDS, ANSWER = 0.01, 2")

    def result(*arguments):
        process = cli(*arguments, "--format=json")
        assert process.returncode in (0, 1), process.stderr
        return json.loads(process.stdout)

    head = result("ab", "--base=HEAD", "--threshold=50%", "--threads=1")["rows"][1]
    assert head["verdict"] == "worse"
    assert head["outputs"] == "differ"
    assert list(head["metrics"]) == ["time"]
    assert result("run", "--smoke", f"--command={sys.executable} -c pass")["rows"][0]["status"] == "ok"
    assert {check["state"] for check in result("machine", "--max-pairs=5")["noise"][:5]} == {"not visible"}
    assert "--cpus needs Linux" in cli("run", "--cpus=0").stderr
    server = servers.MockServer()
    try:
        [point] = result("load", server.url, "--input-len=8", "--output-len=4", "--concurrency=2", "--processes=2")[
            "rows"
        ]
    finally:
        server.close()
    assert point["metrics"]["completed"]["value"] == 20
    assert point["metrics"]["failed"]["value"] == 0

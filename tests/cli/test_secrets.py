"""No command prints or writes a credential, in any format. Every secret here is made up."""

import zipfile
from contextlib import closing
from pathlib import Path

import foreign
import pytest
from helpers import cli
from servers import MockServer, full_reply

pytestmark = pytest.mark.full

MARK = "Zq81x"  # in every secret
SUITE = f"""
    import os, abreast, lib

    URLS = ["postgres://me:a/{MARK}1@db/x", "postgres://me:{MARK}2@db/x"]
    ERROR = os.environ["OPENAI_API_KEY"] + " at /a?key={MARK}3&sig={MARK}4 with Authorization: Basic {MARK}5"

    @abreast.benchmark(params={{"url": URLS}})
    def query(url):
        return abreast.Work(lambda url: abreast.Timed(1, (url, lib.PASSWORD_URL)), (url,))

    @abreast.benchmark(knobs={{"size": [1, 2]}})
    def tunable(size):
        if size == 2:
            raise OSError(ERROR)
        return lambda: abreast.Timed(1, 1)

    @abreast.benchmark
    def fails():
        raise OSError(ERROR)
"""
SHELL = f"DB_PASS={MARK}6; echo -u me:{MARK}7 -H 'X-Api-Key: {MARK}8' >/dev/null; echo $DB_PASS $OPENAI_API_KEY >&2"
METADATA = ["--metadata", f"db=postgres://me:{MARK}9@db", "--metadata", f"password={MARK}"]
OUTPUTS = [f"--output=../out/run.{ending}" for ending in ("json", "csv", "md", "html", "xlsx")]


@pytest.fixture(autouse=True)
def project(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"made-up-{MARK}0")
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path / "cache"))
    for host in ("old", "new"):
        repo.commit({"benchmarks/bench_it.py": SUITE, "lib.py": f"PASSWORD_URL = 'redis://:{MARK}@{host}'"})


def assert_nothing_leaks(*arguments):
    done = cli(*arguments, "--verbose", *OUTPUTS)
    assert MARK not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert done.returncode != 2, done.stderr
    assert "***" in Path("../out/run.json").read_text()
    # The cache's copies of the source hold what the source holds.
    files = [file for file in Path("..").rglob("*") if file.is_file() and file.suffix not in (".py", ".pyc")]
    for file in files:
        content = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert MARK.encode() not in bytes(file) + content, file
    return done


def test_ab_and_then_the_commands_that_read_its_run():
    shell = ["--build", SHELL, "--command", f"{SHELL}; false"]
    done = assert_nothing_leaks("ab", "benchmarks", "--base", "HEAD~1", "--max-pairs", 5, *shell, *METADATA)
    assert "query[url=postgres://***@db/x]#2" in done.stdout
    assert_nothing_leaks("report", ".abreast/runs", *METADATA)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--smoke", "--store", "../store", *METADATA],
        ["bisect", "HEAD~1", "HEAD", "--smoke", *METADATA],
        ["tune", "-k", "tunable", "--max-pairs", 5, *METADATA],
        ["golden", "record"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_on_a_suite(arguments):
    assert_nothing_leaks(*arguments)


def test_another_tools_file(tmp_path_factory):
    results = [{"command": f"{SHELL} --token {MARK}{n}", "mean": 1.0, "times": [1.0, 1.0]} for n in range(2)]
    file = foreign.save(tmp_path_factory.mktemp("outside") / "result.json", {"results": results})
    assert_nothing_leaks("compare", file, file)
    assert_nothing_leaks("history", "--add", file, "--commit", "HEAD")


def test_load():
    def script(body):
        return (500, {"error": f"Refused made-up-{MARK}0"}) if body["number"] > 4 else full_reply(body)

    with closing(MockServer(script)) as server:
        url = f"{server.url}?key={MARK}1"
        options = ["--requests", 6, "--save-requests", "../out/requests.jsonl"]
        assert_nothing_leaks("load", url, *options, *METADATA)


def test_a_mistake_in_the_options():
    done = cli(f"made-up-{MARK}0")
    assert "***" in done.stderr
    assert MARK not in done.stderr

"""Credentials stay out of what the golden commands and the fixture print and save."""

import json
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import pytest
from helpers import cli, write

import abreast
from abreast.commands.golden import actions
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.common.digests import digest_bytes
from abreast.worker.goldens.replay import replay

PASSWORD = "hunter2"
URL = f"https://me:{PASSWORD}@example.invalid/data"
LONG_URL = f"https://me:{PASSWORD}{'x' * 80}@example.invalid/data"
SUITE = f"""
    import abreast

    def fail(_):
        raise OSError("Cannot open {URL}")

    @abreast.benchmark
    def fails():
        return abreast.Work(fail, (1,))

    @abreast.benchmark
    def skips():
        raise abreast.Skip("No access to {URL}")

    @abreast.benchmark
    def echoes():
        return abreast.Work(lambda url: (url, 1), ("{URL}",))
"""
RAISES_ON_IMPORT = f"import abreast\nraise OSError('Cannot open {URL}')\n@abreast.benchmark\ndef never(): ..."


class Client:
    def __str__(self):
        return f"Client({URL})"


def saved_text():
    return "".join(file.read_text() for file in Path().rglob("*.json"))


def subject(work):
    return actions.GoldenCall("test_it.py::it", Owner("pytest", "test_it.py", "it"), partial(replay, work))


def record(work):
    return actions.record(GoldenFolder(Path("goldens"), 10**6, 10**6), subject(work), None, False, "--reason")


def check(work):
    return actions.check(GoldenFolder(Path("goldens"), 10**6, 10**6), subject(work))


@pytest.mark.parametrize("command", ["record", "check"])
def test_a_password_is_neither_printed_nor_saved(command):
    write(".", {"benchmarks/bench_it.py": SUITE, "benchmarks/bench_broken.py": RAISES_ON_IMPORT})
    process = cli("golden", command, "--verbose", "-o", "report.json")
    assert "https://***@example.invalid" in process.stdout
    assert PASSWORD not in process.stdout + process.stderr
    assert PASSWORD not in saved_text()


def test_a_replacement_and_its_diff_hold_no_password(repo):
    repo.write({"benchmarks/bench_it.py": SUITE})
    abreast.record_goldens(select="echoes")
    repo.commit({})
    repo.write({"benchmarks/bench_it.py": SUITE.replace("/data", "/moved")})
    abreast.record_goldens(select="echoes", reason=f"The data left {URL}")
    assert PASSWORD not in saved_text()
    report = repr(abreast.diff_goldens(base="HEAD"))
    assert "1 replaced" in report
    assert PASSWORD not in report


def test_pruning_masks_a_benchmarks_import_error():
    write(".", {"benchmarks/bench_it.py": SUITE})
    abreast.record_goldens(select="echoes")
    write(".", {"benchmarks/bench_it.py": RAISES_ON_IMPORT})
    with pytest.raises(abreast.AbreastError, match=r"https://\*\*\*@") as error:
        abreast.prune_goldens()
    assert PASSWORD not in str(error.value)


@pytest.mark.parametrize(("command", "status"), [("prune", 3), ("coverage", 2)])
@pytest.mark.full
def test_a_failing_interpreters_output_is_masked(command, status):
    record(abreast.Work(len, ("text",)))
    write(".", {"test_it.py": RAISES_ON_IMPORT, "torch.py": RAISES_ON_IMPORT})
    process = cli("golden", command)
    assert process.returncode == status
    assert "https://***@" in process.stderr
    assert PASSWORD not in process.stderr


@pytest.mark.full
def test_the_fixture_masks_its_message_and_its_files():
    def run_pytest(url, *options):
        test = "import lib\ndef test_it(golden): golden(lambda url: url, lib.URL)\n"
        test += "def test_skip(golden): golden(lib.skip, 1)"
        library = f"import abreast\nURL = {url!r}\ndef skip(_): raise abreast.Skip(URL)"
        write(".", {"test_it.py": test, "lib.py": library})
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
        return subprocess.run(command, capture_output=True, text=True).stdout

    printed = run_pytest(URL, "--golden-record")
    assert "1 recorded" in printed
    printed += run_pytest(URL + "/moved")
    assert "2 failed" in printed
    printed += run_pytest(URL + "/moved", "--golden-record", "--golden-reason", f"The data left {URL}")
    assert "1 replaced" in printed
    assert PASSWORD not in printed
    assert PASSWORD not in saved_text()


@pytest.mark.parametrize(
    "work",
    [
        abreast.Work(lambda url: url, (URL,)),
        abreast.Work(lambda url: url, (LONG_URL,)),
        abreast.Work(lambda urls: urls, ([URL, URL.encode()],)),
        abreast.Work(lambda sizes: sizes, ({URL: 1.5},)),
        abreast.Work(lambda client: 1, (Client(),)),
        abreast.Work(lambda api_key: 1, kwargs={"api_key": PASSWORD}),
        abreast.Work(lambda options: 1, ({"password": PASSWORD * 20},)),
    ],
)
def test_a_manifest_holds_no_password(work):
    assert record(work).state == "recorded"
    assert PASSWORD not in saved_text()
    assert check(work).state == "matches"


@pytest.mark.parametrize("url", [URL, LONG_URL])
def test_a_change_to_the_masked_part_still_differs(url):
    record(abreast.Work(lambda _: url, (1,)))
    assert check(abreast.Work(lambda _: url.replace(PASSWORD, "hunter3"), (1,))).state == "differs"


def test_a_golden_that_was_saved_without_masking_still_matches():
    work = abreast.Work(lambda url, api_key: {url: LONG_URL}, (URL,), {"api_key": PASSWORD})
    record(work)
    [file] = Path("goldens").glob("*/*.json")
    manifest = json.loads(file.read_text())
    manifest["inputs"] = dict(zip(manifest["inputs"], [repr(URL), repr(PASSWORD)], strict=True))
    text = repr(LONG_URL)
    shortened = f"{text[:60]}... ({len(text)} characters, {zlib.crc32(text.encode()):08x})"
    manifest["results"] = {f"output[{URL!r}]": shortened}
    file.write_text(json.dumps(manifest))
    assert check(work).state == "matches"


def test_a_text_that_was_masked_by_a_secret_of_the_environment_matches_without_it(monkeypatch):
    work = abreast.Work(lambda _: "made-up-Zq81x", (1,))
    monkeypatch.setenv("MY_TOKEN", "made-up-Zq81x")
    record(work)
    monkeypatch.delenv("MY_TOKEN")
    assert "Zq81x" not in saved_text()
    assert check(work).state == "matches"


@pytest.mark.full
def test_goldens_with_a_password_in_their_name_are_found_kept_and_renamed():
    urls = [f"pg://me:{PASSWORD}{number}@db" for number in range(2)]
    suite = f"import abreast\n@abreast.benchmark(params={{'url': {urls}}})\n"
    suite += "def f(url): return abreast.Work(lambda n: n + 1, (int(url[-4]),))"
    write(".", {"benchmarks/bench_it.py": suite})
    abreast.record_goldens()
    assert PASSWORD not in f"{list(Path('goldens').rglob('*'))} {saved_text()}"
    for url in urls:  # Give each the name that it had before names were masked.
        name = f"f[url={url}]"
        digest = digest_bytes(f"bench_it.py::{name}".encode())[:8]
        [file] = Path("goldens").glob(f"*/*-{digest}.json")
        manifest = json.loads(file.read_text()) | {"id": f"bench_it.py::{name}"}
        manifest["owner"]["name"] = name
        del manifest["id_digest"]
        file.rename(file.with_name(f"f_url=pg_me_{url[8:-3]}_db-{digest}.json")).write_text(json.dumps(manifest))

    assert abreast.prune_goldens().rows == []
    assert [row["golden"] for row in abreast.check_goldens().rows] == ["matches", "matches"]
    write(".", {"benchmarks/bench_it.py": suite.replace("n + 1", "n + 2")})
    assert [row["golden"] for row in abreast.record_goldens(reason="More").rows] == ["replaced", "replaced"]
    assert len(list(Path("goldens").glob("*/*.json"))) == 2
    assert PASSWORD not in f"{list(Path('goldens').rglob('*'))} {saved_text()}"

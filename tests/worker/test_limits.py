"""Input past a limit is refused before it is expanded. Expanding any of these would take too long."""

import socket
from pathlib import Path

import pytest
from helpers import write

import abreast

BENCHMARK = "import abreast, itertools\n@abreast.benchmark({})\ndef it(a=0, b=0, c=0): return int"
NESTED_ALIASES = "metadata:\n  n0: &n0 [x]\n" + "".join(f"  n{n + 1}: &n{n + 1} [{f'*n{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bench_it.py", BENCHMARK.format("params=dict.fromkeys('abc', range(1000))"), "1,000,000,000 cases"),
        ("bench_it.py", BENCHMARK.format("variants={'a': itertools.count()}"), "more values than the limit"),
        ("bench_it.py", BENCHMARK.format("knobs={'a': itertools.count()}"), "more values than the limit"),
        ("it.yaml", f"model: hf:a/b\n{NESTED_ALIASES}", "aliases written out"),
        ("it.yaml", "model: hf:a/b\nmetadata: &loop {a: *loop}", "aliases written out"),
        ("it.yaml", "[" * 100_000, "nested too deeply"),
        ("it.toml", "a = " + "[" * 100_000, "nested too deeply"),
        ("it.yaml", "#" * 2**21, "larger than the limit"),
    ],
    ids=range(8),
)
def test_suites_and_configs(name, text, message):
    write(".", {name: text})
    with pytest.raises(abreast.UsageError, match=message):
        abreast.run(name)


@pytest.fixture
def unused_address():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.full
def test_sweeps_and_traces(unused_address):
    with pytest.raises(abreast.UsageError, match="more values than the limit"):
        abreast.load(unused_address, concurrency=range(1, 10**9))
    with pytest.raises(abreast.UsageError, match="the limit is 10,000"):
        abreast.load(unused_address, **dict.fromkeys(("concurrency", "input_len", "output_len"), range(1, 1001)))
    with Path("huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(abreast.UsageError, match="larger than the limit"):
        abreast.load(launch={"never": "false {port}"}, trace="huge.csv")

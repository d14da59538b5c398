import inspect
import itertools
import json
import resource
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import common
import numpy as np
import openpyxl
import pytest
import servers
import trustme
import uv
from helpers import cli
from pytest import approx
from servers import DONE, delta, event, full_reply, usage

import abreast
from abreast.commands.load import server as load_server
from abreast.commands.load import vllm_json
from abreast.commands.load.cli import _visible_options


@pytest.fixture
def serve():
    started = []

    def start(*script, **options):
        started.append(servers.MockServer(*script, **options))
        return started[-1]

    yield start
    for mock in started:
        mock.close()


@pytest.fixture(scope="module")
def reference_program(tmp_path_factory):
    return common.build_reference(tmp_path_factory.mktemp("reference"))


def load(url, **options):
    return abreast.load(getattr(url, "url", url), **{"input_len": 16, "output_len": 4, "requests": 4} | options)


def point(url, **options):
    [row] = load(url, **options).rows
    return row


def values(row, *names):
    return [row["metrics"][name].get("mean", row["metrics"][name].get("value")) for name in names]


@pytest.mark.full
def test_a_sweep_agrees_with_the_servers_own_counts(reference_program):
    with common.reference(reference_program, "--ttft-ms", 300, "--itl-ms", 80, "--early-role") as url:
        sweep = ["--lengths", "32:4,64:6", "--concurrency", "2,300", "--requests", "1x", "--gpus", "2"]
        done = cli("load", url, *sweep, *(f"-orun.{ending}" for ending in ("json", "xlsx", "html", "md")))
        counts = servers.reference_counts(url)
    rows = abreast.open_run("run.json").rows
    assert done.returncode == 0
    assert counts["peak_active"] == 300
    assert counts["completed"] == counts["requests"]
    assert [values(row, "completed") for row in rows] == [[2], [300]] * 2
    assert [tuple(row["params"].values()) for row in rows] == [(32, 4, 2), (32, 4, 300), (64, 6, 2), (64, 6, 300)]
    assert values(rows[-1], "ttft", "tpot", "itl", "e2e", "output_tokens") == approx([0.3, 0.08, 0.08, 0.7, 6], rel=0.4)
    output, total, per_gpu, seconds = values(
        rows[-1], "output_throughput", "total_throughput", "gpu_throughput", "duration"
    )
    assert (output, per_gpu) == approx((1800 / seconds, total / 2))
    assert [row["metrics"]["ttft"].get("thin") for row in rows[:2]] == [["p90", "p95", "p99", "p999"], ["p999"]]
    assert done.stdout.count("ISL=") == 3
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert openpyxl.load_workbook("run.xlsx")["Charts"]._charts


@pytest.mark.full
def test_only_generated_content_starts_or_stops_a_clock(serve):
    steps = [delta(role="assistant", content=""), 0.3, delta(role="assistant", content=None), delta(content="a")]
    steps += [0.1, delta(content="b"), 0.6, b": ping\n\n", delta("length"), usage(2), DONE]
    ttft, e2e, tpot = values(point(serve(lambda _: steps), requests=1, warmup=1), "ttft", "e2e", "tpot")
    assert 0.3 <= ttft < 0.55
    assert e2e < 0.9
    assert tpot == approx(e2e - ttft)


@pytest.mark.full
@pytest.mark.parametrize(
    "first", [{"reasoning_content": "hm"}, {"reasoning": "hm"}, {"tool_calls": [{"function": {"arguments": "{"}}]}]
)
def test_reasoning_and_tool_calls_are_tokens(serve, first):
    steps = [*[delta(**first)] * 3, 0.3, delta(content="a"), delta("length"), DONE]
    ttft, answer, tokens = values(
        point(serve(lambda _: steps), requests=1, warmup=1), "ttft", "first_answer", "output_tokens"
    )
    assert answer - ttft > 0.2
    assert tokens == 4


def test_tokens_are_counted_by_usage_else_by_the_tokenizer(serve):
    tokenizer = servers.make_tokenizer("tokenizer.json", "bytes")
    text = " the object of the class"
    halves = [(encoded := delta(content="😀"))[:45], 0.01, encoded[45:]]
    reported = point(serve(lambda _: [*halves * 4, delta("length"), usage(12), DONE]), output_len=12)
    unreported = point(serve(lambda _: [delta(content=text), delta("length"), DONE], root=str(Path.cwd())))
    assert values(reported, "output_tokens") == [12]
    assert reported["metrics"]["itl"]["calls"] == 4 * 3
    assert values(unreported, "output_tokens") == [len(tokenizer.encode(text))]
    assert "by the tokenizer" in unreported["notes"][0]


@pytest.mark.full
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_prompts_are_exact_and_never_repeat(serve, style):
    tokenizer, mock = servers.make_tokenizer("tokenizer.json", style), serve()
    for _ in range(2):
        run = load(mock, input_len=[5, 700], concurrency=[1, 2], tokenizer="tokenizer.json", seed=1)
    lengths = [len(tokenizer.encode(prompt)) for prompt in mock.prompts]
    assert [length for length, _ in itertools.groupby(lengths)] == [5, 700] * 2
    assert len({tuple(prompt.split()[:4]) for prompt in mock.prompts}) == len(mock.prompts)
    assert values(run.rows[-1], "asked_input_tokens") == [700]


@pytest.fixture(scope="module")
def newest_tokenizers(tmp_path_factory):
    """A folder with the newest tokenizers. transformers may hold the tests' own environment at an older one."""
    folder = tmp_path_factory.mktemp("tokenizers")
    install = [uv.find_uv_bin(), "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([*install, "tokenizers>=1"], check=True)
    return folder


@pytest.mark.full
@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("release", ["installed", "newest"])
def test_each_release_of_tokenizers_counts_without_truncation_or_padding(serve, request, monkeypatch, release, style):
    tokenizer = servers.make_tokenizer("tokenizer.json", style)
    saved = json.loads(Path("tokenizer.json").read_text())
    assert saved["truncation"]["max_length"] == 16
    assert saved["padding"]["strategy"] == {"Fixed": 24}
    if release == "newest":
        monkeypatch.setenv("PYTHONPATH", str(request.getfixturevalue("newest_tokenizers")))
        check = "import tokenizers; assert int(tokenizers.__version__.split('.')[0]) >= 1"
        subprocess.run([sys.executable, "-c", check], check=True)
    reply = " the object of the class" * 8
    mock = serve(lambda _: [delta(content=reply), delta("length"), DONE])
    sweep = ["--input-len=5,700", "--output-len=40", "--concurrency=2", "--requests=4", "--processes=2"]
    done = cli("load", mock.url, *sweep, "--tokenizer=tokenizer.json", "-orun.json")
    assert done.returncode == 0, done.stderr
    assert {len(tokenizer.encode(prompt)) for prompt in mock.prompts} == {5, 700}
    assert [values(row, "output_tokens") for row in abreast.open_run("run.json").rows] == 2 * [
        [len(tokenizer.encode(reply))]
    ]


def test_shared_prefixes_a_length_range_and_cached_tokens(serve):
    mock = serve(
        lambda body: [
            *full_reply(body)[:-2],
            usage(body["max_tokens"], prompt_tokens=100, prompt_tokens_details={"cached_tokens": 60}),
        ]
    )
    row = point(mock, input_len=100, output_len=10, prefix_len=60, prefixes=2, length_range=0.5, requests=40)
    prompts = [prompt.split() for prompt in mock.prompts[2:]]
    assert len({tuple(prompt[:60]) for prompt in prompts}) == 2
    assert len({tuple(prompt[60:64]) for prompt in prompts}) == 40
    assert 80 <= min(map(len, prompts)) < 90 < max(map(len, prompts)) <= 100
    assert values(row, "cached_tokens") == [60]
    assert {body["max_tokens"] for body in mock.requests} == set(range(5, 11))


def test_a_server_that_closes_after_each_reply_and_never_says_done(serve):
    mock = serve(lambda body: full_reply(body)[:-1], closes_connections=True)
    assert values(point(mock, concurrency=4, requests=40), "completed", "failed") == [40, 0]
    assert len(set(mock.prompts)) == len(mock.prompts)


def test_the_length_is_forced_in_the_way_that_the_server_accepts(serve):
    def script(body):
        if "ignore_eos" in body:
            return 422, {"detail": "Unexpected fields"}
        forced = json.loads(body.get("generation_config", "{}")).get("min_new_tokens")  # min_tokens is ignored
        return full_reply(body) if forced == body["max_tokens"] else [delta("stop", content="a"), usage(1), DONE]

    run = load(mock := serve(script), output_len=[4, 8])
    assert [(values(row, "output_tokens"), row["notes"]) for row in run.rows] == [([4], []), ([8], [])]
    assert run.sides[0]["length_forced_by"] == "generation_config"
    assert values(point(mock, force_length=False), "output_tokens") == [1]


@pytest.mark.parametrize(("steps", "known"), [([delta(content="a")], {"ttft", "e2e"}), ([], {"e2e"})])
def test_a_reply_of_one_token_or_none_is_short_and_still_reported(serve, steps, known):
    run = load(serve(lambda _: [*steps, delta("stop"), usage(len(steps)), DONE]))
    [row] = run.rows
    assert row["metrics"].keys() & {"ttft", "tpot", "itl", "e2e"} == known
    assert "4 replies were shorter" in row["notes"][0]
    for ending in ("xlsx", "html", "md", "csv"):
        run.save(f"run.{ending}")


def test_completions_whole_replies_headers_and_extra_fields(serve):
    mock = serve(lambda _: (200, {"choices": [{"text": "a b"}], "usage": {"completion_tokens": 4}}))
    options = ["--endpoint", "completions", "--no-stream", "-H", "X-Team: a b", "--extra-body", '{"top_k": 3}']
    done = cli("load", f"{mock.url}/v1/", "--output-len", "4", *options, "--format", "json")
    [row], sent = json.loads(done.stdout)["rows"], mock.requests[-1]
    assert sent["path"] == "/v1/completions"
    assert sent["stream"] is False
    assert sent["top_k"] == 3
    assert sent["headers"]["X-Team"] == "a b"
    assert values(row, "completed", "output_tokens") == [10, 4]
    assert "ttft" not in row["metrics"]


FAULTS = {
    "error event": [delta(content="a"), event({"error": {"message": "engine died"}}), DONE],
    "connection cut": [delta(content="a"), "cut"],
    "connection closed": ["cut"],
    "HTTP 429": (429, {"error": {"message": "busy"}}),
    "unreadable event": [b"data: {]\n\n"],
    "unreadable reply": (200, {"hello": 1}),
    "not HTTP": [b"raw \x00\x01garbage\r\n\r\n"],
    "timeout": [delta(content="a"), *[b": ping\n\n", 0.1] * 100],
    "endless line": itertools.repeat(b"x" * 65536),
    "endless reply": itertools.repeat(delta(content="a") * 1000),
}


@pytest.mark.full
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_a_failed_request_outside_the_latencies(serve, cause):
    run = load(
        serve(lambda body: FAULTS[cause] if body["number"] in (4, 6) else full_reply(body)),
        timeout=1,
        slo="ttft.mean<9s",
    )
    [row] = run.rows
    assert row["failures"] == {cause: 2}
    assert row["metrics"]["e2e"]["calls"] == 2
    assert run.exit_status == 1
    assert values(row, "goodput") == values(row, "request_throughput")
    assert "50.0% of the requests failed" in row["slo_misses"][0]
    assert f"2 failed: {cause}" in repr(run)


@pytest.mark.full
def test_a_server_that_is_down_starting_or_stalled(serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.shutdown(socket.SHUT_RDWR)
        down = load(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.5, concurrency=[1, 2])
    assert [row["reason"][-19:] for row in down.rows] == ["Connection refused."] * 2
    assert down.exit_status == 3
    assert load(serve(startup_seconds=0.6)).exit_status == 0
    stalled = point(serve(lambda _: [0.1] * 100), timeout=0.3, requests=1000)
    assert stalled["status"] == "failed"
    assert "timeout" in stalled["reason"]
    assert "not sent" in stalled["reason"]


@pytest.mark.full
def test_latency_runs_from_the_time_that_a_request_was_due(serve):
    row = point(
        serve(lambda body: full_reply(body, 0.2)), rate=100, arrivals="constant", concurrency=1, requests=5, warmup=1
    )
    assert row["metrics"]["ttft"]["max"] > 0.95
    assert "for a free slot" in row["notes"][0]


@pytest.mark.full
@pytest.mark.parametrize(("arrivals", "spread"), [("constant", (0, 0.5)), ("poisson", (0.6, 1.3)), ("gamma", (1.2, 2))])
def test_arrivals(serve, arrivals, spread):
    point(mock := serve(), rate=50, arrivals=arrivals, requests=None, duration="2s")
    gaps = np.diff([body["at"] for body in mock.requests[2:]])
    assert len(gaps) == approx(100, rel=0.3)
    assert spread[0] <= gaps.std() / gaps.mean() < spread[1]


@pytest.mark.full
def test_until_stable(serve):
    row = point(
        serve(lambda body: full_reply(body, 0.05)), concurrency=4, requests=None, until_stable=True, threshold="30%"
    )
    assert values(row, "duration")[0] < 30
    assert values(row, "completed")[0] > 100
    assert row["notes"] == []


@pytest.mark.full
def test_a_saturated_client_adds_processes_and_says_so(reference_program, monkeypatch, caplog):
    caplog.set_level("INFO", "abreast")
    with common.reference(reference_program, "--ttft-ms", 0, "--itl-ms", 0) as url:
        monkeypatch.setattr(load_server, "SATURATED", 0.2)  # the server may have no core to itself here
        monkeypatch.setattr("abreast.commands.load.rows.SATURATED", 0.2)
        monkeypatch.setattr("abreast.worker.system.processor.cores", lambda: 3)
        row = point(url, concurrency=64, requests=None, duration="2s")
    assert row["runtime"]["processes"] == 2
    assert row["client_bound"]
    assert "client was the bottleneck" in row["notes"][0]
    assert "again with 2 client processes, because one was saturated" in caplog.text


@pytest.mark.full
def test_several_processes_send_each_request_once(serve):
    mock = serve(lambda body: full_reply(body, 0.3))
    row = point(mock, concurrency=5, requests=11, processes=3, warmup=1)
    assert values(row, "completed") == [11]
    assert len(set(mock.prompts)) == len(mock.prompts)
    assert row["metrics"]["itl"]["calls"] == 33


@pytest.mark.full
def test_the_limit_on_open_files_is_raised_or_named(reference_program):
    def limited(hard):
        return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))

    with common.reference(reference_program, "--ttft-ms", 500) as url:
        arguments = ["load", url, "--output-len", "1", "--concurrency", "400", "--requests", "1x", "--warmup", "1"]
        assert cli(*arguments, preexec_fn=limited(1024)).returncode == 0
        assert servers.reference_counts(url)["peak_active"] == 400
        assert "ulimit -n" in cli(*arguments, "--processes", "1", preexec_fn=limited(128)).stderr


def test_https_is_verified(serve):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    mock = serve(tls=context)
    assert "--ca-file" in point(mock)["reason"]
    assert mock.requests == []
    row = point(mock, ca_file="ca.pem", input_len=100_000, concurrency=3, requests=9)
    assert values(row, "completed", "output_tokens") == [9, 4]
    assert len(mock.prompts[-1].split()) == 100_000


def test_the_key_reaches_the_server_and_nothing_else(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    mock = serve(
        lambda body: (401, {"error": f"No {dict(body['headers'])}"[-150:]}) if body["number"] % 2 else full_reply(body)
    )
    done = cli(
        "load", f"{mock.url}?code=9876543", "-H", "X-Token=abcdefgh", "--output-len", "2", "-o", "a.csv", "-o", "a.json"
    )
    texts = [done.stdout, done.stderr, *(path.read_text() for path in Path().rglob("*.*") if path.is_file())]
    assert mock.requests[0]["headers"]["Authorization"] == "Bearer sk-0123456789"
    assert "HTTP 401" in done.stdout
    assert not [secret for secret in ("0123456789", "9876543", "abcdefgh") for text in texts if secret in text]


@pytest.mark.full
def test_capacity_is_found_and_confirmed(serve):
    mock = serve(lambda body: full_reply(body, 0.05) if body["active"] <= 7 else (429, {}))
    run = load(mock, slo="e2e.max<5s", find_capacity=True, concurrency=4, requests="3x")
    [capacity] = run.capacities
    best = next(row for row in run.rows if row["id"] == capacity["id"])
    assert capacity["concurrency"] in (6, 7)
    assert capacity["is_limit"]
    assert run.exit_status == 0
    assert values(best, "completed") == [6 * capacity["concurrency"]]
    assert "The capacity with ISL=16" in repr(run)
    assert load(mock, slo="e2e.max<1ms", find_capacity=True).exit_status == 1


@pytest.mark.full
def test_a_search_that_is_cut_short_says_what_it_knows(serve):
    mock = serve(lambda body: full_reply(body, 0.1 if body["active"] <= 2 else 2))

    def interrupt(step):
        if "concurrency 3" in getattr(step, "case", ""):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        load(mock, slo="e2e.max<1.9s", find_capacity=True, requests="1x", progress=interrupt)
    text = " ".join(repr(stopped.value.run).split())
    assert "is not known yet. The SLO was met at concurrency 2 and missed at concurrency 4." in text


@pytest.mark.full
def test_two_servers_take_turns(reference_program):
    flags = ("--itl-ms", 2, "--ttft-ms")
    with (
        common.reference(reference_program, *flags, 10) as quick,
        common.reference(reference_program, *flags, 40) as slow,
    ):
        run = load([quick, slow], concurrency=2, threshold="25%", max_pairs=5)
    base, head = run.rows
    assert base["variant"] == quick
    assert head["verdict"] == "worse"
    assert head["metrics"]["ttft"]["verdict"] == "worse"
    assert head["metrics"]["ttft"]["ratio"] == approx(4, rel=0.4)
    assert head["metrics"]["tpot"]["verdict"] != "worse"
    assert values(base, "achieved_concurrency") == approx([2], rel=0.3)
    assert "slower" in repr(run)
    run.save("run.xlsx")


@pytest.mark.full
def test_launched_servers_run_one_after_another_and_are_stopped(reference_program):
    commands = {
        name: f"sleep 0.3; {reference_program} --port {{port}} --ttft-ms {ms}"
        for name, ms in {"a": 5, "b": 150}.items()
    }
    run = load(None, launch=commands | {"c": "echo no GPU >&2; exit 7 # {port}"}, requests=2)
    a, b, c = run.rows
    assert [row["variant"] for row in run.rows] == ["a", "b", "c"]
    assert values(b, "ttft") > values(a, "ttft")
    assert c["reason"] == "The server exited with status 7. no GPU"
    with pytest.raises(OSError, match="refused"):
        servers.reference_counts(run.sides[0]["url"])


def test_a_server_that_was_there_before_is_not_taken_for_the_launched_one(serve):
    with pytest.raises(abreast.UsageError, match="already"):
        load(serve(), launch="a=true")


@pytest.mark.full
def test_a_killed_sweep_resumes(serve):
    mock = serve(lambda body: full_reply(body, 60 if body["max_tokens"] == 3 and not resumed else 0))
    arguments = ["load", mock.url, "--output-len", "2,3", "--requests", "5"]
    resumed = False
    with subprocess.Popen([sys.executable, "-m", "abreast", *arguments], stderr=subprocess.DEVNULL) as process:
        while len(mock.requests) < 8 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    resumed = True
    rows = json.loads(cli(*arguments, "--resume", "--format", "json").stdout)["rows"]
    assert [row["status"] for row in rows] == ["ok"] * 2
    assert sum(body["max_tokens"] == 2 for body in mock.requests) == 7
    assert len(list(Path(".abreast/runs").iterdir())) == 1


def test_vllms_flags_and_result_file(serve):
    flags = f"""--backend openai --base-url {(mock := serve()).url} --model mock --dataset-name random --ignore-eos
        --random-input-len 20 --random-prefix-len 5 --random-output-len 3 --random-range-ratio 0.0 --num-prompts 6
        --max-concurrency 2 --request-rate inf --goodput ttft:9000 tpot:9000 --percentile-metrics ttft,e2el --top-k 4
        --metadata tp=2 gpu=x --save-result --result-dir out --result-filename r.json --trust-remote-code"""
    done = cli("load", *flags.split())
    saved, sent = json.loads(Path("out/r.json").read_text()), mock.requests[-1]
    assert done.returncode == 0
    assert sent["path"] == "/v1/completions"
    assert len(sent["prompt"].split()) == 25
    assert sent["top_k"] == 4
    assert saved["completed"] == 6
    assert saved["total_output_tokens"] == 18
    assert saved["gpu"] == "x"
    assert saved["max_concurrency"] == 2
    assert saved["request_goodput"] == saved["request_throughput"]
    assert values(abreast.open_run("out/r.json").rows[0], "ttft") == approx([saved["mean_ttft_ms"] / 1e3])


def test_conversations_keep_their_order_and_repeats_are_made_fresh(serve):
    turns = [{"from": who, "value": f"{who} {n} " * 4} for n in range(2) for who in ("human", "gpt")]
    Path("chats.json").write_text(json.dumps([{"conversations": turns}]))
    run = abreast.load((mock := serve()).url, prompts="chats.json", requests=4, warmup=1)
    first, second, again, _ = (body["messages"] for body in mock.requests[1:])
    assert [message["role"] for message in second] == ["user", "assistant", "user"]
    assert second[:1] == first
    assert again != first
    assert again[0]["content"].endswith(first[0]["content"])
    assert run.note_codes[-1] == "prompts-repeated"


def test_a_trace_is_replayed_with_its_times_and_its_sharing(serve):
    requests = [(0, 1100, [1, 2, 3]), (3000, 600, [1, 9]), (3000, 100, [7])]
    lines = [{"timestamp": at, "input_length": size, "output_length": 2, "hash_ids": ids} for at, size, ids in requests]
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    abreast.load((mock := serve()).url, trace="trace.jsonl", speed=5, warmup=1)
    long, middle, short = sorted((prompt.split() for prompt in mock.prompts[1:]), key=len, reverse=True)
    assert list(map(len, (long, middle, short))) == [1100, 600, 100]
    assert long[:512] == middle[:512]
    assert long[512:516] != middle[512:516]
    assert mock.requests[2]["at"] - mock.requests[1]["at"] == approx(0.6, abs=0.25)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--concurrency 0", "--concurrency cannot be '0'"),
        ("--slo ttft<500", "with a unit"),
        ("--no-stream --slo tpot<1ms", "no tpot to measure"),
        ("--trace a.csv --requests 2x", "takes a number"),
        ("--trace a.csv --prefix-len 5", "does not go with"),
        ("--header A=a B=b --metadata c=d", "repeat the flag"),
        ("--profile", "not supported"),
        ("--find-capacity", "needs --slo"),
        ("--lengths 5:5 --input-len 5", "does not go with"),
        ("--extra-body [1]", "JSON object"),
        ("--header X:é", "not one line of ASCII"),
        ("--api-key-env ABREAST_TEST_UNSET", "is not set"),
        ("--prompts gone.jsonl", "Cannot read gone.jsonl"),
        ("--tokenizer .", "Cannot load a tokenizer.json"),
    ],
)
def test_bad_usage_sends_no_request(serve, arguments, message):
    done = cli("load", (mock := serve()).url, *arguments.split())
    assert done.returncode == 2, done.stderr
    assert message in done.stderr, done.stderr
    assert mock.requests == [], done.stderr


def paced(tokens, first=0.0, finish="length", reported=None):
    return [
        first,
        *[delta(content=" a"), 0.004] * tokens,
        delta(finish),
        usage(tokens if reported is None else reported),
        DONE,
    ]


def write_prompts(count=20, word="question"):
    Path("p.jsonl").write_text("\n".join(json.dumps({"prompt": f"{word} {n}"}) for n in range(count)))
    return "p.jsonl"


def test_a_launched_server_that_fails_gives_its_cause_and_not_its_key():
    command = """set -- --api-key "KEYone" KEYtwo; echo "ValueError: no room for $2 $3"; echo bye; exit 1 # {port}"""
    run = abreast.load(launch={"a": command}, prompts=write_prompts())
    [row] = run.rows
    assert row["reason"].endswith("no room for *** *** | bye")
    assert "KEY" not in json.dumps(run.to_dict())
    assert row["params"]["input_len"] < 10
    assert row["params"]["prompts"] == "p.jsonl"


def test_a_file_is_checked_before_a_server_is_launched():
    with pytest.raises(abreast.UsageError, match="Cannot read"):
        abreast.load(launch="a=touch started; exit 1 # {port}", prompts="gone.jsonl")
    assert not Path("started").exists()


def test_only_the_same_test_of_the_same_model_is_resumed(serve, monkeypatch):
    def sent(**more):
        mock.requests.clear()
        abreast.load(mock.url, prompts="p.jsonl", output_len=2, requests=2, resume=True, **more)
        return len(mock.requests)

    mock = serve()
    write_prompts()
    assert [sent(), sent(), sent(metadata={"quant": "fp8"}), sent(headers={"X-Route": "b"})] == [4, 0, 4, 4]
    write_prompts(word="riddle")
    assert sent() == 4
    monkeypatch.setattr(servers.Handler, "do_GET", lambda self: self.answer(200, {"data": [{"id": "other"}]}))
    with pytest.raises(abreast.UsageError, match="model was mock, and is now other"):
        sent()


def test_resuming_measures_failures_again_and_no_prompt_is_ever_sent_twice(serve):
    mock = serve(lambda body: (500, {}) if body["number"] == 4 else full_reply(body))
    options = {"prompts": write_prompts(), "output_len": [2, 3], "requests": 3}
    runs = [abreast.load(mock.url, resume=resume, **options) for resume in (False, True)]
    assert [run.exit_status for run in runs] == [1, 0]
    assert len(mock.requests) == 15
    assert len(set(mock.prompts)) == 15


@pytest.mark.full
def test_a_process_with_more_users_sends_more_requests(serve):
    row = point(serve(lambda body: full_reply(body, 0.1)), concurrency=3, requests=18, processes=2)
    assert values(row, "completed", "achieved_concurrency") == approx([18, 3], rel=0.12)


@pytest.mark.parametrize(("tokens", "word"), [(3, "shorter"), (12, "longer")])
def test_another_length_is_flagged_whatever_the_finish_reason(serve, tokens, word):
    assert f"4 replies were {word}" in point(serve(lambda _: paced(tokens)), output_len=6)["notes"][0]


@pytest.mark.full
def test_failures_rank_as_slow_and_are_rare_at_a_capacity(serve):
    mock = serve(
        lambda body: (500, {}) if body["number"] % 5 < 2 else full_reply(body, 0.3 * (body["number"] % 5 == 2))
    )
    assert "40.0% of the requests failed" in point(mock, requests=5, slo="ttft.median<100ms")["slo_misses"][0]
    run = load(mock, requests=5, slo="ttft.median<9s", find_capacity=True)
    assert run.capacities[0]["id"] is None
    assert "not served (40.0%)" in run.rows[0]["slo_misses"][0]


def test_a_reply_that_comes_at_once_has_no_tpot_and_meets_no_limit_on_it(serve):
    row = point(serve(lambda body: [b"".join(full_reply(body)[1:])]), output_len=16, slo="tpot<1s,itl<1s")
    assert "tpot" not in row["metrics"]
    assert len(row["slo_misses"]) == 2
    assert values(row, "goodput") == [0]


def test_empty_replies_are_no_goodput_and_a_usage_of_zero_is_not_believed(serve):
    mock = serve(lambda body: paced(4 * (body["number"] % 2), finish="stop", reported=0))
    row = point(mock, force_length=False, slo="ttft<9s")
    goodput, requests, tokens = values(row, "goodput", "request_throughput", "output_tokens")
    assert goodput / requests == approx(0.5)
    assert tokens == 2
    assert "empty reply" in row["slo_misses"][0]


@pytest.mark.full
def test_whole_replies_are_compared_by_their_latency(serve):
    def script(pause):
        return lambda _: time.sleep(pause) or (200, {"choices": [{"text": "a"}], "usage": {"completion_tokens": 4}})

    urls = [serve(script(pause)).url for pause in (0.06, 0.005)]
    run = load(urls, stream=False, rate=100, arrivals="constant", requests=10, threshold="50%", max_pairs=6)
    assert run.rows[1]["verdict"] == "better"
    assert "faster" in repr(run)
    run.save("run.html")


def test_a_comparison_that_runs_out_of_time_keeps_its_windows(serve, monkeypatch):
    monkeypatch.setattr("abreast.commands.load.comparison.ServerComparison.needs_more", True)
    run = load([serve().url, serve().url], max_time="1s")
    assert run.ending == "out of time"
    assert [row["status"] for row in run.rows] == ["ok", "ok"]
    assert values(run.rows[0], "completed") == values(run.rows[1], "completed")
    assert "cut short" in repr(run)


def test_each_server_is_marked_at_its_own_capacity(serve):
    def script(most):
        return lambda body: full_reply(body, 0.05) if body["active"] <= most else (429, {})

    run = load(
        [serve(script(most)).url for most in (1, 2)],
        slo="e2e.max<9s",
        find_capacity=True,
        requests="1x",
        replies="skip",
    )
    marked = [[line.name for line in table.lines if line.verdict == "capacity"] for table in run.report().tables]
    assert marked == [["1"], ["2"]]


def test_vllms_json_has_no_latency_where_all_failed(serve):
    run = load(serve(lambda _: (500, {})))
    assert vllm_json.document(run, run.rows[0])["mean_ttft_ms"] is None


@pytest.mark.parametrize("status", [503, 500])
def test_the_search_for_a_dialect_goes_on_after_a_servers_bad_start(serve, status):
    def script(body):
        if body["number"] < 3:
            return status, {}
        return (422, {}) if "ignore_eos" in body else full_reply(body)

    mock = serve(script)
    assert [row["status"] for row in load(mock, concurrency=[1, 2]).rows] == ["ok" if status == 503 else "failed", "ok"]


def test_a_dialect_that_works_only_in_the_warm_up_is_replaced(serve, caplog):
    caplog.set_level("INFO", "abreast")

    def script(body):
        return (
            full_reply(body) if "min_tokens" in body or body["max_tokens"] <= 100 else [delta("stop"), usage(100), DONE]
        )

    run = load(serve(script), output_len=256)
    assert values(run.rows[0], "output_tokens") == [256]
    assert run.sides[0]["length_forced_by"] == "min_tokens"
    assert "is up. Model: mock." in caplog.text
    assert "again with max_tokens, min_tokens, stream_options, because 100% of its replies ended early" in caplog.text


@pytest.mark.full
def test_a_request_that_is_dropped_after_an_idle_time_has_failed(serve):
    mock = serve(lambda body: ["cut"] if body["number"] == 4 else full_reply(body))
    row = point(mock, rate=0.6, arrivals="constant", requests=2)
    assert row["failures"] == {"connection closed": 1}
    assert len(set(mock.prompts)) == len(mock.prompts)


@pytest.mark.full
def test_a_server_that_stalls_after_a_success_is_abandoned(serve):
    row = point(serve(lambda body: full_reply(body) if body["number"] <= 3 else [0.1] * 100), timeout=0.3, requests=50)
    assert row["failures"] == {"timeout": 2}
    assert "The remaining requests were not sent." in row["notes"]


@pytest.mark.full
def test_the_duration_holds_for_requests_that_wait_for_a_free_slot(serve):
    mock = serve(lambda body: full_reply(body, 0.2))
    row = point(mock, rate=100, arrivals="constant", concurrency=1, requests=None, duration="0.495s")
    [completed] = values(row, "completed")
    assert completed <= 3
    assert f"{50 - completed} requests were still waiting" in " ".join(row["notes"])


def test_a_files_system_prompt_input_and_tools_are_sent(serve):
    record = {"system": "Be brief", "instruction": "Translate the cat", "input": "cat", "tools": [{"name": "look"}]}
    Path("p.jsonl").write_text(json.dumps(record))
    abreast.load((mock := serve()).url, prompts="p.jsonl", requests=1)
    assert [message["content"] for message in mock.requests[-1]["messages"]] == ["Be brief", "Translate the cat\n\ncat"]
    assert mock.requests[-1]["tools"] == [{"type": "function", "function": {"name": "look"}}]


@pytest.mark.full
def test_vllms_lists_of_headers_and_its_other_flags(serve):
    flags = f"""--base-url {(mock := serve()).url} --header X-Team=a X-Auth=b --num-prompts 2 --request-rate Inf
        --frequency-penalty 0.5 --save-detailed --use-chat-template"""
    status, sent = cli("load", *flags.split()).returncode, mock.requests[-1]
    assert status == 0
    assert sent["headers"]["X-Auth"] == "b"
    assert sent["frequency_penalty"] == 0.5
    assert "messages" in sent


def test_an_empty_tool_call_is_no_token(serve):
    empty = delta(tool_calls=[{"index": 0, "id": "1", "function": {"name": "", "arguments": ""}}])
    steps = [b"\xef\xbb\xbf" + empty, 0.3, delta(content="a"), delta("length"), usage(4.0), DONE]
    ttft, tokens = values(point(serve(lambda _: steps), requests=1, warmup=1), "ttft", "output_tokens")
    assert ttft > 0.29
    assert tokens == 4


def test_a_response_that_stays_open_does_not_delay_the_next_request(serve):
    row = point(serve(lambda body: [*full_reply(body), 5]), requests=40, warmup=1)
    assert values(row, "completed") == [40]
    assert values(row, "duration")[0] < 5


def test_a_key_that_is_echoed_outside_http_is_masked_whole(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-" + "abcdefghij" * 8)
    run = load(serve(lambda body: [b"raw " + body["headers"]["Authorization"].encode(), "cut"]))
    assert "not HTTP" in run.rows[0]["reason"]
    assert "abcdefghij" not in json.dumps(run.to_dict())


@pytest.mark.full
def test_too_few_requests_for_a_concurrency_are_flagged(serve):
    mock = serve(lambda body: full_reply(body, 0.05) if body["active"] <= 7 else (429, {}))
    run = load(mock, concurrency=[2, 256])
    assert "never saw this concurrency" in repr(run)
    assert "at concurrency 2 with" in repr(run)
    assert load(mock, slo="e2e.max<5s", find_capacity=True, concurrency=4).capacities[0]["concurrency"] in (6, 7)


@pytest.mark.full
@pytest.mark.parametrize("processes", [1, 2])
def test_a_point_that_is_cut_short_is_kept(serve, processes):
    mock = serve(lambda body: full_reply(body, 0.05))
    options = {"requests": 1000, "concurrency": 2, "processes": processes}
    late = load(mock, max_time=3, **options)
    assert late.ending == "out of time"
    assert 0 < values(late.rows[0], "completed")[0] < len(mock.requests)
    assert "cut short" in repr(late)

    def interrupt(step):
        if "concurrency 2" in step.case and "TTFT" in step.case:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(abreast.Interrupted) as stopped:
        load(mock, progress=interrupt, **options)
    assert stopped.value.run.rows[0]["note_codes"] == ["cut-short"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("root", "endpoint", "path", "field", "backend"),
    [
        ("/chat", "completions", "/chat/v1/completions", "prompt", "openai"),
        ("/chatbot/v1/completions", None, "/chatbot/v1/completions", "prompt", "openai"),
        ("/llama-chat", "/completions", "/llama-chat/completions", "prompt", "openai"),
        ("/v1/chat/completions", "completions", "/v1/completions", "prompt", "openai"),
        ("/api/chat/completions", None, "/api/chat/completions", "messages", "openai-chat"),
        ("", "/generate", "/generate", "messages", "openai-chat"),
    ],
)
def test_the_body_is_that_of_the_endpoint_whatever_else_the_path_holds(serve, root, endpoint, path, field, backend):
    mock = serve()
    run = load(mock.url + root, endpoint=endpoint)
    assert mock.requests[-1]["path"] == path
    assert mock.requests[-1].keys() & {"prompt", "messages"} == {field}
    assert vllm_json.document(run, run.rows[0])["backend"] == backend


def test_a_saved_run_keeps_every_fact_about_its_servers(serve, monkeypatch):
    servers.make_tokenizer("tokenizer.json", "bytes")
    model = {"id": "mock", "owned_by": "vllm", "max_model_len": 4096}
    monkeypatch.setattr(servers.Handler, "do_GET", lambda self: self.answer(200, {"data": [model]}))
    runs = [load(serve(), tokenizer="tokenizer.json"), load(None, launch="a=exit 1 # {port}")]
    facts = {
        "label",
        "url",
        "endpoint",
        "command",
        "model",
        "software",
        "context",
        "tokenizer",
        "length_forced_by",
        "log",
    }
    assert {name for run in runs for name in run.sides[0]} == facts
    for run in runs:
        run.save("run.json")
        assert abreast.open_run("run.json").sides == run.sides


@pytest.mark.full
def test_a_point_that_was_cut_short_is_measured_again_on_resuming(serve):
    def interrupt(step):
        if step.case.startswith("16:3") and "TTFT" in step.case:
            signal.raise_signal(signal.SIGINT)

    mock = serve(lambda body: full_reply(body, 0.03 if body["max_tokens"] == 3 else 0))
    options = {"output_len": [2, 3], "concurrency": 2, "requests": 60}
    with pytest.raises(abreast.Interrupted) as stopped:
        load(mock, progress=interrupt, **options)
    assert "cut-short" in stopped.value.run.rows[1]["note_codes"]
    mock.requests.clear()
    run = load(mock, resume=True, **options)
    assert {body["max_tokens"] for body in mock.requests} == {3}
    assert [values(row, "completed") for row in run.rows] == [[60], [60]]
    assert "resumed" in run.note_codes


def test_only_the_last_run_is_resumed_and_only_while_its_file_exists(serve):
    def requests_sent(**options):
        mock.requests.clear()
        load(mock, **options)
        return len(mock.requests)

    is_failing = False
    mock = serve(lambda body: (500, {}) if is_failing else full_reply(body))
    load(mock)
    is_failing = True
    load(mock)
    is_failing = False
    assert requests_sent(resume=True) == 6
    assert requests_sent(resume=True) == 0
    for file in Path(".abreast/runs").iterdir():
        file.unlink()
    assert requests_sent(resume=True) == 6


def test_a_capacity_is_resumed_without_any_probe(serve):
    mock = serve()
    options = {"slo": "e2e.max<1us", "find_capacity": True}
    first = load(mock, **options)
    mock.requests.clear()
    resumed = load(mock, resume=True, **options)
    assert resumed.capacities == first.capacities
    assert resumed.rows == first.rows
    assert len(mock.requests) == 2  # only the warm-up


def test_a_run_is_still_returned_if_its_points_cannot_be_kept_for_resuming(serve):
    Path(".abreast").mkdir()
    Path(".abreast/sweeps").touch()
    run = load(serve())
    assert run.exit_status == 0
    assert "not-resumable" in run.note_codes


def test_several_processes_start_without_forking_a_caller_that_has_threads(serve):
    mock = serve()
    assert threading.active_count() > 1
    with warnings.catch_warnings(record=True, action="always", category=DeprecationWarning) as caught:
        row = point(mock, concurrency=2, rate=500, processes=2)
    assert [str(warning.message) for warning in caught] == []
    assert values(row, "completed") == [4]
    assert {len(prompt.split()) for prompt in mock.prompts} == {16}


def test_every_option_of_the_command_is_a_keyword():
    renamed = {
        "header": "headers",
        "no_stream": "stream",
        "no_force_length": "force_length",
        "no_server_metrics": "server_metrics",
    }
    options = {renamed.get(name, name) for name in inspect.signature(_visible_options).parameters}
    assert options - inspect.signature(abreast.load).parameters.keys() == {"format", "output"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurency": 2}, "Did you mean 'concurrency'"),
        ({"processes": "0"}, "--processes cannot be '0'. Give a whole number from 1 to 1,024."),
        ({"warmup": 1.5}, "--warmup cannot be 1.5. Give a whole number from 0"),
        ({"arrivals": "steady"}, "--arrivals cannot be 'steady'. Choose from: constant, gamma, poisson."),
        ({"stream": "maybe"}, "--stream cannot be 'maybe'. Give true or false."),
        ({"extra_body": {"messages": []}}, "cannot set messages"),
        ({"endpoint": "edits"}, "Give chat, completions, .*, or a path"),
    ],
)
def test_a_bad_keyword_is_named_with_what_it_takes(serve, options, message):
    with pytest.raises(abreast.UsageError, match=message):
        load(serve(), **options)


def test_an_slo_gets_the_requests_that_its_percentile_needs(serve):
    assert values(point(serve(), slo="e2e.p95<9s"), "completed") == [20]


def test_a_trace_that_is_too_short_for_its_slo_does_not_meet_it(serve):
    Path("trace.jsonl").write_text(json.dumps({"timestamp": 0, "input_length": 9, "output_length": 2}))
    [row] = abreast.load(serve().url, trace="trace.jsonl", slo="e2e.p99<9s").rows
    assert "too few to tell" in row["slo_misses"][0]


@pytest.mark.full
def test_a_growing_queue_misses_every_slo(serve):
    slot = threading.Lock()

    def script(body):
        with slot:
            time.sleep(0.03)
        return full_reply(body)

    row = point(serve(script), rate=100, requests=20, slo="e2e.mean<60s")
    assert row["slo_misses"] == ["e2e.mean<60000ms (the queue keeps growing)"]
    assert "queue-grows" in row["note_codes"]
    assert values(row, "request_throughput")[0] < 40


@pytest.mark.full
@pytest.mark.parametrize(("pauses", "codes"), [(1, []), (99, ["client-paused"])])
def test_a_point_is_measured_again_if_the_client_was_paused(serve, caplog, pauses, codes):
    def pause(step):
        if "concurrency 1" in getattr(step, "case", "") and next(ticks) < pauses:
            time.sleep(0.4)

    caplog.set_level("INFO", "abreast")
    ticks = itertools.count()
    row = point(serve(lambda body: full_reply(body, 0.05)), requests=8, progress=pause)
    assert "again, because the client was paused" in caplog.text
    assert row.get("note_codes", []) == codes
    assert values(row, "completed") == [8]


@pytest.mark.full
def test_a_server_that_ignores_the_limit_on_tokens_is_given_up(serve):
    row = point(serve(lambda _: itertools.cycle([delta(content="a"), 0.002])), requests=1000, timeout=0.3)
    assert "ignores the limit of 4 tokens" in row["reason"]


@pytest.mark.full
@pytest.mark.parametrize(("first", "hidden"), [(1, 96), (20, 0)])
def test_tpot_leaves_out_the_tokens_from_before_its_clock_started(serve, first, hidden):
    tokens = first + hidden + 3
    ending = [delta("length"), usage(tokens, completion_tokens_details={"reasoning_tokens": hidden}), DONE]
    steps = [delta(content="a") * first, *[0.1, delta(content="a")] * 3, *ending]
    row = point(serve(lambda _: steps), output_len=tokens, requests=1, warmup=1)
    assert values(row, "tpot")[0] > 0.05


def test_conversations_reach_their_last_turn(serve):
    row = point(serve(), turns=20, concurrency=2, requests=None)
    assert [(turn["turn"], turn["requests"]) for turn in row["turns"]] == [(turn, 1) for turn in range(1, 21)]
    assert row["turns"][-1]["input_tokens"] > row["turns"][0]["input_tokens"]


def test_a_block_is_named_by_the_lengths_that_were_sent(serve):
    lines = [{"prompt": "a b c", "output_len": 2}] * 12 + [{"prompt": "long " * 900, "output_len": 90}] * 12
    Path("p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = {"prompts": "p.jsonl", "concurrency": [1, 2], "requests": 4, "resume": True}
    url = serve().url
    rows = abreast.load(url, **options).rows
    [asked] = values(rows[0], "asked_input_tokens")
    assert [row["id"] for row in rows] == [
        f"load[input_len={asked:.0f},output_len=2,prompts=p.jsonl,concurrency={users}]" for users in (1, 2)
    ]
    assert abreast.load(url, **options).rows == rows

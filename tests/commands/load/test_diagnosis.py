"""Replies, server metrics, saved requests, costs and logs, through `abreast.load`."""

import contextlib
import csv
import json
import shlex
import sys
import threading
import time
from pathlib import Path

import pytest
import servers
from pytest import approx
from servers import DONE, MockServer, delta, usage

import abreast
from abreast.common.errors import UsageError

QUICK = {"lengths": "8:4", "requests": 8, "concurrency": 2, "max_pairs": 5, "threshold": "90%"}


def answering(text=None, pause=0.0):
    """Return a script whose replies follow from their prompts, unless they are all this text."""

    def script(body):
        content = text or f"You said {body['messages'][-1]['content']}"
        if not body["stream"]:
            return 200, {"choices": [{"message": {"content": content}}]}
        return [pause, *[delta(content=" a")] * body["max_tokens"], delta("length"), usage(body["max_tokens"]), DONE]

    return script


@pytest.fixture
def serve():
    with contextlib.ExitStack() as cleanup:
        yield lambda *script, **more: cleanup.enter_context(contextlib.closing(MockServer(*script, **more)))


def sentence(run):
    return run.report().closing


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "root", "mode", "outputs", "status", "words"),
    [
        (None, None, "auto", "match", 0, "tokens/s"),
        ("!!!!", "other", "lossy", "differ", 1, "are wrong"),
        ("Other words", None, "auto", "differ", 1, "are wrong"),
        ("Other words", "other", "auto", "differ", 0, "a reply agreement of 0%"),
        ("Other words", "other", "same", "differ", 1, "are wrong"),
        ("!!!!", None, "skip", "unchecked", 0, "tokens/s"),
    ],
)
def test_a_second_servers_replies(serve, text, root, mode, outputs, status, words):
    run = abreast.load([serve(answering()).url, serve(answering(text), root=root).url], replies=mode, **QUICK)
    assert (run.rows[1]["outputs"], run.exit_status) == (outputs, status)
    assert words in sentence(run)


@pytest.mark.full
def test_a_server_that_refuses_logprobs_and_parallel_requests_is_still_checked(serve):
    def picky(body):
        if not body["stream"] and ("logprobs" in body or body["active"] > 1):
            return (400 if "logprobs" in body else 429), {"error": "no"}
        return answering()(body)

    run = abreast.load([serve(answering()).url, serve(picky).url], **QUICK)
    assert run.rows[1]["outputs_reason"].startswith("24 of 24 replies")


@pytest.mark.full
def test_a_slower_server_fails_the_run_only_on_request(serve):
    urls = [serve(answering(pause=0.002)).url, serve(answering(pause=0.06)).url]
    options = {"lengths": "8:4", "concurrency": 8, "requests": 8, "replies": "skip", "threshold": "50%"}
    assert abreast.load(urls, max_pairs=5, **options).findings()["regression"] == []
    run = abreast.load(urls, fail_on="regression", max_pairs=12, **options)
    assert run.exit_status == 1
    assert "1 regression" in sentence(run)


@pytest.mark.full
def test_a_servers_slots_are_named_as_its_limit(serve, monkeypatch):
    slots = threading.Semaphore(2)

    def script(body):
        with slots:
            time.sleep(0.05)
        return answering()(body)

    server = serve(script)

    def do_get(handler):
        figures = {"running": min(2, server.active), "waiting": max(0, server.active - 2)}
        text = "".join(f"vllm:num_requests_{name} {value}\n" for name, value in figures.items())
        handler.answer(200, text.encode() if handler.path == "/metrics" else {"data": [{"id": "mock"}]})

    monkeypatch.setattr(servers.Handler, "do_GET", do_get)
    monkeypatch.setattr("abreast.commands.load.server_metrics._MAX_PAUSE_SECONDS", 0.1)
    run = abreast.load(server.url, lengths="8:4", concurrency=8, requests=50)
    [row] = run.rows
    assert row["metrics"]["server.waiting"]["mean"] == approx(6, abs=2)
    assert "slots are the limit: at concurrency 8 it ran at most 2 requests at once" in sentence(run)
    assert [chart.title for chart in run.report().views()[0].charts] == ["Latency over time", "Requests in the server"]


@pytest.mark.parametrize("name", ["new/requests.jsonl", "requests.csv"])
def test_saved_requests_add_up_to_the_row(serve, name):
    def script(body):
        return (500, {"error": "no"}) if body["number"] % 5 == 0 else answering()(body)

    run = abreast.load(serve(script).url, lengths="8:4", requests=10, save_requests=name, price=3.6, gpus=2)
    metrics = run.rows[0]["metrics"]
    with open(name) as file:
        lines = list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))
    counted = [line for line in lines if line["counted"] in (True, "True")]
    latencies = [float(line["e2e"]) for line in counted if not line["error"]]
    assert sum(latencies) / len(latencies) == approx(metrics["e2e"]["mean"])
    assert [line["error"] for line in counted].count("HTTP 500") == metrics["failed"]["value"] > 0
    assert metrics["cost_per_million_output_tokens"]["value"] == approx(2000 / metrics["output_throughput"]["value"])


@pytest.mark.parametrize(
    ("name", "words"), [("r.txt", "must end in"), ("p.csv", "read from it"), ("d.csv", "directory")]
)
def test_a_bad_file_for_requests_is_refused_before_any_request(serve, name, words):
    Path("p.csv").write_text("prompt\nHello\n")
    Path("d.csv").mkdir()
    server = serve()
    with pytest.raises(UsageError, match=words):
        abreast.load(server.url, prompts="p.csv", save_requests=name)
    assert server.requests == []


LAUNCHED = """
import os, sys, time, servers
from http.server import ThreadingHTTPServer
pause, last = float(sys.argv[2]), int(sys.argv[3])
def script(body):
    if body["number"] == last:
        print("RuntimeError: CUDA out of memory, with the key", sys.argv[-1], flush=True)
        os._exit(9)
    return servers.full_reply(body, pause)
bind = ThreadingHTTPServer.__init__
ThreadingHTTPServer.__init__ = lambda self, _, handler: bind(self, ("127.0.0.1", int(sys.argv[1])), handler)
server = servers.MockServer(script)
time.sleep(60)
"""


def command(pause, last_request=0):
    Path("launched.py").write_text(f"import sys; sys.path.append({str(Path(servers.__file__).parent)!r}){LAUNCHED}")
    return f"exec {shlex.quote(sys.executable)} launched.py {{port}} {pause} {last_request} --api-key hunter2hunter2"


@pytest.mark.full
def test_launched_configurations_get_ratios_and_checked_replies():
    launch = {"quick": command(0.005), "slow": command(0.1)}
    run = abreast.load(launch=launch, lengths="8:4", concurrency=4, requests=24, fail_on="regression")
    slow = run.rows[1]
    assert slow["metrics"]["output_throughput"]["ratio"] < 0.7
    assert (slow["verdict"], slow["outputs"], run.exit_status) == ("worse", "match", 1)


@pytest.mark.full
def test_the_log_of_a_server_that_dies_is_kept_and_quoted():
    run = abreast.load(launch={"a/b": command(0, last_request=6)}, lengths="8:4", requests=10)
    assert "exited with status 9. RuntimeError: CUDA out of memory" in " ".join(repr(run).split())
    log = Path(run.sides[0]["log"])
    assert log.read_text() == "RuntimeError: CUDA out of memory, with the key ***\n"
    assert log.stat().st_mode & 0o077 == 0

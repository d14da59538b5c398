"""The client's parts, without a server."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from foreign import PUBLISHED, needs_published
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import abreast
from abreast.commands.load import searches
from abreast.commands.load.client import datasets, statistics
from abreast.commands.load.client.connection import STAMP
from abreast.commands.load.client.driver import Tick
from abreast.commands.load.client.endpoint import endpoint
from abreast.commands.load.client.reply import Broken, Reply
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.plan import LoadLevel
from abreast.common.redaction import redact
from abreast.results.row import new_metric, new_row

TEXTS = st.lists(
    st.sampled_from(["", " the", "a", '"', "\\", '\\"', "\n\n", "😀", '"}}]}\n\ndata: ', "x" * 300]), max_size=40
)


def read(parts):
    reply = Reply(keeps_text=False)
    for place, part in enumerate(parts):
        reply.feed(part, STAMP.pack(place, 0))
    reply.finish(STAMP.pack(len(parts), 0))
    return reply


def chunked(events):
    return [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
        *(b"%x\r\n%b\r\n" % (len(one), one) for one in events),
        b"0\r\n\r\n",
    ]


def events_of(texts, ending=b"\n\n", escaped=False):
    documents = [{"id": "c", "choices": [{"delta": {"content": text}}]} for text in texts]
    documents.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 7}})
    return [b"data: " + json.dumps(one, ensure_ascii=escaped).encode() + ending for one in documents]


@settings(max_examples=300)
@given(TEXTS, st.sampled_from([b"\n\n", b"\r\n\r\n", b"\n"]), st.booleans(), st.randoms(use_true_random=False))
def test_however_a_stream_is_cut_it_reads_alike(texts, ending, escaped, draw):
    parts = chunked(events_of(texts, ending, escaped))
    whole = b"".join(parts)
    cuts = sorted({0, len(whole), *(draw.randrange(len(whole)) for _ in range(draw.randrange(30)))})
    for reads in (parts, [whole], [whole[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]):  # noqa: RUF007
        reply = read(reads)
        assert (reply.chunks, reply.usage.completion_tokens) == (sum(map(bool, texts)), 7)
    assert [second for second, _ in STAMP.iter_unpack(read(parts).stamps)] == [
        n for n, text in enumerate(texts, 1) if text
    ]


@given(
    st.integers(0, 20),
    st.booleans(),
    st.sampled_from([b'data: {"error": "x"}\n\n', b"event: error\ndata: x\n\n", b"<html>\n"]),
)
def test_no_fault_hides_among_plain_events(place, at_once, fault):
    events = events_of([" a"] * 20)
    parts = chunked([*events[:place], fault, *events[place:]])
    with pytest.raises(Broken):
        read([b"".join(parts)] if at_once else parts)


@given(st.binary(max_size=200), st.integers(0, 400))
def test_garbage_is_a_failure_or_a_reply_and_never_a_crash(garbage, place):
    whole = b"".join(chunked(events_of([" a"] * 5)))
    try:
        assert read([whole[:place] + garbage, whole[place:]]).chunks <= 5
    except Broken as fault:
        assert fault.cause


@given(st.lists(st.lists(st.floats(1e-5, 1e3), min_size=1, max_size=60), min_size=1, max_size=5))
def test_a_histogram_keeps_the_figures(monkeypatch, parts):
    monkeypatch.setattr(statistics, "_EXACT", 20)
    whole, every = statistics.Distribution(), sorted(value for part in parts for value in part)
    for part in parts:
        own = statistics.Distribution()
        for value in part:
            own.add(value)
        whole.merge(own)
    metric = whole.metric()
    assert (metric["calls"], metric["mean"], metric["max"], len(whole.values) <= 20) == (
        len(every),
        approx(np.mean(every)),
        every[-1],
        True,
    )
    assert every[(len(every) - 1) // 2] * 0.999 <= metric["median"] <= every[len(every) // 2] * 1.001


@given(st.integers(1, 3000), st.integers(1, 500), st.booleans())
def test_the_search_finds_the_capacity(limit, start, by_rate):
    tried = []

    def holds(load, is_confirming):
        tried.append((load.rate or load.concurrency, is_confirming))
        return tried[-1][0] <= limit

    found, is_limit = searches.capacity(LoadLevel(rate=float(start)) if by_rate else LoadLevel(start), holds, 10_000)
    level = found.rate or found.concurrency
    assert (limit / 1.06 <= level <= limit, is_limit, tried[-1], len(tried) < 25) == (True, True, (level, True), True)


def test_a_load_that_held_by_luck_or_met_the_clients_limit_is_no_capacity():
    assert searches.capacity(LoadLevel(1), lambda load, again: load.concurrency <= (6 if again else 8), 100) == (
        LoadLevel(6),
        True,
    )
    assert searches.capacity(LoadLevel(1), lambda load, _: load.concurrency <= 8 or None, 100) == (LoadLevel(8), False)


def test_figures_that_climb_are_not_stable():
    def ticks(climb):
        sums = np.cumsum([1 + climb * n for n in range(60)])
        return [Tick(10 * n, 0, total, total, 0) for n, total in enumerate(sums, 1)]

    assert [searches.is_stable(ticks(climb), 5, 0.02) for climb in (0, 0.005)] == [True, False]


def test_equal_servers_seldom_get_a_verdict():
    draw, alarms = random.Random(0), 0
    for _ in range(300):
        duel = searches.ServerComparison(2, 0.02, 1, 24)
        while not duel.rounds or duel.needs_more:
            rows = [
                new_row("", {name: new_metric(name, value=draw.lognormvariate(0, 0.05)) for name in searches.JUDGED})
                for _ in "ab"
            ]
            duel.add(rows)
        duel.judge(rows)
        alarms += any(metric["verdict"] in ("worse", "better") for metric in rows[1]["metrics"].values())
    assert alarms <= 6


def test_a_servers_rare_stalls_count_in_full():
    def window(ttft):
        figures = {"ttft": ttft, "output_throughput": 1 / ttft, "duration": 3 * ttft, "completed": 3}
        row = new_row("", {name: new_metric(name, value=value) for name, value in figures.items()})
        row["metrics"]["ttft"]["calls"] = 3
        return row

    duel, times = searches.ServerComparison(2, 0.02, 1, 24), []
    while not duel.rounds or duel.needs_more:
        times.append(1.0 if duel.rounds % 8 == 7 else 0.005)
        duel.add(rows := [window(0.1), window(times[-1])])
    duel.judge(rows)
    ttft, throughput = (rows[1]["metrics"][name] for name in ("ttft", "output_throughput"))
    assert (ttft["ratio"], throughput["ratio"]) == approx((np.mean(times) / 0.1, 0.1 / np.mean(times)))
    assert (len(times) > 8, rows[1]["verdict"] in ("worse", "inconclusive")) == (True, True)


def test_the_usual_key_does_not_cross_a_network_in_the_clear(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")

    def sends(url, variable=None):
        return "Authorization" in endpoint(url, None, {}, variable, None, False).headers

    assert [sends("http://a.invalid"), sends("http://a.invalid", "OPENAI_API_KEY"), sends("https://a.invalid")] == [
        False,
        True,
        True,
    ]


AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n2023-11-16 18:15:50.9951690,96,9\n"
)


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n\r\n"),
        AZURE.replace(",", "; ").lower(),
        f"\n{AZURE},,\n".replace(",", "\t"),
    ],
)
def test_a_trace_as_people_save_it(text):
    Path("a é.csv").write_text(text, newline="")
    trace = datasets.trace(Path("a é.csv"))
    assert (list(trace.seconds), list(trace.inputs), list(trace.outputs)) == (approx([0, 4.314579]), [374, 96], [44, 9])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace("374", "1.024"), "line 2: the input length is '1.024'"),
        (AZURE.replace("2023-11-16 18:15:50", "11/16/2023 18:15:50"), "line 3: the timestamp"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timest', "from line 2 on"),
        ("", "holds no requests"),
        ("timestamp,input_length,output_length\n1700000000,1,1", "Unix time in another unit"),
        ("timestamp,in,out\n0,1,1", "line 2 needs timestamp, input_length and output_length"),
    ],
)
def test_a_bad_trace_names_its_line(text, message):
    Path("a.txt").write_text(text)
    with pytest.raises(abreast.UsageError, match=message):
        datasets.trace(Path("a.txt"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "One, two;\\nthree", "max_tokens": 5}\n\n'),
        ("a.csv", 'Prompt;Output Len\r\n"One, two;\r\nthree";5\r\n'),
        ("a.json", '[{"text": "One, two;\\nthree", "output_len": 5}]'),
    ],
)
def test_the_users_own_prompts(name, text):
    Path(name).write_text(text, newline="")
    [[turn]] = datasets.conversations(Path(name), Vocabulary(), None, True, 10)
    assert (turn.content, turn.output_len) == ("One, two;\nthree", 5)


@needs_published
def test_the_published_traces():
    folder = PUBLISHED.with_name("traces")
    azure, mooncake = (datasets.trace(folder / name) for name in ("azure_llm_conv.csv", "mooncake_conversation.jsonl"))
    assert (len(azure.inputs), azure.inputs[2], azure.seconds[1]) == (199, 879, approx(4.314579))
    assert (len(mooncake.inputs), mooncake.outputs[0], mooncake.blocks[1][:2]) == (200, 500, [0, 14])
    chats = datasets.conversations(folder / "sharegpt_format.json", Vocabulary(), None, True, 100)
    assert (len(chats), chats[0][1].content[-1]) == (20, {"role": "user", "content": "Have a nice day!"})


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('serve --api-key "a b" --port 1', "serve --api-key *** --port 1"),
        ("serve --api_key 'abc' def \\\n ghi && next", "serve --api_key *** && next"),
        ("serve --api-key=abc def > log", "serve --api-key=*** > log"),
        ("VLLM_API_KEY=abc HF_TOKEN=d serve --hf-token 'e'", "VLLM_API_KEY=*** HF_TOKEN=*** serve --hf-token ***"),
        ("args: {'api_key': ['a', 'b'], 'port': 1}", "args: {'api_key': ***, 'port': 1}"),
        ("serve --max-token 512 max_tokens=5 --tokenizer gpt2", None),
    ],
)
def test_keys_are_masked_however_they_are_written(text, masked):
    assert redact(text) == (masked or text)


def test_a_setting_in_a_header_is_no_secret():
    target = endpoint("localhost", None, {"X-Ctx": "4096", "X-Key": "1234", "X-Team": "blue"}, None, None, False)
    assert target.scrub("4096 1234 blue") == "4096 *** ***"


@pytest.mark.parametrize(
    ("other", "verdicts"),
    [
        ({"ttft": 0.25}, ("same", "better")),
        ({"output_throughput": 4, "output_tokens": 4}, ("inconclusive", "inconclusive")),
    ],
)
def test_a_points_verdict(other, verdicts):
    duel, usual = searches.ServerComparison(2, 0.02, 1, 24), dict.fromkeys([*searches.JUDGED, "output_tokens"], 1)
    while not duel.rounds or duel.needs_more:
        rows = [
            new_row("", {name: new_metric(name, value=value + duel.rounds / 1e6) for name, value in own.items()})
            for own in (usual, usual | other)
        ]
        duel.add(rows)
    duel.judge(rows)
    assert (rows[1]["metrics"]["output_throughput"]["verdict"], rows[1]["verdict"]) == verdicts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hello there\nAnd again, please\n", "first line must name the columns, such as `prompt`"),
        ('{\n "prompt": "hi"\n}', "spreads an object over lines"),
        ('{"messages": [{"role": "user", "content": 5}]}', "line 1: a message's `content` must be text"),
    ],
)
def test_a_bad_file_of_prompts_says_what_is_wrong(text, message):
    Path("a.txt").write_text(text)
    with pytest.raises(abreast.UsageError, match=message):
        datasets.conversations(Path("a.txt"), Vocabulary(), None, True, 10)


def test_sharegpts_speakers_in_any_case():
    Path("a.json").write_text(
        '[{"conversations": [{"from": "System", "value": null}, {"from": " Human", "value": "a"}]}]'
    )
    [[turn]] = datasets.conversations(Path("a.json"), Vocabulary(), None, True, 10)
    assert turn.content == [{"role": "system", "content": ""}, {"role": "user", "content": "a"}]

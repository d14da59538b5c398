"""The parts of a load test, without a server."""

import itertools
import json
import pickle
import random
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from foreign import PUBLISHED, needs_published
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import abreast
from abreast.commands.load.capacity import ProbeOutcome, search_capacity
from abreast.commands.load.client import datasets, statistics, traces
from abreast.commands.load.client.connection import STAMP
from abreast.commands.load.client.driver import Tick
from abreast.commands.load.client.endpoints import ENDPOINTS
from abreast.commands.load.client.prompts import Lengths, RandomPrompts
from abreast.commands.load.client.reply import ReplyReader, RequestFailed
from abreast.commands.load.client.target import ConnectionOptions, parse_target
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.comparison import STREAMED_METRICS, ServerComparison
from abreast.commands.load.plan import LoadLevel
from abreast.commands.load.result import LoadRun
from abreast.commands.load.stability import is_stable
from abreast.common.redaction import redact
from abreast.results.row import new_metric, new_row

TEXTS = st.lists(
    st.sampled_from(["", " the", "a", '"', "\\", '\\"', "\n\n", "😀", '"}}]}\n\ndata: ', "x" * 300]), max_size=40
)


def read(parts):
    reply = ReplyReader(ENDPOINTS["chat"], keeps_text=False)
    for index, part in enumerate(parts):
        reply.feed(part, STAMP.pack(index, 0))
    reply.finish(STAMP.pack(len(parts), 0))
    return reply


def chunked(events):
    return [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
        *(b"%x\r\n%b\r\n" % (len(event), event) for event in events),
        b"0\r\n\r\n",
    ]


def events_of(texts, ending=b"\n\n", escaped=False):
    documents = [{"id": "c", "choices": [{"delta": {"content": text}}]} for text in texts]
    documents.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 7}})
    return [b"data: " + json.dumps(document, ensure_ascii=escaped).encode() + ending for document in documents]


@settings(max_examples=300)
@given(TEXTS, st.sampled_from([b"\n\n", b"\r\n\r\n", b"\n"]), st.booleans(), st.randoms(use_true_random=False))
def test_however_a_stream_is_cut_it_reads_alike(texts, ending, escaped, draw):
    parts = chunked(events_of(texts, ending, escaped))
    whole = b"".join(parts)
    cuts = sorted({0, len(whole), *(draw.randrange(len(whole)) for _ in range(draw.randrange(30)))})
    for reads in (parts, [whole], [whole[a:b] for a, b in itertools.pairwise(cuts)]):
        reply = read(reads)
        assert reply.chunks == sum(map(bool, texts))
        assert reply.output_tokens == 7
    assert [second for second, _ in STAMP.iter_unpack(read(parts).stamps)] == [
        n for n, text in enumerate(texts, 1) if text
    ]


@given(
    st.integers(0, 20),
    st.booleans(),
    st.sampled_from([b'data: {"error": "x"}\n\n', b"event: error\ndata: x\n\n", b"<html>\n"]),
)
def test_no_fault_hides_among_plain_events(index, at_once, fault):
    events = events_of([" a"] * 20)
    parts = chunked([*events[:index], fault, *events[index:]])
    with pytest.raises(RequestFailed):
        read([b"".join(parts)] if at_once else parts)


@given(st.binary(max_size=200), st.integers(0, 400))
def test_garbage_is_a_failure_or_a_reply_and_never_a_crash(garbage, index):
    whole = b"".join(chunked(events_of([" a"] * 5)))
    try:
        assert read([whole[:index] + garbage, whole[index:]]).chunks <= 5
    except RequestFailed as fault:
        assert fault.cause


@given(st.lists(st.lists(st.floats(1e-5, 1e3), min_size=1, max_size=60), min_size=1, max_size=5))
def test_a_histogram_keeps_the_figures(monkeypatch, parts):
    monkeypatch.setattr(statistics, "_MAX_EXACT_VALUES", 20)
    whole, values = statistics.Distribution(), sorted(value for part in parts for value in part)
    for part in parts:
        share = statistics.Distribution()
        for value in part:
            share.add(value)
        whole.merge(share)
    metric = whole.metric("e2e")
    assert metric["calls"] == len(values)
    assert metric["mean"] == approx(np.mean(values))
    assert metric["max"] == values[-1]
    assert len(whole.values) <= 20
    assert values[(len(values) - 1) // 2] * 0.999 <= metric["median"] <= values[len(values) // 2] * 1.001


def met_if(condition, otherwise=ProbeOutcome.MISSED):
    return ProbeOutcome.MET if condition else otherwise


@given(st.integers(1, 3000), st.integers(1, 500), st.booleans())
def test_the_search_finds_the_capacity(limit, start, by_rate):
    tried = []

    def probe(load, is_confirmation):
        level = load.rate or load.concurrency
        tried.append((level, is_confirmation))
        return met_if(level <= limit)

    load, is_limit = search_capacity(LoadLevel(rate=float(start)) if by_rate else LoadLevel(start), probe, 10_000)
    level = load.rate or load.concurrency
    assert limit / 1.06 <= level <= limit
    assert is_limit
    assert tried[-1] == (level, True)
    assert len(tried) < 25


def test_a_load_that_fails_its_confirmation_is_no_capacity(caplog):
    def probe(load, is_confirmation):
        return met_if(load.concurrency <= (6 if is_confirmation else 8))

    caplog.set_level("INFO", "abreast")
    assert search_capacity(LoadLevel(1), probe, 100) == (LoadLevel(6), True)
    assert "Trying concurrency 11, because the capacity lies between 8 and 16." in caplog.messages
    assert "The server missed the SLO at concurrency 8." in caplog.messages


def test_the_clients_limit_is_not_taken_for_the_servers():
    def probe(load, _):
        return met_if(load.concurrency <= 8, otherwise=ProbeOutcome.CLIENT_BOUND)

    assert search_capacity(LoadLevel(1), probe, 100) == (LoadLevel(8), False)


def test_figures_that_climb_are_not_stable():
    def ticks(climb):
        sums = np.cumsum([1 + climb * n for n in range(60)])
        return [Tick(10 * n, 0, total, total, 0) for n, total in enumerate(sums, 1)]

    assert [is_stable(ticks(climb), 5, 0.02) for climb in (0, 0.005)] == [True, False]


def test_equal_servers_seldom_get_a_verdict():
    draw = random.Random(0)
    alarms = 0
    for _ in range(300):
        comparison = ServerComparison(2, 0.02, 1, 24)
        while not comparison.rounds or comparison.needs_more:
            rows = [
                new_row("", {name: new_metric(name, value=draw.lognormvariate(0, 0.05)) for name in STREAMED_METRICS})
                for _ in "ab"
            ]
            comparison.add(rows)
        comparison.judge(rows)
        alarms += any(metric["verdict"] in ("worse", "better") for metric in rows[1]["metrics"].values())
    assert alarms <= 6


def test_a_servers_rare_stalls_count_in_full():
    def window(ttft):
        figures = {"ttft": ttft, "output_throughput": 1 / ttft, "duration": 3 * ttft, "completed": 3}
        row = new_row("", {name: new_metric(name, value=value) for name, value in figures.items()})
        row["metrics"]["ttft"]["calls"] = 3
        return row

    comparison = ServerComparison(2, 0.02, 1, 24)
    times = []
    while not comparison.rounds or comparison.needs_more:
        times.append(1.0 if comparison.rounds % 8 == 7 else 0.005)
        comparison.add(rows := [window(0.1), window(times[-1])])
    comparison.judge(rows)
    ttft, throughput = (rows[1]["metrics"][name] for name in ("ttft", "output_throughput"))
    assert (ttft["ratio"], throughput["ratio"]) == approx((np.mean(times) / 0.1, 0.1 / np.mean(times)))
    assert len(times) > 8
    assert rows[1]["verdict"] in ("worse", "inconclusive")


def test_the_usual_key_does_not_cross_a_network_in_the_clear(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")

    def sends(url, variable=None):
        return "Authorization" in parse_target(url, ConnectionOptions(api_key_env=variable)).headers

    assert not sends("http://a.invalid")
    assert sends("http://a.invalid", "OPENAI_API_KEY")
    assert sends("https://a.invalid")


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
    trace = traces.read_trace(Path("a é.csv"))
    assert list(trace.seconds) == approx([0, 4.314579])
    assert list(trace.input_lens) == [374, 96]
    assert list(trace.output_lens) == [44, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace("374", "1.024"), "line 2: the input length is '1.024'"),
        (AZURE.replace("2023-11-16 18:15:50", "11/16/2023 18:15:50"), "line 3: the timestamp"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timest', "from line 2 on"),
        ("", "holds no requests"),
        ("timestamp,in,out\n0,1,1", "line 2 needs timestamp, input_length and output_length"),
    ],
)
def test_a_bad_trace_names_its_line(text, message):
    Path("a.txt").write_text(text)
    with pytest.raises(abreast.UsageError, match=message):
        traces.read_trace(Path("a.txt"))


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
    [conversation] = datasets.read_conversations(Path(name), Vocabulary(), ENDPOINTS["chat"], datasets.FileOptions())
    assert conversation.messages[0]["content"] == "One, two;\nthree"
    assert conversation.turns[0].output_len == 5


@needs_published
def test_the_published_traces():
    folder = PUBLISHED.with_name("traces")
    azure, mooncake = (
        traces.read_trace(folder / name) for name in ("azure_llm_conv.csv", "mooncake_conversation.jsonl")
    )
    assert len(azure.input_lens) == 199
    assert azure.input_lens[2] == 879
    assert azure.seconds[1] == approx(4.314579)
    assert len(mooncake.input_lens) == 200
    assert mooncake.output_lens[0] == 500
    assert mooncake.block_hashes[1][:2] == [0, 14]
    chats = datasets.read_conversations(
        folder / "sharegpt_format.json", Vocabulary(), ENDPOINTS["chat"], datasets.FileOptions()
    )
    assert len(chats) == 20
    assert chats[0].messages[chats[0].turns[1].end - 1] == {"role": "user", "content": "Have a nice day!"}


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
    target = parse_target("localhost", ConnectionOptions(headers={"X-Ctx": "4096", "X-Key": "1234", "X-Team": "blue"}))
    assert target.scrub("4096 1234 blue") == "4096 *** ***"


@pytest.mark.parametrize(
    ("other", "verdicts"),
    [
        ({"ttft": 0.25}, ("same", "better")),
        ({"output_throughput": 4, "output_tokens": 4}, ("inconclusive", "inconclusive")),
    ],
)
def test_a_points_verdict(other, verdicts):
    _, row = compared(other)
    assert (row["metrics"]["output_throughput"]["verdict"], row["verdict"]) == verdicts


def compared(changes, metrics=STREAMED_METRICS):
    """Return the judged rows of two servers whose figures are all 1, but for the second one's changes."""
    comparison = ServerComparison(2, 0.02, 1, 24)
    usual = dict.fromkeys([*metrics, "output_tokens"], 1)
    while not comparison.rounds or comparison.needs_more:
        rows = []
        for variant, figures in {"a": usual, "b": usual | changes}.items():
            window = {name: new_metric(name, value=value + comparison.rounds / 1e6) for name, value in figures.items()}
            rows.append(new_row("", window, variant=variant, params={"concurrency": 1}))
        comparison.add(rows)
    comparison.judge(rows)
    return rows


@pytest.mark.parametrize(("factor", "verdict", "word"), [(0.5, "worse", "slower"), (2, "better", "faster")])
def test_a_change_in_throughput_is_labelled_slower_or_faster_and_never_higher(factor, verdict, word):
    rows = compared({"output_throughput": factor})
    run = LoadRun(started="", rows=rows, sides=[{"label": "a"}, {"label": "b"}])
    [group] = run.report().groups
    assert rows[1]["verdict"] == verdict
    assert {line.name: line.verdict for line in group.lines} == {
        "output throughput": word,
        "TTFT": "same",
        "TPOT": "same",
    }
    assert "higher" not in repr(run)


def test_the_whole_latency_is_judged_only_where_there_is_no_ttft():
    _, streamed = compared({"e2e": 3}, [*STREAMED_METRICS, "e2e"])
    _, whole = compared({"e2e": 3}, ["output_throughput", "e2e"])
    assert streamed["metrics"]["e2e"]["verdict"] is None
    assert whole["verdict"] == "worse"


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_prompts_are_the_same_in_another_process(dumps):
    prompts = RandomPrompts(Vocabulary(), Lengths(100, 4), 10, (0,))
    copy = pickle.loads(dumps(prompts))
    assert [copy(number) for number in range(10)] == [prompts(number) for number in range(10)]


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
        datasets.read_conversations(Path("a.txt"), Vocabulary(), ENDPOINTS["chat"], datasets.FileOptions())


def test_sharegpts_speakers_in_any_case():
    Path("a.json").write_text(
        '[{"conversations": [{"from": "System", "value": null}, {"from": " Human", "value": "a"}]}]'
    )
    [conversation] = datasets.read_conversations(
        Path("a.json"), Vocabulary(), ENDPOINTS["chat"], datasets.FileOptions()
    )
    assert conversation.messages == [{"role": "system", "content": ""}, {"role": "user", "content": "a"}]

"""What each endpoint sends, and what it reads from a reply."""

import base64
import io
import json

import pytest
import servers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from servers import DONE, delta, event, usage

import abreast
from abreast.commands.load.client.connection import STAMP
from abreast.commands.load.client.endpoints import ENDPOINTS
from abreast.commands.load.client.endpoints.dialects import Dialect
from abreast.commands.load.client.reply import ReplyReader, RequestFailed
from abreast.commands.load.client.request_writer import RequestWriter
from abreast.commands.load.client.target import ConnectionOptions, parse_target
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.gpus import gpus_by_server
from abreast.commands.load.plan import make_plan
from abreast.commands.load.workload import Workload

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def read(endpoint, events, at_once=False, keeps_text=False):
    """Read a reply whose nth event arrives in second n."""
    reads = [HEAD, *(b"%x\r\n%b\r\n" % (len(each), each) for each in events), b"0\r\n\r\n"]
    reply = ReplyReader(ENDPOINTS[endpoint], keeps_text)
    for second, data in enumerate([b"".join(reads)] if at_once else reads):
        reply.feed(data, STAMP.pack(second, 0))
    reply.finish(STAMP.pack(len(reads), 0))
    return reply


def read_whole(endpoint, document):
    return read(endpoint, [json.dumps(document).encode()], keeps_text=True)


def seconds(stamps):
    return [second for second, _ in STAMP.iter_unpack(stamps)]


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def messages_stream(texts):
    start = {"usage": {"input_tokens": 5, "cache_read_input_tokens": 7, "output_tokens": 1}, "content": []}
    return [
        named("message_start", message=start),
        named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(named("content_block_delta", index=0, delta={"type": "text_delta", "text": text}) for text in texts),
        named("ping"),
        named("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": len(texts)}),
        named("message_stop"),
    ]


def responses_stream(texts):
    counts = {"input_tokens": 12, "output_tokens": len(texts), "input_tokens_details": {"cached_tokens": 7}}
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": counts}
    return [
        named("response.created", response={"status": "in_progress", "output": []}),
        named("response.output_item.added", item={"type": "message", "content": []}),
        *(named("response.output_text.delta", delta=text, sequence_number=n) for n, text in enumerate(texts)),
        named("response.output_text.done", text="".join(texts)),
        named("response.incomplete", response=ending),
    ]


STREAMS = {"messages": messages_stream, "responses": responses_stream}


@pytest.mark.parametrize(
    ("fields", "is_answer"),
    [
        ({"content": [{"type": "text", "text": " a"}]}, True),
        ({"content": {"type": "output_text", "text": " a"}}, True),
        ({"content": [" a"]}, True),
        ({"refusal": " no"}, True),
        ({"audio": {"transcript": " a"}}, True),
        ({"audio": {"data": "AAAA"}}, True),
        ({"images": [{"type": "image_url", "image_url": {"url": "data:"}}]}, True),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hm"}]}]}, False),
        ({"content": "", "reasoning_details": [{"type": "reasoning.text", "text": " hm"}]}, False),
        ({"reasoning": {"content": " hm"}}, False),
        ({"thinking": " hm"}, False),
        ({"function_call": {"arguments": "{"}}, False),
        ({"tool_calls": [{"function": {"arguments": {"city": 1}}}]}, False),
    ],
)
def test_generated_content_counts_in_any_field_or_shape(fields, is_answer):
    reply = read("chat", [delta(role="assistant", content=[]), *[delta(**fields)] * 3, delta("length"), DONE])
    assert seconds(reply.stamps) == [2, 3, 4]
    assert (reply.first_answer is not None) == is_answer


@pytest.mark.parametrize(
    ("reasoning", "counts", "hidden", "output"),
    [
        ({"role": "assistant"}, {"completion_tokens_details": {"reasoning_tokens": 30}}, 30, 40),
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}, {"reasoning_tokens": 30}, 30, 40),
        ({"reasoning_details": [{"type": "reasoning.summary", "summary": "x"}]}, {"reasoning_tokens": 30}, 30, 40),
        ({"reasoning_content": " hm"}, {"completion_tokens_details": {"reasoning_tokens": 30}}, 0, 40),
        ({"role": "assistant"}, {"reasoning_tokens": 30, "prompt_tokens": 5, "total_tokens": 75}, 30, 70),
    ],
)
def test_reasoning_is_hidden_unless_it_was_streamed(reasoning, counts, hidden, output):
    reply = read("chat", [delta(**reasoning), delta(content=" a"), delta("length"), usage(40, **counts), DONE])
    assert reply.hidden_tokens == hidden
    assert reply.output_tokens == output
    assert seconds(reply.first_visible) == [2 if hidden else 1]


@pytest.mark.parametrize("endpoint", STREAMS)
@given(st.lists(st.sampled_from(["", " the", '"', "\\", "\n\n", "😀", '"}}\n\nevent: ']), max_size=20), st.booleans())
def test_a_stream_of_named_events_is_counted_exactly(endpoint, texts, at_once):
    reply = read(endpoint, STREAMS[endpoint](texts), at_once)
    assert reply.chunks == sum(map(bool, texts))
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (12, 7, len(texts))
    assert reply.finish_reason == "length"
    assert reply.is_done


@pytest.mark.parametrize("endpoint", STREAMS)
@pytest.mark.parametrize("ending", [[], [named("error", error={"message": "overloaded"})]])
def test_a_stream_without_its_last_event_has_failed(endpoint, ending):
    with pytest.raises(RequestFailed):
        read(endpoint, [*STREAMS[endpoint]([" a"] * 9)[:8], *ending])


def test_whole_replies_are_read():
    output = [{"type": "reasoning", "content": [{"text": "hm"}]}, {"type": "message", "content": [{"text": "yes"}]}]
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]
    assert read_whole("responses", {"status": "completed", "output": output}).answer == "yes"
    assert read_whole("messages", {"content": blocks, "stop_reason": "end_turn"}).answer == "yes"
    assert read_whole("embeddings", {"data": [{"embedding": "AAAA"}], "usage": {"prompt_tokens": 3}}).input_tokens == 3
    assert read_whole("rerank", [{"index": 0, "score": 0}]).output_tokens == 0


@pytest.mark.parametrize(
    ("endpoint", "document"),
    [
        *((name, {"status": "ok"}) for name in ENDPOINTS),
        ("embeddings", {"data": [{"embedding": []}]}),
        ("embeddings", {"data": [{"embedding": [None, None]}]}),
        ("rerank", {"results": [{"relevance_score": None}]}),
        ("responses", {"status": "failed", "output": []}),
    ],
)
def test_a_document_without_a_result_is_no_success(endpoint, document):
    with pytest.raises(RequestFailed):
        read_whole(endpoint, document)


KEYS = "choices delta message content type text reasoning summary reasoning_details tool_calls arguments usage response"
DOCUMENTS = st.recursive(
    st.sampled_from([None, 1, "", "a", "reasoning", "summary", "response.completed", "x.delta"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@given(st.sampled_from(list(ENDPOINTS)), DOCUMENTS)
def test_any_json_is_a_reply_or_a_failure(endpoint, document):
    try:
        assert read(endpoint, [event(document), delta(content=document, reasoning_details=document), DONE]).chunks <= 2
    except RequestFailed as failure:
        assert failure.cause


def synthetic(endpoint, **options):
    """Return the prompts of a block, and a function that gives a prompt's body."""
    plan = make_plan({"input_len": 20, "output_len": 4} | options, endpoint=ENDPOINTS[endpoint])
    target = parse_target("localhost", ConnectionOptions(endpoint))
    writer = RequestWriter(target, target.endpoint.dialects[0], {"stream": plan.stream} | plan.extra_body)
    prompts = Workload(plan, plan.lengths[0], Vocabulary(), target.endpoint).prompts(10, 0)
    return prompts, lambda prompt: json.loads(writer.request(prompt).partition(b"\r\n\r\n")[2])


def test_a_synthetic_conversation_carries_the_servers_answers():
    prompts, body = synthetic("chat", turns=3, prefix_len=5)
    first = prompts(0)
    last = first.next_turn("one").next_turn("two")
    texts = [message["content"] for message in body(last)["messages"]]
    assert texts[0] == body(first)["messages"][0]["content"]
    assert texts[1::2] == ["one", "two"]
    assert [len(text.split()) for text in texts[::2]] == [20, 15, 15]
    assert len(set(texts)) == 5
    assert (last.turn, last.input_len, last.next_turn) == (3, 20 + 4 + 15 + 4 + 15, None)


def test_synthetic_images_are_valid_and_never_alike():
    prompts, body = synthetic("chat", images=2, image_size="31x17")
    parts = [part for number in range(3) for part in body(prompts(number))["messages"][0]["content"][1:]]
    files = [base64.b64decode(part["image_url"]["url"].partition(",")[2], validate=True) for part in parts]
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    assert {image.size for image in images} == {(31, 17)}
    assert len({image.tobytes() for image in images}) == 6
    assert prompts(0).input_len == 20


def test_batches_have_their_lengths_and_no_field_of_generation():
    prompts, body = synthetic("embeddings", batch_size=3)
    assert body(prompts(0)).keys() == {"input"}
    assert [len(text.split()) for text in body(prompts(0))["input"]] == [20] * 3
    assert len({text for number in range(4) for text in body(prompts(number))["input"]}) == 12
    prompts, body = synthetic("rerank", batch_size=3)
    sent = body(prompts(0))
    assert [len(f"{sent['query']} {document}".split()) for document in sent["documents"]] == [20] * 3
    assert prompts(0).input_len == 60


@pytest.mark.parametrize(
    ("fields", "is_forced"),
    [
        ({"response_format": {"type": "json_object"}}, False),
        ({"grammar": 'root ::= "a"'}, False),
        ({"guided_choice": ["a"]}, False),
        ({"tools": [{"type": "function"}]}, False),
        ({"tools": [{"type": "function"}], "tool_choice": "none"}, True),
        ({"response_format": {"type": "text"}}, True),
    ],
)
def test_the_length_of_structured_output_is_not_forced(fields, is_forced):
    prompts, body = synthetic("chat", extra_body=fields)
    assert (Dialect().forcing_field in body(prompts(0))) == is_forced
    assert make_plan({"extra_body": fields}).force_length == is_forced


@pytest.mark.parametrize(
    ("endpoint", "script", "output_tokens"),
    [
        ("messages", lambda body: messages_stream([" a"] * body["max_tokens"]), 4),
        ("responses", lambda body: responses_stream([" a"] * body["max_output_tokens"]), 4),
        ("embeddings", lambda body: (200, {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 12}}), 0),
        ("rerank", lambda body: (200, {"results": [{"relevance_score": 0.5}], "usage": {"total_tokens": 12}}), 0),
    ],
)
def test_each_endpoint_gives_a_point(endpoint, script, output_tokens):
    mock = servers.MockServer(script)
    try:
        run = abreast.load(mock.url, endpoint=endpoint, input_len=12, output_len=4, requests=3)
    finally:
        mock.close()
    [row] = run.rows
    assert mock.requests[-1]["path"] == f"/v1/{endpoint}"
    assert row["metrics"]["completed"]["value"] == 3
    assert row["metrics"]["input_tokens"]["value"] == 12
    assert row["metrics"].get("output_tokens", {"value": 0})["value"] == output_tokens
    assert {"short-replies", "empty-replies", "no-usage"}.isdisjoint(row.get("note_codes", []))
    assert b"load[" in run.render("json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "completions", "turns": 2}, "--turns does not go with --endpoint completions"),
        ({"endpoint": "embeddings", "images": 1}, "Choose from: chat, responses, messages"),
        ({"endpoint": "embeddings", "slo": "ttft<1s"}, "With --endpoint embeddings there is no ttft"),
        ({"batch_size": 2}, "Choose from: embeddings, rerank"),
        ({"image_size": "512"}, "a width and a height"),
        ({"trace_unit": "s"}, "--trace-unit needs --trace"),
    ],
)
def test_options_that_an_endpoint_cannot_serve_are_refused(options, message):
    with pytest.raises(abreast.UsageError, match=message):
        make_plan(options, endpoint=ENDPOINTS[options.get("endpoint", "chat")])


@pytest.mark.parametrize("gpus", ["2,2,4", ["2", "2", "4"], "c=4,a=2,b=2", {"a": 2, "b": 2, "c": 4}])
def test_each_server_has_its_own_gpus(gpus):
    assert gpus_by_server(gpus, ["a", "b", "c"], {}) == {"a": 2, "b": 2, "c": 4}


def test_one_count_of_gpus_covers_only_servers_of_one_size():
    assert gpus_by_server(2, ["a", "b"], {"a": "serve -tp 2", "b": "serve --tp-size=2 --fp8"}) == {"a": 2, "b": 2}
    with pytest.raises(abreast.UsageError, match="a count for each of the 2 servers"):
        gpus_by_server(2, ["a", "b"], {"a": "serve", "b": "serve --tensor-parallel-size 2"})

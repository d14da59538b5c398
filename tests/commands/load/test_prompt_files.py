"""What is sent for a file of prompts or for a trace."""

import json
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image
from pytest import approx

import abreast
from abreast.commands.load.client.endpoints import ENDPOINTS
from abreast.commands.load.client.request_writer import RequestWriter
from abreast.commands.load.client.target import ConnectionOptions, parse_target
from abreast.commands.load.client.traces import read_trace
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.plan import make_plan
from abreast.commands.load.workload import Workload

SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
DATA_URL = "data:image/png;base64," + "A" * 40_000
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
AGENT = {
    "tools": [{"name": "look", "parameters": {"type": "object"}}],
    "tool_choice": "required",
    "response_format": SCHEMA,
    "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": ["What?", {"type": "image_url", "image_url": {"url": DATA_URL}}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a cat"},
    ],
}


def workload(contents, endpoint="chat", name="p.jsonl", **options):
    Path(name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    plan = make_plan({"prompts": name} | options, endpoint=ENDPOINTS[endpoint])
    return plan, Workload(plan, plan.lengths[0], Vocabulary(), ENDPOINTS[endpoint])


def sent(contents, endpoint="chat", number=0, **options):
    """Return each turn of a conversation, as its prompt and its request's body."""
    plan, block = workload(contents, endpoint, **options)
    target = parse_target("localhost", ConnectionOptions(endpoint))
    writer = RequestWriter(target, target.endpoint.dialects[0], {"model": plan.model or "first"} | plan.extra_body)
    prompts = [block.prompts(1, 0)(number)]
    while prompts[-1].next_turn:
        prompts.append(prompts[-1].next_turn(""))
    return [(prompt, json.loads(writer.request(prompt).partition(b"\r\n\r\n")[2])) for prompt in prompts]


def chat(turns):
    return {"messages": [{"role": role, "content": "word" * 5} for _ in range(turns) for role in ("user", "assistant")]}


def test_every_turn_of_messages_is_sent():
    turns = sent(chat(20))
    assert [len(body["messages"]) for _, body in turns] == list(range(1, 40, 2))
    assert [prompt.input_len for prompt, _ in turns] == list(range(5, 200, 10))
    assert {body["max_tokens"] for _, body in turns} == {5}


def test_a_role_may_be_spelled_as_in_sharegpt():
    turns = sent({"messages": [{"role": role, "content": "a"} for role in (" USER", "gpt", "Human")]})
    assert [message["role"] for message in turns[1][1]["messages"]] == ["user", "assistant", "user"]


def test_a_long_conversation_takes_memory_in_proportion():
    contents = json.dumps(chat(2000))
    tracemalloc.start()
    try:
        prompt = workload(contents)[1].prompts(1, 0)(0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert prompt.turns == 2000
    assert peak < 50 * len(contents)  # Every turn at once would take 1,000 times the file.


def test_a_records_own_fields_are_sent_unless_the_command_overrides_them():
    fields = {"model": "adapter", "response_format": SCHEMA, "stop": ["\n"], "temperature": 0.7, "top_p": 0.5}
    [(prompt, body)] = sent({"prompt": "Hi", "id": 7} | fields)
    assert body == fields | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 128}
    assert prompt.may_end_early
    [(_, body)] = sent({"prompt": "Hi"} | fields, model="base", extra_body={"temperature": 0})
    assert (body["model"], body["temperature"], body["top_p"]) == ("base", 0, 0.5)


def test_a_tables_cells_get_their_types():
    [(_, body)] = sent('prompt,Temperature,model,stop,seed,top_p\nHi,.7,70,"[""a""]",3,\n', name="p.csv")
    assert (body["temperature"], body["model"], body["stop"], body["seed"]) == (0.7, "70", ["a"], 3)
    assert "top_p" not in body


def test_a_line_of_a_batch_file_is_a_request():
    [(_, body)] = sent({"custom_id": "1", "body": chat(1) | {"max_completion_tokens": 9, "model": "m"}})
    assert (body["max_tokens"], body["model"]) == (9, "m")


def test_images_are_sent_and_not_counted_as_text():
    Path("data").mkdir()
    Image.new("RGB", (4, 4)).save("data/cat.jpg")
    [(prompt, body)] = sent({"prompt": "word" * 3, "images": ["cat.jpg", DATA_URL]}, name="data/p.jsonl")
    _, from_file, inline = body["messages"][0]["content"]
    assert from_file["image_url"]["url"].startswith("data:image/jpeg;base64,/9j/")
    assert inline["image_url"]["url"] == DATA_URL
    assert prompt.input_len == 3


def test_a_conversation_is_translated_for_messages():
    _, body = sent(AGENT, "messages")[-1]
    user, assistant, result = body["messages"]
    assert body["system"] == "Be brief"
    assert user["content"][1]["source"] == {"type": "base64", "media_type": "image/png", "data": "A" * 40_000}
    assert assistant["content"] == [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": 1}}]
    assert result["content"] == [{"type": "tool_result", "tool_use_id": "1", "content": "a cat"}]
    assert body["tools"] == [{"name": "look", "input_schema": {"type": "object"}}]
    assert body["tool_choice"] == {"type": "any"}
    assert body["output_config"] == {"format": {"type": "json_schema", "schema": {"type": "object"}}}


def test_a_conversation_is_translated_for_responses():
    _, body = sent(AGENT, "responses")[-1]
    _, user, call, result = body["input"]
    assert [part["type"] for part in user["content"]] == ["input_text", "input_image"]
    assert call == {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"at": 1}'}
    assert result == {"type": "function_call_output", "call_id": "1", "output": "a cat"}
    assert body["tools"] == [{"type": "function", "name": "look", "parameters": {"type": "object"}}]
    assert body["text"] == {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}


def test_every_text_of_a_repeated_batch_is_made_fresh():
    record = {"query": "word" * 2, "documents": ["word" * 3, "word" * 4]}
    [(prompt, body)] = sent(record, "rerank")
    assert body == record | {"model": "first"}
    assert prompt.input_len == 2 + 3 + 2 + 4
    [(_, body)] = sent({"input": ["a", "b"]}, "embeddings", number=1)
    assert [len(text.split()) for text in body["input"]] == [5, 5]


@pytest.mark.parametrize(
    ("record", "endpoint", "message"),
    [
        ({"prompt": "a", "image": DATA_URL}, "completions", "line 1 has a part of type image_url, which --endpoint"),
        ({"prompt": "a", "tools": [{"name": "b"}]}, "completions", "line 1 has tools"),
        ({"prompt": "a", "stop": "b"}, "responses", "line 1 has `stop`"),
        ({"prompt": "a"}, "rerank", "without `documents`"),
        ({"prompt": "a", "image": "p.jsonl"}, "chat", "p.jsonl is not a PNG"),
        ({"prompt": "a", "image": "gone.png"}, "chat", "there is no image"),
        ({"prompt": "a", "video": "a.mp4"}, "chat", "has `video`"),
        ({"prompt": "a", "temperature": "warm"}, "chat", "`temperature` cannot be 'warm'"),
        ({"prompt": "a", "n": 2}, "chat", "`n` cannot be 2"),
        ({"prompt": "a", "extra_body": {"stream": False}}, "chat", "cannot set stream"),
    ],
)
def test_what_cannot_be_sent_is_refused(record, endpoint, message):
    with pytest.raises(abreast.UsageError, match=message):
        workload(record, endpoint)


def trace(times, key="timestamp", unit=None, **more):
    lines = [{key: time, "input_length": 100, "output_length": 1} | more for time in times]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return read_trace(Path("t.jsonl"), unit)


@pytest.mark.parametrize(
    ("times", "key", "unit"),
    [
        ([0, 500, 1000], "timestamp", None),
        ([0, 0.5, 1.0], "timestamp", None),
        ([1.7e9, 1.7e9 + 0.5, 1.7e9 + 1], "timestamp", None),
        ([1.7e15, 1.7e15 + 5e5, 1.7e15 + 1e6], "timestamp", None),
        ([0, 5e5, 1e6], "time_us", None),
        ([0, 5e8, 1e9], "timestamp", "ns"),
    ],
)
def test_a_traces_unit_is_worked_out(times, key, unit):
    assert list(trace(times, key, unit).seconds) == approx([0, 0.5, 1])


@pytest.mark.parametrize("times", [[0, 1, 2, 3], [0, 2.5, 7.1], [0, 1, 2, 3, 90_000], [0, 5e5, 2e6]])
def test_a_unit_in_doubt_is_asked_for(times):
    with pytest.raises(abreast.UsageError, match="Name it with --trace-unit"):
        trace(times)


@pytest.mark.parametrize(("hashes", "block_tokens"), [(1, 512), (7, 16), (6, 16), (2, 64), (50, 512)])
def test_the_size_of_a_traces_blocks_is_worked_out(hashes, block_tokens):
    assert trace([0], hash_ids=list(range(hashes))).block_tokens == block_tokens

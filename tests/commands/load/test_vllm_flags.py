"""The flags of `vllm bench serve` keep their meaning, or are refused with advice."""

import json
import random
import shlex
from pathlib import Path

import pytest
import servers
import typer
from PIL import Image
from servers import full_reply

import abreast
from abreast.commands.load import cli
from abreast.commands.load.vllm_translation import translate

CHAT = "--backend openai-chat --endpoint /v1/chat/completions"
SHAREGPT = "--dataset-name sharegpt --dataset-path sharegpt.json"
CUSTOM = "--dataset-name custom --dataset-path custom.jsonl"
IMAGES = "--dataset-name random-mm --random-mm-bucket-config '{(20, 30, 1): 1.0}'"


def conversation(*lengths):
    return {"conversations": [{"from": "human", "value": "word" * length} for length in lengths]}


@pytest.fixture(autouse=True)
def datasets():
    unfit = [conversation(9), conversation(3, 9), conversation(9, 3), conversation(1025, 9), conversation(1000, 1100)]
    chats = [*unfit, *(conversation(10 + n, 5, 7, 7) for n in range(20))]
    Path("sharegpt.json").write_text(json.dumps(chats))
    Path("custom.jsonl").write_text('{"prompt": "a", "output_tokens": 3}\n' * 3)
    Path("spec.jsonl").write_text('{"turns": ["a", "b"], "category": "qa"}\n' * 3)
    Path("trace.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 2, "hash_ids": [1]}\n' * 3)
    Image.new("RGB", (4, 4)).save("a.png")
    Path("images.jsonl").write_text('{"prompt": "a", "image_files": ["a.png"]}\n' * 3)
    return chats


@pytest.fixture(scope="module")
def command():
    app = typer.Typer()
    cli.register(app)
    return typer.main.get_command(app)


@pytest.fixture
def options_of(command):
    def parse(flags):
        given = command.make_context("load", shlex.split(flags)).params
        return translate({name: value for name, value in given.items() if value not in (None, False, ())})[0]

    return parse


def reply(body):
    if "input" in body or "query" in body:
        return 200, {"data": [{"embedding": [0.5], "score": 1}], "usage": {"prompt_tokens": 9}}
    return full_reply(body)


@pytest.fixture
def run(command):
    """Return a function that runs a command line against a mock, and returns the bodies of the requests."""
    mock = servers.MockServer(reply)

    def run_flags(flags):
        arguments = ["--port", str(mock.server_port), *shlex.split(flags)]
        assert command.main(arguments, "load", standalone_mode=False) == 0
        return mock.requests

    yield run_flags
    mock.close()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model m --port 1", {"requests": "1000", "concurrency": "1000", "burst": True, "endpoint": "completions"}),
        ("--max-concurrency 8 --num-warmups 16", {"requests": "1000", "warmup_at_load": "16", "burst": None}),
        ("--port 1 --duration 5", {"requests": None}),
        ("--port 1 --no-stream", {"no_stream": None, "extra_body": {"temperature": None}}),
        ("localhost --no-stream --num-prompts 5", {"no_stream": True, "extra_body": None}),
        ("--logprobs 3 --temperature 0.5", {"extra_body": {"temperature": 0.5, "logprobs": 3}}),
        (f"{CHAT} --logprobs 3", {"extra_body": {"temperature": None}}),
        (f"{SHAREGPT} --random-output-len 9", {"output_len": None, "no_force_length": True, "shuffle": True}),
        (f"{SHAREGPT} --ignore-eos --disable-shuffle", {"no_force_length": None, "shuffle": False}),
        (f"{CUSTOM} --endpoint /v1/completions", {"output_len": 256, "endpoint": "/v1/chat/completions"}),
        (f"{CUSTOM} --custom-output-len -1 --skip-chat-template", {"output_len": None, "endpoint": "completions"}),
        (f"{CUSTOM} --no-oversample", {"requests": "3"}),
        ("--random-range-ratio 0.25", {"length_range": "0.75:1.25"}),
        ("--backend openai-embeddings --random-batch-size 8 --num_prompts 20", {"requests": "3", "batch_size": "8"}),
        ("--dataset-name prefix_repetition", {"input_len": 512, "prefix_len": 256, "prefixes": 10}),
        (IMAGES, {"images": 1, "image_size": "30x20"}),
        ("--dataset-name timed_trace --dataset-path t --timed-trace-sec-multiplier 0.001", {"speed": 1000}),
    ],
)
def test_a_flag_keeps_its_meaning(options_of, flags, expected):
    options = options_of(flags)
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--backend sglang --random-range-ratio 0.8", "give --length-range 0.8"),
        ("""--random-range-ratio '{"input": 0.1, "output": 0.2}'""", "one ratio for both"),
        ("--random-range-ratio 2", "from 0 to 1"),
        ("--dataset-name hf --dataset-path a/b", "--prompts FILE"),
        ("--dataset-name burstgpt --dataset-path a.csv", "--trace FILE"),
        ("--dataset-name random-mm", "--image-size"),
        ("--dataset-name sharegpt", "needs a --dataset-path"),
        ("--ramp-up-strategy linear --ramp-up-start-rps 1", "--rate 1,2,4"),
        ("--plot-timeline", "report.html"),
        ("--save-result --metric-percentiles 10,99", "no percentile 10"),
    ],
)
def test_a_flag_that_cannot_is_refused_with_advice(options_of, flags, advice):
    with pytest.raises(abreast.UsageError, match=advice):
        options_of(flags)


def test_sharegpt_is_sampled_as_vllm_does(run, datasets):
    chats = [chat["conversations"] for chat in datasets[1:]]
    random.Random(3).shuffle(chats)
    expected = [chat[0]["value"] for chat in chats if len(chat) == 4][:5]
    bodies = run(f"{SHAREGPT} --seed 3 --num-prompts 5 --max-concurrency 1")[-5:]
    assert [body["prompt"] for body in bodies] == expected
    assert {body["max_tokens"] for body in bodies} == {5}
    assert bodies[0].keys().isdisjoint(("ignore_eos", "temperature"))


def test_the_result_file_leaves_the_clients_queue_out(command):
    mock = servers.MockServer(lambda body: full_reply(body, pause=0.02))
    flags = f"--port {mock.server_port} --random-output-len 2 --num-prompts 20 --request-rate 1000 --max-concurrency 1"
    try:
        command.main([*flags.split(), "--save-result"], "load", standalone_mode=False)
    finally:
        mock.close()
    [path] = Path().glob("openai-1000.0qps-concurrency1-mock-*.json")
    saved = json.loads(path.read_text())
    assert saved["median_ttft_ms"] < saved["median_client_queue_time_ms"] / 2


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        f"--backend vllm --endpoint /v1/completions {SHAREGPT} --top-k 10 --top-p 0.9 --temperature 0.5",
        f"{CUSTOM} --skip-chat-template --max-concurrency 1 --save-result --save-detailed --result-dir ./log/",
        f"{CHAT} --dataset-name custom_image --dataset-path images.jsonl --custom-ensure-client-side-data",
        "--dataset-name spec_bench --dataset-path spec.jsonl --num-prompts -1",
        "--dataset-name timed_trace --dataset-path trace.jsonl --timed-trace-chunk-hash-size 16",
        "--request-rate 100 --burstiness 0.5 --max-concurrency 2 --goodput ttft:9000 tpot:9000",
        f"""{CHAT} {IMAGES} --random-mm-base-items-per-request 2 --random-mm-limit-mm-per-prompt '{{"image": 3}}'""",
        "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 3 --prefix-repetition-output-len 4",
        "--backend openai-embeddings --endpoint /v1/embeddings --random-input-len 64 --skip-tokenizer-init",
        f"--backend openai-embeddings --endpoint /v1/embeddings {SHAREGPT}",
        "--backend vllm-rerank --endpoint /v1/rerank --dataset-name random-rerank --random-batch-size 3",
    ],
)
def test_command_lines_like_those_in_vllms_docs_run(run, flags):
    assert run(f"--model m --num-prompts 3 {flags}")[-1]["model"] == "m"

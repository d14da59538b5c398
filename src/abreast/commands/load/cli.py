"""`abreast load`."""

import re
from typing import Annotated, Any

import typer

import abreast
from abreast.commands.load import vllm_flags
from abreast.commands.load.client.endpoints import DEFAULT_ENDPOINT, ENDPOINTS
from abreast.commands.shared import options
from abreast.commands.shared.options import Texts, option
from abreast.commands.shared.signatures import with_options
from abreast.common.errors import UsageError

Text = str | None
_ENDPOINT_HELP = f"{', '.join(ENDPOINTS)}, or a path. Default: {DEFAULT_ENDPOINT.name}."


def _list_option(name: str, help: str) -> Any:
    return option(name, metavar="LIST", help=help)


def _visible_options(
    url: Annotated[
        Texts, typer.Argument(metavar="URL", help="The server. Two or more are compared.", show_default=False)
    ] = None,
    input_len: Annotated[Texts, _list_option("--input-len", "Tokens in a prompt. Default: 1024.")] = None,
    output_len: Annotated[Texts, _list_option("--output-len", "Tokens in a reply. Default: 128.")] = None,
    lengths: Annotated[Texts, _list_option("--lengths", "Pairs of both, such as 1024:1024,8192:1024.")] = None,
    concurrency: Annotated[Texts, _list_option("--concurrency", "Requests open at once. Default: 1.")] = None,
    rate: Annotated[
        Texts, _list_option("--rate", "Requests a second, whether or not earlier ones have finished.")
    ] = None,
    arrivals: Annotated[
        Text, option("--arrivals", metavar="NAME", help="poisson (the default), constant or gamma.")
    ] = None,
    burstiness: Annotated[
        Text, option("--burstiness", metavar="N", help="The shape of gamma arrivals. Below 1 is bursty.")
    ] = None,
    burst: Annotated[bool, option("--burst", help="Send one request for each user, all at once.")] = False,
    requests: Annotated[
        Text, option("--requests", metavar="N", help="For each point; 10x, the default, is ten times the concurrency.")
    ] = None,
    duration: Annotated[Text, option("--duration", metavar="TIME", help="Send requests for this long.")] = None,
    until_stable: Annotated[bool, option("--until-stable", help="Send requests until the means settle.")] = False,
    slo: Annotated[Texts, _list_option("--slo", "Limits, such as 'ttft.p99<500ms,tpot.p99<50ms'.")] = None,
    find_capacity: Annotated[bool, option("--find-capacity", help="Find the highest load within --slo.")] = False,
    length_range: Annotated[
        Text, option("--length-range", metavar="SHARE", help="Draw each length from this share of it up to all.")
    ] = None,
    prefix_len: Annotated[Text, option("--prefix-len", metavar="N", help="Tokens that the prompts share.")] = None,
    prefixes: Annotated[
        Text, option("--prefixes", metavar="N", help="How many different prefixes. Default: 1.")
    ] = None,
    prompts: Annotated[Text, option("--prompts", metavar="FILE", help="ShareGPT, JSONL or CSV.")] = None,
    reuse_prompts: Annotated[bool, option("--reuse-prompts", help="Repeat the file's prompts unchanged.")] = False,
    shuffle: Annotated[
        bool, option("--shuffle", help="Send the file's prompts in an order drawn from --seed.")
    ] = False,
    images: Annotated[Text, option("--images", metavar="N", help="Put this many images into each request.")] = None,
    image_size: Annotated[Text, option("--image-size", metavar="WxH", help="In pixels. Default: 512x512.")] = None,
    batch_size: Annotated[
        Text, option("--batch-size", metavar="N", help="Texts in a request for embeddings or a rerank. Default: 1.")
    ] = None,
    turns: Annotated[Text, option("--turns", metavar="N", help="Make conversations of this many turns.")] = None,
    think_time: Annotated[
        Text, option("--think-time", metavar="SECONDS", help="A user's pause before a conversation's next turn.")
    ] = None,
    trace: Annotated[Text, option("--trace", metavar="FILE", help="Replay a Mooncake or Azure trace.")] = None,
    trace_unit: Annotated[
        Text, option("--trace-unit", metavar="UNIT", help="s, ms, us or ns, if the trace does not show it.")
    ] = None,
    speed: Annotated[Text, option("--speed", metavar="N", help="Replay the trace N times as fast.")] = None,
    model: Annotated[Text, option("--model", metavar="NAME", help="Default: the first that the server lists.")] = None,
    tokenizer: Annotated[
        Text, option("--tokenizer", metavar="NAME", help="An id or a path. Default: the model's.")
    ] = None,
    endpoint: Annotated[Text, option("--endpoint", metavar="NAME", help=_ENDPOINT_HELP)] = None,
    no_stream: Annotated[bool, option("--no-stream", help="Ask for whole replies.")] = False,
    no_force_length: Annotated[bool, option("--no-force-length", help="Let replies end early.")] = False,
    header: Annotated[
        Texts, option("--header", "-H", metavar="NAME:VALUE", help="Send this header. Repeatable.")
    ] = None,
    extra_body: Annotated[Text, option("--extra-body", metavar="JSON", help="More fields for each request.")] = None,
    api_key_env: Annotated[
        Text, option("--api-key-env", metavar="NAME", help="The variable with the key. Default: OPENAI_API_KEY.")
    ] = None,
    ca_file: Annotated[Text, option("--ca-file", metavar="FILE", help="Trust this authority for HTTPS.")] = None,
    insecure: Annotated[bool, option("--insecure", help="Do not verify the server's certificate.")] = False,
    launch: Annotated[
        Texts, option("--launch", metavar="NAME=COMMAND", help="Start this server, test it and stop it. Repeatable.")
    ] = None,
    wait: Annotated[
        Text, option("--wait", metavar="TIME", help="How long a server may take to come up. Default: 60s.")
    ] = None,
    warmup: Annotated[Text, option("--warmup", metavar="N", help="Requests before each length. Default: 2.")] = None,
    warmup_at_load: Annotated[
        Text, option("--warmup-at-load", metavar="N", help="At least this many uncounted requests at each load.")
    ] = None,
    timeout: Annotated[
        Text, option("--timeout", metavar="TIME", help="The longest that a token may take. Default: 10m.")
    ] = None,
    gpus: Annotated[Texts, _list_option("--gpus", "Each server's GPUs, in order or as NAME=N.")] = None,
    price: Annotated[
        Text, option("--price", metavar="DOLLARS", help="Of one GPU for an hour. Adds the cost of a million tokens.")
    ] = None,
    save_requests: Annotated[
        Text, option("--save-requests", metavar="FILE", help="Write a line for each request, as JSONL or CSV.")
    ] = None,
    replies: Annotated[
        Text, option("--replies", metavar="MODE", help="How servers' replies must agree: auto, same, lossy or skip.")
    ] = None,
    no_server_metrics: Annotated[bool, option("--no-server-metrics", help="Do not read /metrics.")] = False,
    processes: Annotated[Text, option("--processes", metavar="N", help="Client processes. Default: as needed.")] = None,
    cluster: options.Cluster = None,
    seed: Annotated[Text, option("--seed", metavar="N", help="For lengths and arrivals. Text is always fresh.")] = None,
    resume: Annotated[bool, option("--resume", help="Keep the points of the last run with these options.")] = False,
    threshold: options.Threshold = None,
    max_pairs: Annotated[
        int | None, option("--max-pairs", metavar="N", help="Rounds when comparing servers. Default: 24.")
    ] = None,
    max_time: options.MaxTime = None,
    store: options.Store = None,
    metadata: options.Metadata = None,
    fail_on: options.FailOn = None,
    format: options.OutputFormat = options.Format.table,
    output: options.Output = None,
) -> None:
    """Load-test an OpenAI-compatible LLM server. The flags of `vllm bench serve` work too."""


@with_options(_visible_options, vllm_flags.HIDDEN_OPTIONS)
def command(format: options.Format, output: options.Output, **given: Any) -> None:
    from abreast.commands.load.vllm_translation import translate
    from abreast.commands.shared.output import run_and_report

    arguments, export = translate(
        {name: value for name, value in given.items() if value is not None and value is not False}
    )
    keywords = {
        "headers": dict(map(_parse_header, arguments.pop("header", []))),
        "stream": not arguments.pop("no_stream", False),
        "force_length": not arguments.pop("no_force_length", False),
        "server_metrics": not arguments.pop("no_server_metrics", False),
        **options.as_keywords(arguments),
    }
    raise typer.Exit(
        run_and_report(lambda progress: abreast.load(progress=progress, **keywords), format, output or [], also=export)
    )


def _parse_header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*(.*?)\s*", text, re.DOTALL)):
        raise UsageError("--header takes NAME:VALUE.")
    return match[1], match[2]


def register(app: typer.Typer) -> None:
    app.command("load")(command)

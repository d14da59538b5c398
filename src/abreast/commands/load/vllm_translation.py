"""Translates a command line that has flags of `vllm bench serve` into abreast's options."""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from abreast.commands.load import vllm_datasets, vllm_json
from abreast.commands.load.client.endpoints import DEFAULT_ENDPOINT, ENDPOINTS, Endpoint, endpoint_at
from abreast.commands.load.client.endpoints.chat import ChatEndpoint
from abreast.commands.load.client.endpoints.completions import CompletionsEndpoint
from abreast.commands.load.plan import parse_extra_body
from abreast.commands.load.vllm_flags import SAMPLING_FLOATS, SAMPLING_INTEGERS, TYPES, Options, check_supported, rename
from abreast.commands.shared import values
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.common.files import check_folder

_DEFAULT_PROMPTS = "1000"
# With one of these, the command was written for abreast, and so was its number of requests.
_OWN_LOAD_OPTIONS = {"requests", "duration", "until_stable", "find_capacity", "trace", "concurrency", "rate"}
_ENDPOINT_OF_BACKEND = {backend: name for name, endpoint in ENDPOINTS.items() for backend in endpoint.vllm_backends}


def translate(given: Options) -> tuple[Options, Callable[[Run], None] | None]:
    """Return abreast's own options, and a function that writes vLLM's result files if those are asked for."""
    vllm = {name: value for name, value in given.items() if name in TYPES}
    options = {name: value for name, value in given.items() if name not in TYPES}
    check_supported(vllm)
    for word in options.pop("url", []):
        options.setdefault(_option_for_word(word, options), []).append(word)
    is_script = _is_vllm_script(vllm, options)
    default_prompts = _DEFAULT_PROMPTS if is_script and _OWN_LOAD_OPTIONS.isdisjoint(options) else None
    _translate_server(vllm, options, is_script)
    vllm_datasets.translate(vllm, options)
    _translate_load(vllm, options, default_prompts)
    _translate_sampling(vllm, options, is_script)
    if is_script:  # vLLM's --no-stream concerns the download of a dataset, and its replies are always streamed.
        options.pop("no_stream", None)
    if "label" in vllm:
        options["metadata"] = [*options.get("metadata", []), f"label={vllm['label']}"]
    return options, _result_writer(vllm, options)


def _option_for_word(word: str, options: Options) -> str:
    """Return the option that a positional word belongs to. vLLM's lists take several words after one flag."""
    if re.match(r"(ttft|tpot|e2el):", word):
        return "goodput"
    if not re.match(r"[\w.-]+=", word):
        looks_like_header = re.match(r"[\w-]+:(?!//|\d{1,5}(/|$))", word)  # and not like http://… or host:port
        return "header" if "header" in options and looks_like_header else "url"
    candidates = [name for name in ("header", "metadata") if name in options]
    if len(candidates) > 1:  # A wrong guess would save a credential in the run.
        raise UsageError("With both --header and --metadata, repeat the flag before each NAME=VALUE.")
    return candidates[0] if candidates else "url"


def _is_vllm_script(vllm: Options, options: Options) -> bool:
    """A script for vLLM has no positional URL, and relies on all of vLLM's defaults."""
    if "url" in options:
        return False
    return "port" in vllm or "base_url" in vllm if "launch" in options else bool(vllm)


def _translate_server(vllm: Options, options: Options, is_script: bool) -> None:
    backend = vllm.get("backend", vllm.get("endpoint_type"))  # The second is the older name.
    if is_script:
        host = vllm.get("host", "127.0.0.1")
        authority = f"[{host.strip('[]')}]" if ":" in host else host
        options["url"] = [vllm.get("base_url") or f"http://{authority}:{vllm.get('port', 8000)}"]
        backend = backend or "openai"
    if backend is not None:
        if backend not in _ENDPOINT_OF_BACKEND:
            raise UsageError(f"--backend cannot be {backend!r}. Choose from: {', '.join(_ENDPOINT_OF_BACKEND)}.")
        options.setdefault("endpoint", _ENDPOINT_OF_BACKEND[backend])
    if vllm_datasets.has_chat_template(vllm) and _endpoint(options).name == CompletionsEndpoint.name:
        # The server applies the template, at its chat endpoint.
        options["endpoint"] = re.sub(r"(?<=/)completions$", "chat/completions", options["endpoint"])
        if options["endpoint"] in ENDPOINTS:
            options["endpoint"] = ChatEndpoint.name
    if "served_model_name" in vllm:  # vLLM's --model then names only the tokenizer.
        options["tokenizer"] = options.get("tokenizer") or options.get("model")
        options["model"] = vllm["served_model_name"]
    rename(vllm, "ready_check_timeout_sec", options, "wait")


def _endpoint(options: Options) -> Endpoint:
    choice = options.get("endpoint", DEFAULT_ENDPOINT.name)
    return ENDPOINTS.get(choice) or endpoint_at(choice)


def _translate_load(vllm: Options, options: Options, default_prompts: str | None) -> None:
    rename(vllm, "max_concurrency", options, "concurrency")
    rename(vllm, "request_rate", options, "rate")
    rename(vllm, "num_warmups", options, "warmup_at_load")
    rename(vllm, "num_prompts", options, "requests", default_prompts)
    if str(options.get("rate")).lower() == "inf":
        del options["rate"]
    if "num_prompts" in vllm or default_prompts:
        options["requests"] = vllm_datasets.request_count(vllm, options, options["requests"])
        if options.keys().isdisjoint(("concurrency", "rate", "trace")):  # vLLM then sends them all at once.
            options["concurrency"] = options["requests"]
            options["burst"] = options.keys().isdisjoint(("duration", "until_stable", "find_capacity"))


def _translate_sampling(vllm: Options, options: Options, is_script: bool) -> None:
    """Put the sampling flags into `--extra-body`, whose own fields override them."""
    endpoint = _endpoint(options)
    fields: Options = {}
    if is_script and endpoint.generates:
        fields["temperature"] = None  # vLLM leaves it to the server.
    if endpoint.generates:
        fields |= {name: vllm[name] for name in (*SAMPLING_FLOATS, *SAMPLING_INTEGERS) if name in vllm}
    if "logprobs" in fields and endpoint.name != CompletionsEndpoint.name:
        logprobs = fields.pop("logprobs")  # vLLM's client asks only the completions endpoint for them.
        if vllm_datasets.has_chat_template(vllm) and _backend_endpoint(vllm) == CompletionsEndpoint.name:
            fields |= {"logprobs": True, "top_logprobs": logprobs}
    if "chat_template_kwargs" in vllm and vllm_datasets.has_chat_template(vllm):
        fields |= parse_extra_body(f'{{"chat_template_kwargs": {vllm["chat_template_kwargs"]}}}')
    if fields:
        options["extra_body"] = fields | parse_extra_body(options.get("extra_body", {}))


def _backend_endpoint(vllm: Options) -> str:
    return _ENDPOINT_OF_BACKEND[vllm.get("backend", "openai")]


def _result_writer(vllm: Options, options: Options) -> Callable[[Run], None] | None:
    if not (vllm.get("save_result") or vllm.get("append_result")):
        return None
    percentiles = values.words(vllm.get("metric_percentiles", "99"), "--metric-percentiles")
    if missing := {values.positive(each, "--metric-percentiles") for each in percentiles} - set(vllm_json.PERCENTILES):
        known = ",".join(f"{each:g}" for each in vllm_json.PERCENTILES)
        raise UsageError(f"There is no percentile {min(missing):g}. Choose from {known}, or give --save-requests FILE.")
    folder = Path(vllm.get("result_dir", "."))
    name = vllm.get("result_filename")
    check_folder((folder / name).parent if name else folder)
    if "save_detailed" in vllm:
        path = folder / (name or f"{datetime.now().astimezone():%Y%m%d-%H%M%S}.json")
        options.setdefault("save_requests", str(path.with_suffix(".requests.jsonl")))
    return lambda run: vllm_json.save(run, folder, name, bool(vllm.get("append_result")))

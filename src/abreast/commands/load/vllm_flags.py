"""Translates the flags of `vllm bench serve` into abreast's options."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import abreast
from abreast.commands.load.client.endpoints import ENDPOINTS
from abreast.commands.load.client.endpoints.chat import ChatEndpoint
from abreast.commands.load.client.endpoints.completions import CompletionsEndpoint
from abreast.common.errors import UsageError

_Options = dict[str, Any]

_RENAMED = {
    "random_input_len": "input_len",
    "random_output_len": "output_len",
    "sharegpt_output_len": "output_len",
    "custom_output_len": "output_len",
    "max_concurrency": "concurrency",
    "num_prompts": "requests",
    "request_rate": "rate",
    "num_warmups": "warmup",
    "dataset_path": "prompts",
    "ready_check_timeout_sec": "wait",
}
_SAMPLING_FLOATS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_SAMPLING_INTEGERS = ("top_k", "logprobs", "best_of")
_SERVER_TEXTS = ("base_url", "host", "port", "backend", "endpoint_type", "served_model_name")
_OTHER_TEXTS = ("dataset_name", "label", "result_dir", "result_filename", "lora_modules")
_SWITCHES = ("save_result", "append_result", "use_chat_template", "no_oversample", "profile")
_IGNORED_TEXTS = ("percentile_metrics", "metric_percentiles", "tokenizer_mode", "request_id_prefix")
_IGNORED_SWITCHES = ("ignore_eos", "disable_tqdm", "trust_remote_code", "save_detailed", "skip_chat_template")
_UNSUPPORTED = {
    "lora_modules": "Name one adapter with --model.",
    "no_oversample": "Give --num-prompts no larger than the file; a repeat gets fresh words in front.",
    "profile": "Start and stop the server's profiler yourself.",
}
_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_RENAMED, *_SERVER_TEXTS, *_OTHER_TEXTS, *_IGNORED_TEXTS), str | None),
    **dict.fromkeys((*_SAMPLING_FLOATS, "random_range_ratio"), float | None),
    **dict.fromkeys((*_SAMPLING_INTEGERS, "random_prefix_len"), int | None),
    **dict.fromkeys((*_SWITCHES, *_IGNORED_SWITCHES), bool),
}
_ENDPOINT_OF_BACKEND = {backend: name for name, endpoint in ENDPOINTS.items() for backend in endpoint.vllm_backends}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


HIDDEN_OPTIONS = {
    name: Annotated[annotation, typer.Option(_flag(name), hidden=True)]
    for name, annotation in (_TYPES | {"goodput": list[str] | None}).items()  # `abreast.load` takes goodput as it is.
}


def translate(given: _Options) -> tuple[_Options, Callable[[abreast.Run], None] | None]:
    """Return abreast's own options, and a function that writes vLLM's result files if those are asked for."""
    vllm = {name: value for name, value in given.items() if name in _TYPES}
    options = {name: value for name, value in given.items() if name not in _TYPES}
    for name, advice in _UNSUPPORTED.items():
        if name in vllm:
            raise UsageError(f"{_flag(name)} is not supported. {advice}")
    for word in options.pop("url", []):
        options.setdefault(_option_for_word(word, options), []).append(word)
    for vllm_name, name in _RENAMED.items():
        if vllm_name in vllm:
            if name in options:
                raise UsageError(f"{_flag(vllm_name)} and {_flag(name)} mean the same. Give one.")
            options[name] = vllm[vllm_name]
    _translate_server(vllm, options)
    _translate_prompts(vllm, options)
    _translate_sampling(vllm, options)
    has_rate = str(options.get("rate", "inf")).lower() != "inf"
    if "num_prompts" in vllm and "concurrency" not in options and not has_rate:
        options["concurrency"] = vllm["num_prompts"]  # vLLM then sends them all at once.
    if "label" in vllm:
        options["metadata"] = [*options.get("metadata", []), f"label={vllm['label']}"]
    return options, _result_writer(vllm)


def _option_for_word(word: str, options: _Options) -> str:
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


def _translate_server(vllm: _Options, options: _Options) -> None:
    # A script for vLLM has no positional URL, and relies on vLLM's defaults for the address and the backend.
    if "url" in options:
        is_vllm_script = False
    elif "launch" in options:
        is_vllm_script = "port" in vllm or "base_url" in vllm
    else:
        is_vllm_script = bool(vllm)
    backend = vllm.get("backend", vllm.get("endpoint_type"))  # The second is the older name.
    if is_vllm_script:
        options["url"] = [vllm.get("base_url") or f"http://{vllm.get('host', '127.0.0.1')}:{vllm.get('port', 8000)}"]
        backend = backend or "openai"
    if backend is not None:
        if backend not in _ENDPOINT_OF_BACKEND:
            raise UsageError(f"--backend cannot be {backend!r}. Choose from: {', '.join(_ENDPOINT_OF_BACKEND)}.")
        options.setdefault("endpoint", _ENDPOINT_OF_BACKEND[backend])
    if vllm.get("use_chat_template"):  # The server applies the template, at its chat endpoint.
        choice = options.get("endpoint", ChatEndpoint.name)
        is_name = choice in ENDPOINTS
        options["endpoint"] = (
            ChatEndpoint.name if is_name else choice.replace(CompletionsEndpoint.path, ChatEndpoint.path)
        )
    if "served_model_name" in vllm:  # vLLM's --model then names only the tokenizer.
        options["tokenizer"] = options.get("tokenizer") or options.get("model")
        options["model"] = vllm["served_model_name"]


def _translate_prompts(vllm: _Options, options: _Options) -> None:
    from abreast.commands.load.plan import DEFAULT_INPUT_LEN
    from abreast.commands.shared import values

    datasets = ("custom", "sharegpt") if "prompts" in options else ("random",)
    if "dataset_name" in vllm and vllm["dataset_name"] not in datasets:
        raise UsageError("--dataset-name takes random, or sharegpt or custom with --dataset-path.")
    if prefix_len := vllm.get("random_prefix_len"):  # vLLM adds the prefix to the input, and abreast counts it in.
        input_lens = values.words(options.get("input_len", DEFAULT_INPUT_LEN), "input length")
        options["input_len"] = [prefix_len + values.count(length, "An input length") for length in input_lens]
        options["prefix_len"] = prefix_len
    # ATOM's default of 1, which vLLM refuses, means no range.
    if (spread := vllm.get("random_range_ratio", 0)) not in (0, 1):
        options["length_range"] = f"{1 - spread:g}:{1 + spread:g}"


def _translate_sampling(vllm: _Options, options: _Options) -> None:
    """Put the sampling flags into `--extra-body`, whose own fields override them."""
    from abreast.commands.load.plan import parse_extra_body

    if sampling := {name: vllm[name] for name in (*_SAMPLING_FLOATS, *_SAMPLING_INTEGERS) if name in vllm}:
        options["extra_body"] = sampling | parse_extra_body(options.get("extra_body", {}))


def _result_writer(vllm: _Options) -> Callable[[abreast.Run], None] | None:
    if not (vllm.get("save_result") or vllm.get("append_result")):
        return None
    from abreast.commands.load import vllm_json
    from abreast.common.files import check_folder

    folder = Path(vllm.get("result_dir", "."))
    name = vllm.get("result_filename")
    check_folder((folder / name).parent if name else folder)
    return lambda run: vllm_json.save(run, folder, name, bool(vllm.get("append_result")))

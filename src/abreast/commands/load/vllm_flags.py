"""The flags of `vllm bench serve`, in abreast's terms."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import abreast
from abreast.common.errors import UsageError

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
_WHOLE = ("top_k", "logprobs", "best_of")
_SAMPLING = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_OTHERS = ("base_url", "host", "port", "backend", "endpoint_type", "dataset_name", "served_model_name", "label")
_RESULTS = ("result_dir", "result_filename")
_NEEDLESS = ("percentile_metrics", "metric_percentiles", "tokenizer_mode", "request_id_prefix")
_FLAGS: tuple[str, ...] = (
    "save_result",
    "append_result",
    "ignore_eos",
    "disable_tqdm",
    "trust_remote_code",
    "save_detailed",
)
_FLAGS += ("use_chat_template", "skip_chat_template", "no_oversample", "profile")
_UNSUPPORTED = {
    "lora_modules": "Name one adapter with --model.",
    "profile": "Start and stop the server's profiler yourself.",
    "no_oversample": "Give --num-prompts no larger than the file; a repeat gets fresh words in front.",
}
_BACKENDS = {"openai-chat": "chat"} | dict.fromkeys(("openai", "vllm", "sglang", "lmdeploy"), "completions")


def _hidden(name: str, kind: Any) -> Any:
    return Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", hidden=True)]


HIDDEN = {name: _hidden(name, str | None) for name in (*_RENAMED, *_OTHERS, *_RESULTS, *_NEEDLESS, "lora_modules")}
HIDDEN |= {name: _hidden(name, float | None) for name in (*_SAMPLING, "random_range_ratio")} | {
    name: _hidden(name, bool) for name in _FLAGS
}
HIDDEN |= {name: _hidden(name, int | None) for name in (*_WHOLE, "random_prefix_len")}
HIDDEN |= {"goodput": _hidden("goodput", list[str] | None)}


def split_header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*(.*?)\s*", text, re.DOTALL)):
        raise UsageError("--header takes NAME:VALUE.")
    return match[1], match[2]


def _owner(word: str, given: dict[str, Any]) -> str:
    """The option that a loose word belongs to: their lists take several words after one flag."""
    if re.match(r"(ttft|tpot|e2el):", word):
        return "goodput"
    if not re.match(r"[\w.-]+=", word):
        return "header" if "header" in given and re.match(r"[\w-]+:(?!//|\d{1,5}(/|$))", word) else "url"
    owners = [name for name in ("header", "metadata") if name in given]
    if len(owners) > 1:  # a wrong guess would save a credential in the run
        raise UsageError("With both --header and --metadata, repeat the flag before each NAME=VALUE.")
    return owners[0] if owners else "url"


def translate(given: dict[str, Any]) -> tuple[dict[str, Any], Callable[[abreast.Run], None] | None]:
    """abreast's own options, and what writes vLLM's result files if those are asked for."""
    theirs = {name: given.pop(name) for name in HIDDEN.keys() - {"goodput"} if name in given}
    for name in sorted(theirs.keys() & _UNSUPPORTED):
        raise UsageError(f"--{name.replace('_', '-')} is not supported. {_UNSUPPORTED[name]}")
    if "endpoint_type" in theirs:  # the older name
        theirs.setdefault("backend", theirs["endpoint_type"])
    for text in given.pop("url", []):
        given.setdefault(_owner(text, given), []).append(text)
    for name in theirs.keys() & _RENAMED:
        if given.setdefault(_RENAMED[name], theirs[name]) is not theirs[name]:
            raise UsageError(f"--{name} and --{_RENAMED[name]} mean the same. Give one.".replace("_", "-"))
    is_script = "url" not in given and bool(theirs.keys() & {"port", "base_url"} if "launch" in given else theirs)
    if is_script:
        given["url"] = [
            theirs.get("base_url") or f"http://{theirs.get('host', '127.0.0.1')}:{theirs.get('port', 8000)}"
        ]
    if is_script or "backend" in theirs:
        if (backend := theirs.get("backend", "openai")) not in _BACKENDS:
            raise UsageError(f"--backend cannot be {backend!r}. Choose from: {', '.join(_BACKENDS)}.")
        given.setdefault("endpoint", _BACKENDS[backend])
    if theirs.get("use_chat_template"):  # the server applies it
        given["endpoint"] = re.sub(r"^completions$", "chat", given.get("endpoint", "chat")).replace(
            "v1/comp", "v1/chat/comp"
        )
    if "num_prompts" in theirs and "concurrency" not in given and str(given.get("rate", "inf")).lower() == "inf":
        given["concurrency"] = theirs["num_prompts"]  # all at once
    if "served_model_name" in theirs:
        given |= {"tokenizer": given.get("tokenizer") or given.get("model"), "model": theirs["served_model_name"]}
    if "label" in theirs:
        given["metadata"] = [*given.get("metadata", []), f"label={theirs['label']}"]
    _translate_prompts(theirs, given)
    return given, _exporter(theirs) if theirs.get("save_result") or theirs.get("append_result") else None


def _translate_prompts(theirs: dict[str, Any], given: dict[str, Any]) -> None:
    from abreast.commands.shared import values

    dataset = theirs.get("dataset_name", "custom" if "prompts" in given else "random")
    if dataset not in ("random", "sharegpt", "custom") or (dataset == "random") == ("prompts" in given):
        raise UsageError("--dataset-name takes random, or sharegpt or custom with --dataset-path.")
    if shared := theirs.get("random_prefix_len"):  # theirs comes on top of the input
        lengths = values.words(given.get("input_len", 1024), "input length")
        given |= {"prefix_len": shared, "input_len": [shared + values.count(one, "An input length") for one in lengths]}
    # ATOM's default of 1, which vLLM refuses, means no range.
    if (spread := theirs.get("random_range_ratio", 0)) not in (0, 1):
        given["length_range"] = f"{1 - spread:g}:{1 + spread:g}"
    if sampling := {name: theirs[name] for name in (*_SAMPLING, *_WHOLE) if name in theirs}:
        rest = given.get("extra_body", "{}").strip().removeprefix("{").lstrip()
        given["extra_body"] = json.dumps(sampling)[:-1] + ("" if rest.startswith("}") else ",") + rest


def _exporter(theirs: dict[str, Any]) -> Callable[[abreast.Run], None]:
    from abreast.commands.load import vllm_json
    from abreast.common.files import check_folder

    folder, name = Path(theirs.get("result_dir", ".")), theirs.get("result_filename")
    check_folder((folder / name).parent if name else folder)
    return lambda run: vllm_json.save(run, folder, name, bool(theirs.get("append_result")))

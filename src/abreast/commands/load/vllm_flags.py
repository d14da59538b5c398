"""The flags of `vllm bench serve`. Each one keeps the meaning that it has in vLLM 0.36, or is refused with advice."""

from typing import Annotated, Any

import typer

from abreast.common.errors import UsageError

type Options = dict[str, Any]

SAMPLING_FLOATS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
SAMPLING_INTEGERS = ("top_k", "logprobs", "best_of")
_TEXTS = (
    *("base_url", "host", "port", "backend", "endpoint_type", "served_model_name", "ready_check_timeout_sec"),
    *("max_concurrency", "num_prompts", "request_rate", "num_warmups", "chat_template_kwargs"),
    *("label", "result_dir", "result_filename", "metric_percentiles", "dataset_name", "dataset_path"),
    *("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len", "random_batch_size"),
    *("random_mm_base_items_per_request", "random_mm_num_mm_items_range_ratio", "random_mm_limit_mm_per_prompt"),
    *("random_mm_bucket_config", "sharegpt_output_len", "custom_output_len", "spec_bench_output_len"),
    *("prefix_repetition_prefix_len", "prefix_repetition_suffix_len", "prefix_repetition_num_prefixes"),
    *("prefix_repetition_output_len", "timed_trace_sec_multiplier"),
)
_SWITCHES = (
    *("save_result", "append_result", "save_detailed", "ignore_eos", "no_oversample", "disable_shuffle"),
    *("use_chat_template", "skip_chat_template"),
)
# These ask for what abreast does anyway, or concern only vLLM's own client.
_HARMLESS_TEXTS = ("percentile_metrics", "tokenizer_mode", "request_id_prefix", "timed_trace_chunk_hash_size")
_HARMLESS_SWITCHES = (
    *("disable_tqdm", "trust_remote_code", "skip_tokenizer_init", "enable_multimodal_chat", "self_timed"),
    "custom_ensure_client_side_data",
)

SAVE_AS_JSONL = "Save the requests as JSONL with `prompt` or `messages`, and give --prompts FILE."
_SEE_THE_PAGE = "Give -o report.html for the charts, and --save-requests FILE for each request's figures."
_REFUSED_TEXTS = {
    **dict.fromkeys(
        ("lora_modules", "lora_assignment"), "Name one adapter with --model, or each in a prompt's `model`."
    ),
    **dict.fromkeys(
        ("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"),
        "Measure each rate by itself with --rate 1,2,4, or search with --slo and --find-capacity.",
    ),
    **dict.fromkeys(("hf_name", "hf_split", "hf_subset", "hf_output_len", "bfcl_categories"), SAVE_AS_JSONL),
    **dict.fromkeys(("blazedit_min_distance", "blazedit_max_distance", "spec_bench_category"), SAVE_AS_JSONL),
    **dict.fromkeys(("asr_min_audio_len_sec", "asr_max_audio_len_sec", "random_mm_video_encode_fps"), SAVE_AS_JSONL),
    **dict.fromkeys((f"speed_bench_{end}" for end in ("dataset_subset", "output_len", "category")), SAVE_AS_JSONL),
    **dict.fromkeys(
        (f"timed_trace_label_{end}" for end in ("timestamp", "input_length", "output_length", "hash_ids")),
        "Name the trace's keys timestamp, input_length, output_length and hash_ids.",
    ),
    "probe_request_rate": "Run a second `abreast load` at that --rate, with --input-len 1 --output-len 1.",
    "timeline_itl_thresholds": _SEE_THE_PAGE,
}
_REFUSED_SWITCHES = {
    "profile": "Start and stop the server's profiler yourself.",
    "use_beam_search": """Give --extra-body '{"use_beam_search": true}'.""",
    "no_reranker": "Test the embedding model with --endpoint embeddings and --batch-size.",
    "no_self_timed": "Change the trace's pace with --speed, or give its mean lengths with --lengths.",
    **dict.fromkeys(("plot_timeline", "plot_dataset_stats"), _SEE_THE_PAGE),
}

TYPES: dict[str, Any] = {
    **dict.fromkeys((*_TEXTS, *_HARMLESS_TEXTS, *_REFUSED_TEXTS), str | None),
    **dict.fromkeys(SAMPLING_FLOATS, float | None),
    **dict.fromkeys(SAMPLING_INTEGERS, int | None),
    **dict.fromkeys((*_SWITCHES, *_HARMLESS_SWITCHES, *_REFUSED_SWITCHES), bool),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


HIDDEN_OPTIONS = {
    name: Annotated[annotation, typer.Option(*dict.fromkeys([flag(name), f"--{name}"]), hidden=True)]
    for name, annotation in (TYPES | {"goodput": list[str] | None}).items()  # `abreast.load` takes goodput as it is.
}


def check_supported(vllm: Options) -> None:
    for name, advice in (_REFUSED_TEXTS | _REFUSED_SWITCHES).items():
        if name in vllm:
            raise UsageError(f"{flag(name)} is not supported. {advice}")


def rename(vllm: Options, vllm_name: str, options: Options, name: str, default: object = None) -> None:
    """Give abreast's option the value of vLLM's flag, or else vLLM's default."""
    if vllm_name in vllm and name in options:
        raise UsageError(f"{flag(vllm_name)} and {flag(name)} mean the same. Give one.")
    if (value := vllm.get(vllm_name, default)) is not None:
        options.setdefault(name, value)

"""Translates `--dataset-name` of `vllm bench serve`, with each dataset's flags and defaults, into abreast's options."""

import ast
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from abreast.commands.load.client.records import count_records
from abreast.commands.load.vllm_flags import SAVE_AS_JSONL, Options, flag, rename
from abreast.commands.shared import values
from abreast.common.errors import UsageError

_RANDOM_INPUT_LEN = 1024
_CUSTOM_OUTPUT_LEN = 256
_Ratio = Annotated[float, msgspec.Meta(ge=0, le=1)]


def translate(vllm: Options, options: Options) -> None:
    """Add the options that describe the prompts. vLLM ignores the flags of every dataset but the chosen one."""
    if "dataset_name" not in vllm and ("dataset_path" in vllm or "prompts" in options):
        rename(vllm, "dataset_path", options, "prompts")
        for name in ("sharegpt_output_len", "custom_output_len", "random_output_len"):
            rename(vllm, name, options, "output_len")
        return
    name = vllm.get("dataset_name", "random")
    if name not in _DATASETS:
        advice = "Replay it with --trace FILE." if name == "burstgpt" else SAVE_AS_JSONL
        raise UsageError(f"--dataset-name takes {', '.join(_DATASETS)}, and not {name!r}. {advice}")
    has_file = "dataset_path" in vllm or "prompts" in options
    if has_file != (name in _FILE_DATASETS):
        raise UsageError(f"--dataset-name {name} {'takes no' if has_file else 'needs a'} --dataset-path.")
    _DATASETS[name](vllm, options)
    if name not in _FORCED_DATASETS and "ignore_eos" not in vllm:
        options["no_force_length"] = True


def has_chat_template(vllm: Options) -> bool:
    """Return whether the other tool's client would put the prompts into the model's chat template."""
    is_templated = vllm.get("dataset_name") in ("custom", "spec_bench") and "skip_chat_template" not in vllm
    return is_templated or "use_chat_template" in vllm


def request_count(vllm: Options, options: Options, prompts: str) -> str:
    """Return `--requests` for vLLM's number of prompts, which may stand for a whole file or for texts in batches."""
    wants_all = prompts in ("0", "-1")
    if "prompts" in options and (wants_all or "no_oversample" in vllm):
        if vllm.get("dataset_name") == "sharegpt":
            raise UsageError(
                "How many of ShareGPT's prompts are used depends on the tokenizer. Give only --num-prompts N, "
                "no larger than the file; a repeat gets fresh words in front."
            )
        in_file = count_records(Path(options["prompts"]))
        return str(in_file if wants_all else min(in_file, values.count(prompts, "--num-prompts")))
    if "random_batch_size" in vllm and "batch_size" in options:
        batch_size = values.count(options["batch_size"], "--random-batch-size")
        return str(math.ceil(values.count(prompts, "--num-prompts") / batch_size))
    return prompts


def _count(vllm: Options, name: str, default: int, least: int = 0) -> int:
    return values.count(vllm.get(name, default), flag(name), least)


def _random(vllm: Options, options: Options) -> None:
    rename(vllm, "random_input_len", options, "input_len")
    rename(vllm, "random_output_len", options, "output_len")
    rename(vllm, "random_batch_size", options, "batch_size")
    if prefix_len := _count(vllm, "random_prefix_len", 0):  # vLLM adds the prefix to the input; abreast counts it in.
        input_lens = values.words(options.get("input_len", _RANDOM_INPUT_LEN), "input length")
        options["input_len"] = [prefix_len + values.count(length, "An input length") for length in input_lens]
        options["prefix_len"] = prefix_len
    if "random_range_ratio" in vllm and (length_range := _length_range(vllm)):
        options["length_range"] = length_range


def _length_range(vllm: Options) -> str | None:
    """For R, vLLM draws from 1 - R to 1 + R times a length. SGLang, InferenceX and ATOM draw from R to 1 times it."""
    ratio = _range_ratio(vllm["random_range_ratio"])
    if ratio == 1:  # vLLM refuses this, and for the others it means no range.
        return None
    length_range = f"{1 - ratio:g}:{1 + ratio:g}"
    is_other_tool = vllm.get("backend") in ("sglang", "lmdeploy") or "use_chat_template" in vllm
    if is_other_tool:
        raise UsageError(
            f"--random-range-ratio has two meanings. For that of SGLang and InferenceX, give --length-range "
            f"{ratio or 0.001:g}. For vLLM's, give --length-range {length_range}."
        )
    if not ratio:
        return None
    print(
        f"abreast: As in vLLM, lengths are drawn from {1 - ratio:.0%} to {1 + ratio:.0%} of those named. "
        f"If the script was written for SGLang or InferenceX, give --length-range {ratio:g} instead.",
        file=sys.stderr,
    )
    return length_range


def _range_ratio(text: str) -> float:
    try:
        ratios = msgspec.json.decode(text, type=dict[str, _Ratio]) if "{" in text else None
        if ratios is None:
            return float(msgspec.convert(float(text), _Ratio))
    except ValueError, msgspec.DecodeError:
        raise UsageError(f"--random-range-ratio cannot be {text!r}. Give a number from 0 to 1.") from None
    if ratios.keys() != {"input", "output"} or ratios["input"] != ratios["output"]:
        raise UsageError("--random-range-ratio takes one ratio for both lengths. For any others, give --trace FILE.")
    return ratios["input"]


def _random_images(vllm: Options, options: Options) -> None:
    _random(vllm, options)
    try:
        buckets = ast.literal_eval(vllm.get("random_mm_bucket_config", "{}"))
        [(height, width, frames)] = [bucket for bucket, probability in buckets.items() if probability]
        is_fixed = frames == 1 and not float(vllm.get("random_mm_num_mm_items_range_ratio", 0))
        limit = int(msgspec.json.decode(vllm.get("random_mm_limit_mm_per_prompt", "{}")).get("image", 255))
    except ValueError, SyntaxError, TypeError, AttributeError, msgspec.DecodeError:
        is_fixed = False
    if not is_fixed:
        raise UsageError(
            "--dataset-name random-mm needs a fixed number of images of one size, as in --random-mm-bucket-config "
            "'{(256, 256, 1): 1.0}'. Or give --images N and --image-size WxH."
        )
    options["images"] = min(limit, _count(vllm, "random_mm_base_items_per_request", 1))
    options["image_size"] = f"{width}x{height}"


def _prefix_repetition(vllm: Options, options: Options) -> None:
    prefix_len = _count(vllm, "prefix_repetition_prefix_len", 256)
    options["input_len"] = prefix_len + _count(vllm, "prefix_repetition_suffix_len", 256, least=1)
    options["prefix_len"] = prefix_len
    rename(vllm, "prefix_repetition_num_prefixes", options, "prefixes", 10)
    rename(vllm, "prefix_repetition_output_len", options, "output_len")


def _shuffled_file(vllm: Options, options: Options) -> None:
    rename(vllm, "dataset_path", options, "prompts")
    options["shuffle"] = "disable_shuffle" not in vllm


def _sharegpt(vllm: Options, options: Options) -> None:
    _shuffled_file(vllm, options)
    rename(vllm, "sharegpt_output_len", options, "output_len")
    options["vllm_sharegpt"] = True


def _custom(vllm: Options, options: Options) -> None:
    _shuffled_file(vllm, options)
    rename(vllm, "custom_output_len", options, "output_len", _CUSTOM_OUTPUT_LEN)
    if options["output_len"] in ("-1", ["-1"]):  # The file then gives each length.
        del options["output_len"]


def _spec_bench(vllm: Options, options: Options) -> None:
    _shuffled_file(vllm, options)
    rename(vllm, "spec_bench_output_len", options, "output_len", _CUSTOM_OUTPUT_LEN)


def _timed_trace(vllm: Options, options: Options) -> None:
    rename(vllm, "dataset_path", options, "trace")
    options["trace_unit"] = "s"
    seconds_per_unit = values.positive(vllm.get("timed_trace_sec_multiplier", 1), "--timed-trace-sec-multiplier")
    options["speed"] = values.positive(options.get("speed", 1), "--speed") / seconds_per_unit


_DATASETS: dict[str, Callable[[Options, Options], None]] = {
    "random": _random,
    "random-mm": _random_images,
    "random-rerank": _random,
    "prefix_repetition": _prefix_repetition,
    "sharegpt": _sharegpt,
    "custom": _custom,
    "custom_image": _custom,
    "spec_bench": _spec_bench,
    "timed_trace": _timed_trace,
}
_FILE_DATASETS = ("sharegpt", "custom", "custom_image", "spec_bench", "timed_trace")
_FORCED_DATASETS = ("random", "random-mm", "timed_trace")  # vLLM turns --ignore-eos on for these.

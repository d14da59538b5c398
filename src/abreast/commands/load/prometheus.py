"""Reads the Prometheus metrics of vLLM, SGLang and llama.cpp under one set of names."""

import math
import re
from collections import defaultdict
from statistics import fmean

WAITING = "server.waiting"
RUNNING = "server.running"
KV_CACHE_USAGE = "server.kv_cache_usage"
PREEMPTIONS = "server.preemptions"
PREFIX_HIT_RATE = "server.prefix_hit_rate"
SPECULATIVE_ACCEPTANCE = "server.speculative_acceptance"

GAUGES = (WAITING, RUNNING, KV_CACHE_USAGE, PREFIX_HIT_RATE, SPECULATIVE_ACCEPTANCE)
"""The figures that an engine may report as they are at this moment. All others are counters, which only grow."""

SHARES_OF_COUNTERS = {
    PREFIX_HIT_RATE: ("cached tokens", "prompt tokens"),
    SPECULATIVE_ACCEPTANCE: ("accepted tokens", "draft tokens"),
}
"""The shares that follow from how much two counters grew."""

_NAMES = {
    "vllm:num_requests_waiting": WAITING,
    "vllm:num_requests_running": RUNNING,
    "vllm:kv_cache_usage_perc": KV_CACHE_USAGE,  # Despite its name, 1 means full.
    "vllm:gpu_cache_usage_perc": KV_CACHE_USAGE,  # its name in older versions
    "vllm:num_preemptions_total": PREEMPTIONS,
    "vllm:prefix_cache_hits_total": "cached tokens",
    "vllm:prefix_cache_queries_total": "prompt tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted tokens",
    "vllm:spec_decode_num_draft_tokens_total": "draft tokens",
    "sglang:num_queue_reqs": WAITING,
    "sglang:num_running_reqs": RUNNING,
    "sglang:token_usage": KV_CACHE_USAGE,
    "sglang:num_retracted_requests_total": PREEMPTIONS,
    "sglang:cached_tokens_total": "cached tokens",
    "sglang:prompt_tokens_total": "prompt tokens",
    "sglang:spec_accept_rate": SPECULATIVE_ACCEPTANCE,
    "llamacpp:requests_deferred": WAITING,
    "llamacpp:requests_processing": RUNNING,
    "llamacpp:kv_cache_usage_ratio": KV_CACHE_USAGE,  # only in older versions
    "llamacpp:spec_decode_num_accepted_tokens_total": "accepted tokens",
    "llamacpp:spec_decode_num_draft_tokens_total": "draft tokens",
}
_AVERAGED = (KV_CACHE_USAGE, SPECULATIVE_ACCEPTANCE)  # over a server's engines; the others are added up

# One search skips the histograms, which are most of the text, so reading holds the interpreter only briefly. Some
# exporters write an underscore in place of the colon.
_NAME_PATTERN = "|".join(name.replace(":", "[:_]") for name in _NAMES)
_SAMPLE = re.compile(rf"\n({_NAME_PATTERN})(?:[ \t]*\{{(.*)\}}|[ \t])[ \t]*(\S+)")
# SGLang repeats a total for each priority, and the ranks that share one scheduler's requests each report them.
_PART_OF_A_TOTAL = re.compile(r'\bpriority="-?\d')
_SHARED_RANK = re.compile(r'\b(tp|pp|moe_ep)_rank="\d*",?')

Figures = dict[str, float]


def parse(text: str) -> Figures:
    """Return the known figures in the text of `/metrics`, each for the whole server."""
    by_name: defaultdict[str, dict[str, float]] = defaultdict(dict)  # and then by the engine's labels
    for name, labels, number in _SAMPLE.findall(f"\n{text}"):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value) and value >= 0 and not _PART_OF_A_TOTAL.search(labels):
            engines = by_name[_NAMES[re.sub("[:_]", ":", name, count=1)]]
            engine = _SHARED_RANK.sub("", labels)
            engines[engine] = max(value, engines.get(engine, 0.0))
    return {name: (fmean if name in _AVERAGED else sum)(engines.values()) for name, engines in by_name.items()}

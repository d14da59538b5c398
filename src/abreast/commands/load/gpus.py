"""Works out how many GPUs each server has, from `--gpus`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.commands.shared import values
from abreast.common.errors import UsageError

# The flags with which vLLM, SGLang, TensorRT-LLM and TGI spread a model over GPUs.
_PARALLEL_SIZE = re.compile(
    r"(?<!\S)(?:--?(?:tp|pp|dp)(?:[-_]size)?|--(?:tensor|pipeline|data)[-_]parallel[-_]size|--num-shard)[= ]+(\d+)"
)


def gpus_by_server(given: Any, names: Sequence[str], commands: Mapping[str, str]) -> dict[str, int]:
    """Return each server's GPUs. `given` is one count for all, a count for each in order, or counts by name."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        given = [f"{name}={count}" for name, count in given.items()]
    items = given if isinstance(given, (list, tuple)) else [given]
    parts = [word.rpartition("=") for item in items for word in values.single_value(item, "--gpus").split(",")]
    given_names = [name.strip() for name, _, _ in parts]
    counts = [values.count(count, "--gpus") for _, _, count in parts]
    if sorted(given_names) == sorted(names):
        by_name = dict(zip(given_names, counts, strict=True))
        return {name: by_name[name] for name in names}
    if not any(given_names) and len(counts) == len(names):
        return dict(zip(names, counts, strict=True))
    if given_names == [""] and len({_parallel_size(command) for command in commands.values()}) <= 1:
        return dict.fromkeys(names, counts[0])
    if len(names) == 1:
        raise UsageError("--gpus takes one count for one server.")
    example = ",".join(f"{name}=N" for name in names)
    raise UsageError(f"--gpus needs a count for each of the {len(names)} servers, in order or as in {example}.")


def _parallel_size(command: str) -> int:
    return math.prod(map(int, _PARALLEL_SIZE.findall(command)))

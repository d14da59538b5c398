"""The limits that a row's outputs must keep: the defaults, and those of `--require`."""

import math
import operator
import re
from typing import NamedTuple

from abreast.common.errors import UsageError
from abreast.worker.models.spec import Task

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "autocast": 5e-2, "int8": 1e-1}
"""The largest relative error that still matches, for each precision."""

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_LIMIT = re.compile(r"\s*(?P<metric>[^<>=\s]+)\s*(?P<sign>[<>]=?)\s*(?P<number>[^%\s]+)\s*(?P<percent>%?)\s*")


class Limit(NamedTuple):
    metric: str
    sign: str
    bound: float

    def allows(self, value: float) -> bool:
        return bool(_COMPARISONS[self.sign](value, self.bound))

    def __str__(self) -> str:
        return f"{self.metric}{self.sign}{self.bound:g}"


DEFAULT_LIMITS: dict[Task, tuple[Limit, ...]] = {
    # A classifier's answer is its top class. The divergence catches scores that are ruined though the order holds.
    "classes": (Limit("top1_agreement", ">=", 0.95), Limit("kl_divergence", "<=", 0.25)),
    # Next tokens are often nearly tied, so the divergence says more. One of 0.05 raises perplexity by about 5%.
    "tokens": (Limit("top1_agreement", ">=", 0.9), Limit("kl_divergence", "<=", 0.05)),
    "embeddings": (Limit("cosine_similarity", ">=", 0.98), Limit("neighbor_agreement", ">=", 0.8)),
}
DEFAULT_LABEL_LIMIT = Limit("accuracy_drop", "<=", 0.02)


def read_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text)
    try:
        bound = float(match["number"]) if match else math.nan
    except ValueError:
        bound = math.nan
    if not match or not math.isfinite(bound):
        raise UsageError(f"require cannot be {text!r}. Write 'top1_agreement>=0.99', in quotes in a shell.")
    return Limit(match["metric"], match["sign"], bound / 100 if match["percent"] else bound)

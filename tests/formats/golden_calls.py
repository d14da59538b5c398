"""The calls whose goldens are in goldens-1-values/, as the first release recorded them."""

import collections
import dataclasses
import decimal
import enum

import numpy as np
import pandas as pd

Colour = enum.Enum("Colour", "red")
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Record:
    value: object
    _cache: object = None


def containers(x):
    rows = [(index, float(x[0]) / 3) for index in range(16)]
    ordered = collections.OrderedDict(b=1, a=Colour.red)
    return Pair(Record(x + 1, x), {"token": "a", "set": {2, 1}, "ordered": ordered, "rows": rows[0], "many": rows})


def tables(x):
    frame = pd.DataFrame({"id": pd.array([1, None], "Int64"), "x": x[:2], "text": ["a", "b"]})
    return frame, frame["x"], decimal.Decimal("1.5"), np.ma.array(x, mask=x > 1)


def large_float16(x):
    return (np.sin(np.arange(70_000)) * x[0]).astype("float16")


CALLS = (containers, tables, large_float16)
INPUT = np.float32([1, 2, 3])

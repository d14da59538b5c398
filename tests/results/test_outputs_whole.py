"""A value is compared whole: its classes, its order and its private state."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import pickle
import random
import re
import threading
import types
import weakref
from pathlib import PurePath

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest
import scipy.sparse

from abreast.commands.golden.storage import entries
from abreast.engine.output_diff import uncompared
from abreast.results import floats
from abreast.results.outputs import Tolerance, differences
from abreast.worker import origins, trees
from abreast.worker.goldens import leaves


def snapshot(value):
    return pickle.loads(pickle.dumps(trees.snapshot({"output": value}, consume=["output"])))


def compare(expected, actual, **tolerance):
    found = differences(snapshot(expected), snapshot(actual), Tolerance(**tolerance))
    return [str(difference) for difference in found]


def golden_leaves(value):
    return leaves.flatten(snapshot(value).parts, are_results=True, version=2)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("_value", "unset")

    def __init__(self, value):
        self._value = value


class Reduced:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Reduced, (self.value,)


class Tagged(list):
    def __init__(self, tag):
        self.tag = tag


class TaggedDict(dict):
    def __init__(self, tag):
        self._tag = tag


class Model(pydantic.BaseModel):
    value: object


@attrs.define
class Attrs:
    _value: object


@dataclasses.dataclass
class Add:
    a: object
    _b: object = None


@dataclasses.dataclass
class Sub:
    a: object
    _b: object = None


Colour = enum.Enum("Colour", "red green")
Range = collections.namedtuple("Range", "low high")
SwappedRange = collections.namedtuple("Range", "high low")

LEAVES = [
    lambda n: n,
    lambda n: 2**80 + n,
    lambda n: 0.1 + n,
    lambda n: complex(1, n),
    lambda n: bool(n),
    lambda n: [True, 1][n],
    lambda n: [None, 0][n],
    lambda n: "a" * 200 + str(n),
    lambda n: bytes([n]),
    lambda n: bytearray([n]),
    lambda n: {"a", n},
    lambda n: frozenset({(1, n)}),
    lambda n: range(3 + n),
    lambda n: collections.deque(maxlen=1 + n),
    lambda n: collections.defaultdict([int, list][n]),
    lambda n: Plain(hook=lambda factor=n: factor),
    lambda n: Plain(hook=lambda *, factor=n: factor),
    lambda n: array.array("i", [n]),
    lambda n: list(Colour)[n],
    lambda n: decimal.Decimal(n),
    lambda n: PurePath(str(n)),
    lambda n: datetime.datetime(2020, 1, 1, fold=n),
    lambda n: re.compile("a", re.IGNORECASE * n),
    lambda n: ValueError(n),
    lambda n: [int, float][n],
    lambda n: random.Random(n),
    lambda n: np.random.default_rng(n),
    lambda n: [list, tuple][n]("ab"),
    lambda n: [Add, Sub][n](1, 2),
    lambda n: [Range, SwappedRange][n](1, 2),
    lambda n: collections.OrderedDict([("a", 1), ("b", 2)][:: 1 - 2 * n]),
    lambda n: np.float32([1, 2 + n]),
    lambda n: np.zeros((2, 3) if n else (3, 2)),
    lambda n: np.zeros(2, ["int32", "int64"][n]),
    lambda n: np.array(["a", str(n)]),
    lambda n: np.array([n], "datetime64[ns]"),
    lambda n: np.array([1], ["timedelta64[s]", "timedelta64[h]"][n]),
    lambda n: np.zeros(1, [("ab"[n], "f4")]),
    lambda n: np.ma.array([0.0, 0.0], mask=[0, n]),
    lambda n: scipy.sparse.eye(2, k=n),
    lambda n: pd.Series([10**12 + n, None], dtype="Int64"),
]
"""Each makes a value for 0, and a different one for 1."""

CONTAINERS = [
    lambda part, other: [other, part],
    lambda part, other: (part, other),
    lambda part, other: {"a": part, 1: other},
    lambda part, other: collections.deque([part]),
    lambda part, other: collections.defaultdict(list, a=part),
    lambda part, other: collections.UserDict(a=part),
    lambda part, other: types.MappingProxyType({"a": part}),
    lambda part, other: types.SimpleNamespace(_a=part),
    lambda part, other: Range(other, part),
    lambda part, other: Plain(a=other, _b=part),
    lambda part, other: {Plain(a=part): other},
    lambda part, other: Plain(hook=lambda: part),
    lambda part, other: Slotted(part),
    lambda part, other: Reduced(part),
    lambda part, other: Tagged([part]),
    lambda part, other: TaggedDict([part]),
    lambda part, other: Model(value=part),
    lambda part, other: Attrs(part),
    lambda part, other: Add(other, part),
    lambda part, other: [(index, part if index == 7 else None) for index in range(16)],
]


def build(seed, change):
    draw = random.Random(seed)
    value = LEAVES[seed % len(LEAVES)](change)
    for _ in range(draw.randrange(5)):
        value = draw.choice(CONTAINERS)(value, draw.choice(LEAVES)(0))
    return value


@pytest.mark.full
def test_a_change_to_any_part_of_a_nested_value_shows():
    for seed in range(10 * len(LEAVES)):
        first, again, changed = (snapshot(build(seed, change)) for change in (0, 0, 1))
        assert first.opaque == (), seed
        assert not any(differences(first, again, Tolerance())), seed
        assert any(differences(first, changed, Tolerance())), seed
        stored, again, changed = (leaves.flatten(it.parts, True, version=2) for it in (first, again, changed))
        assert stored == again, seed
        assert leaves.mismatches(stored, changed) or entries.value_differences(stored, changed, {}), seed


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (Add(1, 2), Sub(1, 2), "Sub, expected Add"),
        (Plain(_rows=[1]), Plain(_rows=[2]), "output['_rows'][0]: 2, expected 1"),
        (Plain(a=1), Plain(a=1, b=2), "has the extra key 'b'"),
        (Range(1, 2), SwappedRange(1, 2), "Range(high, low), expected Range(low, high)"),
        (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1), "order of output: 'b' comes before 'a'"),
        (Plain(_api_key="hunter2"), Plain(_api_key="hunter3"), "output['_api_key']: from position 6: a credential"),
    ],
)
@pytest.mark.parametrize("same_dtype", [True, False])
def test_sides_and_variants_differ(expected, actual, message, same_dtype):
    assert compare(expected, actual, same_dtype=same_dtype)[0].startswith(message)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([1, 2], (1, 2)),
        (Range(1, 2), (1, 2)),
        ([1, 2], range(1, 3)),
        ([True], [1]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"values": 1}, collections.Counter(values=1)),
        ({"a": 1, "_b": 2}, Add(1, 2)),
        (np.arange(3.0), pd.Series([0, 1, 2], dtype="Int64")),
    ],
)
def test_only_variants_may_differ_in_their_containers(expected, actual):
    assert compare(expected, actual)
    assert compare(expected, actual, same_dtype=False) == []


def tangled(is_shared):
    """Return an object with all that differs between two processes, and does not matter."""
    row = [1.0, 2.0]
    node = Plain(rows=[row, row if is_shared else row[:]], lock=threading.Lock(), missing=object())
    child = Plain(parent=node, weak_parent=weakref.ref(node), hook=lambda: row, bound=functools.partial(max, 1))
    node.children = {child}
    node.by_id = {id(child): child}
    node.by_object = {child: 1}
    node.identity = id(node)
    node.text = repr(node)
    node.names = set(["a", "b", 0, 8][:: 1 if is_shared else -1])
    vars(node).update(dict.fromkeys("xy" if is_shared else "yx"))
    return node


def test_addresses_cycles_sharing_and_hooks_raise_no_alarm():
    first, second = tangled(True), tangled(False)
    assert compare(first, second) == []
    assert snapshot(first).opaque == ()
    assert uncompared(snapshot(first), snapshot(second)) == []
    assert golden_leaves(first) == golden_leaves(second)


def test_the_folders_of_the_sides_raise_no_alarm(monkeypatch):
    def on_side(folder):
        monkeypatch.setattr(origins, "side_finder", lambda: types.SimpleNamespace(rules={"paths": [folder]}))
        return snapshot([folder, PurePath(folder, "a.txt"), {f"{folder}/b": f"Read {folder}/c."}])

    assert on_side("/base/src") == on_side("/head/src")


@pytest.mark.parametrize(
    ("expected", "actual", "reason"),
    [
        (Plain(a=1), Plain(a=1, _cache={}), "only one side has the private attribute '_cache'"),
        (Plain(hook=min), Plain(hook=max), "the function max has replaced min"),
        ([Plain(hook=min)] * 20, [Plain(hook=max)] * 20, "the function max has replaced min"),
    ],
)
def test_another_build_is_neither_equal_nor_wrong(expected, actual, reason):
    assert compare(expected, actual) == []
    assert reason in uncompared(snapshot(expected), snapshot(actual))[0]


def test_a_new_private_attribute_does_not_hide_a_wrong_value():
    assert compare(Plain(a=1), Plain(a=2, _cache={})) == ["output['a']: 2, expected 1"]


def test_what_cannot_be_read_is_named():
    class Refusing:
        def __getstate__(self):
            raise KeyError

    stream = iter([1])
    assert snapshot([Refusing(), len, Plain(stream=stream)]).opaque == (
        "Refusing",
        "builtin_function_or_method",
        "list_iterator",
    )
    assert list(stream) == [1]


def test_a_graph_with_very_many_paths_is_cut_short(monkeypatch):
    monkeypatch.setattr(trees, "_MAX_REPEATED_ITEMS", 1000)
    value = []
    for _ in range(60):
        value = [value, value]
    assert trees.snapshot({"output": value}).opaque == ("list",)


def test_an_iterator_is_compared_by_its_items(monkeypatch):
    def refilled(last):
        buffer = np.zeros(1)
        for buffer[0] in (1, last):
            yield buffer

    assert compare(map(abs, [1, -2]), (n for n in [1, 2])) == []
    assert compare(refilled(2), refilled(3))[0].startswith("output[1]: max error 1")
    assert compare(iter([1]), (1 // n for n in [1, 0])) == ["2 items, expected 1"]
    monkeypatch.setattr(trees, "_MAX_ITERATOR_ITEMS", 5)
    assert snapshot(itertools.count()).opaque == ("iterator that is too long or too slow to finish",)
    assert compare(itertools.count(), iter(range(5))) == []
    assert compare(itertools.count(), itertools.count(1))


@pytest.mark.parametrize("row", [lambda n, x: (x, -x), lambda n, x: (n, str(n), x), lambda n, x: Plain(x=x)])
def test_many_rows_are_compared_as_columns(row, monkeypatch):
    calls = []
    failing_elements = floats.failing_elements
    monkeypatch.setattr(floats, "failing_elements", lambda *args: calls.append(1) or failing_elements(*args))
    expected = [None, *(row(n, n / 7) for n in range(1, 500))]
    actual = [None, *(row(n, n / 7 * (1 + 1e-15) + (n == 123)) for n in range(1, 500))]
    assert re.match(r"output\[\*\]\[.+\]: max error 1 at \[123\]", compare(expected, actual)[0])
    assert len(calls) <= 2
    assert len(golden_leaves(expected[1:])) <= 4

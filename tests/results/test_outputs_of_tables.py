"""Tables differ exactly when their own library says so."""

import datetime
import decimal
import itertools

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest

from abreast.results.outputs import Tolerance, differences
from abreast.worker import trees

BIG = 1_700_000_000_000_000_000
DAYS = pd.date_range("2020-01-01", periods=2)


def pandas_frames():
    columns = [
        *([1, 2], [1, 3], [1.0, 2.0], [1.0, np.nan], [True, False], ["a", "b"], ["a", None], [[1], [2]], [[1], [3]]),
        *(pd.array(values, "Int64") for values in ([1, 2], [BIG, None], [BIG + 1, None], [BIG, 0])),
        *(pd.array([1, None], dtype) for dtype in ("Int32", "Float64", "boolean", "int64[pyarrow]", "string")),
        *(
            pd.Categorical(["a", "b"], list(names), ordered)
            for names in ("ab", "ba", "abc")
            for ordered in (False, True)
        ),
        *(DAYS, DAYS.as_unit("s"), DAYS.as_unit("ns"), DAYS.as_unit("ns") + pd.Timedelta(1), DAYS - DAYS[0]),
        *(DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"), DAYS.to_period("D")),
        *(pd.interval_range(0, 2, closed=side) for side in ("left", "right")),
        pd.arrays.SparseArray([1, 2]),
    ]
    indexes = [[1, 0], pd.Index([0, 1], name="i"), DAYS, list(DAYS), DAYS.tz_localize("UTC")]
    indexes += [pd.MultiIndex.from_arrays([[0, 0], [1, 2]], names=list(names)) for names in ("ij", "ik")]
    frame = pd.DataFrame({"a": [1, 2]})
    return [
        *(pd.DataFrame({"a": column}) for column in columns),
        *(frame.set_axis(index) for index in [[0, 1], *indexes]),
        frame.rename_axis(columns="c"),
        frame.set_flags(allows_duplicate_labels=False),
        *(pd.DataFrame([[1, 1]], columns=names) for names in (["a", "b"], ["b", "a"], ["a", "a"], [0, 1])),
    ]


def polars_frames():
    day = datetime.datetime(2020, 1, 1)
    columns = [
        *map(pl.Series, ([BIG, None], [BIG + 1, None], [BIG, 0], [np.nan], [True], [False], [[1]], [[2]], [{"x": 1}])),
        *(pl.Series([1], dtype=dtype) for dtype in (pl.Int32, pl.Int128, pl.Float32, pl.Date, pl.Duration, pl.Time)),
        *(pl.Series(["a"], dtype=dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(["a", "b"]), pl.Enum(["a"]))),
        *(pl.Series([day]).dt.replace_time_zone(zone) for zone in (None, "UTC")),
        *(pl.Series([ticks]).cast(pl.Datetime("ns")) for ticks in (BIG, BIG + 1)),
        *(pl.Series([[ticks]]).cast(pl.List(pl.Datetime("ns"))) for ticks in (BIG, BIG + 1)),
        pl.Series([None], dtype=pl.Float64),
        pl.Series([decimal.Decimal("1.5")]),
    ]
    frames = [pl.DataFrame({"a": column}) for column in columns]
    return [*frames, pl.DataFrame({"a": [1], "b": [1]}), pl.DataFrame({"b": [1], "a": [1]})]


def arrow_tables():
    columns = [
        *([BIG, None], [BIG + 1, None], [BIG, 0], [1.5], [True], ["a"], [[1]], [[2]], [{"x": 1}]),
        pa.chunked_array([[BIG], [0]]),
        pa.array([7, BIG, 0])[1:],
        pa.array(["a"]).dictionary_encode(),
        *(pa.array([1, None], dtype) for dtype in (pa.int32(), pa.date32(), pa.time32("s"), pa.float16())),
        *(pa.array([ticks], pa.timestamp("ns", zone)) for ticks in (BIG, BIG + 1) for zone in (None, "UTC")),
        *(pa.DictionaryArray.from_arrays([names.index("a")], list(names), ordered=True) for names in ("ab", "ba")),
    ]
    required = pa.schema([pa.field("a", pa.float64(), nullable=False)])
    return [*(pa.table({"a": column}) for column in columns), pa.table({"a": [1.5]}, required), pa.table({"b": [1.5]})]


def assert_arrow_equal(first, second):
    assert first.equals(second)


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "assert_equal"),
    [
        (pandas_frames, lambda first, second: pd.testing.assert_frame_equal(first, second, check_exact=True)),
        (polars_frames, polars.testing.assert_frame_equal),
        (arrow_tables, assert_arrow_equal),
    ],
)
def test_tables_differ_when_their_library_says_so(make, assert_equal):
    firsts, seconds = ([(table, trees.snapshot({"output": table})) for table in make()] for _ in range(2))
    assert {snapshot.opaque for _, snapshot in firsts} == {()}
    for (first, expected), (second, actual) in itertools.product(firsts, seconds):
        try:
            assert_equal(first, second)
            is_equal = True
        except AssertionError:
            is_equal = False
        assert any(differences(expected, actual, Tolerance())) != is_equal, (first, second)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_floats_in_a_table_get_a_tolerance(table):
    def compare(value):
        snapshots = [trees.snapshot({"output": table({"x": [number, None]})}) for number in (0.3, value)]
        return list(map(str, differences(*snapshots, Tolerance())))

    assert compare(0.1 + 0.2) == []
    assert compare(0.4)[0].startswith("output['data']['x']")


def test_a_query_that_has_not_run_cannot_be_compared():
    assert trees.snapshot({"output": pl.LazyFrame({"a": [1]})}).opaque == ("LazyFrame",)

"""Takes apart the tables and columns of pandas, polars and Arrow, keeping all that those libraries compare."""

import sys
from collections.abc import Sequence
from typing import Any

from abreast.worker.nodes import VALUES, Fields
from abreast.worker.tensors import is_instance


def take_apart(value: Any) -> Fields | None:
    """Return the parts of a table, a column or an index, and None for any other value."""
    for base in type(value).__mro__:
        if reader := _READERS.get(base.__module__.partition(".")[0]):
            return reader(value)
    return None


def _column(dtype: object, values: Any, missing: Any = None) -> Fields:
    """Return a column. Where `missing` is true, `values` must hold zero."""
    if missing is not None and missing.any():
        return Fields(f"{dtype} column", {"missing": missing, "present": values})
    return Fields(f"{dtype} column", {VALUES: values})


def _by_name(names: Sequence[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    """Return columns by their names, or by their positions if the names would not do as keys."""
    has_plain_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return dict(zip(names, columns, strict=True)) if has_plain_names else dict(enumerate(columns))


def _pandas(value: Any) -> Fields | None:
    kind = type(value).__name__
    if is_instance(value, "pandas", "DataFrame"):
        data = _by_name(list(value.columns), [_pandas_column(column) for _, column in value.items()])
        flags = {"allows_duplicate_labels": value.flags.allows_duplicate_labels}
        return Fields(kind, {"columns": value.columns, "index": value.index, "data": data, **flags})
    if is_instance(value, "pandas", "Series"):
        flags = {"allows_duplicate_labels": value.flags.allows_duplicate_labels}
        return Fields(kind, {"name": value.name, "index": value.index, VALUES: _pandas_column(value), **flags})
    if is_instance(value, "pandas", "MultiIndex"):
        return Fields(kind, {"levels": [value.get_level_values(level) for level in range(value.nlevels)]})
    if is_instance(value, "pandas", "Index"):
        # The class follows from the dtype, except for a RangeIndex, which pandas takes to equal its integers.
        frequency = getattr(value, "freqstr", None)
        return Fields("Index", {"name": value.name, "freq": frequency, VALUES: _pandas_column(value)})
    if is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return _pandas_array(value)
    if is_instance(value, "pandas", "Timestamp") or is_instance(value, "pandas", "Timedelta"):
        return Fields(kind, {VALUES: repr(value)})
    return None


def _pandas_column(column: Any) -> Any:
    return column.to_numpy() if is_instance(column.dtype, "numpy", "dtype") else _pandas_array(column.array)


def _pandas_array(array: Any) -> Fields:
    dtype = array.dtype
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        parts = {"categories": dtype.categories, "ordered": dtype.ordered, "codes": array.codes.astype("int64")}
        return Fields("category column", parts)
    if is_instance(dtype, "pandas", "IntervalDtype"):
        return Fields(f"{dtype} column", {"left": array.left, "right": array.right})
    if is_instance(dtype, "pandas", "SparseDtype"):
        return _column(dtype, array.to_dense())
    if is_instance(dtype, "pandas", "ArrowDtype"):
        return _column(dtype, array.__arrow_array__())
    if hasattr(array, "asi8"):  # These are dates, periods or durations.
        return _column(dtype, array.asi8)
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _column(dtype, array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), array.isna())
    return _column(dtype, array.to_numpy(object, na_value=None).tolist())


def _polars(value: Any) -> Fields | None:
    if is_instance(value, "polars", "DataFrame"):
        data = _by_name(value.columns, [_polars_column(column) for column in value.get_columns()])
        return Fields(type(value).__name__, {"columns": value.columns, "data": data})
    if is_instance(value, "polars", "Series"):
        return Fields(type(value).__name__, {"name": value.name, VALUES: _polars_column(value)})
    if is_instance(value, "polars", "LazyFrame"):
        raise TypeError("A query has no values until it is collected.")
    return None


def _polars_column(column: Any) -> Fields:
    dtype = column.dtype
    fits_numpy = dtype.is_float() or dtype.is_temporal() or (dtype.is_integer() and "128" not in str(dtype))
    if fits_numpy:
        return _column(dtype, column.to_physical().fill_null(0).to_numpy(), column.is_null().to_numpy())
    if dtype.is_nested() and "Categorical" not in str(dtype):  # The codes of categories differ between processes.
        column = column.to_physical()  # Python's own dates would lose nanoseconds.
    return _column(dtype, column.to_list())


def _arrow(value: Any) -> Fields | None:
    if is_instance(value, "pyarrow", "Table") or is_instance(value, "pyarrow", "RecordBatch"):
        names = value.schema.names
        nullable = [field.nullable for field in value.schema]
        data = _by_name(names, value.columns)
        return Fields(type(value).__name__, {"columns": names, "nullable": nullable, "data": data})
    if is_instance(value, "pyarrow", "ChunkedArray") or is_instance(value, "pyarrow", "Array"):
        return _arrow_column(value)
    if is_instance(value, "pyarrow", "Scalar"):
        return Fields(f"{value.type} scalar", {VALUES: value.as_py()})
    return None


def _arrow_column(column: Any) -> Fields:
    arrow = sys.modules["pyarrow"]
    dtype = column.type
    if is_instance(column, "pyarrow", "ChunkedArray"):  # How a column is split into chunks is no part of its value.
        column = column.combine_chunks()
    if arrow.types.is_dictionary(dtype) and dtype.ordered:
        return Fields(f"{dtype} column", {"categories": column.dictionary, "decoded": column.dictionary_decode()})
    if arrow.types.is_temporal(dtype) and not arrow.types.is_interval(dtype):
        column = column.view(f"int{dtype.bit_width}")  # Python's own dates would lose nanoseconds.
    if arrow.types.is_integer(column.type) or arrow.types.is_floating(column.type):
        missing = column.is_null().to_numpy(zero_copy_only=False)
        return _column(dtype, (column.fill_null(0) if column.null_count else column).to_numpy(), missing)
    return _column(dtype, column.to_pylist())


_READERS = {"pandas": _pandas, "polars": _polars, "pyarrow": _arrow}

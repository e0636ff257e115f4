"""Builds Arrow arrays and tables from NumPy arrays and Python lists, by filling their buffers directly.

`pyarrow.array` would do the same, but it imports pandas if that is installed, which takes longer than ingesting a small
dump.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_NUMPY_TYPES = {pa.int32(): np.int32, pa.int64(): np.int64, pa.uint64(): np.uint64, pa.float64(): np.float64}


def from_numpy(values: NDArray[Any], arrow_type: pa.DataType, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Converts numbers or flags to an Arrow array that is NULL wherever `valid` is false."""
    if arrow_type == pa.bool_():
        data = _bitmap(values != 0)
    else:
        data = pa.py_buffer(np.ascontiguousarray(values, _NUMPY_TYPES[arrow_type]))
    return pa.Array.from_buffers(arrow_type, len(values), [_bitmap(valid), data])


def from_floats(values: NDArray[np.float64], arrow_type: pa.DataType) -> pa.Array:
    """Converts floats to an Arrow array in which each NaN becomes NULL."""
    known = ~np.isnan(values)
    if known.all():
        return from_numpy(values, arrow_type)
    return from_numpy(np.where(known, values, 0), arrow_type, known)


def from_list(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    """Converts strings, numbers, flags or lists of them to an Arrow array in which each None becomes NULL."""
    if values and isinstance(values[0], str) and values[0] == values[-1] and values.count(values[0]) == len(values):
        return _repeated(values[0], len(values))
    nulls = values.count(None)
    if nulls == len(values):
        return pa.nulls(nulls, arrow_type)
    valid = np.array([value is not None for value in values], bool) if nulls else None
    if arrow_type == pa.string():
        texts = [value or "" for value in values] if nulls else values
        joined = "".join(texts)
        if not joined.isascii():  # Offsets count bytes, not characters.
            texts = [text.encode(errors="backslashreplace") for text in texts]
        data = pa.py_buffer(joined.encode(errors="backslashreplace"))
        return pa.Array.from_buffers(arrow_type, len(values), [_bitmap(valid), _offsets(texts), data])
    if pa.types.is_list(arrow_type):
        lists = [value or () for value in values]
        items = from_list(list(chain.from_iterable(lists)), arrow_type.value_type)
        return pa.Array.from_buffers(arrow_type, len(values), [_bitmap(valid), _offsets(lists)], children=[items])
    numbers = [value or 0 for value in values] if nulls else values
    return from_numpy(np.array(numbers, _NUMPY_TYPES.get(arrow_type, bool)), arrow_type, valid)


def table_of_rows(schema: pa.Schema, rows: Iterable[Sequence[Any]]) -> pa.Table:
    """Builds a table from rows whose values are in the order of the schema."""
    return table_of_lists(schema, list(zip(*rows, strict=True)) or [()] * len(schema))


def transposed(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    """Returns the columns of rows that have `width` values each."""
    return [list(map(itemgetter(number), rows)) for number in range(width)]


def table_of_lists(schema: pa.Schema, columns: Iterable[Sequence[Any]]) -> pa.Table:
    """Builds a table from a list of values for each field of the schema."""
    arrays = [from_list(column, field.type) for column, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of_columns(schema: pa.Schema, columns: Mapping[str, NDArray[Any]]) -> pa.Table:
    """Builds a table from NumPy columns.

    A missing column is all NULL. Each NaN in a float array, and each 0 in a uint64 (checksum) column, becomes NULL too.
    """
    length = len(next(iter(columns.values())))
    zeros = pa.py_buffer(np.zeros(length, np.int64))  # All missing columns share it, as bitmap and as values.

    def build(field: pa.Field) -> pa.Array:
        if field.name not in columns:
            return pa.Array.from_buffers(field.type, length, [zeros, zeros], length)
        values = columns[field.name]
        if field.type == pa.uint64():
            return from_numpy(values, field.type, values != 0)
        return from_floats(values, field.type) if values.dtype.kind == "f" else from_numpy(values, field.type)

    return pa.Table.from_arrays([build(field) for field in schema], schema=schema)


def _repeated(text: str, count: int) -> pa.Array:
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) * count >= 2**31:
        raise OverflowError("the strings do not fit one Arrow array")
    offsets = np.arange(count + 1, dtype=np.int32) * np.int32(len(encoded))
    return pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(offsets), pa.py_buffer(encoded * count)])


def _bitmap(flags: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(items: Sequence[Sequence[Any]]) -> pa.Buffer:
    """Returns the offsets buffer of a string or list array: where each item begins, and where the last one ends."""
    return pa.py_buffer(np.fromiter(accumulate(map(len, items), initial=0), np.int32, len(items) + 1))

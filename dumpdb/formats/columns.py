"""Builds Arrow arrays straight from buffers.

`pyarrow.array` imports pandas wherever that is installed, which takes longer than ingesting a small dump.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_STORAGE = {pa.int32(): np.int32, pa.int64(): np.int64, pa.uint64(): np.uint64, pa.float64(): np.float64}


def from_numpy(values: NDArray[Any], kind: pa.DataType, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    data = _bits(values != 0) if kind == pa.bool_() else pa.py_buffer(np.ascontiguousarray(values, _STORAGE[kind]))
    return pa.Array.from_buffers(kind, len(values), [_bits(valid), data])


def from_floats(values: NDArray[np.float64], kind: pa.DataType) -> pa.Array:
    """NaN becomes NULL."""
    known = ~np.isnan(values)
    return from_numpy(values, kind) if known.all() else from_numpy(np.where(known, values, 0), kind, known)


def from_list(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    nulls = values.count(None)
    if nulls == len(values):
        return pa.nulls(nulls, kind)
    valid = np.array([value is not None for value in values], bool) if nulls else None
    if kind == pa.string():
        texts = [value or "" for value in values] if nulls else values
        if not (joined := "".join(texts)).isascii():
            texts = [text.encode(errors="backslashreplace") for text in texts]
        data = pa.py_buffer(joined.encode(errors="backslashreplace"))
        return pa.Array.from_buffers(kind, len(values), [_bits(valid), _offsets(texts), data])
    if pa.types.is_list(kind):
        lists = [value or () for value in values]
        items = from_list(list(chain.from_iterable(lists)), kind.value_type)
        return pa.Array.from_buffers(kind, len(values), [_bits(valid), _offsets(lists)], children=[items])
    numbers = [value or 0 for value in values] if nulls else values
    return from_numpy(np.array(numbers, _STORAGE.get(kind, bool)), kind, valid)


def table_of_rows(schema: pa.Schema, rows: Iterable[Sequence[Any]]) -> pa.Table:
    columns = list(zip(*rows, strict=True)) or [()] * len(schema)
    arrays = [from_list(column, field.type) for column, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of_columns(schema: pa.Schema, columns: Mapping[str, NDArray[Any]]) -> pa.Table:
    """A column that is not given is all NULL, and so is each NaN of a float column and each 0 of a hash."""
    length = len(next(iter(columns.values())))

    def build(field: pa.Field) -> pa.Array:
        if field.name not in columns:
            return pa.nulls(length, field.type)
        values = columns[field.name]
        if field.type == pa.uint64():
            return from_numpy(values, field.type, values != 0)
        return from_floats(values, field.type) if values.dtype.kind == "f" else from_numpy(values, field.type)

    return pa.Table.from_arrays([build(field) for field in schema], schema=schema)


def _bits(flags: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(items: Sequence[Sequence[Any]]) -> pa.Buffer:
    return pa.py_buffer(np.fromiter(accumulate(map(len, items), initial=0), np.int32, len(items) + 1))

"""Tables of Python objects, held as NumPy columns so that rows are picked and sorted without a loop in Python."""

import json
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]
_PIECE_ROWS = 1024


def columns_of(count: int, **values: Any) -> Columns:
    """Builds a table of `count` rows. Each keyword gives a list or an array, or one value for all the rows."""
    columns = {name: np.empty(count, object) for name in values}
    for name, column in columns.items():
        column[:] = values[name]
    return columns


def picked(columns: Columns, rows: NDArray[Any] | Sequence[int]) -> Columns:
    """Returns the rows at these positions."""
    return {name: column[rows] for name, column in columns.items()}


def joined(tables: Sequence[Columns]) -> Columns:
    """Concatenates one table or more."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def json_pieces(columns: Columns) -> Iterator[str]:
    """Yields the text that `json.dumps` gives for the list of rows, in pieces that are small enough to stay cached."""
    yield "["
    for start in range(0, len(next(iter(columns.values()))), _PIECE_ROWS):
        texts = [_json_texts(column[start : start + _PIECE_ROWS].tolist()) for column in columns.values()]
        yield from (", [" if start else "[", "], [".join(map(", ".join, zip(*texts, strict=True))), "]")
    yield "]"


def _json_texts(values: list[Any]) -> list[str]:
    """Returns the JSON text of each value. Apart from None, the values are all of one type."""
    if not isinstance(values[0], float) and values.count(values[0]) == len(values):  # 0.0 would equal -0.0.
        return [json.dumps(values[0])] * len(values)
    if str in map(type, values):
        return ["null" if text is None else encode_basestring_ascii(text) for text in values]
    return json.dumps(values)[1:-1].split(", ")


def distinct_in_order(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Returns the position of the first row with each combination of the keys, sorted by the keys."""
    ranks = np.array([_ranks(key.tolist()) for key in keys], np.int64)
    order = np.lexsort(ranks[::-1])
    is_new = np.diff(ranks[:, order], prepend=-1).any(axis=0)
    first: NDArray[np.intp] = order[is_new]
    return first


def _ranks(values: list[Any]) -> NDArray[np.int64]:
    """Returns how many distinct values are smaller than each value."""
    distinct = sorted(dict.fromkeys(values))
    rank_of = dict(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(rank_of.__getitem__, values), np.int64, len(values))

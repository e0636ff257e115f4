"""Tables of Python objects, held as NumPy columns so that rows are picked and sorted without a loop in Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]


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


def rows_of(columns: Columns) -> list[tuple[Any, ...]]:
    """Returns the rows, with their values in the order of the columns."""
    return list(zip(*(column.tolist() for column in columns.values()), strict=True))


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

"""Compares a saved batch with the same rows of today's dataset, to tell whether a fix has changed them.

A batch is given as its *parts*: its arrays, each with the rows on the first axis.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.adapter import NonFinite

Parts = Sequence[NDArray[Any]]

SEARCH_SECONDS = 5
_LEAST_AGREEMENT = 0.8  # Unrelated rows agree in about half of their elements.
_MOST_COMPARED = 1 << 16


def are_identical(saved: Parts, today: Parts) -> bool:
    """Whether two batches hold the same values. A NaN equals a NaN, and a float may have another type today."""
    return len(saved) == len(today) and all(map(_has_same_values, saved, today))


def has_bad_values(parts: Parts) -> bool:
    """Whether a batch holds a NaN or an infinity."""
    return any(map(NonFinite.of_array, parts))


def are_same_rows(saved: Parts, today: Parts) -> bool:
    """Whether today's batch is made from the same samples, although it may be cleaned, scaled or padded differently.

    Otherwise the dataset is random, and a clean step on today's rows would say nothing about the saved ones. The
    largest part decides, since labels may follow from the index alone.
    """
    for part in sorted(saved, key=lambda part: -part.size):
        if others := [other for other in today if other.ndim == part.ndim and other.shape[:1] == part.shape[:1]]:
            return any(_resembles(part, other) for other in others)
    return False


def surviving_keys(
    saved: Parts, keys: Sequence[int], removed: int, size: int, row_at: Callable[[int], Parts]
) -> list[int] | None:
    """Returns today's indices of a batch's rows, in a dataset from which `removed` rows have been filtered out.

    A row that is gone is left out. Returns None if most are not found, as after a reordering, or after SEARCH_SECONDS.
    `row_at` returns
    the parts of a batch of one row.
    """
    deadline = time.monotonic() + SEARCH_SECONDS
    wanted = sorted(range(len(keys)), key=keys.__getitem__)
    found: dict[int, int] = {}
    shift = 0  # A later row has moved at least as far as an earlier one.
    for position in wanted:
        row = row_of(saved, position)
        for candidate in range(min(keys[position] - shift, size - 1), max(keys[position] - removed, 0) - 1, -1):
            if time.monotonic() > deadline:
                return None
            if _is_same_row(row, row_at(candidate)):
                found[position], shift = candidate, keys[position] - candidate
                break
    return [found[position] for position in sorted(found)] if 2 * len(found) >= len(keys) else None


def unfiltered_rows(saved: Parts, today: Sequence[Parts]) -> list[int] | None:
    """Returns the positions of the saved rows that today's stream still has, if a filter has removed the others.

    Those rows must be at least half of the batch, and must follow each other as they did. Otherwise returns None.
    """
    wanted = [row_of(saved, position) for position in range(len(saved[0]))]
    deadline = time.monotonic() + SEARCH_SECONDS
    for start in range(len(today)):
        kept: list[int] = []
        for position, row in enumerate(wanted):
            if start + len(kept) < len(today) and _is_same_row(row, today[start + len(kept)]):
                kept.append(position)
        if len(kept) >= max(2, len(wanted) / 2):
            return kept
        if time.monotonic() > deadline:
            break
    return None


def row_of(parts: Parts, position: int) -> Parts:
    """Returns one row of a batch, as a batch of its own."""
    return [part[position : position + 1] if part.ndim else part for part in parts]


def _is_same_row(saved: Parts, today: Parts) -> bool:
    """Whether two rows are equal, apart from padding."""
    return len(saved) == len(today) and all(
        first.ndim == second.ndim and _has_same_values(*_cropped(first, second))
        for first, second in zip(saved, today, strict=True)
    )


def _cropped(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    common = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    return first[common], second[common]


def _has_same_values(saved: NDArray[Any], today: NDArray[Any]) -> bool:
    if saved.shape != today.shape:
        return False
    if saved.dtype.kind in "OSU" or today.dtype.kind in "OSU":
        return bool(saved.tolist() == today.tolist())
    with np.errstate(all="ignore"):
        converted = today.astype(saved.dtype) if today.dtype.kind == saved.dtype.kind else today
        return bool(((saved == converted) | ((saved != saved) & (converted != converted))).all())


def _resembles(saved: NDArray[Any], today: NDArray[Any]) -> bool:
    """Whether most elements lie on the same side of their column's median in both arrays."""
    saved, today = _cropped(np.atleast_1d(saved), np.atleast_1d(today))
    if not saved.size or saved.dtype.kind in "OSUc" or today.dtype.kind in "OSUc":
        return bool(saved.size) and bool(np.mean(saved == today) > _LEAST_AGREEMENT)
    rows = len(saved) if len(saved) > 2 else saved.size  # Too few rows have no medians to speak of.
    columns = [array.reshape(rows, -1)[:, :: 1 + array.size // _MOST_COMPARED] for array in (saved, today)]
    first, second = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in columns)
    is_known = np.isfinite(columns[0].astype(np.float64))
    sides = [np.sign(array - np.median(array, axis=0)) for array in (first, second)]
    counted = is_known & ((sides[0] != 0) | (sides[1] != 0))
    if not counted.any():
        return True
    is_alike = (sides[0] == sides[1]) | (first == second)
    # A repaired value moves the median, and so may put the row at the median on either side.
    is_undecided = (sides[0] == 0) != (sides[1] == 0)
    is_continuous = len(np.unique(first)) > first.size / 2
    return bool(np.mean((is_alike | (is_undecided & is_continuous))[counted]) >= _LEAST_AGREEMENT)

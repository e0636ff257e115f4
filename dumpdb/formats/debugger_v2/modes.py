"""Decodes what each tensor debug mode records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats.dtypes import dtype_name
from dumpdb.formats.problems import Damaged
from dumpdb.formats.statistics import Statistics
from dumpdb.formats.values import StoredTensor

NO_TENSOR, FULL_TENSOR = "NO_TENSOR", "FULL_TENSOR"
_NAMES = {1: NO_TENSOR, 2: "CURT_HEALTH", 3: "CONCISE_HEALTH", 4: "FULL_HEALTH", 5: "SHAPE", 7: FULL_TENSOR}
# The meaning of each element of a mode's vector of float64.
_VECTORS = {
    "CURT_HEALTH": ("", "has_inf_or_nan"),
    "CONCISE_HEALTH": ("", "element_count", "neg_inf_count", "pos_inf_count", "nan_count"),
    "FULL_HEALTH": (
        "",
        "",
        "",
        "",
        "element_count",
        "neg_inf_count",
        "pos_inf_count",
        "nan_count",
        "",
        "zero_count",
        "",
    ),
    "SHAPE": ("", "", "", "element_count", *[""] * 6),
}
_TYPE_ELEMENTS = {"FULL_HEALTH": [2, 3], "SHAPE": [1, 2, 4, 5, 6, 7, 8, 9]}  # Dtype, rank, and any dimensions.


class TensorType(NamedTuple):
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


def mode_name(code: int) -> str:
    if code not in _NAMES:
        raise Damaged(f"has records in tensor debug mode {code}, which this dumpdb does not know", "unknown_mode")
    return _NAMES[code]


def check_vector(mode: str, stored: StoredTensor) -> None:
    if mode in _VECTORS and (
        stored.dtype.name != "float64" or stored.shape != (len(_VECTORS[mode]),) or not stored.initialized
    ):
        raise Damaged(f"has a record that does not hold what {mode} writes")


def vectors_at(buffer: bytes, starts: NDArray[np.int64], mode: str) -> NDArray[np.float64]:
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(buffer, np.uint8), 8 * len(_VECTORS[mode]))
    vectors: NDArray[np.float64] = windows[starts].view("<f8")
    return np.fmin(np.fmax(vectors, 0, out=vectors), 2.0**53, out=vectors)  # Each is a count, whatever the file says.


def decode(
    statistics: Statistics, rows: Sequence[int] | NDArray[np.intp], mode: str, vectors: NDArray[np.float64]
) -> tuple[list[TensorType], NDArray[np.intp]]:
    """Sets the statistics, and returns the distinct tensor types with the number of each row's."""
    statistics.set(rows, initialized=True, **{name: vectors[:, at] for at, name in enumerate(_VECTORS[mode]) if name})
    if mode not in _TYPE_ELEMENTS:
        return [TensorType()], np.zeros(len(vectors), np.intp)
    described = vectors[:, _TYPE_ELEMENTS[mode]].astype(np.uint64)
    digest = np.zeros(len(described), np.uint64)
    for column in described.T:  # Sorting one number per row is many times quicker than sorting rows.
        digest = (digest ^ digest >> np.uint64(29) ^ column) * np.uint64(0x9E3779B97F4A7C15)
    _, firsts, numbers = np.unique(digest, return_index=True, return_inverse=True)
    types = [
        TensorType(dtype_name(code), tuple(dimensions[:rank]) if rank <= len(dimensions) else None)
        for code, rank, *dimensions in described[firsts].tolist()
    ]
    return types, numbers

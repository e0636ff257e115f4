"""Computes the counts (NaN, Inf, zero), range, mean and standard deviation of many tensors in one call.

A result (`Moments`) has one row for each tensor, and the columns NAN to STD. _moments.c does the work for the common
float types if it is built; NumPy does it otherwise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.compiled import compiled
from dumpdb.formats.dtypes import DType, numpy_dtype

Moments = NDArray[np.float64]
_Integers = Sequence[int] | NDArray[np.int64]
# Column indices. The first five are counts. The last four cover finite elements only, and are NaN where there are none.
NAN, POS_INF, NEG_INF, ZERO, FINITE, MIN, MAX, MEAN, STD = range(9)
WIDTH = 9

kernel = compiled("formats._moments")
_KERNEL_TYPES = ("float32", "bfloat16", "float16")  # In the order of its enum.
_CACHED_ELEMENTS = 1 << 16  # As float64, this many stay in a core's cache through all passes.


def of_spans(buffer: bytes | bytearray | memoryview, starts: _Integers, lengths: _Integers, dtype: DType) -> Moments:
    """Returns the counts, range, mean and std of each tensor in `buffer`, as one row for each.

    Each tensor is a span of the buffer. `starts` and `lengths` are in bytes, and no span may be empty.
    """
    if not kernel or dtype.name not in _KERNEL_TYPES:
        return _of_spans_in_numpy(buffer, starts, lengths, dtype)
    result = np.empty((len(starts), WIDTH))
    kernel.of_spans(buffer, *np.array([starts, lengths], np.int64), _KERNEL_TYPES.index(dtype.name), result)
    return result


def _of_spans_in_numpy(
    buffer: bytes | bytearray | memoryview, starts: _Integers, lengths: _Integers, dtype: DType
) -> Moments:
    view = memoryview(buffer)
    numpy_type = numpy_dtype(dtype)
    step = _CACHED_ELEMENTS * dtype.item_size
    result = np.empty((len(starts), WIDTH))

    def measure(spans: list[memoryview]) -> Moments:
        counts = np.fromiter(map(len, spans), np.int64, len(spans)) // dtype.item_size
        return _of_segments(np.frombuffer(b"".join(spans), numpy_type), counts)

    begins, sizes = np.array([starts, lengths], np.int64)
    for index in np.flatnonzero(sizes > step).tolist():
        span = view[begins[index] : begins[index] + sizes[index]]
        result[index] = merge(np.vstack([measure([span[at : at + step]]) for at in range(0, len(span), step)]))
    # A NumPy call per small tensor would cost more than reading it, so small spans are measured together.
    small = np.flatnonzero(sizes <= step)
    groups = np.cumsum(sizes[small]) // step
    for rows in filter(len, np.split(small, np.flatnonzero(groups[1:] != groups[:-1]) + 1)):
        result[rows] = measure(spans_of(view, begins[rows], sizes[rows]))
    return result


def spans_of(view: memoryview, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> list[memoryview]:
    """Cuts spans out of a buffer, with no loop in Python."""
    return list(map(view.__getitem__, map(slice, starts.tolist(), (starts + lengths).tolist())))


def merge(pieces: Moments) -> Moments:
    """Combines the statistics of a tensor's pieces, one row each, into one row for the whole tensor."""
    whole = np.full(WIDTH, np.nan)
    whole[:MIN] = pieces[:, :MIN].sum(axis=0)
    pieces = pieces[pieces[:, FINITE] > 0]
    if len(pieces):
        whole[MIN], whole[MAX] = pieces[:, MIN].min(), pieces[:, MAX].max()
        scale = _safe_scale(whole[MIN], whole[MAX])
        weights = pieces[:, FINITE] / whole[FINITE]
        means = pieces[:, MEAN] / scale
        mean = np.clip((weights * means).sum(), whole[MIN] / scale, whole[MAX] / scale)
        variance = (weights * ((pieces[:, STD] / scale) ** 2 + (means - mean) ** 2)).sum()
        whole[MEAN], whole[STD] = mean * scale, np.sqrt(variance) * scale
    return whole


@np.errstate(all="ignore")
def _of_segments(values: NDArray[Any], counts: NDArray[np.int64]) -> Moments:
    """Returns the counts, range, mean and std of each consecutive segment of `values`. `counts` are their lengths.

    The range, mean and standard deviation of complex numbers are those of their magnitudes.
    """
    starts = np.cumsum(counts) - counts
    result = np.zeros((len(counts), WIDTH))

    def count(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.add.reduceat(flags, starts, dtype=np.int64)

    is_complex = values.dtype.kind == "c"
    wide = values.astype(np.complex128 if is_complex else np.float64)
    finite = np.isfinite(wide)
    all_finite = finite.all()
    result[:, ZERO] = count(wide == 0)
    result[:, FINITE] = counts if all_finite else count(finite)
    if not all_finite:
        positive = (wide.real == np.inf) | (wide.imag == np.inf)
        result[:, NAN] = count(np.isnan(wide))
        result[:, POS_INF] = count(positive)
        result[:, NEG_INF] = count(np.isinf(wide) & ~positive)
    if is_complex:
        wide = np.minimum(np.abs(wide), np.finfo(np.float64).max)

    def finite_or(filler: float, numbers: NDArray[Any]) -> NDArray[Any]:
        return numbers if all_finite else np.where(finite, numbers, filler)

    low = result[:, MIN] = np.minimum.reduceat(finite_or(np.inf, wide), starts)
    high = result[:, MAX] = np.maximum.reduceat(finite_or(-np.inf, wide), starts)
    scale = _safe_scale(low, high)
    wide /= np.repeat(scale, counts)
    mean = np.clip(np.add.reduceat(finite_or(0, wide), starts) / result[:, FINITE], low / scale, high / scale)
    wide -= np.repeat(mean, counts)
    result[:, MEAN] = mean * scale
    result[:, STD] = np.sqrt(np.add.reduceat(finite_or(0, wide * wide), starts) / result[:, FINITE]) * scale
    result[result[:, FINITE] == 0, MIN:] = np.nan
    return result


def _safe_scale(low: Any, high: Any) -> Any:
    """Returns a power of two near the largest magnitude.

    Dividing by it is exact, and keeps float64 squares in range.
    """
    return np.ldexp(0.5, np.frexp(np.maximum(np.abs(low), np.abs(high)))[1])

"""Decodes the statistics that `DebugNumericSummary` and `DebugNanCount` write in place of a tensor."""

import struct
from collections.abc import Sequence

import numpy as np

from dumpdb.formats import moments
from dumpdb.formats.dtypes import dtype_name
from dumpdb.formats.problems import Damaged
from dumpdb.formats.statistics import Statistics
from dumpdb.formats.stored_tensor import StoredTensor, checked_shape, checksum

NAN_COUNT, NUMERIC_SUMMARY = "DebugNanCount", "DebugNumericSummary"
DEFAULT_DEBUG_OP = "DebugIdentity"  # It dumps the tensor itself.
SUMMARY_OPS = (NAN_COUNT, NUMERIC_SUMMARY)

_COMMON = 12  # Elements that every release writes. From 1.3 the dtype, the rank and the dimensions follow.
_COMMON_BYTES = 8 * _COMMON
# Reorders a summary of TensorFlow 1.0, whose NaN count is the last of the counts, as later releases write it.
_TO_NAN_FIRST = [0, 1, 7, 2, 3, 4, 5, 6, 8, 9, 10, 11]


def check_summary(debug_op: str, tensor: StoredTensor) -> None:
    """Raises Damaged unless the tensor has the dtype and size that this debug op writes."""
    expected, least = ("int64", 1) if debug_op == NAN_COUNT else ("float64", _COMMON)
    if tensor.dtype.name != expected or not tensor.initialized or not least <= tensor.element_count <= 512:
        raise Damaged(f"does not hold what {debug_op} writes")


def watched_type(debug_op: str, content: bytes) -> tuple[str | None, tuple[int, ...] | None]:
    """Returns the dtype and shape of the tensor that was summarised, or two Nones if the summary omits them."""
    if debug_op == NAN_COUNT:
        return None, None
    values = struct.unpack(f"<{len(content) // 8}d", content)
    if not all(0 <= number < 2**53 for number in values[:8] + values[_COMMON:]):
        raise Damaged(f"does not hold what {debug_op} writes")
    if len(values) < _COMMON + 2:
        return None, None
    code, _, *dimensions = (int(number) for number in values[_COMMON:])
    return dtype_name(code).removesuffix("_ref"), checked_shape(dimensions)


def decode(statistics: Statistics, debug_op: str, rows: list[int], contents: Sequence[bytes], nan_last: bool) -> None:
    """Fills in `rows` of the statistics from the bytes of their summaries.

    `nan_last` says that TensorFlow 1.0 wrote the dump, which orders the counts differently.
    """
    statistics.set(rows, checksum=[checksum(content) for content in contents])
    if debug_op == NAN_COUNT:
        counts = [struct.unpack_from("<q", content)[0] for content in contents]
        statistics.set(rows, nan_count=np.clip(counts, 0, 2**53), initialized=np.nan, element_count=np.nan)
        return
    vectors = np.frombuffer(b"".join(content[:_COMMON_BYTES] for content in contents)).reshape(-1, _COMMON).copy()
    from_1_0 = nan_last & np.array([len(content) == _COMMON_BYTES for content in contents])
    vectors[from_1_0] = vectors[from_1_0][:, _TO_NAN_FIRST]
    initialized, count, nan, neg_inf, _, zero, _, pos_inf, low, high, mean, variance = vectors.T
    # 1.0 leaves out of the maximum each element that lowers the minimum; drop what is plainly wrong.
    high = np.where(from_1_0 & (high < mean), np.where(variance == 0, low, np.nan), high)
    finite = np.maximum(count - nan - neg_inf - pos_inf, 0)
    measured = np.column_stack([nan, pos_inf, neg_inf, zero, finite, low, high, mean, np.sqrt(np.abs(variance))])
    measured[~np.isfinite(low), moments.MIN :] = np.nan
    measured[initialized == 0] = np.nan
    statistics.set_moments(rows, measured)
    statistics.set(rows, initialized=initialized, element_count=np.where(initialized, count, np.nan))
    statistics.set(rows, has_inf_or_nan=np.where(initialized, np.nan, 0))

"""Decodes the values that each tensor debug mode records.

NO_TENSOR records nothing, and FULL_TENSOR the tensor itself. The other modes record a *summary*: a short vector of
float64 that holds counts, and in some modes the dtype and shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats.debugger_v2.decode import records
from dumpdb.formats.debugger_v2.decode.records import Integers, factorize
from dumpdb.formats.dtypes import STRING, dtype_name
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message
from dumpdb.formats.statistics import Statistics
from dumpdb.formats.stored_tensor import StoredTensor, describe

NO_TENSOR, FULL_TENSOR = "NO_TENSOR", "FULL_TENSOR"
_MODE_NAMES = {1: NO_TENSOR, 2: "CURT_HEALTH", 3: "CONCISE_HEALTH", 4: "FULL_HEALTH", 5: "SHAPE", 7: FULL_TENSOR}
_FLOAT64 = 2  # TensorFlow's code for the dtype of a summary.
_BAD_VALUE_COLUMNS = ("has_inf_or_nan", "nan_count", "pos_inf_count", "neg_inf_count")

Columns = dict[str, NDArray[Any]]  # Some columns of the table `tensors`, by name.


class _SummaryLayout(NamedTuple):
    """The positions of the fields in a debug mode's summary vector."""

    length: int
    columns: dict[str, int]  # The index of each element that is a column of the table `tensors`.
    type_elements: list[int]  # The indices of the dtype, the rank and any dimensions.


_SUMMARIES = {
    "CURT_HEALTH": _SummaryLayout(2, {"has_inf_or_nan": 1}, []),
    "CONCISE_HEALTH": _SummaryLayout(
        5, {"element_count": 1, "neg_inf_count": 2, "pos_inf_count": 3, "nan_count": 4}, []
    ),
    "FULL_HEALTH": _SummaryLayout(
        11, {"element_count": 4, "neg_inf_count": 5, "pos_inf_count": 6, "nan_count": 7, "zero_count": 9}, [2, 3]
    ),
    "SHAPE": _SummaryLayout(10, {"element_count": 3}, [1, 2, 4, 5, 6, 7, 8, 9]),
}


class TensorType(NamedTuple):
    """A tensor's dtype and shape, each None if the mode does not record it."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None


class TensorHeader(NamedTuple):
    """What is needed to decode a recorded tensor's content."""

    mode: str
    stored: StoredTensor | None = None  # Set only in FULL_TENSOR mode.

    @property
    def has_inline_values(self) -> bool:
        """Whether the header contains the values, as for strings. Such headers seldom repeat, so are not cached."""
        return bool(self.stored and self.stored.inline)


class DecodedValues(NamedTuple):
    """The types and statistics of many recorded tensors."""

    types: list[TensorType]
    type_numbers: Integers  # For each tensor, an index into `types`.
    columns: Columns  # The statistics that the mode records.


def mode_name(code: int) -> str:
    """Returns the name of a TensorDebugMode value, or raises Damaged for an unknown one."""
    if code not in _MODE_NAMES:
        raise Damaged(f"has records in tensor debug mode {code}, which this dumpdb does not know", "unknown_mode")
    return _MODE_NAMES[code]


def tensor_header(mode: str, proto: Message, content_length: int) -> TensorHeader:
    """Returns the header of a TensorProto, or raises Damaged if the proto is not what `mode` writes."""
    if mode in _SUMMARIES:
        length = _SUMMARIES[mode].length
        shape = [dimension.size for dimension in proto.tensor_shape.dim]
        if proto.dtype == _FLOAT64 and shape == [length] and content_length == 8 * length:
            return TensorHeader(mode)
    stored = describe(proto, 0, content_length)
    if mode in _SUMMARIES or (stored.dtype == STRING and content_length):
        raise Damaged(f"has a record that does not hold what {mode} writes")
    return TensorHeader(mode, stored if mode == FULL_TENSOR else None)


def decode(buffer: bytes, headers: Sequence[TensorHeader], header_numbers: Integers, starts: Integers) -> DecodedValues:
    """Decodes many tensors. Tensor i has the header `headers[header_numbers[i]]`, and its content at `starts[i]`."""
    modes = list(dict.fromkeys(header.mode for header in headers))
    if len(modes) == 1:
        return _decode_in_mode(modes[0], buffer, headers, header_numbers, starts)
    types: list[TensorType] = []
    type_numbers = np.zeros(len(header_numbers), np.int64)
    statistics = Statistics(len(header_numbers))
    for mode in modes:
        rows = np.flatnonzero(np.array([header.mode == mode for header in headers])[header_numbers])
        decoded = _decode_in_mode(mode, buffer, headers, header_numbers[rows], starts[rows])
        statistics.set(rows, **decoded.columns)
        type_numbers[rows] = len(types) + decoded.type_numbers
        types += decoded.types
    return DecodedValues(types, type_numbers, statistics.columns)


def sizes_and_bad_flags(decoded: DecodedValues) -> tuple[Integers, NDArray[np.bool_]]:
    """Returns each tensor's element count (-1 if it is not recorded), and whether it holds a NaN or an infinity."""
    count = len(decoded.type_numbers)
    sizes = decoded.columns.get("element_count", np.full(count, -1))
    is_bad = np.zeros(count, bool)
    for name in decoded.columns.keys() & _BAD_VALUE_COLUMNS:
        is_bad |= decoded.columns[name] > 0
    return np.fmax(sizes, -1).astype(np.int64, copy=False), is_bad


def _decode_in_mode(
    mode: str, buffer: bytes, headers: Sequence[TensorHeader], header_numbers: Integers, starts: Integers
) -> DecodedValues:
    if mode == NO_TENSOR or not len(header_numbers):
        return DecodedValues([TensorType()], np.zeros(len(header_numbers), np.int64), {})
    if mode == FULL_TENSOR:
        return _decode_full_tensors(buffer, headers, header_numbers, starts)
    return _decode_summaries(_SUMMARIES[mode], buffer, starts)


def _decode_full_tensors(
    buffer: bytes, headers: Sequence[TensorHeader], header_numbers: Integers, starts: Integers
) -> DecodedValues:
    statistics = Statistics(len(header_numbers))
    tensors = [stored for number in header_numbers.tolist() if (stored := headers[number].stored)]
    if in_buffer := [row for row, tensor in enumerate(tensors) if not tensor.inline]:
        statistics.measure(in_buffer, [tensors[row] for row in in_buffer], buffer, starts[in_buffer].tolist())
        statistics.set_described(in_buffer, [tensors[row] for row in in_buffer])
    if inline := [row for row, tensor in enumerate(tensors) if tensor.inline]:
        statistics.measure_inline(inline, [tensors[row] for row in inline])

    types: dict[TensorType, int] = {}
    type_of_header = []
    for _, stored in headers:
        tensor_type = TensorType(stored.dtype.name, stored.shape) if stored else TensorType()
        type_of_header.append(types.setdefault(tensor_type, len(types)))
    return DecodedValues(list(types), np.array(type_of_header, np.int64)[header_numbers], statistics.columns)


def _decode_summaries(layout: _SummaryLayout, buffer: bytes, starts: Integers) -> DecodedValues:
    counts = _counts(buffer, starts, list(layout.columns.values()))
    columns: Columns = dict(zip(layout.columns, counts, strict=True))
    columns["initialized"] = np.ones(len(starts), bool)
    if not layout.type_elements:
        return DecodedValues([TensorType()], np.zeros(len(starts), np.int64), columns)

    type_elements = _counts(buffer, starts, layout.type_elements)
    type_hashes = np.zeros(len(starts), np.int64)
    for element in type_elements:
        type_hashes = (type_hashes ^ type_hashes >> 29 ^ element) * 0x1E3779B97F4A7C15
    firsts, type_numbers = factorize(type_hashes)
    types = [
        TensorType(dtype_name(code), tuple(dimensions[:rank]) if rank <= len(dimensions) else None)
        for code, rank, *dimensions in type_elements[:, firsts].T.tolist()
    ]
    return DecodedValues(types, type_numbers, columns)


def _counts(buffer: bytes, starts: Integers, indices: list[int]) -> Integers:
    """Returns one row for each index, with that element of the summaries at `starts`, clamped to a valid count."""
    if records.kernel:
        counts = np.empty((len(indices), len(starts)), np.int64)
        records.kernel.counts(buffer, np.ascontiguousarray(starts), bytes(indices), counts)
        return counts
    # A view with one number starting at every byte lets a single index operation gather them all.
    number_at_byte = np.ndarray((len(buffer) - 7,), "<f8", buffer, strides=(1,))
    numbers = number_at_byte[starts + 8 * np.array(indices)[:, None]]
    return np.asarray(np.fmin(np.fmax(numbers, 0), 2.0**53), np.int64)

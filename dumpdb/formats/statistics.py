"""Computes the statistics columns of the `tensors` table (counts, range, mean, checksum) for a batch of tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from dumpdb.caches import ThreadBuffer
from dumpdb.formats import moments
from dumpdb.formats.dtypes import VARIANT, DType
from dumpdb.formats.problems import Damaged
from dumpdb.formats.stored_tensor import StoredTensor, checksum

COLUMNS = (
    *("initialized", "has_inf_or_nan", "element_count", "nan_count", "pos_inf_count", "neg_inf_count"),
    *("zero_count", "min", "max", "mean", "std", "l2_norm"),
)
STREAM_BYTES = 4 << 20  # Small enough to stay in the last-level cache, large enough that threads seldom trade the GIL.
_stream_buffer = ThreadBuffer(STREAM_BYTES)

Integers = NDArray[np.int64]
Selection = Sequence[int] | NDArray[Any] | int | slice


class Statistics:
    """The statistics of `count` tensors, as NumPy columns that the methods fill in row by row.

    Every column but the checksum is float64, with NaN for a value that is not known. `has_inf_or_nan` is set only where
    there are no counts; otherwise the store derives it from them.
    """

    def __init__(self, count: int) -> None:
        self.columns: dict[str, NDArray[Any]] = {name: np.full(count, np.nan) for name in COLUMNS}
        self.columns["checksum"] = np.zeros(count, np.uint64)

    def set(self, rows: Selection, **values: Any) -> None:
        """Writes values into the columns that the keywords name."""
        for name, value in values.items():
            self.columns[name][rows] = value

    def set_moments(self, rows: Selection, measured: moments.Moments) -> None:
        """Writes results of moments.py into their columns, and derives the L2 norm from them."""
        nan, pos_inf, neg_inf, zero, finite, low, high, mean, std = measured.T
        with np.errstate(over="ignore"):
            l2_norm = np.sqrt(finite) * np.hypot(mean, std)
        self.set(rows, nan_count=nan, pos_inf_count=pos_inf, neg_inf_count=neg_inf, zero_count=zero)
        self.set(rows, min=low, max=high, mean=mean, std=std, l2_norm=l2_norm)

    def measure(
        self, rows: Sequence[int], tensors: Sequence[StoredTensor], buffer: bytes | bytearray, bases: Sequence[int]
    ) -> None:
        """Fills in `rows` with the statistics of tensors that are in memory.

        The elements of tensor `i` begin at `bases[i] + tensors[i].offset` in `buffer`, unless they are inline.
        """
        by_dtype: defaultdict[DType, list[tuple[int, int, int]]] = defaultdict(list)
        for row, tensor, base in zip(rows, tensors, bases, strict=True):
            if tensor.length:
                by_dtype[tensor.dtype].append((row, base + tensor.offset, tensor.length))
            else:
                self._measure_inline(row, tensor)
        for dtype, spans in by_dtype.items():
            self.measure_spans(dtype, buffer, *np.array(spans).T)

    def measure_spans(
        self, dtype: DType, buffer: bytes | bytearray, rows: Integers, starts: Integers, lengths: Integers
    ) -> None:
        """Measures tensors of one dtype whose elements are in `buffer`. No tensor may be empty."""
        spans = moments.spans_of(memoryview(buffer), starts, lengths)
        self.set(rows, checksum=np.fromiter(map(checksum, spans), np.uint64, len(starts)))
        if dtype.numeric:
            self.set_moments(rows, moments.of_spans(buffer, starts, lengths, dtype))
        else:
            self._set_non_numeric(rows, dtype)

    def measure_inline(self, rows: Sequence[int], tensors: Sequence[StoredTensor]) -> None:
        """Measures tensors whose elements are in their `inline` field, and sets `initialized` and `element_count`."""
        bases = [0, *accumulate(len(tensor.inline) for tensor in tensors)][:-1]
        spans = [replace(tensor, length=len(tensor.inline)) for tensor in tensors]
        self.measure(rows, spans, b"".join(tensor.inline for tensor in tensors), bases)
        self.set_described(rows, tensors)

    def set_described(self, rows: Selection, tensors: Sequence[StoredTensor]) -> None:
        """Sets `initialized` and `element_count`, which are known without reading the elements."""
        counts = [tensor.element_count for tensor in tensors]
        self.set(rows, initialized=[tensor.initialized for tensor in tensors], element_count=counts)

    def measure_file(self, row: int, tensor: StoredTensor, file: BinaryIO) -> None:
        """Measures a tensor of any size by streaming it from its file, in constant memory."""
        if not tensor.length:
            self.measure([row], [tensor], b"", [0])
            return
        digest = xxhash.xxh3_64()
        pieces = []
        buffer = _stream_buffer.memory
        file.seek(tensor.offset)
        for done in range(0, tensor.length, STREAM_BYTES):
            wanted = min(STREAM_BYTES, tensor.length - done)
            piece = memoryview(buffer)[:wanted]
            if file.readinto(piece) != wanted:  # type: ignore[attr-defined]
                raise Damaged("shrank while it was being read", "torn_file")
            digest.update(piece)
            if tensor.dtype.numeric:
                pieces.append(moments.of_spans(buffer, [0], [wanted], tensor.dtype))
        self.set(row, checksum=digest.intdigest())
        if pieces:
            self.set_moments(row, moments.merge(np.vstack(pieces)) if len(pieces) > 1 else pieces[0][0])
        else:
            self._set_non_numeric(row, tensor.dtype)

    def _measure_inline(self, row: int, tensor: StoredTensor) -> None:
        """Measures one tensor that is in no buffer: it is uninitialized or empty, or its elements are inline."""
        self.set(row, checksum=checksum(tensor.inline))
        if not tensor.initialized or (tensor.dtype == VARIANT and not tensor.element_count):
            self.set(row, has_inf_or_nan=False)
        elif not tensor.dtype.numeric:
            self._set_non_numeric(row, tensor.dtype)
        elif not tensor.element_count:
            self.set(row, nan_count=0, pos_inf_count=0, neg_inf_count=0, zero_count=0)
        else:
            self.set_moments(row, moments.of_spans(tensor.inline, [0], [len(tensor.inline)], tensor.dtype)[0])

    def _set_non_numeric(self, rows: Selection, dtype: DType) -> None:
        if dtype != VARIANT:  # A variant can hold tensors of its own, so whether it is bad stays unknown.
            self.set(rows, has_inf_or_nan=False)

"""The values of a traced tensor. They are measured in place, block by block, and copied only if they are to be kept."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats import moments
from dumpdb.formats.dtypes import dtype_called

BLOCK_ELEMENTS = 1 << 19
Block = tuple[slice, ...]  # An index into a tensor. Axes that it leaves out at the end are taken whole.


class TracedValues(Protocol):
    """Access to a tensor that the program still owns. It is valid only until the program's next op."""

    dtype: str  # NumPy's name.
    shape: tuple[int, ...]
    nbytes: int

    def moments(self) -> moments.Moments:
        """Returns the tensor's statistics, as a row of `formats.moments`. Not called for strings or an empty tensor."""

    def first_bad(self, is_nan: bool) -> tuple[tuple[int, ...], bytes]:
        """Returns the index and the bytes of the first NaN, or without `is_nan` of the first infinity."""

    def blank_rows(self) -> NDArray[np.bool_]:
        """Returns for each index of the first axis whether that row holds only zeros."""

    def pick(self, classes: NDArray[np.int64]) -> NDArray[Any]:
        """Returns the elements at the given indexes of the second axis. `classes` has the shape of the other axes."""

    def fetch(self) -> NDArray[Any]:
        """Returns an array on the host that the program cannot change."""


class ArrayValues:
    """The `TracedValues` of a NumPy array with any strides. An array that owns its memory is assumed not to change."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.dtype = array.dtype.name
        self.shape = array.shape
        self.nbytes = array.nbytes
        self._array = array

    def moments(self) -> moments.Moments:
        dtype = dtype_called(self.dtype)
        array = self._array.transpose(memory_order(self._array.strides))
        rows = []
        for block in blocks_of(array.shape):
            content = np.ascontiguousarray(array[block]).reshape(-1).view(np.uint8)
            rows.append(moments.of_spans(content.data, [0], [len(content)], dtype)[0])
        return rows[0] if len(rows) == 1 else moments.merge(np.array(rows))

    def first_bad(self, is_nan: bool) -> tuple[tuple[int, ...], bytes]:
        is_bad = np.isnan if is_nan else np.isinf
        for block in blocks_of(self.shape):
            flags = is_bad(self._array[block])
            if flags.any():
                index = index_in_whole(block, flags.shape, int(flags.argmax()))
                return index, self._array[index].tobytes()
        return (), b""

    def blank_rows(self) -> NDArray[np.bool_]:
        is_blank = np.ones(self.shape[0], bool)
        for block in blocks_of(self.shape):
            is_blank[block[:1]] &= ~self._array[block].any(axis=tuple(range(1, len(self.shape))))
        return is_blank

    def pick(self, classes: NDArray[np.int64]) -> NDArray[Any]:
        return np.take_along_axis(self._array, classes[:, None], 1)[:, 0]

    def fetch(self) -> NDArray[Any]:
        return self._array if self._array.flags.owndata else self._array.copy()


def blocks_of(shape: Sequence[int], most: int = BLOCK_ELEMENTS) -> Iterator[Block]:
    """Cuts a shape into blocks of at most `most` elements, in row-major order. Each block keeps all axes."""
    if math.prod(shape) <= most:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*(slice(index, index + 1) for index in outer), slice(start, start + step))


def index_in_whole(block: Block, shape: Sequence[int], position: int) -> tuple[int, ...]:
    """Returns an element's index in the whole tensor, given its flat position in a block of that shape."""
    index_in_block = np.unravel_index(position, shape)
    starts = [span.start for span in block]
    return tuple(int(index) + start for index, start in itertools.zip_longest(index_in_block, starts, fillvalue=0))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Returns the axes sorted by falling stride. A tensor transposed to this order is read sequentially in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))

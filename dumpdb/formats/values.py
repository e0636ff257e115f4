"""A tensor as it is stored, and its values as a NumPy array."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from dumpdb.formats.dtypes import STRING, DType, dtype_of, numpy_dtype
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message
from dumpdb.formats.wire import read_varint

MAX_RANK = 254  # TensorFlow's own limit.
MAX_ELEMENTS = 1 << 53
MAX_REPEATED_BYTES = 64 << 20  # A typed field may give one value for all elements; a small file must stay small.


@dataclass(frozen=True)
class StoredTensor:
    """The elements lie either in the file, in C order at `offset`, or in `inline`."""

    dtype: DType
    shape: tuple[int, ...]
    initialized: bool
    offset: int = 0
    length: int = 0
    inline: bytes = b""  # For strings, each element's length in 8 bytes and then its bytes.

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)


checksum = xxhash.xxh3_64_intdigest


def describe(proto: Message, offset: int = 0, length: int = 0) -> StoredTensor:
    """From a Tensor message, whose `tensor_content` may have been left in the file at `offset`."""
    dtype = dtype_of(proto.dtype)
    shape = checked_shape([dim.size for dim in proto.tensor_shape.dim])
    count = math.prod(shape)
    inline = b"" if length else _inline_content(proto, dtype, count)
    size = length or len(inline)
    if size and dtype.numeric and size != count * dtype.item_size:
        raise _mismatch(f"{size} bytes", dtype, count)
    return StoredTensor(dtype, shape, bool(size) or count == 0, offset, length, inline)


def checked_shape(dimensions: list[int]) -> tuple[int, ...]:
    if (
        len(dimensions) > MAX_RANK
        or min(dimensions, default=0) < 0
        or math.prod(d or 1 for d in dimensions) > MAX_ELEMENTS
    ):
        raise Damaged("claims a shape that no tensor can have", "shape_mismatch")
    return tuple(dimensions)


def to_array(tensor: StoredTensor, content: bytes | bytearray) -> NDArray[Any]:
    """For an initialized tensor of numbers or strings. The array shares a bytearray, and is then writable."""
    if tensor.dtype.numeric:
        return np.frombuffer(content, numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    strings = np.empty(tensor.element_count, object)
    end = 0
    for index in range(len(strings)):
        start = end + 8
        end = start + int.from_bytes(content[start - 8 : start], "little")
        strings[index] = bytes(content[start:end])
    return strings.reshape(tensor.shape)


def _inline_content(proto: Message, dtype: DType, count: int) -> bytes:
    if dtype == STRING:
        return _string_content(proto, count)
    if proto.tensor_content:
        return bytes(proto.tensor_content)
    given = getattr(proto, dtype.typed_field)
    if not dtype.numeric:
        return b"".join(given)
    content = _typed_content(given, dtype)
    missing = count - len(content) // dtype.item_size
    if content and 0 < missing * dtype.item_size <= MAX_REPEATED_BYTES:
        content += content[-dtype.item_size :] * missing
    return content


def _typed_content(given: Any, dtype: DType) -> bytes:
    if isinstance(given, bytes):
        return given
    if dtype.typed_field == "half_val":
        return np.array(given, np.int64).astype("<u2").tobytes()
    if dtype.typed_field.endswith("complex_val"):
        return np.array(given, f"<f{dtype.item_size // 2}").tobytes()
    return np.array(given).astype(numpy_dtype(dtype)).tobytes() if given else b""


def _string_content(proto: Message, count: int) -> bytes:
    strings = _unpack_strings(proto.tensor_content, count) if proto.tensor_content else list(proto.string_val)
    if strings and len(strings) != count:
        raise _mismatch(f"{len(strings)} strings", STRING, count)
    return b"".join(len(string).to_bytes(8, "little") + string for string in strings)


def _unpack_strings(packed: bytes, count: int) -> list[bytes]:
    """Every length comes first, as a varint, and then all the bytes."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(packed, position)
        lengths.append(length)
    if position + sum(lengths) != len(packed):
        raise _mismatch(f"{len(packed)} bytes", STRING, count)
    strings = []
    for length in lengths:
        strings.append(packed[position : position + length])
        position += length
    return strings


def _mismatch(found: str, dtype: DType, count: int) -> Damaged:
    return Damaged(f"holds {found}, but its shape calls for {count} elements of {dtype.name}", "shape_mismatch")

"""Parses the Event in a tensor file, and finds where the tensor's elements are without loading them.

The tensor is nested as Event.summary.value.tensor.
"""

import json
import math
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from typing import BinaryIO, NamedTuple

from dumpdb.formats.dtypes import STRING, DType
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import message_class, parse
from dumpdb.formats.stored_tensor import StoredTensor, check_string_count, describe, shape_of
from dumpdb.formats.tfdbg import field_numbers
from dumpdb.formats.wire import find_field
from dumpdb.sources.base import Source

# The elements of numeric tensors are streamed. All else is held in memory.
MAX_ENVELOPE_BYTES = 128 << 20
MAX_STRING_BYTES = 1 << 30
_MAX_SHAPE_BYTES = 64 << 10


class TensorEvent(NamedTuple):
    """What one tensor file says: which output was watched, and how its value is stored."""

    device: str  # Empty before TensorFlow 1.3.
    node_name: str
    output_slot: int
    debug_op: str
    tensor: StoredTensor


def read_event(file: BinaryIO, size: int) -> TensorEvent:
    """Parses a tensor file of `size` bytes, seeking past numeric elements. Raises Damaged."""
    if size == 0:
        raise Damaged("is empty", "empty_file")
    start, end = 0, size
    around = []  # At each level, the bytes before and after the field that leads to the tensor.
    for number in (field_numbers.SUMMARY, field_numbers.VALUE, field_numbers.TENSOR):
        found = find_field(file, start, end, number)
        if found is None:
            raise Damaged("is cut short or overwritten: it holds no tensor", "torn_file")
        field_start, body_start, field_end = found
        around.append(_read(file, start, field_start) + _read(file, field_end, end))
        start, end = body_start, field_end
    parse("Event", around[0])  # Rejects rubbish after the end of the message.
    value = parse("SummaryValue", around[2])
    return TensorEvent(
        _device(value.metadata.plugin_data.content), *_parse_watch_key(value.node_name), _read_tensor(file, start, end)
    )


def read_small_event(content: bytes) -> TensorEvent:
    """Parses a tensor file that is already in memory. It gives the same result as `read_event`, faster.

    If the file is laid out as TensorFlow writes it, the protobuf library alone finds the elements. Any other file goes
    to `read_event`.
    """
    with suppress(Damaged, ValueError):
        (value,) = parse("Event", content).summary.value
        proto = value.tensor
        if elements := proto.tensor_content:
            proto.ClearField("tensor_content")
            header, dtype, shape = _elements_field(proto.SerializeToString(), len(elements))
            trailer, device = _trailer(value.metadata.SerializeToString()) if value.HasField("metadata") else (0, "")
            if dtype != STRING and content.endswith(header + elements, 0, len(content) - trailer):
                tensor = StoredTensor(dtype, shape, True, len(content) - trailer - len(elements), len(elements))
                return TensorEvent(device, *_parse_watch_key(value.node_name), tensor)
    return read_event(BytesIO(content), len(content))


@lru_cache(256)
def _elements_field(rest_of_tensor: bytes, length: int) -> tuple[bytes, DType, tuple[int, ...]]:
    """Returns the bytes that come just before a tensor's elements, and the tensor's dtype and shape."""
    tensor = describe(parse("Tensor", rest_of_tensor), 0, length)
    header = message_class("Tensor")(tensor_content=bytes(length)).SerializeToString()[:-length]
    return header, tensor.dtype, tensor.shape


@lru_cache(256)
def _trailer(metadata: bytes) -> tuple[int, str]:
    """Returns how many bytes the metadata takes up after the tensor, and the device that it names."""
    value = message_class("SummaryValue")(metadata=parse("SummaryValue.Metadata", metadata))
    return value.ByteSize(), _device(value.metadata.plugin_data.content)


def locate(source: Source, path: str, file_offset: int, entry: int) -> StoredTensor:
    """Returns the dtype, shape and position of a file's only tensor. `file_offset` and `entry` are unused."""
    with source.open(path) as file:
        return read_event(file, source.stamp(path).size).tensor


def _read_tensor(file: BinaryIO, start: int, end: int) -> StoredTensor:
    """Parses the Tensor message between two offsets, leaving a numeric `tensor_content` in the file."""
    if shape_field := find_field(file, start, end, field_numbers.SHAPE):
        _, shape_start, shape_end = shape_field
        if shape_end - shape_start > _MAX_SHAPE_BYTES:
            raise Damaged("claims a shape that no tensor can have", "shape_mismatch")
    if content := find_field(file, start, end, field_numbers.CONTENT):
        field_start, offset, field_end = content
        proto = parse("Tensor", _read(file, start, field_start) + _read(file, field_end, end))
        tensor = describe(proto, offset, field_end - offset)
        if tensor.dtype != STRING:
            return tensor
    elif strings := _first_string(file, start, end):
        check_string_count(math.prod(shape_of(parse("Tensor", _read(file, start, strings[0])))))
        return describe(parse("Tensor", _read(file, start, end, MAX_STRING_BYTES)))
    return describe(parse("Tensor", _read(file, start, end)))


def _first_string(file: BinaryIO, start: int, end: int) -> tuple[int, int, int] | None:
    """Finds the first `string_val` field of a Tensor message, as `find_field` does."""
    with suppress(Damaged):  # Unpacked numbers are one field each, and can exceed the search's field limit.
        return find_field(file, start, end, field_numbers.STRINGS)
    return None


def _read(file: BinaryIO, start: int, end: int, max_bytes: int = MAX_ENVELOPE_BYTES) -> bytes:
    if end - start > max_bytes:
        raise Damaged(f"holds more than {max_bytes >> 20} MiB that are not numbers", "over_limit")
    if start == end:
        return b""
    file.seek(start)
    return file.read(end - start)


def _parse_watch_key(watch_key: str) -> tuple[str, int, str]:
    """Splits `node:slot:debug_op` into its three fields."""
    match watch_key.rsplit(":", 2):
        case [node_name, slot, debug_op] if slot.isascii() and slot.isdigit() and len(slot) < 10:
            return node_name, int(slot), debug_op
    raise Damaged("is overwritten: its event names no watched tensor")


def _device(content: bytes) -> str:
    """Returns the device that the debugger's JSON plugin data names, or "" if it names none."""
    try:
        return str(json.loads(content).get("device", "")) if content else ""
    except (ValueError, AttributeError, RecursionError) as error:
        raise Damaged("is overwritten: its event names no device") from error

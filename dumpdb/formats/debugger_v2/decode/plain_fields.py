"""Reads the records that seldom repeat, and so have no template: ops, the first trace of a tensor, and source files.

The C module does it without making protobuf messages. It takes only *plain* records, which are laid out as TensorFlow
writes them. For any other, and without the C module, these functions give None, and the caller uses protobuf.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from dumpdb.formats.debugger_v2.decode import records
from dumpdb.formats.debugger_v2.decode.records import Integers


class MessageLayout(NamedTuple):
    """Where a message lies in a DebugEvent, and how to read its fields."""

    number: int
    # A letter for each field, from number 1 on: `s` a string, `S` a list of strings, `i` an integer, `b` bytes, `t` a
    # hash of a tensor without its content, and `-` None for a length-delimited field that is not needed.
    kinds: str


# Type, name, graph name, graph id, device, inputs, output count, code location and the ids of the outputs.
OP_CREATION = MessageLayout(7, "ss-s-Sib-")
TRACE = MessageLayout(10, "ssiits")  # Graph id, op name, slot, mode, tensor and device.


def plain_fields(buffer: bytes, rows: Integers, layout: MessageLayout) -> Sequence[tuple[Any, ...] | None]:
    """Returns the fields of each record that `rows` locates in `buffer`, or None if it is not such a plain message."""
    return records.kernel.plain_fields(buffer, rows, *layout) if records.kernel else [None] * len(rows)


def plain_ops(chunk: records.Chunk) -> Sequence[tuple[Any, ...] | None]:
    """Returns the fields of each record of a chunk that is the plain creation of an op."""
    return plain_fields(chunk.buffer, chunk.rows, OP_CREATION)


def plain_source_files(chunk: records.Chunk) -> Iterator[tuple[str, pa.Array] | None]:
    """Yields the path and the lines of each record of a chunk that is a plain source file."""
    return (_source_file(chunk.payload(row)) if row[records.IS_VALID] else None for row in chunk.rows)


def _source_file(payload: bytes) -> tuple[str, pa.Array] | None:
    if records.kernel and (found := records.kernel.source_lines(payload)):
        path, text, offsets = found
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        lines = pa.Array.from_buffers(pa.string(), len(offsets) // 4 - 1, buffers)
        with suppress(pa.ArrowInvalid):  # Not UTF-8.
            lines.validate(full=True)
            return path, lines
    return None

"""Reads files of TFRecords in chunks, verifies every checksum, and continues after damage.

A TFRecord is a header (the payload's length and a checksum of that), the payload, and a footer (the payload's
checksum). Each payload is a DebugEvent. The C module `_records` does the scanning if it was built.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from dumpdb.compiled import compiled
from dumpdb.formats.event_files import masked_checksum
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.protos import Message, parse
from dumpdb.formats.wire import find_field
from dumpdb.sources.base import Source

kernel = compiled("formats.debugger_v2._records")

Integers = NDArray[np.int64]

# The columns of `Chunk.rows`, which has one row per record. Positions count from the start of the chunk's buffer.
#   START, LENGTH: the payload.
#   IS_VALID: whether the payload matches its checksum.
#   TIME_BITS: the wall time, a float64 stored bit for bit.
#   CONTENT_START, CONTENT_LENGTH: the content of a trace's tensor.
#   TEMPLATE: a hash of the payload without its wall time and that content.
START, LENGTH, IS_VALID, TIME_BITS, CONTENT_START, CONTENT_LENGTH, TEMPLATE = range(7)
HEADER, FOOTER = 12, 4  # In bytes.
CHUNK_BYTES = 16 << 20
MAX_RECORD_BYTES = 2 << 30  # The most that protobuf can write.
_MAX_ROWS = 1 << 18
_MAX_HEADERS_TRIED = 100_000
# The field numbers on the way from an event to a trace's content.
_TRACE_FIELD, _TENSOR_FIELD, _CONTENT_FIELD = 10, 5, 4
_WALL_TIME_TAG = 0x09
_WALL_TIME_BYTES = 9  # With its tag.
_STRING_TENSOR_PREFIX = b"\x08\x07"  # The field dtype, set to DT_STRING.


@dataclass
class Chunk:
    """Consecutive records from one file, read into one buffer."""

    buffer: bytes
    offset: int  # Where the buffer starts in the file.
    rows: Integers
    problems: list[Problem]
    next_offset: int | None  # Where the next chunk starts; None at the end of the file.

    def payload(self, row: Integers | list[int]) -> bytes:
        """Returns the serialized DebugEvent of one of the rows."""
        return self.buffer[row[START] : row[START] + row[LENGTH]]

    def valid_rows(self) -> Integers:
        """Returns the rows of the records that match their checksum."""
        return self.rows if self.rows[:, IS_VALID].all() else self.rows[self.rows[:, IS_VALID] == 1]

    def columns(self, rows: Integers) -> dict[str, Integers]:
        """Returns the time, file offset and size of each record, as columns of the table `tensors`."""
        return {
            "timestamp": microseconds(rows[:, TIME_BITS].view(np.float64)),
            "file_offset": rows[:, START] + (self.offset - HEADER),
            "dump_size_bytes": rows[:, LENGTH] + (HEADER + FOOTER),
        }


# Reads each record of a chunk without protobuf, or gives None for it. See plain_fields.py.
PlainReader = Callable[[Chunk], Iterable[tuple[Any, ...] | None]]


def read_chunk(source: Source, path: str, offset: int, size: int) -> Chunk:
    """Reads the chunk that starts at `offset`. Bytes beyond `size` are ignored, even if the file has grown."""
    try:
        with source.open(path) as file:
            return _read_chunk(file, path, offset, size)
    except OSError as error:
        return _empty_chunk(offset, lost(path, error), None)


def events(
    source: Source, path: str, size: int, problems: list[Problem], read_plain: PlainReader | None = None
) -> Iterator[Message | None]:
    """Yields the DebugEvent of each record, and None in place of one or more damaged records.

    A record that `read_plain` can read is not parsed: its tuple is yielded in place of the event.
    """
    offset: int | None = 0 if size else None
    while offset is not None:
        chunk = read_chunk(source, path, offset, size)
        problems += chunk.problems
        for number, plain in enumerate(read_plain(chunk) if read_plain else [None] * len(chunk.rows)):
            yield plain or _event(chunk, chunk.rows[number].tolist(), path, problems)
        if chunk.problems and not len(chunk.rows):
            yield None
        offset = chunk.next_offset
        del chunk  # The next buffer can then reuse its memory, which is quicker than getting new pages.


def factorize(keys: NDArray[np.integer[Any]]) -> tuple[Integers, Integers]:
    """Numbers the distinct keys in order of first appearance.

    Returns the index at which each distinct key first appears, and the number of every key. For [7, 3, 7, 5] these
    are [0, 1, 3] and [0, 1, 0, 2].
    """
    if kernel:
        firsts, numbers = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        count = kernel.number(np.ascontiguousarray(keys, np.int64), numbers, firsts)
        return firsts[:count], numbers
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[numbers]


def no_integers() -> Integers:
    """Returns an empty array, as the default of a dataclass field."""
    return np.zeros(0, np.int64)


def find_content(file: BinaryIO, start: int, end: int) -> tuple[int, int] | None:
    """Returns the start and end of `tensor_content` in the TensorProto between `start` and `end`, if it has one.

    A tensor of strings gives None: strings must be parsed one by one, so they stay part of the template.
    """
    file.seek(start)
    with suppress(Damaged):
        if file.read(min(2, end - start)) == _STRING_TENSOR_PREFIX:
            return None
        if content := find_field(file, start, end, _CONTENT_FIELD):
            return content[1:]
    return None


def read_record(file: BinaryIO, offset: int, size: int) -> bytes:
    """Returns the payload of the record at `offset` in a file of `size` bytes, or raises Damaged."""
    file.seek(offset)
    length = _stated_length(file.read(HEADER))
    if length is not None and length <= size - offset - HEADER - FOOTER:
        record = file.read(length + FOOTER)
        if _matches_checksum(record):
            return record[:-FOOTER]
    raise Damaged("has no valid record where the tensor was")


def microseconds(seconds: float | NDArray[np.float64]) -> Integers:
    """Converts wall times to whole microseconds. NaN and out-of-range times are clamped."""
    return np.asarray(np.rint(np.fmin(np.fmax(seconds, 0), 1e12) * 1e6), np.int64)


def _event(chunk: Chunk, row: list[int], path: str, problems: list[Problem]) -> Message | None:
    try:
        return parse("DebugEvent", chunk.payload(row)) if row[IS_VALID] else None
    except Damaged as error:
        problems.append(lost(path, error))
        return None


def _empty_chunk(offset: int, problem: Problem, next_offset: int | None) -> Chunk:
    return Chunk(b"", offset, _scan(b"")[0], [problem], next_offset)


def _read_chunk(file: BinaryIO, path: str, offset: int, size: int) -> Chunk:
    file.seek(offset)
    buffer = file.read(min(CHUNK_BYTES, size - offset))
    length = _stated_length(buffer)
    if length is not None:
        end = offset + HEADER + length + FOOTER
        if offset + len(buffer) < end <= size:  # The first record is larger than a chunk.
            if refusal := _reason_to_skip(buffer, offset, length):
                return _empty_chunk(offset, lost(path, refusal), end if end < size else None)
            file.seek(offset)
            buffer = file.read(HEADER + length + FOOTER)

    rows, used = _scan(buffer)
    damage = None
    next_offset = offset + used
    if len(invalid := rows[rows[:, IS_VALID] == 0]):
        first = offset + invalid[0, START] - HEADER
        message = f"has records that fail their checksum: {len(invalid)}, the first at byte {first}"
        damage = Damaged(message, "bad_checksum")
    elif not used and len(buffer) >= HEADER and length is None:
        next_offset = _skip_damage(file, buffer, offset, size)
        damage = Damaged(f"is overwritten from byte {offset} to byte {next_offset}", "bad_checksum")
    elif not used:
        next_offset = size
        damage = Damaged(f"ends inside a record, at byte {size}, as when a job is killed or still runs", "torn_file")
    problems = [lost(path, damage)] if damage else []
    return Chunk(buffer, offset, rows, problems, next_offset if next_offset < size else None)


def _reason_to_skip(buffer: bytes, offset: int, length: int) -> Damaged | None:
    """Returns the reason to skip the large record at the start of `buffer`, or None if it should be read."""
    if length > MAX_RECORD_BYTES:
        return Damaged(f"has a record of over 2 GiB at byte {offset}", "over_limit")
    if buffer[HEADER : HEADER + 1] == b"\0":  # No message begins with a zero.
        return Damaged(f"is overwritten from byte {offset + HEADER}", "bad_checksum")
    return None


def _skip_damage(file: BinaryIO, buffer: bytes, offset: int, size: int) -> int:
    """Returns the offset of the first valid header after `offset`, or `size` if there is none.

    The search goes no further than the longest possible record.
    """
    buffer_offset = offset
    while (position := _find_header(buffer)) is None:
        buffer_offset += len(buffer) - HEADER + 1
        if len(buffer) < CHUNK_BYTES or buffer_offset - offset > MAX_RECORD_BYTES:
            return size
        file.seek(buffer_offset)
        buffer = file.read(min(CHUNK_BYTES, size - buffer_offset))
    return buffer_offset + position


def _find_header(buffer: bytes) -> int | None:
    """Returns the position of the first valid header in `buffer`, if any."""
    data = np.frombuffer(buffer, np.uint8)
    if len(data) < HEADER or not data.max():
        return None
    # A length is above 0 and below 2**32. Few positions look like that, and only those need their checksum tried.
    count = len(data) - HEADER + 1
    low_bytes = np.bitwise_or.reduce([data[shift : shift + count] for shift in range(4)])
    high_bytes = np.bitwise_or.reduce([data[shift : shift + count] for shift in range(4, 8)])
    for position in np.flatnonzero((low_bytes != 0) & (high_bytes == 0))[:_MAX_HEADERS_TRIED].tolist():
        if _matches_checksum(buffer[position : position + HEADER]):
            return int(position)
    return None


def _stated_length(header: bytes) -> int | None:
    """Returns the payload length that a header gives, or None if the header is cut short or damaged."""
    if len(header) < HEADER or not _matches_checksum(header[:HEADER]):
        return None
    return int.from_bytes(header[:8], "little")


def _matches_checksum(data: bytes) -> bool:
    """Returns whether the last four bytes of `data` are the masked CRC-32C of the rest."""
    return masked_checksum(data[:-FOOTER]) == int.from_bytes(data[-FOOTER:], "little")


def _scan(buffer: bytes) -> tuple[Integers, int]:
    """Returns a row for each complete record at the start of `buffer`, and the number of bytes that they take."""
    rows = np.empty((min(_MAX_ROWS, len(buffer) // (HEADER + FOOTER)), TEMPLATE + 1), np.int64)
    count, used = kernel.scan(buffer, rows) if kernel else _scan_in_python(buffer, rows)
    return rows[:count], used


def _scan_in_python(buffer: bytes, rows: Integers) -> tuple[int, int]:
    """Fills `rows` as the C function `scan` does. Returns the number of records and of bytes that were scanned."""
    file = BytesIO(buffer)
    position = 0
    for count in range(len(rows)):
        length = _stated_length(buffer[position : position + HEADER])
        if length is None or position + HEADER + length + FOOTER > len(buffer):
            return count, position
        start = position + HEADER
        end = start + length
        time_bits = 0
        after_time = start
        if length >= _WALL_TIME_BYTES and buffer[start] == _WALL_TIME_TAG:
            (time_bits,) = struct.unpack_from("<q", buffer, start + 1)
            after_time += _WALL_TIME_BYTES
        content_start, content_end = _trace_content(file, after_time, end)
        template = xxhash.xxh3_64_intdigest(buffer[after_time:content_start] + buffer[content_end:end]) >> 1
        is_valid = _matches_checksum(buffer[start : end + FOOTER])
        rows[count] = start, length, is_valid, time_bits, content_start, content_end - content_start, template
        position = end + FOOTER
    return len(rows), position


def _trace_content(file: BinaryIO, start: int, end: int) -> tuple[int, int]:
    """Returns the start and end of the tensor content in a trace's event, or an empty span at `end`."""
    with suppress(Damaged):
        trace = find_field(file, start, end, _TRACE_FIELD)
        if trace and (tensor := find_field(file, *trace[1:], _TENSOR_FIELD)):
            return find_content(file, *tensor[1:]) or (end, end)
    return end, end

"""Finds or writes a field of a protobuf message without holding the field, which may be gigabytes long.

The protobuf library does all other parsing.
"""

from typing import BinaryIO

from dumpdb.formats.problems import Damaged

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
_MAX_LEADING_FIELDS = 64


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Decodes the varint at `position`, and returns its value and the position after it."""
    value = shift = 0
    for byte in data[position : position + _LONGEST_VARINT]:
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, position
        shift += 7
    raise Damaged("is cut short or overwritten: a number in it has no end", "torn_file")


def field_header(number: int, length: int) -> bytes:
    """Encodes what comes before the `length` bytes of a length-delimited field: its tag, and that length."""
    encoded = bytearray()
    for value in (number << 3 | DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def find_field(file: BinaryIO, start: int, end: int, number: int) -> tuple[int, int, int] | None:
    """Finds length-delimited field `number` of the message that lies between `start` and `end` in a file.

    Returns the offsets of the field's tag, of its body and of its end, or None if it is absent. Writers put fields in
    order, so the search stops at the first higher number. Raises Damaged if the bytes are not a whole message.
    """
    for _ in range(_MAX_LEADING_FIELDS):
        if start >= end:
            return None
        file.seek(start)
        head = file.read(2 * _LONGEST_VARINT)
        tag, body = read_varint(head, 0)
        field_number, wire_type = tag >> 3, tag & 7
        if field_number == 0 or wire_type not in (VARINT, FIXED64, DELIMITED, FIXED32):
            break
        if field_number > number:
            return None
        if wire_type in (FIXED64, FIXED32):
            length = 8 if wire_type == FIXED64 else 4
        else:
            value, body = read_varint(head, body)
            length = value if wire_type == DELIMITED else 0
        field_end = start + body + length
        if field_end > end:
            raise Damaged(f"is cut short: it needs {field_end} bytes where it has {end}", "torn_file")
        if field_number == number and wire_type == DELIMITED:
            return start, start + body, field_end
        start = field_end
    raise Damaged("is overwritten: it holds no protobuf message")

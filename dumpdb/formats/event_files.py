"""Writes scalars and texts as an event file, which TensorBoard reads. It is a series of checksummed records."""

from collections.abc import Iterable
from typing import BinaryIO

import google_crc32c

from dumpdb.formats.protos import Message, message_class

_STRING = 7  # TensorFlow's code for the data type.


def masked_checksum(data: bytes) -> int:
    """Returns the CRC-32C that follows the length and the payload of each record."""
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class EventWriter:
    """Appends events to a new file. Times are in seconds since 1970."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._event = message_class("Event")
        self._write(self._event(file_version="brain.Event:2"))

    def add_scalars(self, step: int, time: float, scalars: Iterable[tuple[str, float]]) -> None:
        """Writes the numbers of one step, each under its tag."""
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars]
        self._write(self._event(wall_time=time, step=step, summary={"value": values}))

    def add_text(self, step: int, time: float, tag: str, markdown: str) -> None:
        value = {
            "tag": tag,
            "tensor": {"dtype": _STRING, "tensor_shape": {}, "string_val": [markdown.encode(errors="replace")]},
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
        self._write(self._event(wall_time=time, step=step, summary={"value": [value]}))

    def _write(self, event: Message) -> None:
        payload = event.SerializeToString()
        for part in (len(payload).to_bytes(8, "little"), payload):
            self._file.write(part + masked_checksum(part).to_bytes(4, "little"))

"""Joins the chunks of a large tensor or graph into the one Event that its file in a dump holds.

The chunks wait in a working file, so memory does not grow with a tensor's size.
"""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message, message_class
from dumpdb.formats.tfdbg import field_numbers
from dumpdb.formats.tfdbg.metadata_files import MAX_GRAPH_BYTES
from dumpdb.formats.wire import field_header
from dumpdb.listening.events import GraphChunk, Malformed, TensorChunk
from dumpdb.listening.storage import Storage

MAX_CHUNKS = 4096  # Of one value. TensorFlow's chunks have 4,096,000 bytes, so that is 16.8 GB.
MAX_UNFINISHED = 1024  # How many values of one stream may be waiting for chunks.
_CHUNK_FIELDS = re.compile(rb'("numChunks"\s*:\s*)[0-9]+|("chunkIndex"\s*:\s*)[0-9]+')


@dataclass
class _Unfinished:
    """The chunks of one value that have arrived so far."""

    name: str  # What a message calls the value.
    path: Path
    size: int = 0
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)  # The offset and length of each, by its number.

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for _, (offset, length) in sorted(self.spans.items()):
                file.seek(offset)
                yield file.read(length)


class ChunkJoiner:
    """Collects the chunks of one stream, in which those of several values may be interleaved.

    Each `add` method returns the working file that holds the whole event, or None while chunks are missing. It raises
    Damaged for a chunk that is repeated or over a limit, and OSError.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._unfinished: dict[Hashable, _Unfinished] = {}

    def add_tensor(self, chunk: TensorChunk) -> Path | None:
        """Adds a chunk of a tensor. It takes the elements out of `chunk.event`."""
        tensor = chunk.event.summary.value[0].tensor
        is_strings = bool(tensor.string_val)
        # Serialized strings can simply be concatenated, since each is a field of its own.
        content = _serialized(string_val=tensor.string_val) if is_strings else tensor.tensor_content
        key = chunk.device, chunk.watch, chunk.time, chunk.chunk_count, is_strings
        if not (value := self._add(key, chunk.watch.key, chunk, content)):
            return None
        before, after = _around_elements(chunk.event, value.size, is_strings)
        return self._join(before, value, after)

    def add_graph(self, chunk: GraphChunk) -> Path | None:
        """Adds a chunk of a graph."""
        key = chunk.graph_hash, chunk.device, chunk.time, chunk.chunk_count
        name = f"the graph of {chunk.device}"
        if key in self._unfinished and self._unfinished[key].size + len(chunk.content) > MAX_GRAPH_BYTES:
            raise Damaged(f"{name}, which is larger than {MAX_GRAPH_BYTES >> 20} MiB", "over_limit")
        if not (value := self._add(key, name, chunk, chunk.content)):
            return None
        start = message_class("Event")(wall_time=chunk.time).SerializeToString()
        return self._join(start + field_header(field_numbers.GRAPH, value.size), value, b"")

    def discard(self) -> list[str]:
        """Deletes the chunks of the values that are still unfinished, and returns the names of those."""
        values, self._unfinished = self._unfinished.values(), {}
        for value in values:
            self._storage.delete(value.path)
        return [value.name for value in values]

    def _add(self, key: Hashable, name: str, chunk: GraphChunk | TensorChunk, content: bytes) -> _Unfinished | None:
        """Stores a chunk, and returns its value if that is now whole."""
        if chunk.chunk_count > MAX_CHUNKS:
            raise Damaged(f"{name}, which has more than {MAX_CHUNKS:,} chunks", "over_limit")
        if key not in self._unfinished:
            if len(self._unfinished) >= MAX_UNFINISHED:
                raise Damaged(f"{name}, since {MAX_UNFINISHED:,} other values were waiting for chunks", "over_limit")
            self._unfinished[key] = _Unfinished(name, self._storage.working_file())
        value = self._unfinished[key]
        if chunk.number in value.spans:
            raise Malformed(f"repeats a chunk of {name}")
        offset = value.path.stat().st_size  # Not `value.size`: a write that failed may have left some bytes.
        self._storage.append(value.path, [content])
        value.spans[chunk.number] = offset, len(content)
        value.size += len(content)
        return self._unfinished.pop(key) if len(value.spans) == chunk.chunk_count else None

    def _join(self, before: bytes, value: _Unfinished, after: bytes) -> Path:
        try:
            return self._storage.working_file(chain([before], value.pieces(), [after]))
        finally:
            self._storage.delete(value.path)


def _serialized(**tensor_fields: object) -> bytes:
    return bytes(message_class("Tensor")(**tensor_fields).SerializeToString())


def _around_elements(event: Message, size: int, is_strings: bool) -> tuple[bytes, bytes]:
    """Returns what comes before and after `size` bytes of elements in the file that TensorFlow would have written."""
    value = event.summary.value[0]
    plugin_data = value.metadata.plugin_data
    plugin_data.content = _CHUNK_FIELDS.sub(_as_only_chunk, plugin_data.content)
    after = message_class("SummaryValue")(metadata=value.metadata).SerializeToString()
    before = _serialized(dtype=value.tensor.dtype, tensor_shape=value.tensor.tensor_shape)
    if not is_strings:
        before += field_header(field_numbers.CONTENT, size)
    names = message_class("SummaryValue")(tag=value.tag, node_name=value.node_name).SerializeToString()
    before = names + field_header(field_numbers.TENSOR, len(before) + size) + before
    for number in (field_numbers.VALUE, field_numbers.SUMMARY):
        before = field_header(number, len(before) + size + len(after)) + before
    return message_class("Event")(wall_time=event.wall_time).SerializeToString() + before, after


def _as_only_chunk(field: re.Match[bytes]) -> bytes:
    return field[1] + b"1" if field[1] else field[2] + b"0"

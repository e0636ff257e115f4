"""Reads the Event in a metadata file, which holds either a partition graph or a text such as the core metadata."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import parse
from dumpdb.formats.tfdbg import field_numbers, file_names
from dumpdb.formats.wire import find_field
from dumpdb.sources.base import NOT_READ, Source

MAX_GRAPH_BYTES = 2 << 30  # The most that protobuf can write.
MAX_METADATA_BYTES = 64 << 20
_READ_UNCHECKED_BYTES = 1 << 20  # A larger file has to begin like an event before it is read whole.


class MetadataEvent(NamedTuple):
    """The content of a metadata file. The field that the file does not hold is empty."""

    graph: bytes  # A serialized GraphDef.
    text: str


EventReader = Callable[[], MetadataEvent]  # Raises Damaged or OSError.


def readers(source: Source, paths: Sequence[str]) -> Iterator[tuple[str, EventReader]]:
    """Yields each path with a function that returns its event. Small files are fetched in bulk."""
    for block in source.read_small(paths, _READ_UNCHECKED_BYTES):
        for path, start, size in zip(block.paths, block.starts, block.sizes, strict=True):
            if start == NOT_READ:
                yield path, partial(_read_large, source, path)
            else:
                yield path, partial(_parse_event, bytes(block.buffer[start : start + size]))


def _parse_event(serialized: bytes) -> MetadataEvent:
    if not serialized:
        raise Damaged("is empty", "empty_file")
    event = parse("Event", serialized)
    return MetadataEvent(event.graph_def, str(event.log_message.message))


def _read_large(source: Source, path: str) -> MetadataEvent:
    """Reads a file that was not fetched in bulk, checking that it looks like an event before loading much of it."""
    size = source.stamp(path).size
    is_graph = file_names.GRAPH_FILE.fullmatch(file_names.base_name(path))
    number = field_numbers.GRAPH if is_graph else field_numbers.LOG_MESSAGE
    max_bytes = MAX_GRAPH_BYTES if is_graph else MAX_METADATA_BYTES
    if size > max_bytes:
        raise Damaged(f"is larger than {max_bytes >> 20} MiB, the limit for its kind", "over_limit")
    with source.open(path) as file:
        if size <= _READ_UNCHECKED_BYTES:
            return _parse_event(file.read(size))
        found = find_field(file, 0, size, number)
        if not found or size - found[2] > _READ_UNCHECKED_BYTES:
            raise Damaged("is overwritten: its event does not fill it")
        start, body, end = found
        find_field(file, body, end, 1)  # Refuses a body of zeros.
        file.seek(0)
        if not is_graph:
            return _parse_event(file.read(size))
        before = file.read(body)[:start]
        graph = file.read(end - body)  # Parsing it out of the event would copy it twice.
        if len(graph) < end - body:
            raise Damaged("shrank while it was being read", "torn_file")
        return MetadataEvent(parse("Event", before + file.read(size - end)).graph_def or graph, "")

"""Parses one Event of a stream into a run's core metadata, a chunk of a graph, or a chunk of a tensor."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message, parse

# What comes before the bytes of a graph: `hash,device,time|index|count|`.
_GRAPH_PREFIX = re.compile(rb"([0-9]{1,20}),([^|]{0,1000}),([0-9]{1,18})\|([0-9]{1,9})\|([0-9]{1,9})\|")
_WATCH_KEY = re.compile(r"(.{1,10000}):([0-9]{1,9}):([^:]{1,100})", re.DOTALL)
_MAX_PLUGIN_DATA_BYTES = 2000
_MAX_TIME = 10**18  # A file's name has room for 18 digits.
_TIME_TAG, _SUMMARY_TAG = b"\x09", b"\x2a"  # The time takes the 8 bytes between them.


class DebugWatch(NamedTuple):
    """Names a watch: an output of a node, and the debug op that is attached to it."""

    node_name: str
    output_slot: int
    debug_op: str

    @property
    def key(self) -> str:
        """The watch key, `node_name:output_slot:debug_op`."""
        return f"{self.node_name}:{self.output_slot}:{self.debug_op}"


class CoreMetadata(NamedTuple):
    """The event that begins a run. The last four fields keep their defaults if its JSON is damaged."""

    serialized: bytes
    time: int  # The client's clock, in microseconds since 1970.
    url_path: str = ""  # What follows the port in the client's URL.
    request: tuple[tuple[str, ...], ...] = ()  # The feeds, the fetches and the targets, each sorted.
    session_run_index: int = 0
    executor_step_index: int = 0


class GraphChunk(NamedTuple):
    """A piece of the serialized partition graph of one device."""

    graph_hash: int
    device: str
    time: int
    number: int  # From 0.
    chunk_count: int
    content: bytes


class TensorChunk(NamedTuple):
    """A tensor, or a piece of a large one. Each piece has the dtype and the shape of the whole."""

    serialized: bytes
    event: Message
    watch: DebugWatch
    device: str
    time: int
    number: int  # From 0.
    chunk_count: int


class Malformed(Damaged):
    """Raised for an event that cannot be used. The message completes "The client sent an event that ..."."""

    def __init__(self, message: str, awaits_reply: bool = False) -> None:
        super().__init__(message, "malformed_event")
        self.awaits_reply = awaits_reply


def looks_like_tensor(serialized: bytes) -> bool:
    """Returns whether an event begins as TensorFlow's tensors do, with a time and a summary, without parsing it."""
    return serialized[:1] == _TIME_TAG and serialized[9:10] == _SUMMARY_TAG


def parse_event(serialized: bytes) -> CoreMetadata | GraphChunk | TensorChunk:
    """Parses an event. Raises Malformed. A tensor's elements are left for the reader of the dump to check."""
    try:
        event = parse("Event", serialized)
    except Damaged as error:
        raise Malformed("is no valid Event message") from error
    if event.HasField("summary"):
        return _tensor_chunk(serialized, event)
    if graph := event.graph_def:
        return _graph_chunk(graph)
    if event.log_message.message:
        return _core_metadata(serialized, event)
    raise Malformed("holds no tensor, graph or core metadata")


def _tensor_chunk(serialized: bytes, event: Message) -> TensorChunk:
    values = event.summary.value
    if len(values) != 1 or not 0 <= (time := event.wall_time) < _MAX_TIME:
        raise Malformed("has no valid time, or not exactly one tensor")
    value = values[0]
    if len(plugin_data := value.metadata.plugin_data.content) > _MAX_PLUGIN_DATA_BYTES:
        raise Malformed("names no device and chunk")
    device, number, chunk_count = _device_and_chunk(plugin_data)
    return TensorChunk(serialized, event, parse_watch_key(value.node_name), device, int(time), number, chunk_count)


@lru_cache(1 << 14)
def parse_watch_key(key: str) -> DebugWatch:
    """Splits `node_name:output_slot:debug_op`. Raises Malformed."""
    if not (match := _WATCH_KEY.fullmatch(key)):
        raise Malformed("names no watched tensor")
    return DebugWatch(match[1], int(match[2]), match[3])


@lru_cache(1024)
def _device_and_chunk(plugin_data: bytes) -> tuple[str, int, int]:
    """Returns the device, the chunk's number and the count of chunks, from the JSON that comes with a tensor."""
    try:
        fields = json.loads(plugin_data)
        device, number, count = str(fields["device"]), int(fields["chunkIndex"]), max(int(fields["numChunks"]), 1)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise Malformed("names no device and chunk") from error
    if not 0 <= number < count:
        raise Malformed(f"is chunk {number} of {count}")
    return device, number, count


def _graph_chunk(content: bytes) -> GraphChunk:
    prefix = _GRAPH_PREFIX.match(content)
    if not prefix or int(prefix[4]) >= int(prefix[5]):
        raise Malformed("holds a graph without a valid prefix", awaits_reply=True)
    graph_hash, time, number, chunk_count = map(int, prefix.group(1, 3, 4, 5))
    return GraphChunk(
        graph_hash, prefix[2].decode(errors="replace"), time, number, chunk_count, content[prefix.end() :]
    )


def _core_metadata(serialized: bytes, event: Message) -> CoreMetadata:
    if not 0 <= event.wall_time < _MAX_TIME:
        raise Malformed("has no valid time", awaits_reply=True)
    time = int(event.wall_time)
    try:
        fields = json.loads(event.log_message.message)
        request = tuple(tuple(sorted(map(str, fields[key]))) for key in ("input_names", "output_names", "target_nodes"))
        run_index, step_index = int(fields["session_run_index"]), int(fields["executor_step_index"])
        return CoreMetadata(serialized, time, str(fields.get("grpc_path", "")), request, run_index, step_index)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return CoreMetadata(serialized, time)  # The run has begun all the same. The dump's reader reports the damage.

"""Decodes the file of traces, one chunk at a time.

The traces of one tensor differ only in their time and values. The rest, their template, is parsed once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from dumpdb.formats.debugger_v2.decode import modes, records
from dumpdb.formats.debugger_v2.decode.plain_fields import TRACE, plain_fields
from dumpdb.formats.debugger_v2.decode.records import Integers
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.protos import parse
from dumpdb.sources.base import Source

OutputKey = tuple[str, str, int]  # An output of a graph's op: graph id, op name and output slot.


class TracedTensor(NamedTuple):
    """Identifies the tensor that a trace records: an op's output, on one device, with one dtype and shape."""

    graph_id: str
    op_name: str
    slot: int
    device: str
    mode: str
    type: modes.TensorType = modes.TensorType()

    @property
    def output_key(self) -> OutputKey:
        """Identifies the output, whatever its device and type."""
        return self.graph_id, self.op_name, self.slot


class TraceTemplate(NamedTuple):
    """The parsed part that many traces share."""

    tensor: TracedTensor  # Without its type, which in a summary mode is part of the content.
    header: modes.TensorHeader


class ChunkTensors(NamedTuple):
    """The tensors that a chunk has traces of, in order of first appearance. Some may be equal.

    Most are known from earlier chunks, and are recognised by their keys alone.
    """

    keys: list[int]  # A hash of each one's template and type.
    templates: list[TraceTemplate]
    types: list[modes.TensorType]
    numbers: Integers  # For each tensor, an index into `templates` and one into `types`.

    def at(self, indices: Integers) -> list[TracedTensor]:
        """Returns the tensors with these indices."""
        pairs = self.numbers[indices].tolist()
        return [TracedTensor._make((*self.templates[number].tensor[:-1], self.types[kind])) for number, kind in pairs]


@dataclass
class TraceChunk:
    """The decoded traces of one chunk. The arrays and columns have one element per trace."""

    tensors: ChunkTensors
    tensor_numbers: Integers  # Indices into `tensors`.
    columns: modes.Columns
    sizes: Integers  # Element counts; -1 where not recorded.
    is_bad: NDArray[np.bool_]
    problems: list[Problem]
    next_offset: int | None  # None at the end of the file.
    new_templates: dict[int, TraceTemplate]  # By hash, to be cached for later chunks.


def read_traces(source: Source, path: str, offset: int, size: int, cache: Mapping[int, TraceTemplate]) -> TraceChunk:
    """Decodes the chunk that starts at `offset`. `cache` has the templates of earlier chunks, by hash."""
    chunk = records.read_chunk(source, path, offset, size)
    rows = chunk.valid_rows()
    firsts, template_numbers = records.factorize(rows[:, records.TEMPLATE])
    hashes = rows[firsts, records.TEMPLATE]
    parsed = list(map(cache.get, hashes.tolist()))
    new_templates = {}
    new = [number for number, template in enumerate(parsed) if template is None]
    new_parsed = _parse_templates(chunk, rows[firsts[new]], path)
    for number, key, template in zip(new, hashes[new].tolist(), new_parsed, strict=True):
        parsed[number] = template
        if template and not template.header.has_inline_values:
            new_templates[key] = template
    templates = list(filter(None, parsed))
    if len(templates) < len(parsed):  # Drop the records that cannot be parsed, and renumber the remaining templates.
        is_parsed = np.array([template is not None for template in parsed])
        is_kept = is_parsed[template_numbers]
        rows = rows[is_kept]
        template_numbers = (np.cumsum(is_parsed) - 1)[template_numbers[is_kept]]
        hashes = hashes[is_parsed]

    headers = [template.header for template in templates]
    decoded = modes.decode(chunk.buffer, headers, template_numbers, rows[:, records.CONTENT_START])
    # A summary holds the dtype and shape in its content, so one template can give several traced tensors.
    firsts, tensor_numbers = records.factorize(template_numbers * len(decoded.types) + decoded.type_numbers)
    numbers = np.column_stack([template_numbers[firsts], decoded.type_numbers[firsts]])
    type_hashes = [xxhash.xxh3_64_intdigest(repr(tensor_type).encode()) >> 1 for tensor_type in decoded.types]
    keys = hashes[numbers[:, 0]] ^ np.array(type_hashes, np.int64)[numbers[:, 1]]
    tensors = ChunkTensors(keys.tolist(), templates, decoded.types, numbers)
    columns = decoded.columns | chunk.columns(rows) | {"collision": np.zeros(len(rows), np.int64)}
    sizes, is_bad = modes.sizes_and_bad_flags(decoded)
    return TraceChunk(tensors, tensor_numbers, columns, sizes, is_bad, chunk.problems, chunk.next_offset, new_templates)


def _parse_templates(chunk: records.Chunk, rows: Integers, path: str) -> Iterator[TraceTemplate | None]:
    """Yields the template of each record, or None if it is damaged. Protobuf parses only one with each header."""
    headers: dict[tuple[int, int], modes.TensorHeader] = {}  # By the mode's code and the tensor's hash.
    for index, fields in enumerate(plain_fields(chunk.buffer, rows, TRACE)):
        if fields and (header := headers.get(fields[3:5])):
            graph_id, op_name, slot, _, _, device = fields
            yield TraceTemplate(TracedTensor(graph_id, op_name, slot, device, header.mode), header)
            continue
        template = _parse_template(chunk, rows[index].tolist(), path)
        if fields and template:
            headers[fields[3:5]] = template.header
        yield template


def _parse_template(chunk: records.Chunk, row: list[int], path: str) -> TraceTemplate | None:
    """Parses one record. If it is damaged, adds a problem to the chunk and returns None."""
    try:
        event = parse("DebugEvent", chunk.payload(row))
        if event.WhichOneof("what") != "graph_execution_trace":
            raise Damaged("has a record that is not a trace")
        trace = event.graph_execution_trace
        mode = modes.mode_name(trace.tensor_debug_mode)
        header = modes.tensor_header(mode, trace.tensor_proto, row[records.CONTENT_LENGTH])
    except Damaged as error:
        chunk.problems.append(lost(path, error))
        return None
    tensor = TracedTensor(trace.tfdbg_context_id, trace.op_name, trace.output_slot, trace.device_name, mode)
    return TraceTemplate(tensor, header)

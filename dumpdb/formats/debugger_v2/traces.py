"""Decodes a chunk of graph execution traces in bulk. Records that differ only in time and values are parsed once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats.debugger_v2 import modes, records
from dumpdb.formats.dtypes import STRING
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.protos import parse
from dumpdb.formats.statistics import Statistics
from dumpdb.formats.values import StoredTensor, describe
from dumpdb.sources.base import Source


class Traced(NamedTuple):
    graph_id: str
    op_name: str
    slot: int
    device: str
    mode: str
    type: modes.TensorType = modes.TensorType()


@dataclass
class Traces:
    distinct: list[Traced]
    numbers: NDArray[np.intp]  # For each trace, its place in `distinct`.
    columns: dict[str, NDArray[Any]]
    problems: list[Problem]
    next_offset: int | None


def read_traces(source: Source, path: str, offset: int, size: int) -> Traces:
    chunk = records.read_chunk(source, path, offset, size)
    rows = chunk.rows[chunk.rows[:, records.IS_SOUND] == 1]
    _, firsts, numbers = np.unique(rows[:, records.TEMPLATE], return_index=True, return_inverse=True)
    templates = [_template(chunk, row, path) for row in rows[firsts]]
    readable = np.array([template is not None for template in templates], bool)
    rows, numbers = rows[readable[numbers]], (np.cumsum(readable) - 1)[numbers[readable[numbers]]]
    traced, stored = [each[0] for each in templates if each], [each[1] for each in templates if each]

    statistics, final = Statistics(len(rows)), np.zeros(len(rows), np.intp)
    distinct: list[Traced] = []
    for mode in {each.mode for each in traced}:
        chosen = np.flatnonzero(np.array([each.mode == mode for each in traced])[numbers])
        types, type_numbers = [modes.TensorType()], np.zeros(len(chosen), np.intp)
        if mode == modes.FULL_TENSOR:
            _measure(statistics, chunk, chosen, rows[chosen], [stored[number] for number in numbers[chosen]], path)
        elif mode != modes.NO_TENSOR:
            vectors = modes.vectors_at(chunk.buffer, rows[chosen, records.CONTENT_START], mode)
            types, type_numbers = modes.decode(statistics, chosen, mode, vectors)
        pairs, pair_numbers = np.unique(numbers[chosen] * len(types) + type_numbers, return_inverse=True)
        final[chosen] = len(distinct) + pair_numbers
        for template, kind in (divmod(pair, len(types)) for pair in pairs.tolist()):
            distinct.append(
                traced[template] if mode == modes.FULL_TENSOR else traced[template]._replace(type=types[kind])
            )
    columns = statistics.columns | {
        "timestamp": records.microseconds(np.ascontiguousarray(rows[:, records.TIME_BITS]).view(np.float64)),
        "collision": np.zeros(len(rows), np.int64),
        "file_offset": offset + rows[:, records.START] - records.HEADER,
        "dump_size_bytes": rows[:, records.LENGTH] + records.HEADER + records.FOOTER,
    }
    return Traces(distinct, final, columns, chunk.problems, chunk.next_offset)


def _template(chunk: records.Chunk, row: NDArray[np.int64], path: str) -> tuple[Traced, StoredTensor] | None:
    try:
        event = parse("DebugEvent", chunk.payload(row))
        if event.WhichOneof("what") != "graph_execution_trace":
            raise Damaged("has a record that is no trace")
        trace = event.graph_execution_trace
        mode, stored = (
            modes.mode_name(trace.tensor_debug_mode),
            describe(trace.tensor_proto, 0, int(row[records.CONTENT_LENGTH])),
        )
        modes.check_vector(mode, stored)
        if mode not in (modes.FULL_TENSOR, modes.NO_TENSOR) and not stored.length:
            raise Damaged(f"has a record that does not hold what {mode} writes")
    except Damaged as error:
        chunk.problems.append(lost(path, error))
        return None
    kind = modes.TensorType(stored.dtype.name, stored.shape) if mode == modes.FULL_TENSOR else modes.TensorType()
    return Traced(trace.tfdbg_context_id, trace.op_name, trace.output_slot, trace.device_name, mode, kind), stored


def _measure(
    statistics: Statistics,
    chunk: records.Chunk,
    chosen: NDArray[np.intp],
    rows: NDArray[np.int64],
    tensors: list[StoredTensor],
    path: str,
) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.dtype == STRING and tensor.length:
            try:
                tensors[index] = describe(
                    parse("DebugEvent", chunk.payload(rows[index])).graph_execution_trace.tensor_proto
                )
            except Damaged as error:
                chunk.problems.append(lost(path, error))
    statistics.measure(chosen.tolist(), tensors, chunk.buffer, rows[:, records.CONTENT_START].tolist())
    statistics.set_described(chosen, tensors)

"""Turns traces, and the values of executions, into rows of the tables `tensors` and `layouts`."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from dumpdb.formats.arrow_tables import SCHEMAS, TensorLayout
from dumpdb.formats.columns import from_numpy, table_of_columns
from dumpdb.formats.debugger_v2.decode import modes
from dumpdb.formats.debugger_v2.decode.records import Integers, factorize, no_integers
from dumpdb.formats.debugger_v2.decode.traces import ChunkTensors, TraceChunk, TracedTensor
from dumpdb.formats.debugger_v2.infer.call_timeline import CallTimeline, FunctionRun, TimelineState
from dumpdb.formats.debugger_v2.infer.graph_builder import OpPlacement, eager_device, node_prefix
from dumpdb.formats.debugger_v2.infer.program import Program
from dumpdb.formats.debugger_v2.infer.row_encoding import identity, keyed_table, to_json
from dumpdb.formats.debugger_v2.infer.trace_counts import TraceCounts
from dumpdb.formats.interface import RowBatch

# A distributed dataset has these functions once for each device. They share their nodes, and so need one device.
_DATASET_HELPERS = {f"{prefix}_{action}_func" for prefix in ("", "_remote") for action in ("init", "next", "finalize")}


class SealedTraces(NamedTuple):
    """A summary of the traces before the file offset `offset`, which lets the next ingest skip them."""

    offset: int
    counts: TraceCounts
    timeline: TimelineState
    dependencies_hash: int  # A hash of the program facts that the rows used. If it changes, the traces are reread.


class TraceRows:
    """Converts traces to rows chunk by chunk, and updates the timeline, the trace counts and the op placement."""

    def __init__(self, program: Program, path: str) -> None:
        self._program = program
        self._path = path
        self.placement = OpPlacement(next(iter(program.functions.devices.values()), ""))
        self.timeline = CallTimeline(program)
        self.counts = TraceCounts()
        self._sealed: SealedTraces | None = None
        self._tensor_numbers: dict[TracedTensor, int] = {}
        self._numbers_by_key: dict[int, int] = {}  # The same numbers, by `ChunkTensors.keys`.
        # Index 2 * n: the layout id of tensor n. Index 2 * n + 1: its id when its function is secondary. -1 if unused.
        self._layout_ids = no_integers()

    def resume(self, sealed: SealedTraces) -> int:
        """Restores the last ingest's state, and returns the offset to continue from.

        The offset is 0 if later records have changed the meaning of the traces that were already stored.
        """
        self._register(sealed.counts.tensors)
        if self._dependencies_hash(sealed.counts, sealed.timeline) != sealed.dependencies_hash:
            return 0
        self.counts = sealed.counts
        self.timeline.resume(sealed.timeline)
        return sealed.offset

    def add(self, chunk: TraceChunk) -> RowBatch:
        """Returns the rows of a chunk, and calls `seal` at the first trace that belongs to an unfinished step."""
        numbers = self._numbers_of(chunk.tensors)[chunk.tensor_numbers]
        times = chunk.columns["timestamp"]

        def add_part(part: slice) -> NDArray[np.bool_]:
            self.counts.add_traces(numbers[part], times[part], chunk.sizes[part], chunk.is_bad[part])
            return self.timeline.add_traces(numbers[part], times[part])

        if self._sealed is None and len(unfinished := np.flatnonzero(times >= self._program.unfinished_since)):
            first = unfinished[0]
            finished_part = add_part(slice(first))
            self.seal(int(chunk.columns["file_offset"][first]))
            is_secondary = np.concatenate([finished_part, add_part(slice(first, None))])
        else:
            is_secondary = add_part(slice(None))

        keys = 2 * numbers + is_secondary
        new_keys = keys[self._layout_ids[keys] < 0]
        new_keys = new_keys[factorize(new_keys)[0]]
        layouts = [self._layout(self.counts.tensors[key // 2], bool(key % 2)) for key in new_keys.tolist()]
        ids = _layout_ids(layouts)
        self._layout_ids[new_keys] = ids
        return _rows(ids, layouts, self._layout_ids[keys], chunk.columns)

    def seal(self, offset: int) -> SealedTraces:
        """Marks the traces before `offset` as final, and returns the state from which the next ingest can resume.

        Only the first call has an effect. Later calls return the same result.
        """
        if self._sealed is None:
            counts = self.counts.snapshot()
            state = self.timeline.state.copy()
            self._sealed = SealedTraces(offset, counts, state, self._dependencies_hash(counts, state))
        return self._sealed

    def _dependencies_hash(self, counts: TraceCounts, state: TimelineState) -> int:
        graphs = self._program.functions.graphs
        names = [graphs[tensor.graph_id].node_names[tensor.op_name] for tensor in counts.tensors]
        devices = [self.placement.devices[tensor.graph_id, tensor.op_name] for tensor in counts.tensors]
        functions = dict.fromkeys(graphs[tensor.graph_id].function or "" for tensor in counts.tensors)
        labels = [graphs[function].label for function in functions]
        return identity(names, devices, labels, [self.timeline.dependencies(len(names), state)])

    def _numbers_of(self, tensors: ChunkTensors) -> Integers:
        """Returns the number of each of a chunk's tensors, and registers those whose keys are new."""
        if len(self._numbers_by_key) > 2 * len(self._tensor_numbers):  # A string tensor has a key for every value.
            self._numbers_by_key.clear()
        numbers = np.fromiter(map(self._numbers_by_key.get, tensors.keys, repeat(-1)), np.int64, len(tensors.keys))
        new = np.flatnonzero(numbers < 0)
        numbers[new] = self._register(tensors.at(new))
        self._numbers_by_key.update(
            zip(map(tensors.keys.__getitem__, new.tolist()), numbers[new].tolist(), strict=True)
        )
        return numbers

    def _register(self, tensors: Sequence[TracedTensor]) -> Integers:
        """Returns the number of each tensor. Adds new tensors to the graphs, placement, counts and timeline."""
        known = self._tensor_numbers
        known_count = len(known)
        numbers = [known.setdefault(tensor, len(known)) for tensor in tensors]
        new_tensors = list(islice(known, known_count, None))
        for tensor in new_tensors:
            self._program.functions.ensure_op(tensor.graph_id, tensor.op_name)
            self._note_placement(tensor)
        if new_tensors:
            self.counts.add_tensors(new_tensors)
            self.timeline.add_tensors(new_tensors)
            self._layout_ids = np.concatenate([self._layout_ids, np.full(2 * len(new_tensors), -1)])
        return np.array(numbers, np.int64)

    def _note_placement(self, tensor: TracedTensor) -> None:
        placement = self.placement
        placement.default_device = placement.default_device or tensor.device
        is_helper = self._program.functions.graphs[tensor.graph_id].name in _DATASET_HELPERS
        device = tensor.device if tensor.device and not is_helper else placement.default_device
        placement.devices.setdefault((tensor.graph_id, tensor.op_name), device)
        placement.watched[tensor.graph_id][tensor.op_name, tensor.slot] = tensor.mode

    def _layout(self, tensor: TracedTensor, is_secondary: bool) -> TensorLayout:
        graph = self._program.functions.graphs[tensor.graph_id]
        prefix = node_prefix(self._program, FunctionRun(graph.function or "", is_secondary))
        device = self.placement.devices[tensor.graph_id, tensor.op_name]
        name = prefix + graph.node_names[tensor.op_name]
        return _layout(device, name, tensor.slot, tensor.mode, self._path, tensor.type)


class ExecutionRows:
    """Converts the recorded outputs of executions to rows. The constructor finds the layout of every output."""

    def __init__(self, program: Program, placement: OpPlacement, path: str) -> None:
        output_numbers: dict[tuple[int, str, int, str], int] = {}  # By device id, node name, slot and mode.
        output_of_value = [
            output_numbers.setdefault((op.device_id, op.node_name, slot, op.mode), len(output_numbers))
            for op in program.executions
            for slot in op.recorded_slots
        ]
        outputs = list(output_numbers)
        types = program.log.types
        keys = np.array(output_of_value, np.int64) * len(types) + program.log.type_numbers  # A layout is such a pair.
        firsts, layout_numbers = factorize(keys)
        self._layouts: list[TensorLayout] = []
        for key in keys[firsts].tolist():
            output_number, type_number = divmod(key, len(types))
            device_id, name, slot, mode = outputs[output_number]
            device = eager_device(program, placement, device_id)
            self._layouts.append(_layout(device, name, slot, mode, path, types[type_number]))
        self._ids = _layout_ids(self._layouts)
        self._id_of_value = np.array(self._ids, np.int64)[layout_numbers]

    def layouts_hash(self, value_count: int) -> int:
        """Returns a hash of the layouts of the log's first `value_count` values."""
        return xxhash.xxh3_64_intdigest(self._id_of_value[:value_count].tobytes())

    def rows(self, chunks: Sequence[modes.Columns], first_value: int) -> Iterator[RowBatch]:
        """Yields the rows of `chunks`, which hold the log's values from number `first_value` on."""
        ids, layouts = self._ids, self._layouts
        start = first_value
        for columns in chunks:
            end = start + len(columns["timestamp"])
            yield _rows(ids, layouts, self._id_of_value[start:end], columns)
            ids, layouts = [], []  # The layouts go with the first chunk only.
            start = end


def _layout(
    device: str, node_name: str, slot: int, mode: str, path: str, tensor_type: modes.TensorType
) -> TensorLayout:
    has_values = mode == modes.FULL_TENSOR
    return TensorLayout(device, node_name, slot, mode, path, False, tensor_type.dtype, tensor_type.shape, has_values)


def _layout_ids(layouts: Sequence[TensorLayout]) -> list[int]:
    """Returns `TensorLayout.identity` of each layout, more quickly."""
    return [xxhash.xxh3_64_intdigest(to_json(layout)) >> 1 for layout in layouts]


def _rows(
    new_ids: Sequence[int], new_layouts: Sequence[TensorLayout], layout_ids: Integers, columns: modes.Columns
) -> RowBatch:
    """Returns a batch with rows of `tensors`, and with rows of `layouts` for the layouts that were not yet emitted."""
    columns = columns | {"layout_id": layout_ids, "measured": np.ones(len(layout_ids), bool)}
    tables = {"tensors": table_of_columns(SCHEMAS["tensors"], columns)}
    if new_layouts:
        tables["layouts"] = keyed_table("layouts", [from_numpy(np.array(new_ids), pa.int64())], list(new_layouts))
    return RowBatch(tables)

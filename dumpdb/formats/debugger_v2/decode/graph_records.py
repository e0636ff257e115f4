"""Decodes the file of graphs, which has a record for each graph, each op of a graph, and each device."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dumpdb.formats.debugger_v2.decode.records import microseconds
from dumpdb.formats.debugger_v2.decode.stacks import CodeIndex
from dumpdb.formats.protos import Message

# An op's name, type, input names, stack number and number of outputs. Plain tuples load faster.
OpRecord = tuple[str, str, list[str], int, int]


class GraphHeader(NamedTuple):
    """The record that TensorFlow writes when it begins to build a graph."""

    name: str
    outer_id: str  # The id of the graph in which this one is built.
    time: int


@dataclass
class GraphRecords:
    """The records of the file of graphs, in a form that the cursor can store."""

    # The order of the records: (graph id, header, 0) for a header, and (graph id, None, n) for the next n of `ops`.
    sequence: list[tuple[str, GraphHeader | None, int]] = field(default_factory=list)
    ops: list[OpRecord] = field(default_factory=list)
    devices: list[tuple[int, str]] = field(default_factory=list)  # Id and name.

    def add(self, events: Iterable[Message | None], code: CodeIndex) -> None:
        """Appends the records of one file, and numbers their stacks in `code`. A tuple has a plain op's fields."""
        for event in filter(None, events):
            if isinstance(event, tuple):
                op_type, name, _, graph_id, _, inputs, output_count, code_location, _ = event
                self._add_op(graph_id, (name, op_type, inputs, code.stack_number(code_location), output_count))
                continue
            match event.WhichOneof("what"):
                case "graph_op_creation":
                    op = event.graph_op_creation
                    stack = code.stack_number(op.code_location)
                    self._add_op(op.graph_id, (op.op_name, op.op_type, op.input_names[:], stack, op.num_outputs))
                case "debugged_graph":
                    graph = event.debugged_graph
                    header = GraphHeader(graph.graph_name, graph.outer_context_id, int(microseconds(event.wall_time)))
                    self.sequence.append((graph.graph_id, header, 0))
                case "debugged_device":
                    self.devices.append((event.debugged_device.device_id, event.debugged_device.device_name))

    def _add_op(self, graph_id: str, op: OpRecord) -> None:
        self.ops.append(op)
        last_id, header, count = self.sequence[-1] if self.sequence else (None, None, 0)
        if last_id == graph_id and header is None:
            self.sequence[-1] = graph_id, None, count + 1
        else:
            self.sequence.append((graph_id, None, 1))

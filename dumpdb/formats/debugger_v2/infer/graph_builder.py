"""Builds the tables of one step's graph: its eager ops, the functions that ran, and the edges between them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from dumpdb.formats.arrow_tables import NodeContext
from dumpdb.formats.debugger_v2.decode.stacks import Stack
from dumpdb.formats.debugger_v2.infer.argument_edges import ArgumentMatch, ArgumentMatches, parameter_names
from dumpdb.formats.debugger_v2.infer.call_timeline import FunctionRun
from dumpdb.formats.debugger_v2.infer.data_edges import DataEdge, return_edges
from dumpdb.formats.debugger_v2.infer.dataset_edges import DatasetEdges, QueueInputs
from dumpdb.formats.debugger_v2.infer.executions import find_producers
from dumpdb.formats.debugger_v2.infer.function_edges import EdgesByFunction
from dumpdb.formats.debugger_v2.infer.function_graphs import DebuggedGraph, OpOutput
from dumpdb.formats.debugger_v2.infer.nested_call_edges import is_nested_call
from dumpdb.formats.debugger_v2.infer.op_types import SHAPE_ONLY, writes_variable
from dumpdb.formats.debugger_v2.infer.program import Program
from dumpdb.formats.debugger_v2.infer.row_encoding import Row, graph_table, identity, stack_table
from dumpdb.formats.debugger_v2.infer.step_ops import StepOp


@dataclass
class OpPlacement:
    """The device of each graph op, and which of its outputs are recorded. Only the traces show these."""

    default_device: str = ""  # For an op without traces.
    # By graph id, the debug mode of each output that has traces.
    watched: defaultdict[str, dict[OpOutput, str]] = field(default_factory=lambda: defaultdict(dict))
    devices: dict[tuple[str, str], str] = field(default_factory=dict)  # By graph id and op name.

    def device(self, graph_id: str, op_name: str) -> str:
        """Returns the name of the device of a graph's op."""
        return self.devices.get((graph_id, op_name), self.default_device)


def eager_device(program: Program, placement: OpPlacement, device_id: int) -> str:
    """Returns the name of the device of an execution."""
    return program.functions.devices.get(device_id, placement.default_device)


def node_prefix(program: Program, run: FunctionRun) -> str:
    """Returns the prefix of a function's node names in a step: "" for the main function, or else `<label>/`."""
    return f"{program.functions.graphs[run.function].label}/" if run.is_secondary else ""


class Node(NamedTuple):
    """What is known of a node when it is added to a graph."""

    device: str
    op_type: str | None


class FunctionNodes(NamedTuple):
    """What a function adds to the graph of every step that it runs in. All names are node names with their prefix."""

    nodes: dict[str, Node]
    stacks: dict[str, Stack]
    parameter_names: dict[str, str]
    edges: dict[tuple[str, int], DataEdge]  # By target and position.
    watches: dict[OpOutput, str]  # The debug mode of each.


class ProgramLinks:
    """The lookups that all steps' graphs share: tensor producers, functions, call arguments and variable names."""

    def __init__(self, program: Program, placement: OpPlacement) -> None:
        self._program = program
        self._placement = placement
        self._function_nodes: dict[FunctionRun, FunctionNodes] = {}
        self.producers = find_producers(program.executions)
        self.function_edges = EdgesByFunction(program.functions, program.facts)
        self.arguments = ArgumentMatches(program, self.producers)
        self.eager_device = partial(eager_device, program, placement)
        self.datasets = DatasetEdges(
            program, self.function_edges, self.arguments, self.producers, self.eager_device, placement.device
        )
        handles = {op.node_name: op.stack for op in program.executions if op.op_type == "VarHandleOp"}
        names = {stack: program.code.variable_name(stack) for stack in set(handles.values())}
        # By the node of a variable's handle.
        self.variable_names = {node_name: names[stack] for node_name, stack in handles.items() if names[stack]}

    def function_nodes(self, run: FunctionRun) -> FunctionNodes:
        """Returns what a function adds to a step's graph. The result is shared, and must not be changed."""
        if run in self._function_nodes:
            return self._function_nodes[run]
        prefix = node_prefix(self._program, run)
        placement = self._placement
        graph_ids = self.function_edges.graph_ids
        members = self._program.functions.members(run.function)
        outermost = members[0]
        nodes, stacks, watches = {}, {}, {}
        modes = [mode for graph in members for mode in placement.watched[graph_ids[graph]].values()]
        for graph in members:
            graph_id, node_names = graph_ids[graph], graph.node_names
            watched = placement.watched[graph_id]
            if not watched and graph.is_control_flow:
                # A watch without a tensor shows that the branch never ran, and so passed nothing on.
                watched = {(name, 0): modes[0] for name in graph.placeholders()}
            for name, op in graph.ops.items():
                node_name = prefix + node_names[name]
                nodes[node_name] = Node(placement.device(graph_id, name), op.op_type)
                stacks[node_name] = op.stack
            watches.update({(prefix + node_names[name], slot): mode for (name, slot), mode in watched.items()})
        edges = self.function_edges[run.function].edges
        if prefix:
            edges = [edge._replace(source=prefix + edge.source, target=prefix + edge.target) for edge in edges]
        by_input = {(edge.target, edge.position): edge for edge in reversed(edges)}  # The first of each is kept.
        parameters = parameter_names(self._program, outermost)
        names = {prefix + outermost.node_names[name]: parameter for name, parameter in parameters.items()}
        # Sorted once here, they take little time to sort again in each graph.
        self._function_nodes[run] = FunctionNodes(_sorted(nodes), stacks, names, _sorted(by_input), _sorted(watches))
        return self._function_nodes[run]


class StepGraphBuilder:
    """Builds the nodes, edges and watches of one step. If a node or an input is added twice, the first is kept."""

    def __init__(self, program: Program, links: ProgramLinks, contexts: Mapping[str, NodeContext]) -> None:
        self._program = program
        self._links = links
        # By node name:
        self._contexts = contexts
        self._nodes: dict[str, Node] = {}
        self._stacks: dict[str, Stack] = {}
        self._roles: dict[str, str] = {}  # For the column `nodes.role`.
        self._parameter_names: dict[str, str] = {}
        self._queue_inputs: dict[str, QueueInputs] = {}

        self._edges: dict[tuple[str, int], DataEdge] = {}  # By target and position.
        self._watches: dict[OpOutput, str] = {}  # The debug mode of each.

    def build(self, ops: Sequence[StepOp], runs: Sequence[FunctionRun]) -> tuple[int, dict[str, pa.Table]]:
        """Returns the graph id and the tables of the step with these executions and these functions."""
        graphs = self._program.functions.graphs
        calls = [op for op in ops if op.is_call]
        run_of_call = {
            call.node_name: FunctionRun(graphs[call.graph_id].function or "", call.is_secondary)
            for call in calls
            if call.graph_id in graphs and (call is calls[0] or call.is_secondary)
        }
        for run in runs:
            self._add_function(run, step_has_call=bool(calls))
        self._link_uncalled_function([run for run in runs if run not in run_of_call.values()])

        has_primary = any(not run.is_secondary for run in runs)
        for op in ops:
            self._add_eager_node(op)
            # In a damaged dump, another op may have the name of a call.
            own_run = run_of_call.get(op.node_name) if op.is_call and op.graph_id in graphs else None
            if own_run and own_run in runs:
                self._link_call(op, graphs[op.graph_id], node_prefix(self._program, own_run), has_primary)
                continue
            # An eager op, or a call whose function has no traces.
            if op.is_call and has_primary and not op.is_secondary:
                self._add_stand_in(f"{op.node_name}/body", "unlinked", op.node_name, len(op.inputs))
            self._link_inputs(op, 0)
        for op in ops:  # Producers from earlier steps.
            for source in filter(None, op.inputs):
                self._add_node(source.device, source.node_name, source.op_type)
        self._link_queues()
        return self._tables()

    def _add_function(self, run: FunctionRun, step_has_call: bool) -> None:
        function = self._links.function_nodes(run)
        self._nodes = function.nodes | self._nodes
        self._stacks |= function.stacks | self._stacks
        self._edges = function.edges | self._edges
        self._watches |= function.watches
        self._parameter_names |= function.parameter_names
        prefix = node_prefix(self._program, run)
        outermost = self._program.functions.graphs[run.function]
        if outermost.is_dataset_function or not step_has_call:
            queue_inputs = self._links.datasets.into_functions[run.function]
            self._queue_inputs |= {prefix + name: inputs for name, inputs in queue_inputs.items()}
        if not run.is_secondary and not step_has_call:
            self._mark_feeds_and_results(outermost)

    def _mark_feeds_and_results(self, graph: DebuggedGraph) -> None:
        """Marks a graph's inputs as feeds and its outputs as fetches or results, in a step that has no call record."""
        self._roles |= {graph.node_names[name]: "feed" for name in graph.placeholders()}
        if graph.name:
            self._roles |= {graph.node_names[name]: "fetch" for name in graph.outputs()}
            return
        # What a Session fetched is unknown, so any unused value may be a result.
        consumed = {source for op in graph.ops.values() if op.op_type not in SHAPE_ONLY for source, _ in op.inputs}
        for name, op in graph.ops.items():
            has_value = op.op_type != "NoOp" and not writes_variable(op.op_type)
            if has_value and name not in consumed and "gradients/" not in name:
                self._roles[graph.node_names[name]] = "result"

    def _link_uncalled_function(self, runs: Sequence[FunctionRun]) -> None:
        """Guesses a nested call's callee, if just one call is unlinked and just one function has no top-level call.

        A function that was first traced on its own lies outside the graph that later calls it.
        """
        graphs = self._program.functions.graphs
        callees = [run for run in runs if run.is_secondary and not graphs[run.function].is_dataset_function]
        if len(callees) != 1:
            return
        calls = [name for name in self._nodes_without_inputs() if is_nested_call(name, self._nodes[name].op_type)]
        if len(calls) == 1:
            callee = graphs[callees[0].function]
            prefix = node_prefix(self._program, callees[0])
            for edge in return_edges(callee, callee.outputs(), calls[0], 0):
                self._add_edge(edge._replace(source=prefix + edge.source, is_inferred=True))

    def _add_eager_node(self, op: StepOp) -> None:
        name = op.node_name
        self._add_node(op.device, name, op.op_type)
        self._stacks.setdefault(name, op.stack)
        self._watches |= {(name, slot): op.mode for slot in op.recorded_slots}
        self._queue_inputs[name] = op.queue_inputs
        if op.is_result:
            self._roles[name] = "result"

    def _link_call(self, call: StepOp, body: DebuggedGraph, prefix: str, has_primary: bool) -> None:
        """Adds the edges between a top-level call and the nodes of its function, whose names begin with `prefix`."""
        name = call.node_name
        self._queue_inputs |= {prefix + node: inputs for node, inputs in call.inner_queue_inputs}
        outputs = body.outputs()
        if call.op_type.startswith("__forward_"):  # A taped call.
            self._link_returns(body, outputs[: call.output_count], name, prefix)
            graphs = self._program.functions.graphs.values()
            saved = _saved_for_gradient(body, graphs, call.output_count - len(outputs))
            for slot, op_name in enumerate(saved, len(outputs)):
                self._add_edge(DataEdge(prefix + body.node_names[op_name], 0, name, slot, target_slot=slot))
            if len(outputs) + len(saved) < call.output_count:
                self._add_stand_in(f"{name}/body", "unlinked", name, call.output_count + len(call.inputs))
        elif len(outputs) >= call.output_count:
            self._link_returns(body, outputs[len(outputs) - call.output_count :], name, prefix)
        elif has_primary:
            self._add_stand_in(f"{name}/body", "unlinked", name, len(call.inputs))

        match = self._links.arguments[call.graph_id]
        if match.positions:
            self._link_arguments(call, body, prefix, match)
        else:
            self._link_inputs(call, len(outputs))

    def _link_returns(self, body: DebuggedGraph, outputs: Sequence[str], call: str, prefix: str) -> None:
        for edge in return_edges(body, outputs, call, 0):
            self._add_edge(edge._replace(source=prefix + edge.source))

    def _link_arguments(self, call: StepOp, body: DebuggedGraph, prefix: str, match: ArgumentMatch) -> None:
        """Adds an edge to each Placeholder of a called function from the eager op that made its value."""
        for placeholder, position in match.positions.items():
            target = prefix + body.node_names[placeholder]
            self._edges.pop((target, 0), None)  # An edge from the caller in which the function was first traced.
            source = call.inputs[position] if position is not None and position < len(call.inputs) else None
            if source:
                is_inferred = placeholder in match.guessed or position in call.inferred_inputs
                self._add_edge(DataEdge(source.node_name, source.slot, target, 0, source.carried, None, is_inferred))
            else:
                self._roles[target] = "feed"

    def _link_inputs(self, op: StepOp, first_position: int) -> None:
        """Adds an edge to an execution's own node for each of its inputs."""
        for index, source in enumerate(op.inputs):
            position = first_position + index
            if source:
                edge = DataEdge(
                    source.node_name,
                    source.slot,
                    op.node_name,
                    position,
                    carried=source.carried,
                    target_slot=position if op.passes_through else None,
                    is_inferred=index in op.inferred_inputs,
                )
                self._add_edge(edge)
            else:  # Constants, NumPy arrays and the values of variables are made by no recorded op.
                self._add_stand_in(f"{op.node_name}/input_{position}", "feed", op.node_name, position)

    def _link_queues(self) -> None:
        """Adds the edges through tf.data. A source that did not run in this step becomes a node without inputs."""
        input_counts = Counter(map(itemgetter(0), self._edges))
        for name, inputs in self._queue_inputs.items():
            if not inputs and self._nodes[name].op_type == "Placeholder":
                self._roles[name] = "feed"
            for position, (source, target_slot, is_inferred) in enumerate(inputs, input_counts[name]):
                self._add_node(source.device, source.node_name, source.op_type)
                self._add_edge(
                    DataEdge(source.node_name, source.slot, name, position, "queue", target_slot, is_inferred)
                )

    def _add_stand_in(self, name: str, role: str, consumer: str, position: int) -> None:
        """Adds a node without an op type, for an input of `consumer` that has no record."""
        self._nodes[name] = Node(self._nodes[consumer].device, None)
        self._roles[name] = role
        self._add_edge(DataEdge(name, 0, consumer, position))

    def _add_node(self, device: str, name: str, op_type: str | None) -> None:
        self._nodes.setdefault(name, Node(device, op_type))

    def _add_edge(self, edge: DataEdge) -> None:
        self._edges.setdefault((edge.target, edge.position), edge)

    def _nodes_without_inputs(self) -> set[str]:
        return self._nodes.keys() - map(itemgetter(0), self._edges)

    def _tables(self) -> tuple[int, dict[str, pa.Table]]:
        nodes = self._nodes
        in_order = sorted(self._edges.items(), key=itemgetter(0))
        # Plain tuples with the fields of Edge and Watch, since named ones take several times as long to make.
        edges = [
            (nodes[src].device, src, slot, nodes[dst].device, dst, position, "data", carried, dst_slot, is_inferred)
            for _, (src, slot, dst, position, carried, dst_slot, is_inferred) in in_order
        ]
        watches = [
            (nodes[name].device, name, slot, mode, f"{name}:{slot}:{mode}", False, False, None, None)
            for (name, slot), mode in sorted(self._watches.items(), key=itemgetter(0))
        ]
        rows = {"nodes": self._node_rows(), "edges": edges, "watches": watches}
        # A false `is_inferred` is left out of the id, as in `Edge.identity`.
        graph_id = identity(rows["nodes"], [edge if edge[-1] else edge[:-1] for edge in edges], watches)
        tables = {name: graph_table(name, graph_id, rows[name]) for name in rows}
        return graph_id, tables | {"stacks": stack_table(graph_id, self._stacks)}

    def _node_rows(self) -> list[Row]:
        nodes = self._nodes
        unlinked = [name for name in self._nodes_without_inputs() if nodes[name].op_type in (None, "Placeholder")]
        roles = dict.fromkeys(unlinked, "unlinked") | self._roles
        parameters, variables = self._parameter_names, self._links.variable_names
        named = parameters.keys() | (variables.keys() & nodes.keys())
        attributes = {name: _attributes(parameters.get(name), variables.get(name)) for name in named}
        contexts, unknown = self._contexts, NodeContext()
        return [
            (device, name, op_type, attributes.get(name, "{}"), roles.get(name), *contexts.get(name, unknown))
            for name, (device, op_type) in sorted(nodes.items(), key=itemgetter(0))
        ]


@lru_cache(4096)
def _attributes(input_name: str | None, variable_name: str | None) -> str:
    """Returns the JSON for the column `nodes.attributes`."""
    attributes = {"input_name": input_name, "variable_name": variable_name}
    return json.dumps({key: name for key, name in attributes.items() if name})


def _sorted(by_key: dict[Any, Any]) -> dict[Any, Any]:
    return dict(sorted(by_key.items(), key=itemgetter(0)))


def _saved_for_gradient(function: DebuggedGraph, graphs: Iterable[DebuggedGraph], count: int) -> list[str]:
    """Returns the ops whose values a call under a tape saves for its gradient, as its `count` extra outputs.

    The result is empty unless all are found. The last Placeholders of the function's gradient end in the names of those
    ops.
    """
    pattern = re.compile(rf"__backward_{re.escape(function.name)}_[0-9]+")
    gradient = next((graph for graph in graphs if graph.time >= function.time and pattern.fullmatch(graph.name)), None)
    if gradient is None or count <= 0:
        return []
    saved = [
        max((name for name in function.ops if placeholder.endswith(f"/{name}")), key=len, default="")
        for placeholder in gradient.placeholders()[-count:]
    ]
    return saved if len(saved) == count and all(saved) else []

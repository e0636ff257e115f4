"""Runs a function's graph one eager op at a time, so that the inputs and outputs of each op can be seen."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from dumpdb.recording.adapter import NonFinite
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.graph import collectives, graph_queries
from dumpdb.recording.adapters.tensorflow.graph.backward_pass import BackwardPass
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import OpSite, annotations_of
from dumpdb.recording.adapters.tensorflow.graph.graph_queries import TensorPath
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.graph.reserve_space import is_reserved, reserved_outputs
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Operation, Tensor
from dumpdb.recording.adapters.tensorflow.state import variable_values
from dumpdb.recording.adapters.tensorflow.tracing.tracer import (
    OpDescription,
    ReplayValue,
    Tracer,
    float_inputs_of_condition,
)
from dumpdb.recording.errors import UnreplayableError


class _GraphOp:
    """An op of a graph, with the properties cached that are slow to get from TensorFlow."""

    def __init__(self, op: Operation, peers: Sequence[Operation]) -> None:
        self.op = op
        self.name = op.name
        self.op_type = op.type
        self.kind = kind_of(op.type)
        self.device = op.device
        self.attributes = graph_queries.attributes_of(op)
        self.has_peers = bool(peers)
        # The names of tensors. An all-reduce takes the input of each of its peers.
        self.inputs = [peer.inputs[0].name for peer in peers] if peers else [tensor.name for tensor in op.inputs]
        self.outputs = [tensor.name for tensor in op.outputs]
        self.reserved = [slot for slot, tensor in enumerate(op.outputs) if is_reserved(tensor)]
        self.functions = graph_queries.functions_of(op) if self.kind in graph_queries.NESTING else []
        self.is_compiled = graph_queries.must_compile(op.node_def.attr)

    @cached_property
    def constant(self) -> Tensor:
        """The value of a Const op."""
        return tf.constant(tf.make_ndarray(self.op.get_attr("value")), self.op.outputs[0].dtype)

    @cached_property
    def description(self) -> OpDescription:
        """The op as a trace needs it, with its stack."""
        stack = [(frame.filename, frame.lineno, frame.name) for frame in self.op.traceback or ()]
        return OpDescription(self.name, self.op_type, self.attributes, graph_queries.site_of(self.op), stack)


class Interpreter:
    """Runs graphs and single ops eagerly, and reports each op to its tracer if it has one.

    In a replay it leaves out every op whose effect would be seen outside the variables that it is given. A *live*
    interpreter runs those too: it does the program's real step, for a function that could not be replayed.
    """

    def __init__(self, is_live: bool = False) -> None:
        self.tracer: Tracer | None = None
        self.saved: Mapping[TensorPath, Tensor] = {}  # What the random and external ops gave when the program ran them.
        self.losses: list[tuple[str, Tensor]] = []  # Each loss with its subject. Filled only when live.
        self.spoiled: Collection[int] = ()  # The weights that the update spoiled, if that update is left out.
        self.has_left_out = False  # Whether it has left out any op.
        self.after_op: Callable[[], None] | None = None
        self._is_live = is_live
        self._graph_ops: dict[tuple[Graph, int], list[_GraphOp]] = {}

    def call(
        self,
        graph: Graph,
        inputs: Sequence[ReplayValue],
        output_count: int,
        is_compiled: bool,
        path: TensorPath = (),
        without_update: bool = False,
    ) -> list[ReplayValue]:
        """Runs a graph, and returns its first `output_count` outputs. Each tensor is freed after its last use.

        `is_compiled` says that the program ran it under XLA, and `path` names the nested calls that lead to it.
        `without_update` leaves out the update, and frees each gradient as soon as it has been measured.
        """
        graph_ops = self._ops_in_order(graph, output_count)
        backward = BackwardPass(graph) if without_update else None
        final_gradients = backward.final_gradients() if backward else {}
        results = [tensor.name for tensor in graph.outputs[:output_count]]
        uses = Counter([*results, *(name for graph_op in graph_ops for name in graph_op.inputs)])
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=False)}
        annotations = annotations_of(graph)
        losses = {loss.name: gradients.subject for gradients in annotations.gradients for loss in gradients.losses}
        for graph_op in graph_ops:
            is_placeholder = graph_op.outputs and graph_op.outputs[0] in values
            if not is_placeholder:
                made = self._run_graph_op(
                    graph_op, [values[name] for name in graph_op.inputs], is_compiled, path, backward
                )
                values.update(zip(graph_op.outputs, made, strict=True))
            for name in graph_op.outputs:
                if self._is_live and name in losses:
                    self.losses.append((losses[name], values[name].tensor))
                if self.tracer and name in losses:
                    self.tracer.mark("loss", values[name])
                if self.tracer and name in annotations.input_names:
                    self.tracer.mark("input", values[name], annotations.input_names[name])
                if name in final_gradients:
                    values[name] = self.drop_gradient(final_gradients[name].key, values[name])
            uses.subtract(graph_op.inputs)
            for name in (*graph_op.inputs, *graph_op.outputs):
                if not uses[name]:
                    values.pop(name, None)
        return [values[name] for name in results]

    def _ops_in_order(self, graph: Graph, output_count: int) -> list[_GraphOp]:
        if (graph, output_count) not in self._graph_ops:
            peers = collectives.peers_in(graph)
            ops = graph_queries.in_order(graph, output_count, peers)
            self._graph_ops[graph, output_count] = [_GraphOp(op, peers.get(op, ())) for op in ops]
        return self._graph_ops[graph, output_count]

    def drop_gradient(self, weight: int, gradient: ReplayValue) -> ReplayValue:
        """Frees a gradient whose update the replay skips, by returning an unknown value to replace it.

        If the gradient is bad and its weight was spoiled, the trace gets one synthetic op in place of that update.
        """
        if self.tracer and weight in self.spoiled and gradient.is_bad:
            self.tracer.add_update(weight, gradient)
        return ReplayValue(None)

    def leave_out(self, written: Sequence[ReplayValue], count: int) -> list[ReplayValue]:
        """Skips an op: returns `count` unknown outputs, and marks the variables in `written` as unknown."""
        self.has_left_out = True
        for value in written:
            if value.variable is not None:
                value.tensor = None
        return [ReplayValue(None) for _ in range(count)]

    def run(
        self,
        description: OpDescription,
        inputs: Sequence[ReplayValue],
        count: int,
        is_compiled: bool = False,
        reserved: Collection[int] = (),
    ) -> list[ReplayValue]:
        """Runs an op that calls no function and has `count` outputs. It is left out if an input is unknown.

        `reserved` are the positions of outputs that pass on another op's scratch outputs, whose values mean nothing.
        """
        kind = kind_of(description.op_type)
        tensors = [value.tensor for value in inputs]
        if any(tensor is None for tensor in tensors):
            return self.leave_out(inputs if kind is OpKind.WRITE else (), count)
        is_traced_write = self.tracer and kind is OpKind.WRITE and not count and private_api.variable_dtype(tensors[0])
        worst_before = _worst_in(inputs[0]) if is_traced_write else NonFinite.NAN
        extra_attributes = {}
        try:
            if is_compiled and description.op_type.startswith(("StatelessRandom", "StatelessTruncated")):
                made = _under_xla(description, tensors, count)
            else:
                made = private_api.run_op(description.op_type, tensors, description.attributes, count)
        except tf.errors.OpError as error:
            if not is_compiled:
                if self.tracer:
                    self.tracer.add_failed(description, inputs, _first_sentence_of(error))
                    if kind is OpKind.GUARD:
                        self.tracer.trace.blame_guard(float_inputs_of_condition(self.tracer.output_of(inputs[0])))
                raise
            if kind is OpKind.GUARD:  # XLA ignores guards.
                made = tensors[:count]
            else:
                made = _under_xla(description, tensors, count)
                extra_attributes["error"] = _first_sentence_of(error)
        reserved = reserved or reserved_outputs(description.op_type)
        outputs = [ReplayValue(tensor, is_scratch_output=slot in reserved) for slot, tensor in enumerate(made)]
        if self.tracer:
            # A write has no output of its own, so the variable stands in for one if the write has spoiled it.
            is_spoiled = worst_before < NonFinite.NAN and _worst_in(inputs[0]) > worst_before
            spoiled_variable = [ReplayValue(variable_values.value_of(tensors[0]))] if is_spoiled else []
            if node := self.tracer.add(description, inputs, outputs + spoiled_variable, **extra_attributes):
                node.writes = kind is OpKind.WRITE
        if self.after_op:
            self.after_op()
        return outputs

    def _run_graph_op(
        self,
        graph_op: _GraphOp,
        inputs: list[ReplayValue],
        is_compiled: bool,
        path: TensorPath,
        backward: BackwardPass | None,
    ) -> list[ReplayValue]:
        """Runs one op of a graph as its kind requires. `backward` is given if the update is to be left out."""
        count = len(graph_op.outputs)
        kind = graph_op.kind
        if graph_op.op_type in (*graph_queries.IDENTITIES, "NoOp"):
            return inputs[:count]
        if kind is OpKind.COLLECTIVE and not graph_op.has_peers:  # Other workers' parts are missing.
            return inputs[:count]
        if backward and graph_op.op not in backward.ops and graph_queries.site_of(graph_op.op).phase == "update":
            return self._leave_out_graph_op(graph_op, inputs)
        if kind is OpKind.COLLECTIVE:
            return self._reduce(graph_op, inputs)
        if kind in graph_queries.NESTING:
            without_update = backward is not None and graph_op.op in backward.last_calls
            inner_path = (*path, graph_op.name)
            return self._run_nested(graph_op, inputs, is_compiled or graph_op.is_compiled, inner_path, without_update)
        if graph_op.op_type == "Const":
            return self._use_known_outputs(graph_op, [graph_op.constant])
        if kind in (OpKind.RANDOM, OpKind.EXTERNAL) and count and (*path, graph_op.outputs[0]) in self.saved:
            return self._use_known_outputs(graph_op, [self.saved[(*path, name)] for name in graph_op.outputs])
        if kind is OpKind.EXTERNAL and not self._is_live:
            if any(tensor.consumers() for tensor in graph_op.op.outputs):
                raise UnreplayableError(
                    f"its op {graph_op.op_type} reads data that is in no variable and was not saved"
                )
            return [ReplayValue(None)] * count
        if kind is OpKind.EXTERNAL and len(inputs) <= 1 and count:  # A source of data, such as an iterator.
            made = private_api.run_op(graph_op.op_type, [value.tensor for value in inputs], graph_op.attributes, count)
            return self._use_known_outputs(graph_op, made)
        if self.tracer:
            description = graph_op.description
        else:  # The stack is slow to get, and only a trace needs it.
            description = OpDescription(graph_op.name, graph_op.op_type, graph_op.attributes, OpSite(), ())
        with private_api.context.device(graph_op.device or private_api.context.context().device_name):
            return self.run(description, inputs, count, is_compiled, graph_op.reserved)

    def _leave_out_graph_op(self, graph_op: _GraphOp, inputs: Sequence[ReplayValue]) -> list[ReplayValue]:
        written = [
            value
            for position, value in enumerate(inputs)
            if value.variable is not None and graph_queries.writes(graph_op.op, position)
        ]
        return self.leave_out(written, len(graph_op.outputs))

    def _reduce(self, graph_op: _GraphOp, inputs: Sequence[ReplayValue]) -> list[ReplayValue]:
        """Computes an all-reduce with plain ops.

        The real op would wait for ever for its peers, which run in this thread too.
        """
        if any(value.tensor is None for value in inputs):
            return self.leave_out((), 1)
        with private_api.context.device(graph_op.device):
            outputs = [ReplayValue(collectives.reduced(graph_op.op, [value.tensor for value in inputs]))]
        if self.tracer:
            self.tracer.add(graph_op.description, inputs, outputs)
        return outputs

    def _use_known_outputs(self, graph_op: _GraphOp, tensors: Sequence[Tensor]) -> list[ReplayValue]:
        """Gives an op these outputs without running it, and traces it as an op with no inputs."""
        outputs = [ReplayValue(tensor) for tensor in tensors]
        if self.tracer and not graph_op.op_type.startswith(("Iterator", "MultiDeviceIterator")):
            self.tracer.add(graph_op.description, [], outputs)
        elif self.tracer:  # Each part of a batch is an input of its own.
            for slot, value in enumerate(outputs):
                self.tracer.output_of(value, f"batch[{slot}]" if len(outputs) > 1 else "batch")
        return outputs

    def _run_nested(
        self, graph_op: _GraphOp, inputs: list[ReplayValue], is_compiled: bool, path: TensorPath, without_update: bool
    ) -> list[ReplayValue]:
        """Runs a call, a branch or a loop. It is left out if its condition is unknown."""
        count = len(graph_op.outputs)
        graphs = [function.graph for function in graph_op.functions]
        if graph_op.kind is OpKind.CALL:
            return self.call(graphs[0], inputs, count, is_compiled, path, without_update)
        if graph_op.kind is OpKind.BRANCH:
            if inputs[0].tensor is None:
                return self._leave_out_graph_op(graph_op, inputs)
            return self.call(_chosen_branch(graph_op, graphs, inputs[0]), inputs[1:], count, is_compiled, path)
        condition_graph, body = graphs
        while True:
            (condition,) = self.call(condition_graph, inputs, 1, is_compiled, path)
            if condition.tensor is None:
                return self._leave_out_graph_op(graph_op, inputs)
            if not _is_true(condition):
                return inputs
            inputs = self.call(body, inputs, count, is_compiled, path)


def _chosen_branch(graph_op: _GraphOp, branches: Sequence[Graph], selector: ReplayValue) -> Graph:
    """Returns the branch that an If or a Case takes. A Case takes its last for an index out of range."""
    if graph_op.op_type.endswith("If"):
        return branches[0] if _is_true(selector) else branches[1]
    index = int(selector.tensor)
    return branches[index] if 0 <= index < len(branches) else branches[-1]


def _is_true(condition: ReplayValue) -> bool:
    """Tests a condition as TensorFlow does: a scalar by its value, and any other tensor by whether it has elements."""
    return bool(condition.tensor) if condition.tensor.shape.rank == 0 else bool(tf.size(condition.tensor))


def _worst_in(handle: ReplayValue) -> NonFinite:
    return variable_values.worst_of(variable_values.value_of(handle.tensor))


def _under_xla(description: OpDescription, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    """Runs one op under XLA, to reproduce what a compiled function computed.

    XLA draws different random numbers from the same seed, and returns NaN where some ordinary kernels raise an error.
    """
    names = [argument.name for argument in private_api.op_def_registry.get(description.op_type).input_arg]
    given = dict(zip(description.attributes[::2], description.attributes[1::2], strict=True))
    raw_op = getattr(tf.raw_ops, description.op_type)
    accepted = {name: value for name, value in given.items() if name in private_api.parameters_of(raw_op)}

    def compiled(*tensors: Tensor) -> Any:
        return raw_op(**dict(zip(names, tensors, strict=True)), **accepted)

    made: list[Tensor] = tf.nest.flatten(tf.function(compiled, jit_compile=True, autograph=False)(*inputs))
    return made[:count]


def _first_sentence_of(error: Any) -> str:
    """Returns an error's first sentence, without the name of the function that TensorFlow made for the op."""
    message: str = error.message.rpartition("}} ")[2]
    return message.split(" [Op:")[0].split(".  ")[0][:300].strip()

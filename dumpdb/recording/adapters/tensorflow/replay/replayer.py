"""Runs the entries of recorded segments again, on copies of the variables."""

from collections.abc import Sequence

import tensorflow as tf

from dumpdb.recording.adapter import Segment
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import result_subject
from dumpdb.recording.adapters.tensorflow.functions.watched_function import WatchedFunction
from dumpdb.recording.adapters.tensorflow.graph.argument_names import arguments_of
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Tensor
from dumpdb.recording.adapters.tensorflow.replay.interpreter import Interpreter
from dumpdb.recording.adapters.tensorflow.segments.array_batches import ArrayBatch
from dumpdb.recording.adapters.tensorflow.segments.entries import (
    CallEntry,
    Entry,
    GradientsTaken,
    Marker,
    OpEntry,
    RaisedOnBadValue,
    UpdateLeftOut,
)
from dumpdb.recording.adapters.tensorflow.state import variable_values
from dumpdb.recording.adapters.tensorflow.state.snapshots import TensorFlowSnapshot
from dumpdb.recording.adapters.tensorflow.state.variables import Variables
from dumpdb.recording.adapters.tensorflow.tracing.tracer import OpDescription, ReplayValue, Tracer
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.trace.ops import Output, Trace, TracePurpose

_LEFT_OUT = "it needs variables that are too large for a snapshot within --memory-mb, such as the optimizer's state"


class TensorFlowReplayer:
    """Implements the core's `Replayer` protocol. It runs none of the program's Python code."""

    def __init__(self, snapshot: TensorFlowSnapshot, variables: Variables) -> None:
        self._start = snapshot
        self._variables = variables
        self._copies: dict[int, ReplayValue] = {}  # The replay's own variables, by the ids of the originals' handles.
        self._interpreter = Interpreter()
        self._interpreter.after_op = snapshot.release_pages
        self._values: dict[int, ReplayValue] = {}  # The replayed tensors that are still needed, by the originals' ids.
        # The traced outputs of freed tensors. A later segment may be given one of those tensors.
        self._freed: dict[int, Output | None] = {}
        self._given: dict[int, Tensor] = {}  # The tensors that the current segment takes from outside.

    def run(self, segment: Segment, trace: Trace | None = None) -> None:
        """Runs one segment, and adds its ops to the trace if there is one."""
        interpreter = self._interpreter
        entries = segment.entries
        if not (interpreter.tracer and interpreter.tracer.trace is trace):
            interpreter.tracer = Tracer(trace, self._variables.name_of) if trace else None
            self._values = {}
            self._freed = {}
        self._given = segment.given
        interpreter.has_left_out = False

        last_backward = len(entries)  # The update after the entry at this position is left out.
        final_gradients: dict[int, int] = {}
        left_out = next((entry for entry in entries if isinstance(entry, UpdateLeftOut)), None)
        purpose = trace.purpose if trace else None
        if left_out:
            interpreter.spoiled = left_out.spoiled
        if left_out or purpose is TracePurpose.SAMPLE_LOSSES:
            last_backward, final_gradients = _end_of_backward_pass(entries)

        last_uses = {key: index for index, entry in enumerate(entries) for key in _inputs_of(entry)}
        for index, entry in enumerate(entries):
            if isinstance(entry, OpEntry | CallEntry):
                if isinstance(entry, CallEntry):
                    self._run_call(entry, without_update=index >= last_backward)
                else:
                    self._run_eager_op(entry, without_update=index > last_backward)
                for key in final_gradients.keys() & entry.outputs:
                    self._values[key] = interpreter.drop_gradient(final_gradients[key], self._values[key])
            elif interpreter.tracer and isinstance(entry, Marker):
                interpreter.tracer.mark(entry.role, self._value(entry.tensor), entry.name)
            elif trace and isinstance(entry, RaisedOnBadValue) and not _has_raise(trace):
                trace.blame_guard(trace.bad_outputs())
            # Each tensor is freed after its last use, as it was in the program.
            for key in segment.made.intersection([*_inputs_of(entry), *getattr(entry, "outputs", ())]):
                if last_uses.get(key, index) == index and not self._values[key].bad_contents:
                    self._freed[key] = self._values.pop(key).output
        if trace and purpose is TracePurpose.FAILURE and interpreter.has_left_out and not any(trace.bad_outputs()):
            raise UnreplayableError(_LEFT_OUT)
        if trace and trace.lists_samples and interpreter.tracer and isinstance(segment.data, ArrayBatch):
            segment.data.describe(trace, interpreter.tracer.feeds)

    def snapshot(self) -> TensorFlowSnapshot:
        """Returns the values that the copies of the variables have now."""
        written = {key: copy.tensor for key, copy in self._copies.items() if key in self._start.written}
        return self._start.updated(
            {key: None if handle is None else variable_values.value_of(handle) for key, handle in written.items()}
        )

    def _value(self, key: int) -> ReplayValue:
        """Returns the replay's counterpart of the program's tensor or variable with this id."""
        if key in self._start or key in self._start.left_out:
            return self._copies.get(key) or self._copy(key)
        if key not in self._values:
            self._values[key] = ReplayValue(self._given[key], self._freed.get(key))
        return self._values[key]

    def _copy(self, key: int) -> ReplayValue:
        """Makes the replay's own variable, with the snapshot's value.

        For a table that no segment writes it uses the program's variable, since looking up rows in a copy would
        duplicate their shared buffer.
        """
        value = self._start.values.get(key)
        handle = self._start.tables.get(key)
        if value is not None:
            handle = private_api.new_variable(value, self._variables.specs[key])
        self._copies[key] = ReplayValue(handle, variable=key)
        return self._copies[key]

    def _run_call(self, entry: CallEntry, without_update: bool) -> None:
        try:
            self._values.update(zip(entry.outputs, self._call(entry, without_update), strict=False))
        except tf.errors.OpError:
            if not entry.has_raised:
                raise

    def _run_eager_op(self, entry: OpEntry, without_update: bool) -> None:
        kind = kind_of(entry.op_type)
        # A table is the program's own variable, so the replay may only read it.
        may_change_table = kind is not OpKind.READ and not self._start.tables.keys().isdisjoint(entry.inputs)
        if may_change_table or (without_update and entry.site.phase == "update"):
            written = [self._value(key) for key in entry.inputs] if kind is OpKind.WRITE else []
            outputs = self._interpreter.leave_out(written, len(entry.outputs))
        else:
            outputs = self._outputs_of(entry)
        self._values.update(zip(entry.outputs, outputs, strict=True))

    def _outputs_of(self, entry: OpEntry) -> list[ReplayValue]:
        """Runs an eager op again, or for a random op returns what it drew."""
        pairs = zip(entry.attributes[::2], entry.attributes[1::2], strict=True)
        attributes = [part for pair in pairs if pair[1] is not None for part in pair]
        name = "/".join(filter(None, [entry.site.layer, entry.op_type]))
        description = OpDescription(name, entry.op_type, attributes, entry.site, entry.site.stack)
        if entry.drawn is None:
            outputs = self._interpreter.run(description, [self._value(key) for key in entry.inputs], len(entry.outputs))
        else:
            outputs = [ReplayValue(tensor) for tensor in entry.drawn]
            if self._interpreter.tracer:
                self._interpreter.tracer.add(description, [], outputs)
        for key in entry.met_late:  # The snapshot has their values from after this write.
            self._copy(key)
        return outputs

    def _call(self, entry: CallEntry, without_update: bool) -> list[ReplayValue]:
        """Repeats a call: by the compiled function itself where that is possible, and otherwise op by op."""
        function = entry.function
        inputs = [self._value(key) for key in entry.inputs]
        is_whole = not without_update and all(value.tensor is not None for value in inputs)
        if function.is_pure and is_whole and not self._interpreter.tracer:
            return _call_compiled(function, inputs)
        self._interpreter.saved = dict(zip(function.saved_paths, entry.saved, strict=False))
        return interpret(self._interpreter, function, inputs, without_update)


def _call_compiled(function: WatchedFunction, inputs: Sequence[ReplayValue]) -> list[ReplayValue]:
    """Calls the function as a whole. Uses the instrumented copy if there is one, since it is already compiled."""
    name = function.name
    count = function.output_count
    if function.instrumented:
        name = function.instrumented.name.encode()
        count += len(function.instrumented.dtypes)
    outputs = private_api.call_function(private_api.context.context(), name, [value.tensor for value in inputs], count)
    return [ReplayValue(tensor) for tensor in (outputs or [])[: function.output_count]]


def _has_raise(trace: Trace) -> bool:
    return any(node.op_type == "raise" for node in trace.nodes)


def _inputs_of(entry: Entry) -> Sequence[int]:
    return [entry.tensor] if isinstance(entry, Marker) else getattr(entry, "inputs", ())


def _end_of_backward_pass(entries: Sequence[Entry]) -> tuple[int, dict[int, int]]:
    """Returns the position of the last entry that computes gradients, and the final eager gradients.

    A gradient is final if only the update consumes it. The mapping is from each gradient's id to its weight's id.
    """
    for index, entry in reversed(list(enumerate(entries))):
        if isinstance(entry, CallEntry) and entry.function.trains:
            return index, {}
        if isinstance(entry, GradientsTaken):
            taken = {key for earlier in entries[:index] for key in _inputs_of(earlier)}
            return index, {key: weight for key, weight in entry.weights.items() if key not in taken}
    return len(entries), {}


def interpret(
    interpreter: Interpreter, function: WatchedFunction, inputs: Sequence[ReplayValue], without_update: bool = False
) -> list[ReplayValue]:
    """Runs a function op by op. If the interpreter has a tracer, it also names the inputs and the scalar results."""
    graph = function.graph()
    tracer = interpreter.tracer
    if tracer:
        _name_inputs(tracer, graph, inputs)
    outputs = interpreter.call(
        graph, inputs, function.output_count, function.is_compiled, without_update=without_update
    )
    if tracer and function.trains:
        for position in function.results:
            tracer.mark("result", outputs[position], result_subject(graph, position))
    return outputs


def _name_inputs(tracer: Tracer, graph: Graph, inputs: Sequence[ReplayValue]) -> None:
    """Adds a function's data inputs to the trace, under their argument names.

    For each replica but the first, `first_sample` records where its part starts within the global batch.
    """
    first_sample = 0
    for (name, replica), value in zip(arguments_of(graph), inputs, strict=False):
        if value.output is None and value.variable is None and value.elements is not None:
            node = tracer.output_of(value, name).node
            if replica:
                node.attributes["first_sample"] = first_sample
            else:
                first_sample = 0
            if value.elements.ndim:
                first_sample += len(value.elements)

"""Runs the entries of a segment on copies of the variables."""

from collections.abc import Sequence
from contextlib import suppress

import tensorflow as tf

from dumpdb.recording.adapter import Segment
from dumpdb.recording.adapters.tensorflow import private
from dumpdb.recording.adapters.tensorflow.arguments import arguments_of
from dumpdb.recording.adapters.tensorflow.entries import Call, EagerOp, Mark
from dumpdb.recording.adapters.tensorflow.functions import Plan
from dumpdb.recording.adapters.tensorflow.instrument import result_subject
from dumpdb.recording.adapters.tensorflow.interpreter import Interpreter
from dumpdb.recording.adapters.tensorflow.private import Tensor
from dumpdb.recording.adapters.tensorflow.tracing import Site, Tracer, Value
from dumpdb.recording.adapters.tensorflow.variables import Variables
from dumpdb.recording.replay.snapshots import HostSnapshot
from dumpdb.recording.trace.ops import Trace


class Replayer:
    def __init__(self, snapshot: HostSnapshot, variables: Variables) -> None:
        self._start, self._variables = snapshot, variables
        self._copies: dict[int, Value] = {}
        self._interpreter = Interpreter()
        self._values: dict[int, Value] = {}
        self._given: dict[int, Tensor] = {}

    def run(self, segment: Segment, trace: Trace | None = None) -> None:
        tracer = self._interpreter.tracer
        if not (tracer and tracer.trace is trace):
            tracer = self._interpreter.tracer = Tracer(trace, self._variables.name_of) if trace else None
            self._values = {}
        self._given = segment.given
        for entry in segment.entries:
            if isinstance(entry, EagerOp):
                self._values.update(zip(entry.outputs, self._run_op(entry), strict=True))
            elif isinstance(entry, Call) and entry.has_raised:
                with suppress(tf.errors.OpError):
                    self._call(entry)
            elif isinstance(entry, Call):
                self._values.update(zip(entry.outputs, self._call(entry), strict=True))
            elif tracer and isinstance(entry, Mark):
                tracer.mark(entry.role, self._value(entry.tensor), entry.name)
            elif tracer and not any(node.op_type == "raise" for node in tracer.trace.nodes):
                tracer.trace.blame_guard(tracer.trace.bad_outputs())

    def snapshot(self) -> HostSnapshot:
        arrays = {}
        for handle_id, copy in self._copies.items():
            array = private.elements_of(private.read(copy.tensor, private.variable_dtype(copy.tensor)))
            assert array is not None
            arrays[self._variables.state_key(handle_id)] = array
        return self._start.updated(arrays)

    def _value(self, key: int) -> Value:
        if self._variables.is_in(self._start, key):
            return self._copies.get(key) or self._copy(key)
        if key not in self._values:
            self._values[key] = Value(self._given[key])
        return self._values[key]

    def _copy(self, key: int) -> Value:
        array = self._start.arrays[self._variables.state_key(key)]
        self._copies[key] = Value(private.new_variable(array, self._variables.likenesses[key]), variable=key)
        return self._copies[key]

    def _run_op(self, entry: EagerOp) -> list[Value]:
        pairs = zip(entry.attributes[::2], entry.attributes[1::2], strict=True)
        attributes = [part for pair in pairs if pair[1] is not None for part in pair]
        name = "/".join(filter(None, [entry.note.layer, entry.op_type]))
        site = Site(name, entry.op_type, attributes, entry.note, entry.note.stack)
        if entry.drawn is None:
            outputs = self._interpreter.run(site, [self._value(key) for key in entry.inputs], len(entry.outputs))
        else:
            outputs = [Value(each) for each in entry.drawn]
            if self._interpreter.tracer:
                self._interpreter.tracer.add(site, [], outputs)
        for key in entry.met_late:
            self._copy(key)
        return outputs

    def _call(self, entry: Call) -> list[Value]:
        plan, inputs = entry.plan, [self._value(key) for key in entry.inputs]
        if plan.is_pure and not self._interpreter.tracer:
            name = plan.tapped.name.encode() if plan.tapped else plan.name  # It is compiled already.
            count = plan.output_count + (len(plan.tapped.dtypes) if plan.tapped else 0)
            outputs = private.call_function(private.context.context(), name, [each.tensor for each in inputs], count)
            return [Value(each) for each in (outputs or [])[: plan.output_count]]
        self._interpreter.kept = dict(zip(plan.kept_paths, entry.kept, strict=False))
        return interpret(self._interpreter, plan, inputs)


def interpret(interpreter: Interpreter, plan: Plan, inputs: Sequence[Value]) -> list[Value]:
    graph, tracer = plan.graph(), interpreter.tracer
    if tracer:
        samples = 0
        for (name, replica), value in zip(arguments_of(graph), inputs, strict=False):
            if value.output is None and value.variable is None and value.elements is not None:
                samples *= replica > 0
                tracer.output_of(value, name).node.attributes |= {"first_sample": samples} if replica else {}
                samples += len(value.elements) if value.elements.ndim else 0
    outputs = interpreter.call(graph, inputs, plan.output_count, plan.is_compiled)
    for position in plan.results if tracer and plan.trains else ():
        assert tracer
        tracer.mark("result", outputs[position], result_subject(graph, position))
    return outputs

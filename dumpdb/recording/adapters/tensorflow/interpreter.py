"""Runs a function's graph one eager op at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from dumpdb.recording.adapter import NonFinite
from dumpdb.recording.adapters.tensorflow import graphs, private
from dumpdb.recording.adapters.tensorflow.instrument import Path
from dumpdb.recording.adapters.tensorflow.kinds import Kind, kind_of
from dumpdb.recording.adapters.tensorflow.notes import Note, notes_of
from dumpdb.recording.adapters.tensorflow.private import Graph, Operation, Tensor
from dumpdb.recording.adapters.tensorflow.tracing import Site, Tracer, Value, tested_by
from dumpdb.recording.errors import UnreplayableError


class _Step:
    """An op of a graph, with all that is slow to ask of it."""

    def __init__(self, op: Operation) -> None:
        self.op, self.name, self.op_type, self.kind = op, op.name, op.type, kind_of(op.type)
        self.inputs, self.outputs = [each.name for each in op.inputs], [each.name for each in op.outputs]
        self.attributes, self.device = graphs.attributes_of(op), op.device
        self.functions = graphs.functions_of(op) if self.kind in graphs.NESTING else []
        self.is_compiled = graphs.must_compile(op.node_def.attr)

    @cached_property
    def constant(self) -> Tensor:
        return tf.constant(tf.make_ndarray(self.op.get_attr("value")), self.op.outputs[0].dtype)

    @cached_property
    def site(self) -> Site:
        stack = [(frame.filename, frame.lineno, frame.name) for frame in self.op.traceback or ()]
        return Site(self.name, self.op_type, self.attributes, graphs.note_of(self.op), stack)


class Interpreter:
    """Unless it is live, it leaves out what would be seen outside the variables that it is given."""

    def __init__(self, is_live: bool = False) -> None:
        self.tracer: Tracer | None = None
        self.kept: Mapping[Path, Tensor] = {}
        self.losses: list[tuple[str, Tensor]] = []  # Only when live.
        self._is_live = is_live
        self._steps: dict[tuple[Graph, int], list[_Step]] = {}

    def call(
        self, graph: Graph, inputs: Sequence[Value], output_count: int, is_compiled: bool, path: Path = ()
    ) -> list[Value]:
        if (graph, output_count) not in self._steps:
            self._steps[graph, output_count] = [_Step(op) for op in graphs.in_order(graph, output_count)]
        steps, results = self._steps[graph, output_count], [each.name for each in graph.outputs[:output_count]]
        uses = Counter([*results, *(name for step in steps for name in step.inputs)])
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=False)}
        notes = notes_of(graph)
        losses = {loss.name: each.subject for each in notes.gradients for loss in each.losses}
        for step in steps:
            if not step.outputs or step.outputs[0] not in values:
                made = self._run_step(step, [values[name] for name in step.inputs], is_compiled, path)
                values.update(zip(step.outputs, made, strict=True))
            for name in step.outputs:
                if self._is_live and name in losses:
                    self.losses.append((losses[name], values[name].tensor))
                if self.tracer and name in losses:
                    self.tracer.mark("loss", values[name])
                if self.tracer and name in notes.input_names:
                    self.tracer.mark("input", values[name], notes.input_names[name])
            uses.subtract(step.inputs)
            for name in (*step.inputs, *step.outputs):
                if not uses[name]:
                    values.pop(name, None)
        return [values[name] for name in results]

    def run(self, site: Site, inputs: Sequence[Value], count: int, is_compiled: bool = False) -> list[Value]:
        """Runs an op that calls no function."""
        kind, tensors, said = kind_of(site.op_type), [each.tensor for each in inputs], {}
        was = _contents(inputs[0]) if self.tracer and kind is Kind.WRITE else None
        try:
            is_random = is_compiled and site.op_type.startswith(("StatelessRandom", "StatelessTruncated"))
            made = (
                _under_xla(site, tensors, count)
                if is_random
                else private.run_op(site.op_type, tensors, site.attributes, count)
            )
        except tf.errors.OpError as error:
            if not is_compiled:
                if self.tracer and kind is Kind.GUARD:
                    self.tracer.trace.blame_guard(tested_by(self.tracer.output_of(inputs[0])))
                raise
            made = tensors[:count] if kind is Kind.GUARD else _under_xla(site, tensors, count)
            said = {} if kind is Kind.GUARD else {"error": _complaint(error)}
        outputs = [Value(each) for each in made]
        if self.tracer:
            spoilt = _newly_bad(was, _contents(inputs[0])) if was and not count else []
            if node := self.tracer.add(site, inputs, outputs + spoilt, **said):
                node.writes = kind is Kind.WRITE
        return outputs

    def _run_step(self, step: _Step, inputs: list[Value], is_compiled: bool, path: Path) -> list[Value]:
        count = len(step.outputs)
        if step.op_type in (*graphs.IDENTITIES, "NoOp") or (step.kind is Kind.COLLECTIVE and not self._is_live):
            return inputs[:count]
        if step.kind in graphs.NESTING:
            return self._nest(step, inputs, is_compiled or step.is_compiled, (*path, step.name))
        if step.op_type == "Const":
            return self._stand_in(step, [step.constant])
        if step.kind in (Kind.RANDOM, Kind.OUTSIDE) and count and (*path, step.outputs[0]) in self.kept:
            return self._stand_in(step, [self.kept[(*path, name)] for name in step.outputs])
        if step.kind is Kind.OUTSIDE and not self._is_live:
            if any(each.consumers() for each in step.op.outputs):
                raise UnreplayableError(f"its op {step.op_type} takes from outside the variables")
            return [Value(None)] * count
        if step.kind is Kind.OUTSIDE and not inputs[1:] and count:
            return self._stand_in(
                step, private.run_op(step.op_type, [each.tensor for each in inputs], step.attributes, count)
            )
        site = step.site if self.tracer else Site(step.name, step.op_type, step.attributes, Note(), ())
        with private.context.device(step.device or private.context.context().device_name):
            return self.run(site, inputs, count, is_compiled)

    def _stand_in(self, step: _Step, tensors: Sequence[Tensor]) -> list[Value]:
        outputs = [Value(each) for each in tensors]
        if self.tracer and not step.op_type.startswith(("Iterator", "MultiDeviceIterator")):
            self.tracer.add(step.site, [], outputs)
        elif self.tracer:  # Each part of a batch is an input of its own.
            for slot, each in enumerate(outputs):
                self.tracer.output_of(each, f"batch[{slot}]" if len(outputs) > 1 else "batch")
        return outputs

    def _nest(self, step: _Step, inputs: list[Value], is_compiled: bool, path: Path) -> list[Value]:
        count, inner = len(step.outputs), [function.graph for function in step.functions]
        if step.kind is Kind.CALL:
            return self.call(inner[0], inputs, count, is_compiled, path)
        if step.op_type.endswith("If"):
            return self.call(inner[not _is_true(inputs[0])], inputs[1:], count, is_compiled, path)
        if step.kind is Kind.BRANCH:
            chosen = int(inputs[0].tensor)
            return self.call(inner[chosen if 0 <= chosen < len(inner) else -1], inputs[1:], count, is_compiled, path)
        while _is_true(self.call(inner[0], inputs, 1, is_compiled, path)[0]):
            inputs = self.call(inner[1], inputs, count, is_compiled, path)
        return inputs


def _is_true(condition: Value) -> bool:
    return bool(condition.tensor) if condition.tensor.shape.rank == 0 else bool(tf.size(condition.tensor))


def _contents(handle: Value) -> Value | None:
    dtype = private.variable_dtype(handle.tensor)
    return Value(private.read(handle.tensor, dtype)) if dtype and dtype.is_floating else None


def _newly_bad(before: Value, after: Value | None) -> list[Value]:
    """A write has no output of its own, so the variable stands in for one if the write has spoiled it."""
    assert before.elements is not None and after and after.elements is not None
    return [after] if NonFinite.of_array(after.elements) > NonFinite.of_array(before.elements) else []


def _under_xla(site: Site, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    """XLA draws other numbers from the same seed, and gives NaN where some ops raise."""
    names = [each.name for each in private.op_def_registry.get(site.op_type).input_arg]
    given = dict(zip(site.attributes[::2], site.attributes[1::2], strict=True))
    raw_op = getattr(tf.raw_ops, site.op_type)
    accepted = {name: value for name, value in given.items() if name in private.parameters_of(raw_op)}

    def compiled(*tensors: Tensor) -> Any:
        return raw_op(**dict(zip(names, tensors, strict=True)), **accepted)

    made: list[Tensor] = tf.nest.flatten(tf.function(compiled, jit_compile=True, autograph=False)(*inputs))
    return made[:count]


def _complaint(error: Any) -> str:
    """The first sentence, without the name of the function that TensorFlow made for the op."""
    message: str = error.message.rpartition("}} ")[2]
    return message.split(" [Op:")[0].split(".  ")[0][:300].strip()

"""Measures the outputs of layers: their magnitude, and how many of their units are dead or saturated.

An eager op's output is measured as it appears. For a tf.function, an ActivationProbe computes the outputs a second
time, so that the function's own graph stays as it is.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import tensorflow as tf

from dumpdb.formats.units import IDLE_KINDS, Reductions, count_idle_units
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.graph import graph_queries
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import OpSite
from dumpdb.recording.adapters.tensorflow.graph.graph_queries import TensorPath
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Operation, Tensor
from dumpdb.recording.metrics.activation_stats import ATTENTION, GRADIENT, ActivationSite

# The op types whose outputs are measured, by their kind of activation.
_ACTIVATION_PATTERNS = {
    "linear": "(Batch)?MatMul.*|Einsum|Conv([23]D.*)?|DepthwiseConv2dNative.*",
    "rectified": "Relu6?",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "exponential": "Exp",
    ATTENTION: "Softmax",
}
_REDUCTIONS = Reductions(
    max_per_unit=lambda rows: tf.reduce_max(rows, 0),
    share_per_unit=lambda rows: tf.reduce_mean(tf.cast(rows, tf.float32), 0),
    count_true=tf.math.count_nonzero,
)
_DRAW_FROM_GENERATOR = "RngReadAndSkip"  # It returns the state of a tf.random.Generator, and advances it.
_REPEATABLE = (OpKind.PURE, OpKind.READ, OpKind.GUARD, *graph_queries.NESTING)
# Each measured tensor with its `statistics_of`, or with None if it could not be computed again.
ActivationRows = list[tuple[ActivationSite, Sequence[float] | None]]


@cache
def _activation_of(op_type: str) -> str | None:
    return next(
        (activation for activation, pattern in _ACTIVATION_PATTERNS.items() if re.fullmatch(pattern, op_type)), None
    )


def measured_tensor(op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
    """Returns the tensor of an op that a survey looks at: its first output, or the logits of a softmax."""
    return inputs[0] if _activation_of(op_type) == ATTENTION else outputs[0]


def activation_site_of(op_type: str, name: str, site: OpSite, output: Tensor) -> ActivationSite | None:
    """Describes an op's output if it is worth measuring: an activation, or the float16 gradient of a linear op."""
    activation = _activation_of(op_type)
    if not activation or not output.dtype.is_floating or (output.shape.rank or 0) < 2 or site.phase == "update":
        return None
    if activation == ATTENTION and output.shape.rank < 3:
        return None
    if site.phase == "backward":
        if activation != "linear" or output.dtype != tf.float16:
            return None
        activation = GRADIENT
        site = site.forward or site
    return ActivationSite(site.layer or name, site.layer, activation, float(output.dtype.max))


def statistics_of(tensor: Tensor, activation: str) -> Tensor:
    """Returns the vector [magnitude, idle units, units, samples] of a tensor, for `survey_metrics`.

    The magnitude is the largest absolute value or, for a gradient, the root mean square of the nonzero elements. Idle
    units are dead or saturated.

    The function works both eagerly and in a graph.
    """
    wide = tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor
    shape = tf.shape(wide)
    rows = tf.reshape(wide, [tf.reduce_prod(shape[:-1]), shape[-1]])
    size = tf.reduce_max(rows if activation in ("rectified", ATTENTION) else tf.abs(rows))
    if activation == GRADIENT:
        size = tf.sqrt(tf.math.divide_no_nan(tf.reduce_sum(rows * rows), tf.math.count_nonzero(rows, dtype=rows.dtype)))
    idle = count_idle_units(rows, activation, _REDUCTIONS) if activation in IDLE_KINDS else 0
    return tf.stack([tf.cast(number, tf.float64) for number in (size, idle, shape[-1], tf.shape(rows)[0])])


@dataclass(eq=False)
class _InlinedOp:
    """An op of a function whose nested calls have been inlined. If `op` is None, it represents the arguments."""

    op: Operation = None
    inputs: Sequence["_Source"] = ()
    made: Sequence[Tensor] = field(default=(), repr=False)  # Its outputs in the probe's graph.

    def measured(self) -> Tensor:
        """Returns its `measured_tensor` in the probe's graph."""
        return measured_tensor(self.op.type, [source.made[slot] for source, slot in self.inputs], self.made)


_Source = tuple[_InlinedOp, int]  # An output of an inlined op.


class ActivationProbe:
    """A side-effect-free function that recomputes the activations of a tf.function, and returns their statistics.

    Its arguments are the inputs of the other function, followed by the outputs of random ops and iterators that the
    instrumented copy has saved at `saved_paths`.
    """

    def __init__(self, graph: Graph, saved_paths: Sequence[TensorPath], arguments: Sequence[Tensor]) -> None:
        self._nodes: list[_InlinedOp] = []
        self._unmeasured: list[ActivationSite] = []
        given = _InlinedOp()
        sources = [(given, index) for index in range(len(arguments))]
        input_count = len(arguments) - len(saved_paths)
        self._inline(graph, sources[:input_count], dict(zip(saved_paths, sources[input_count:], strict=True)), ())
        sites = {node: site for node in self._nodes if (site := _site_in_graph(node.op))}
        needed = set(sites)
        for node in reversed(self._nodes):
            if node in needed:
                needed.update(source for source, _ in node.inputs)

        def survey(*tensors: Tensor) -> Tensor:
            given.made = tensors
            for node in self._nodes:
                if node in needed:
                    node.made = _repeat(node.op, [source.made[slot] for source, slot in node.inputs])
            return tf.stack([statistics_of(node.measured(), site.curve) for node, site in sites.items()])

        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in arguments]
        self._function = tf.function(survey, autograph=False).get_concrete_function(*specs) if sites else None
        self._sites = list(sites.values())
        for held in (self._nodes, needed, sites):  # They would keep the program's graph alive.
            held.clear()

    def measure(self, arguments: Sequence[Tensor]) -> ActivationRows:
        """Returns each activation site with its statistics. Once the probe has failed, all statistics are None."""
        try:
            rows = self._function(*arguments).numpy().tolist() if self._function else []
        except tf.errors.OpError:  # Some ops run only under XLA.
            self._function = None
            rows = []
        return list(itertools.zip_longest([*self._sites, *self._unmeasured], rows))

    def _inline(
        self, graph: Graph, inputs: Sequence[_Source | None], saved: Mapping[TensorPath, _Source], path: TensorPath
    ) -> list[_Source | None]:
        """Appends a graph's repeatable ops to `_nodes`, and returns the sources of its outputs.

        A source is None for a tensor that cannot be computed a second time.
        """
        sources = {tensor.name: source for tensor, source in zip(graph.inputs, inputs, strict=False)}
        for op in graph_queries.in_order(graph, len(graph.outputs)):
            names = [tensor.name for tensor in op.outputs]
            given = [sources[tensor.name] for tensor in op.inputs]
            kind = kind_of(op.type)
            if names and names[0] in sources:  # The placeholder of an input.
                continue
            if kind is OpKind.CALL:
                made = self._inline(graph_queries.functions_of(op)[0].graph, given, saved, (*path, op.name))
            elif kind in (OpKind.GUARD, OpKind.COLLECTIVE) or op.type in graph_queries.IDENTITIES:
                made = given
            elif names and all(given) and _is_repeatable(op):
                node = _InlinedOp(op, [source for source in given if source])
                self._nodes.append(node)
                made = [(node, slot) for slot in range(len(names))]
            else:
                made = [saved.get((*path, name)) for name in names]
                if site := _site_in_graph(op):
                    self._unmeasured.append(site)
            sources.update(zip(names, made, strict=False))
        return [sources[tensor.name] for tensor in graph.outputs]


def _site_in_graph(op: Operation) -> ActivationSite | None:
    return activation_site_of(op.type, op.name, graph_queries.site_of(op), op.outputs[0]) if op.outputs else None


def _repeat(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies an op into the probe's graph. A generator's state is only read, so that the probe does not advance it."""
    if op.type == _DRAW_FROM_GENERATOR:
        return [tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=op.outputs[0].dtype)]
    return private_api.copy_op(op, inputs)


def _is_repeatable(op: Operation) -> bool:
    """Whether an op, with all ops within it, can run a second time without changing any state."""
    if kind_of(op.type) not in graph_queries.NESTING:
        return kind_of(op.type) in _REPEATABLE or op.type == _DRAW_FROM_GENERATOR
    within = (graph for function in graph_queries.functions_of(op) for graph in graph_queries.walk(function.graph))
    return all(kind_of(inner_op.type) in _REPEATABLE for graph in within for inner_op in graph.get_operations())

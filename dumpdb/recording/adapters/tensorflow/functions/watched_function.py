"""Works out, at the first call of a tf.function, all that the recorder needs to know of it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import (
    FunctionInstrumenter,
    InstrumentedFunction,
    is_saved,
)
from dumpdb.recording.adapters.tensorflow.graph import collectives, graph_queries
from dumpdb.recording.adapters.tensorflow.graph.backward_pass import BackwardPass
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import (
    Gradients,
    OptimizerScalar,
    Weight,
    annotations_of,
)
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.graph.reserve_space import is_reserved
from dumpdb.recording.adapters.tensorflow.metrics.activation_stats import ActivationProbe, ActivationRows
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Tensor
from dumpdb.recording.adapters.tensorflow.state.variables import Variables


class WatchedFunction:
    """The facts about one traced function, and its instrumented copy. It does not keep the function alive.

    An attribute that ends in `_inputs` lists positions of inputs. Variables are otherwise given by their handles' ids.
    """

    def __init__(
        self,
        function: Any,
        owner: Any,
        inputs: Sequence[Tensor],
        weight_of: Callable[[Any], Weight | None],
        variables: Variables,
    ) -> None:
        """Analyses and instruments `function`, an AtomicFunction.

        `owner` is its ConcreteFunction, which dismantles the graph when it is garbage-collected.
        """
        graph = function.graph
        self.graph: Callable[[], Any] = weakref.ref(graph)
        self.owner: Callable[[], Any] = weakref.ref(owner)
        self.name: bytes = function.name
        self.is_compiled = graph_queries.must_compile(function.cached_definition.attr)  # By XLA.
        self.output_count = len(function.cached_definition.signature.output_arg)
        outputs = graph.outputs[: self.output_count]
        # The positions of the outputs that are float scalars, such as a loss.
        self.results = [index for index, tensor in enumerate(outputs) if _is_float_scalar(tensor)]

        # What stands in the way of a replay.
        graphs = list(graph_queries.walk(graph))
        kinds = {kind_of(op.type) for inner in graphs for op in inner.get_operations()}
        # A pure function depends on its inputs and variables alone, so a replay can simply call it again.
        self.is_pure = not kinds & {OpKind.RANDOM, OpKind.EXTERNAL, OpKind.COLLECTIVE}
        self.unsaved_op_types = _unsaved_op_types(graph, can_add_outputs=True)
        may_have_collectives = bool(kinds & {OpKind.COLLECTIVE, OpKind.EXTERNAL})
        self.has_remote_peers = may_have_collectives and any(map(collectives.has_remote_peers, graphs))
        self.would_block = may_have_collectives and any(map(collectives.would_block, graphs))

        # The variables that it uses.
        resources = {index: tensor for index, tensor in enumerate(inputs) if tensor.dtype == tf.resource}
        variable_inputs = [index for index, tensor in resources.items() if private_api.variable_dtype(tensor)]
        self.written_inputs = [index for index in variable_inputs if graph_queries.is_written(graph.inputs[index])]
        self.row_accessed_inputs = [
            index for index in variable_inputs if graph_queries.is_accessed_by_rows(graph.inputs[index])
        ]
        uninitialized = {tensor._id for tensor in resources.values() if not private_api.is_initialized(tensor)}
        self.initializes = bool(uninitialized)  # Whether it is given variables that have no value yet.
        positions = {tensor._id: index for index, tensor in resources.items() if tensor._id not in uninitialized}
        written_inputs = set(self.written_inputs)
        self.written = {key for key, index in positions.items() if index in written_inputs}

        # The weights that it trains.
        all_gradients = [gradients for inner in graphs for gradients in annotations_of(inner).gradients]
        weights = [weight for gradients in all_gradients for weight, _ in gradients.of_weights]
        if not annotations_of(graph).ops and any(map(_has_gradients, graphs)):  # Traced before the recorder began.
            trainable = map(weight_of, graph.trainable_variables)
            weights = [weight for weight in trainable if weight and weight.key in self.written]
        self.trains = bool(all_gradients or weights)
        self.needed_inputs = variable_inputs  # The variables that its forward and backward passes read.
        if self.trains:
            self.needed_inputs = list(BackwardPass(graph).needed_inputs().intersection(variable_inputs))
        distinct = {weight.key: weight for weight in weights if weight.key in positions}.values()
        self.updated = [weight for weight in distinct if weight.key in self.written]
        self.unwritten = [weight for weight in distinct if weight.key not in self.written]  # The caller updates these.

        # The instrumented copy.
        self.rescued: list[int] = []  # Large weights that the copy writes to disk if their update is bad.
        self.uncheckable: list[int] = []  # Large weights whose update cannot be checked before it is made.
        self._registered: list[str] = []  # The names of the copy and of the copies that it calls.
        instrumenter = FunctionInstrumenter(function, self._registered)
        self._watch_weights(instrumenter, inputs, positions, variables)
        for scalar in _optimizer_scalars(graphs, all_gradients):
            instrumenter.watch_optimizer_scalar(scalar, positions)
        if self.trains:
            for position in self.results:
                instrumenter.watch_result(position)
        instrumenter.forbid_inlining()
        self.instrumented: InstrumentedFunction | None = instrumenter.register()
        self.saved_paths = self.instrumented.paths if self.instrumented else []
        self._helpers = instrumenter.helpers
        self._activation_probe: ActivationProbe | None = None

        metric_keys = self.instrumented.metric_keys if self.instrumented else ()
        is_loss_seen = bool(self.results) or any(key.measure == "loss" for key in metric_keys)
        self.hides_losses = bool(all_gradients) and not is_loss_seen and not self.initializes

    def _watch_weights(
        self,
        instrumenter: FunctionInstrumenter,
        inputs: Sequence[Tensor],
        positions: Mapping[int, int],
        variables: Variables,
    ) -> None:
        """Makes the instrumented copy measure each weight that it updates, and fills `rescued` and `uncheckable`."""
        is_large_model = variables.exceed_a_snapshot(inputs[positions[key]] for key in self.written)
        graph: Graph = self.graph()
        for weight in self.updated:
            position = positions[weight.key]
            size = private_api.size_of_variable(inputs[position])
            shape = private_api.variable_shape(inputs[position])
            if not (is_large_model and variables.snapshots.is_large(size)):
                instrumenter.watch_weight(weight, position)
            elif self.is_compiled or graph_queries.is_written_within(graph.inputs[position]):
                self.uncheckable.append(weight.key)  # A rescue calls Python, which XLA cannot do.
                instrumenter.watch_uncheckable_weight(weight, position, shape)
            else:
                self.rescued.append(weight.key)
                instrumenter.watch_rescued_weight(weight, position, shape, variables.rescue)

    def measure_activations(self, arguments: Sequence[Tensor]) -> ActivationRows:
        """Recomputes a call's activations, and returns their statistics.

        `arguments` are the call's inputs, followed by the saved outputs of its random ops and iterators.
        """
        with private_api.record.stop_recording():
            if not self._activation_probe:
                self._activation_probe = ActivationProbe(self.graph(), self.saved_paths, arguments)
            return self._activation_probe.measure(arguments)

    def release(self) -> None:
        """Removes the instrumented copies from TensorFlow, once the original is gone."""
        for name in self._registered:
            private_api.context.remove_function(name)


def _is_float_scalar(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating and tensor.shape.rank == 0 and not is_reserved(tensor))


def _optimizer_scalars(graphs: Sequence[Graph], all_gradients: Sequence[Gradients]) -> list[OptimizerScalar]:
    """Returns the loss scales and the learning rates that were noted in these graphs, one of each per optimizer."""
    scalars = [gradients.scale for gradients in all_gradients if gradients.scale]
    scalars += [scalar for graph in graphs for scalar in annotations_of(graph).optimizer_scalars]
    return list({(scalar.subject, scalar.measure): scalar for scalar in scalars}.values())


def _unsaved_op_types(graph: Graph, can_add_outputs: bool) -> set[str]:
    """Returns the types of the random and external ops whose outputs matter but are not saved.

    Only a call can be given more outputs, so nothing is saved within a branch or a loop.
    """
    types = set()
    for op in graph.get_operations():
        kind = kind_of(op.type)
        if kind in graph_queries.NESTING:
            for function in graph_queries.functions_of(op):
                types |= _unsaved_op_types(function.graph, can_add_outputs and kind is OpKind.CALL)
        elif kind in (OpKind.RANDOM, OpKind.EXTERNAL) and not (can_add_outputs and is_saved(op)):
            matters = "Dataset" in op.type or any(tensor.consumers() for tensor in op.outputs)
            if matters:
                types.add(op.type)
    return types


def _has_gradients(graph: Graph) -> bool:
    return any(op.name.startswith(graph_queries.GRADIENT_SCOPES) for op in graph.get_operations())

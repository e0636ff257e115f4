"""Installs the hooks on TensorFlow, and implements the core's `Adapter` protocol, which documents the methods."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapter import Adapter, Isolation, NonFinite, Sink, Snapshot
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.calls import CallHandler
from dumpdb.recording.adapters.tensorflow.capture.iterators import IteratorWatcher
from dumpdb.recording.adapters.tensorflow.capture.steps import StepTracker
from dumpdb.recording.adapters.tensorflow.detection import is_variable, on_training
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import (
    Gradients,
    OptimizerScalar,
    Weight,
    annotations_of,
)
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.metrics.untrained_weights import UntrainedWeights
from dumpdb.recording.adapters.tensorflow.op_context import OpSiteFinder
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Tensor
from dumpdb.recording.adapters.tensorflow.replay import input_pipeline
from dumpdb.recording.adapters.tensorflow.replay.replayer import TensorFlowReplayer
from dumpdb.recording.adapters.tensorflow.saved_step.source import TensorFlowStepSource
from dumpdb.recording.adapters.tensorflow.state import weights
from dumpdb.recording.adapters.tensorflow.state.snapshots import TensorFlowSnapshot, as_tensorflow_snapshot
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of
from dumpdb.recording.adapters.tensorflow.state.variables import Variables
from dumpdb.recording.adapters.unique_names import UniqueNames
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.hooks import signals
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.other_threads import OtherThreads
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value
from dumpdb.recording.settings import MEGABYTE, SNAPSHOT_MB
from dumpdb.recording.trace.ops import Trace

_REMEMBERED_DATASETS = 4
# Where the walk over an op's stack begins, counted from a hook that the guard runs. The frames before are the guard's.
_FIRST_FRAME_OF_OP = 3


def create(sink: Sink, guard: HookGuard) -> Adapter:
    """Returns the adapter. The core finds this function by its name."""
    return TensorFlowAdapter(sink, guard)


class TensorFlowAdapter:
    """Connects TensorFlow to the recorder's core. Its hooks pass ops and gradients to the StepTracker."""

    framework = "tensorflow"
    host_device = "/job:localhost/replica:0/task:0/device:CPU:0"

    def __init__(self, sink: Sink, guard: HookGuard) -> None:
        self.sink = sink
        self.guard = guard
        self.patches = Patches(guard.run)
        self.variables = Variables(sink)
        self.subjects = UniqueNames()  # The names under which losses and optimizers are reported.
        # The latest results of a Keras optimizer's `scale_loss`: the scaled loss, the loss itself, and the scale.
        self.scaled_losses: deque[tuple[Tensor, Tensor, OptimizerScalar]] = deque(maxlen=8)
        self.model: Callable[[], Any] = lambda: None  # A weak reference to the model that Keras last trained.
        self.site_finder = OpSiteFinder()
        self._untrained = UntrainedWeights(self.site_finder.layer_of_variable)
        iterators = IteratorWatcher(lambda frame: self.site_finder.find(frame, {}).stack)
        self.steps = StepTracker(sink, self.variables, self._untrained, iterators)
        self.first_rates: dict[int, float] = {}  # Each learning rate at its first update, by the id of its handle.
        self.step_source = TensorFlowStepSource(self.variables, lambda: self.model(), self.first_rates)
        self.other_threads = OtherThreads(sink, guard, _scalar_of)
        self.calls = CallHandler(guard, sink, self.steps, self.variables, self._weight_of, self.other_threads)
        recorder_directory = Path(__file__).parents[2]
        self._hidden = private_api.HiddenFiles(map(str, recorder_directory.rglob("*.py")))
        # Eager ops that are not recorded. Their outputs count as data.
        self._ignored_op_types: set[str | bytes] = set()
        self._datasets: dict[int, Any] = {}  # The datasets that the program iterated last, oldest first.

    def attach(self) -> None:
        # MirroredStrategy runs each replica in a thread of its own, one at a time.
        self.guard.is_watched_thread = lambda: hasattr(threading.current_thread(), "replica_id")
        context = private_api.context.Context
        self.patches.replace(context, "call_function", self.calls.wrapper(context.call_function))
        self.patches.wrap(private_api.execute, "record_gradient", before=self._on_op_recorded_by_tape)
        self.patches.wrap(tf.GradientTape, "__enter__", before=self._on_tape)
        self.patches.wrap(tf.GradientTape, "gradient", after=self._on_gradients)
        self.patches.wrap(private_api.OwnedIterator, "_create_iterator", before=self._on_iterator)
        self.steps.iterators.attach(self.patches)
        self.patches.wrap(tf.train.Checkpoint, "read", before=self._on_checkpoint_read)
        self.patches.wrap(private_api.BaseSession, "run", before=self._on_session)
        self.other_threads.watch(self.patches, private_api.EagerTensor, ("numpy", "__float__", "__format__", "__str__"))
        on_training(self.patches, self.guard.notice_training)
        private_api.op_callbacks.add_op_callback(self._on_op)
        self._hidden.__enter__()

    def detach(self) -> None:
        self.patches.undo(but="call_function" if self.calls.holds_random_state else None)
        if self._on_op in private_api.context.context().op_callbacks:
            private_api.op_callbacks.remove_op_callback(self._on_op)
            self._hidden.__exit__(None, None, None)

    def end(self, error: BaseException | None) -> None:
        with tf.init_scope():
            raised_on_bad_value = isinstance(error, Exception) and is_about_a_bad_value(error)
            self.steps.note_fatal_error(error)
            self.steps.close(raised_on_bad_value, ends_with_error=error is not None)

    def check_state(self) -> dict[str, NonFinite]:
        return self.variables.check()

    def name_of(self, key: str) -> str:
        return self.variables.name_of(self.variables.handle_id(key))

    def snapshot(self) -> TensorFlowSnapshot:
        return self.variables.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self.variables.restore(as_tensorflow_snapshot(snapshot))

    def save_weights(self, snapshot: Snapshot, stem: Path) -> list[str]:
        frozen_limit = min(self.sink.snapshot_limit, SNAPSHOT_MB * MEGABYTE)
        # No signal handler may run while the program's variables hold the snapshot's values.
        with signals.held_back(), private_api.record.stop_recording():
            return weights.save(as_tensorflow_snapshot(snapshot), stem, self.variables, self.model(), frozen_limit)

    def isolation(self) -> Isolation:
        return Isolation.NOT_NEEDED

    def before_fork(self) -> Callable[[], None]:
        raise UnreplayableError("TensorFlow does not work in a forked process")

    def replayer(self, snapshot: Snapshot) -> TensorFlowReplayer:
        return TensorFlowReplayer(as_tensorflow_snapshot(snapshot), self.variables)

    def elements_of(self, tensor: Tensor) -> NDArray[Any] | None:
        return private_api.elements_of(tensor)

    def fallback_advice(self, step: int | None) -> str:
        if step is None:
            return "A Debugger V2 dump would show its ops."
        return f"Seed the program and run it with --record {max(0, step - 1)}-{step}."

    def trace_input_pipeline(self, trace: Trace, program_has_ended: bool) -> bool:
        with private_api.record.stop_recording():
            datasets = list(reversed(self._datasets.values()))
            return input_pipeline.trace_fault(
                datasets, trace, program_has_ended, partial(self.sink.on_gap, "not_searched")
            )

    def shared_store(self) -> None:
        return None

    def _on_op(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        attrs: Any,
        outputs: Sequence[Tensor],
        op_name: str | None = None,
        graph: Graph | None = None,
    ) -> None:
        """The op callback. TensorFlow calls it after it has run an eager op, or added an op to `graph`."""
        if graph is not None:
            self.guard.run(self._annotate_graph_op, outputs[0].op.name if outputs else op_name, graph)
        elif op_type not in self._ignored_op_types:
            self.guard.run(self._record_eager_op, op_type, attrs or (), inputs, outputs or ())

    def _annotate_graph_op(self, name: str, graph: Graph) -> None:
        annotations = annotations_of(graph)
        site = self.site_finder.find(sys._getframe(_FIRST_FRAME_OF_OP), annotations.sites_by_attributes)
        site.stack = ()  # The graph keeps the stacks of its ops itself.
        annotations.ops[name] = site

    def _record_eager_op(
        self, op_type: str | bytes, attrs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        name = op_type if isinstance(op_type, str) else op_type.decode()
        kind = kind_of(name)
        if kind in (OpKind.EXTERNAL, OpKind.COLLECTIVE) or name.startswith("Optional"):
            self._ignored_op_types.add(op_type)
            return
        site = self.site_finder.find(sys._getframe(_FIRST_FRAME_OF_OP), self.steps.sites_by_attributes)
        self.steps.add_op(name, kind, attrs, inputs, outputs, site)

    def _on_op_recorded_by_tape(self, op_name: str, inputs: Any, attrs: Any, outputs: Sequence[Tensor]) -> None:
        """Stores a graph op's site under the id of its attribute tuple, to link its gradient ops to it later."""
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            annotations = annotations_of(outputs[0].graph)
            if site := annotations.ops.get(outputs[0].op.name):
                annotations.sites_by_attributes[id(attrs)] = attrs, site

    def _on_tape(self, _: Any) -> None:
        if tf.executing_eagerly():
            self.steps.begin_tape()

    def _on_gradients(self, result: Any, tape: Any, target: Any, sources: Any, *_: Any, **__: Any) -> None:
        """Records the losses and gradients of a `GradientTape.gradient` call, if it gave a gradient for a variable."""
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(result), strict=True)
        of_variables = [(source, gradient) for source, gradient in pairs if is_variable(source)]
        found = [(self._weight_of(source), gradient) for source, gradient in of_variables if gradient is not None]
        if not found:
            return
        # A sparse gradient is an IndexedSlices, of which the values are measured.
        of_weights = [(weight, getattr(gradient, "values", gradient)) for weight, gradient in found if weight]
        keys = frozenset(weight.key for weight, _ in of_weights)
        subject = self.subjects.assign(keys, "loss")
        self._untrained.trained |= keys
        if self.sink.wants_activation_stats or not tf.executing_eagerly():
            unconnected = [source for source, gradient in of_variables if gradient is None]
            self._untrained.add(unconnected, tape.watched_variables())
        losses, scale = self._unscaled_losses(target)
        if tf.executing_eagerly():
            self.steps.add_gradients(Gradients(subject, losses, of_weights, scale))
            return
        graph = tf.compat.v1.get_default_graph()
        losses = [loss for loss in losses if _is_in(graph, loss)]
        of_weights = [(weight, gradient) for weight, gradient in of_weights if _is_in(graph, gradient)]
        annotations_of(graph).gradients.append(Gradients(subject, losses, of_weights, scale))

    def _unscaled_losses(self, target: Any) -> tuple[list[Tensor], OptimizerScalar | None]:
        """Returns the float tensors that were differentiated, before any loss scaling, and the loss scale if any."""
        losses = [tensor for tensor in tf.nest.flatten(target) if isinstance(tensor, tf.Tensor)]
        loss_scale = None
        for scaled, loss, scale in self.scaled_losses:
            if len(losses) == 1 and losses[0] is scaled:
                losses = [loss]
                loss_scale = scale
        return [loss for loss in losses if loss.dtype.is_floating], loss_scale

    def _weight_of(self, variable: Any) -> Weight | None:
        """Describes a variable as a weight. Returns None if it has no handle or is not a float."""
        key = key_of(variable)
        dtype = private_api.components_of(variable)[0]._dtype
        if key is None or not dtype.is_floating:
            return None
        name = self.variables.name(variable)
        return Weight(key, self.variables.state_key(key), name, self.site_finder.layer_of_variable(name), dtype)

    def _on_iterator(self, _: Any, dataset: Any) -> None:
        """Remembers a dataset that the program iterates, for a later search of the input pipeline."""
        if tf.executing_eagerly():
            self._datasets.pop(id(dataset), None)
            latest = [*self._datasets.items(), (id(dataset), dataset)]
            self._datasets = dict(latest[-_REMEMBERED_DATASETS:])

    def _on_checkpoint_read(self, checkpoint: Any, save_path: Any, *_: Any, **__: Any) -> None:
        if save_path is not None:  # A fresh job restores `manager.latest_checkpoint` too, which is None.
            self.sink.on_checkpoint_loaded()

    def _on_session(self, *_: Any, **__: Any) -> None:
        self.sink.on_gap(
            "not_watched",
            "The program runs a session, which the recorder cannot watch. "
            "Wrap the session in tf_debug.DumpingDebugWrapperSession, and ingest its dump.",
        )


def _scalar_of(tensor: Tensor) -> float | None:
    """Returns the value of a float scalar, or None for any other tensor."""
    return float(tensor._numpy()) if tensor.dtype.is_floating and not tensor.shape.rank else None


def _is_in(graph: Graph, tensor: Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(tensor)) and tensor.graph is graph

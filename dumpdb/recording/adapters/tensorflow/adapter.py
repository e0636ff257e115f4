"""Hooks into TensorFlow, and answers the recorder."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapters.names import Names
from dumpdb.recording.adapters.tensorflow import pipeline, private, weights
from dumpdb.recording.adapters.tensorflow.calls import Calls
from dumpdb.recording.adapters.tensorflow.kinds import Kind, kind_of
from dumpdb.recording.adapters.tensorflow.notes import Gradients, OptimizerScalar, Weight, notes_of
from dumpdb.recording.adapters.tensorflow.op_context import OpContexts
from dumpdb.recording.adapters.tensorflow.private import Graph, Tensor
from dumpdb.recording.adapters.tensorflow.replay import Replayer
from dumpdb.recording.adapters.tensorflow.steps import Steps
from dumpdb.recording.adapters.tensorflow.untrained import Untrained
from dumpdb.recording.adapters.tensorflow.variables import Variables, is_variable, key_of
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.metrics.nan_errors import is_from_a_guard
from dumpdb.recording.recorder import Recorder
from dumpdb.recording.replay.buffer import State
from dumpdb.recording.trace.ops import Trace


class TensorFlowAdapter:
    def __init__(self, recorder: Recorder, guard: HookGuard) -> None:
        self.recorder = recorder
        self.subjects = Names()  # Of losses and optimizers.
        self.scaled_losses: deque[tuple[Tensor, Tensor, OptimizerScalar]] = deque(maxlen=8)
        self.model: Callable[[], Any] = lambda: None  # A weak reference to the one that Keras last trained.
        self.variables, self.patches, self.guard = Variables(recorder.tape), Patches(guard.run), guard
        self._contexts = OpContexts()
        self._untrained = Untrained(self._contexts.layer_of_variable)
        self.steps = Steps(recorder, self.variables, self._untrained)
        self._calls = Calls(guard, recorder, self.steps, self.variables, self._weigh)
        self._hidden = private.HiddenFiles(map(str, Path(__file__).parents[2].rglob("*.py")))
        self._untaped: set[str | bytes] = set()  # What these ops give counts as data.
        self._datasets: dict[int, Any] = {}

    def attach(self) -> None:
        self.guard.is_watched_thread = lambda thread: hasattr(thread, "replica_id")
        context = private.context.Context
        self.patches.replace(context, "call_function", self._calls.wrapper(context.call_function))
        self.patches.wrap(private.execute, "record_gradient", before=self._on_taped_op)
        self.patches.wrap(tf.GradientTape, "__enter__", before=self._on_tape)
        self.patches.wrap(tf.GradientTape, "gradient", after=self._on_gradients)
        self.patches.wrap(private.OwnedIterator, "_create_iterator", before=self._on_iterator)
        self.patches.wrap(private.BaseSession, "run", before=self._on_session)
        self.patches.wrap(tf.GradientTape, "gradient", before=self._on_gradients_in_any_thread, in_any_thread=True)
        private.op_callbacks.add_op_callback(self._on_op)
        self._hidden.__enter__()

    def detach(self) -> None:
        self.patches.undo(but="call_function" if self._calls.holds_random_state else None)
        if self._on_op in private.context.context().op_callbacks:
            private.op_callbacks.remove_op_callback(self._on_op)
            self._hidden.__exit__(None, None, None)

    def end(self, error: BaseException | None) -> None:
        with tf.init_scope():
            self.steps.close(by_guard=is_from_a_guard(error), is_last=error is not None)

    def host_device(self) -> str:
        return "/job:localhost/replica:0/task:0/device:CPU:0"

    def state(self) -> State:
        return self.variables.state()

    def value_of(self, key: Hashable) -> NDArray[Any]:
        return self.variables.value_of(key)

    def name_of(self, key: Hashable) -> str:
        return self.variables.name_of(key)

    def elements_of(self, tensor: Tensor) -> NDArray[Any] | None:
        return private.elements_of(tensor)

    def replayer(self, state: State) -> Replayer:
        return Replayer(state, self.variables)

    def other_way(self, step: int | None) -> str:
        if step is None:
            return "A Debugger V2 dump would show its ops."
        return f"Seed the program and run it with --record {max(0, step - 1)}-{step}."

    def trace_pipeline(self, trace: Trace) -> bool:
        with private.record.stop_recording():
            datasets = list(reversed(self._datasets.values()))
            return pipeline.trace_fault(datasets, trace, self.recorder.advice.append)

    def save_weights(self, state: State, stem: Path) -> list[str]:
        return weights.save(state, stem, self.variables, self.model())

    def _on_op(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        attrs: Any,
        outputs: Sequence[Tensor],
        op_name: str | None = None,
        graph: Graph | None = None,
    ) -> None:
        if graph is not None:
            self.guard.run(self._note_graph_op, outputs[0].op.name if outputs else op_name, graph)
        elif op_type not in self._untaped:
            self.guard.run(self._tape_op, op_type, attrs or (), inputs, outputs or ())

    def _note_graph_op(self, name: str, graph: Graph) -> None:
        notes = notes_of(graph)
        notes.ops[name] = self._contexts.note(sys._getframe(3), notes.by_attributes)
        notes.ops[name].stack = ()

    def _tape_op(self, op_type: str | bytes, attrs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        name = op_type if isinstance(op_type, str) else op_type.decode()
        if (kind := kind_of(name)) in (Kind.OUTSIDE, Kind.COLLECTIVE) or name.startswith("Optional"):
            self._untaped.add(op_type)
        else:
            self.steps.add_op(
                name, kind, attrs, inputs, outputs, self._contexts.note(sys._getframe(3), self.steps.by_attributes)
            )

    def _on_taped_op(self, op_name: str, inputs: Any, attrs: Any, outputs: Sequence[Tensor]) -> None:
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            notes = notes_of(outputs[0].graph)
            if note := notes.ops.get(outputs[0].op.name):
                notes.by_attributes[id(attrs)] = attrs, note

    def _on_tape(self, _: Any) -> None:
        if tf.executing_eagerly():
            self.steps.begin_tape()

    def _on_gradients(self, result: Any, tape: Any, target: Any, sources: Any, *_: Any, **__: Any) -> None:
        pairs = list(zip(tf.nest.flatten(sources), tf.nest.flatten(result), strict=True))
        found = [(self._weigh(source), each) for source, each in pairs if each is not None and is_variable(source)]
        if not found:
            return
        losses, scale = [each for each in tf.nest.flatten(target) if isinstance(each, tf.Tensor)], None
        for scaled, loss, dial in self.scaled_losses:
            if len(losses) == 1 and losses[0] is scaled:
                losses, scale = [loss], dial
        of_weights = [(weight, getattr(each, "values", each)) for weight, each in found if weight]
        keys = frozenset(weight.key for weight, _ in of_weights)
        subject = self.subjects.give(keys, "loss")
        self._untrained.trained |= keys
        if self.recorder.wants_survey or not tf.executing_eagerly():
            unconnected = [source for source, each in pairs if each is None and is_variable(source)]
            self._untrained.note(unconnected, tape.watched_variables())
        losses = [each for each in losses if each.dtype.is_floating]
        if tf.executing_eagerly():
            self.steps.add_gradients(Gradients(subject, losses, of_weights, scale))
            return
        graph = tf.compat.v1.get_default_graph()
        of_weights = [(weight, each) for weight, each in of_weights if _is_in(graph, each)]
        notes_of(graph).gradients.append(
            Gradients(subject, [each for each in losses if _is_in(graph, each)], of_weights, scale)
        )

    def _weigh(self, variable: Any) -> Weight | None:
        key, dtype = key_of(variable), private.components_of(variable)[0]._dtype
        if key is None or not dtype.is_floating:
            return None
        name = self.variables.name(variable)
        return Weight(key, name, self._contexts.layer_of_variable(name), dtype)

    def _on_iterator(self, _: Any, dataset: Any) -> None:
        if tf.executing_eagerly():
            self._datasets.pop(id(dataset), None)
            self._datasets = dict(list(self._datasets.items())[-3:]) | {id(dataset): dataset}

    def _on_session(self, *_: Any, **__: Any) -> None:
        self.recorder.gap(
            "not_watched",
            "The program runs a session, which the recorder cannot watch. "
            "Wrap the session in tf_debug.DumpingDebugWrapperSession, and ingest its dump.",
        )

    def _on_gradients_in_any_thread(self, _: Any, target: Any, sources: Any, *__: Any, **___: Any) -> None:
        if any(map(is_variable, tf.nest.flatten(sources))):
            self.guard.notice_training()


def _is_in(graph: Graph, tensor: Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(tensor)) and tensor.graph is graph


create = TensorFlowAdapter

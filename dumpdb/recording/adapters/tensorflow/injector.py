"""Puts a saved step into today's TensorFlow program. Its hooks exist only under `dumpdb replay`.

A tensor cannot be changed, so saved ones take the place of today's: as the batch of an iterator, as an argument of a
tf.function, or as an operand of an eager op. The recorder then watches the step like any other.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.adapter import TensorFlowAdapter
from dumpdb.recording.adapters.tensorflow.capture.iterators import tensors_of
from dumpdb.recording.adapters.tensorflow.detection import is_variable, on_training
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import FunctionInstrumenter
from dumpdb.recording.adapters.tensorflow.graph import graph_queries
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import annotations_of
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.adapters.tensorflow.saved_step.datasets import IteratorDataset, tensor_like
from dumpdb.recording.adapters.tensorflow.saved_step.loading import StateLoader
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of, variables_by_key, variables_of_metrics
from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.saved_step.injection import Injection
from dumpdb.recording.saved_step.rows import are_identical
from dumpdb.recording.step_contents import SavedBatch, set_python_random_state
from dumpdb.recording.trace.ops import Frame

_UNSAVED_DATA = "The step takes its batch inside a tf.function, in a way that could not be saved."
_OTHER_SHAPE = "Today's `{}` was traced for the shape {}, and the saved input has {}."


class _OtherShape(BaseException):
    """Leaves a call whose graph does not fit the saved arguments. No handler for errors may catch it on the way."""

    def __init__(self, replacements: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._replacements = replacements

    def put_into(self, arguments: Any) -> Any:
        """Returns a call's arguments with the saved tensors. An array is recognised by its values."""

        def replaced(value: Any) -> Any:
            if isinstance(value, tf.distribute.DistributedValues) and not is_variable(value):
                return type(value)([replaced(part) for part in value.values])
            for old, new in self._replacements:
                if value is old or (type(value) is np.ndarray and are_identical([value], [old._numpy()])):
                    return new
            return value

        return tf.nest.map_structure(replaced, arguments)


class Injector:
    """Gives today's program the saved state, batches, feeds and random numbers."""

    def __init__(self, adapter: TensorFlowAdapter, injection: Injection) -> None:
        self._adapter = adapter
        self._injection = injection
        self._loader = StateLoader(injection.variables)
        self._patches = Patches(adapter.guard.run)  # They stay until the process ends.
        self._variables: dict[int | None, weakref.ref[Any]] = {}  # By the ids of their handles.
        self._made: list[weakref.ref[Any]] = []  # Variables that are new since `_variables` was last filled.
        self._delivered: dict[int, SavedBatch] = {}  # By the ids of their tensors.
        self._replacements: dict[int, Tensor] = {}  # For each tensor from outside, the tensor to use.
        self._is_retracing = False
        self._optional_source: Any = None  # The iterator that gave the latest optional batch.

    def attach(self) -> None:
        """Installs the hooks, and seeds the program's set-up as the job's was."""
        patches, saved = self._patches, self._injection.saved
        set_python_random_state(saved["program"]["random"])
        iterator, optional = private_api.OwnedIterator, private_api.Optional
        patches.replace(iterator, "_next_internal", self._with_saved_batches(iterator._next_internal))
        patches.replace(optional, "get_value", self._with_saved_batches(optional.get_value))
        patches.wrap(iterator, "get_next_as_optional", before=lambda source: setattr(self, "_optional_source", source))
        patches.wrap(tf.GradientTape, "__enter__", before=self._before_tape)
        function = private_api.ConcreteFunction
        patches.replace(function, "_call_flat", self._with_saved_arguments(function._call_flat))
        patches.replace(private_api.Function, "__call__", self._with_retracing(private_api.Function.__call__))
        convert = self._with_saved_arrays(private_api.constant_op.convert_to_eager_tensor)
        patches.replace(private_api.constant_op, "convert_to_eager_tensor", convert)
        patches.wrap(FunctionInstrumenter, "register", before=self._before_registering, in_any_thread=True)
        patches.set(
            private_api.pywrap_tfe,
            "TFE_Py_FastPathExecute",
            self._fast_path(private_api.pywrap_tfe.TFE_Py_FastPathExecute),
        )
        patches.set(private_api.execute, "execute", self._with_saved_operands(private_api.execute.execute))
        if any(step["inputs"]["details"]["has_unsaved_data"] for step in saved["steps"]):
            self._injection.findings.add_obstacle(_UNSAVED_DATA)
        self._injection.on_protection = self._forbid_saving
        on_training(patches, self._injection.protect_files)

    def _forbid_saving(self) -> None:
        """Switches off the functions that write checkpoints without Python's `open`."""
        savers: list[tuple[Any, str]] = [(tf.train.CheckpointManager, "save"), (tf.saved_model, "save")]
        savers += [(tf.train.Checkpoint, "save"), (tf.train.Checkpoint, "write")]
        if keras := sys.modules.get("keras"):
            savers += [(keras.Model, "save"), (keras.Model, "save_weights"), (keras.saving, "save_model")]
        for owner, name in savers:
            self._patches.set(owner, name, lambda *_, **__: None)

    # Where the step begins, and its state

    def _begin_if_due(self, starts_training: bool, operands: Sequence[Any] = ()) -> bool:
        """Begins the saved step if it is due. Returns whether it has begun."""
        injection, steps = self._injection, self._adapter.steps
        uses_batch = any(getattr(tensor, "_id", None) in self._delivered for tensor in operands)
        if not injection.has_begun and injection.is_due(self._stack(), starts_training, uses_batch):
            steps.close()
            injection.begin()
            steps.has_begun = True
            self._made = list(map(weakref.ref, variables_by_key().values()))
            for kind in (private_api.ResourceVariable, getattr(sys.modules.get("keras"), "Variable", None)):
                if kind:
                    self._patches.wrap(kind, "__init__", after=self._on_variable, in_any_thread=True)
            self._load_variables(None)
            injection.findings.device = "gpu" if tf.config.list_logical_devices("GPU") else "cpu"
            injection.on_state_replaced()
        return injection.has_begun

    def _on_variable(self, _: None, variable: Any, *__: Any, **___: Any) -> None:
        self._made.append(weakref.ref(variable))

    def _load_variables(self, only: set[int] | None) -> None:
        """Loads all variables, or `only` some by their handles' ids. A layer may still assign to one that it builds."""
        if only is not None and self._loader.seen.issuperset(only):
            return
        made = [variable for reference in self._made if (variable := reference()) is not None]
        for variable in sorted(made, key=lambda variable: not isinstance(variable, tf.Variable)):  # Keras's count.
            self._variables[key_of(variable)] = weakref.ref(variable)
        self._made = [weakref.ref(variable) for variable in made if key_of(variable) is None]
        paths = {key: reference() for key, reference in self._variables.items() if key is not None}
        if only is None or len(only) > 1:  # The search is too slow for each variable of an eager step.
            self._loader.seen |= variables_of_metrics()
        self._loader.load((variable for variable in paths.values() if variable is not None), only)

    def _before_tape(self, _: Any) -> None:
        if tf.executing_eagerly():
            self._begin_if_due(starts_training=True)

    def _stack(self) -> Sequence[Frame]:
        return self._adapter.site_finder.find(sys._getframe(), {}).stack

    # Batches

    def _with_saved_batches(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a method that returns a batch: of an iterator, or of the optional that it gave."""

        def next_batch(source: Any, *args: Any, **kwargs: Any) -> Any:
            dataset_pass = self._adapter.steps.iterators.pass_of(source)
            try:
                own = original(source, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            iterator = self._optional_source if isinstance(source, private_api.Optional) else source
            found = self._adapter.guard.run(self._saved_batch, iterator, dataset_pass, own) if dataset_pass else None
            return found[0] if found else own

        return next_batch

    def _saved_batch(self, iterator: Any, dataset_pass: Any, own: Any) -> tuple[Any] | None:
        injection, steps = self._injection, self._adapter.steps
        dataset = IteratorDataset(iterator, dataset_pass, own, steps.keras_arrays.current)
        delivery = injection.batches.next_batch(dataset_pass.dataset_id, dataset_pass, self._stack(), dataset, own)
        if not delivery:
            return None
        self._delivered |= {tensor._id: delivery.saved for tensor in tensors_of(delivery.batch)}
        if steps.batch is not None:  # Under `fit`, so that the verdict finds the batch's rows.
            steps.epoch, steps.batch = injection.step["position"]["epoch"], injection.step["position"]["batch"] or 0
        if state := injection.step["inputs"]["details"]["random"]:
            set_python_random_state(state)
        return (delivery.batch,)

    # Arguments and operands

    def _with_saved_arguments(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the method through which every tf.function is called."""

        def call_flat(function: Any, tensor_inputs: Sequence[Tensor], captured_inputs: Sequence[Tensor]) -> Any:
            if tf.executing_eagerly():
                replaced = self._adapter.guard.run(
                    self._arguments_for, function.graph, [*tensor_inputs, *captured_inputs]
                )
                if replaced:
                    self._check_shapes(function.graph, [*tensor_inputs, *captured_inputs], replaced)
                    tensor_inputs, captured_inputs = replaced[: len(tensor_inputs)], replaced[len(tensor_inputs) :]
            try:
                return original(function, tensor_inputs, captured_inputs)
            except BaseException as error:
                hide_frame(error)
                raise

        return call_flat

    def _check_shapes(self, graph: Any, own: Sequence[Tensor], replaced: list[Tensor]) -> None:
        """Raises _OtherShape if a saved argument does not fit the graph. If retracing did not help, today's stays."""
        for position, (placeholder, saved) in enumerate(zip(graph.inputs, replaced, strict=True)):
            if saved is own[position] or placeholder.shape.is_compatible_with(saved.shape):
                continue
            if not self._is_retracing and _is_called_as_function(sys._getframe()):
                raise _OtherShape([(old, new) for old, new in zip(own, replaced, strict=True) if old is not new])
            self._injection.findings.add_obstacle(_OTHER_SHAPE.format(graph.name, placeholder.shape, saved.shape))
            replaced[position] = own[position]

    def _arguments_for(self, graph: Any, inputs: list[Tensor]) -> list[Tensor] | None:
        trains = any(annotations_of(inner).gradients for inner in graph_queries.walk(graph))
        if not self._begin_if_due(trains, inputs):
            return None
        self._adapter.steps.before_call(trains)  # The next saved step's inputs may be due.
        handles = {tensor._id for tensor in inputs if tensor.dtype == tf.resource}
        variables = self._adapter.variables
        is_outdated = any(map(variables.is_known, handles - self._loader.seen))  # A snapshot has their first values.
        self._load_variables(handles)
        if is_outdated and trains and not private_api.record.could_possibly_record():
            self._adapter.steps.close()
            self._injection.on_state_replaced()
        return [self._replacement(tensor, f"{graph.name}:{position}", tuple) for position, tensor in enumerate(inputs)]

    def _with_retracing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the call of a tf.function, to call it again with saved arguments that need another trace."""

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                try:
                    return original(function, *args, **kwargs)
                except _OtherShape as other:
                    args, kwargs = other.put_into((args, kwargs))
                self._is_retracing = True
                return original(function, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self._is_retracing = False

        return call

    def _with_saved_arrays(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the conversion of a NumPy array in an eager step, whose Python code may check the tensor's shape."""

        def convert(value: Any, *args: Any, **kwargs: Any) -> Any:
            tensor = original(value, *args, **kwargs)
            if type(value) is np.ndarray and value.ndim and tf.executing_eagerly():
                return next(iter(self._adapter.guard.run(self._for_array, tensor) or ()), tensor)
            return tensor

        return convert

    def _for_array(self, tensor: Tensor) -> list[Tensor]:
        is_in_tape = private_api.record.could_possibly_record() and self._injection.has_begun
        return [self._replacement(tensor, "", self._stack, "array")] if is_in_tape else []

    def _fast_path(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps TensorFlow's fast way to run an eager op, to send the saved step's ops through `execute` instead."""

        def fast_path(context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
            if self._adapter.guard.run(self._begin_if_due, False, arguments):
                raise private_api.FallbackError
            return original(context, op_type, name, *arguments)

        return fast_path

    def _with_saved_operands(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the function that runs an eager op. The caller hands the same list of inputs to the gradient tape."""

        def execute(
            op_name: bytes | str, num_outputs: int, inputs: list[Tensor], attrs: Any, ctx: Any, name: Any = None
        ) -> Any:
            op_type = op_name if isinstance(op_name, str) else op_name.decode()
            may_draw = self._adapter.guard.run(self._before_op, op_type, inputs)
            try:
                if not may_draw:
                    return original(op_name, num_outputs, inputs, attrs, ctx, name)
                outputs = private_api.execute.quick_execute(op_name, num_outputs, inputs, attrs, ctx, name)
            except BaseException as error:
                hide_frame(error)
                raise
            shapes = [tuple(tensor.shape) for tensor in outputs]
            if drawn := self._injection.next_draw(op_type, lambda draw: [part.shape for part in draw] == shapes):
                outputs = [tensor_like(tensor, saved.load()) for tensor, saved in zip(outputs, drawn, strict=True)]
            for callback in ctx.op_callbacks:
                callback(op_name, tuple(inputs), attrs, outputs, name)
            return outputs

        return execute

    def _before_op(self, op_type: str, inputs: list[Tensor]) -> bool:
        """Replaces an op's operands in their list. Returns whether the saved step has random numbers of such an op."""
        if not self._begin_if_due(False, inputs):
            return False
        if op_type not in ("AssignVariableOp", "VarIsInitializedOp", "DestroyResourceOp"):
            for handle in (tensor for tensor in inputs if tensor.dtype == tf.resource):
                self._load_variables({handle._id})
        if isinstance(inputs, list):
            inputs[:] = [
                self._replacement(tensor, f"{op_type}:{position}", self._stack)
                for position, tensor in enumerate(inputs)
            ]
        return op_type in self._injection.step["inputs"]["draws"]

    def _replacement(
        self, tensor: Tensor, consumer: str, stack: Callable[[], Sequence[Frame]], name: str | None = None
    ) -> Tensor:
        """Returns the saved tensor for one that the step takes from outside, and otherwise the tensor itself."""
        injection = self._injection
        if saved := self._delivered.get(tensor._id):
            injection.batches.note_use(saved)
            return tensor
        if tensor._id in self._adapter.steps.made or not private_api.has_elements(tensor.dtype):
            return tensor
        if tensor._id not in self._replacements and injection.feeds.has_feeds:
            today: Any = private_api.elements_of(tensor)
            if (values := injection.feeds.replacement(today, consumer, stack(), name)) is not None:
                replacement = self._replacements[tensor._id] = tensor_like(tensor, values)
                self._replacements[replacement._id] = replacement
        return self._replacements.get(tensor._id, tensor)

    def _before_registering(self, instrumenter: FunctionInstrumenter) -> None:
        """Makes a function's random ops and iterators give what they gave in the job."""

        def saved_values(tensor: Tensor) -> NDArray[Any] | None:
            saved = self._injection.next_draw(tensor.name)
            is_batch = "Iterator" in tensor.op.type and self._injection.has_begun
            if not (saved and tensor.shape.is_compatible_with(saved.shape)):
                if is_batch:
                    self._injection.findings.add_obstacle(_UNSAVED_DATA)
                return None
            self._injection.findings.bypasses_dataset |= is_batch
            values: NDArray[Any] = tensor_like(tensor, saved.load())._numpy()
            return values

        instrumenter.replace_saved_outputs(saved_values)


def _is_called_as_function(frame: FrameType | None) -> bool:
    """Whether a tf.function is being called, and not one of its concrete functions, which cannot be traced again."""
    while frame and not (frame.f_code.co_name == "call" and frame.f_globals is globals()):
        frame = frame.f_back
    return frame is not None

"""Hooks Keras for what TensorFlow does not know: epochs, batches, learning rates, loss scales and input names."""

import inspect
import re
import weakref
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_lib

from dumpdb.recording.adapters import layer_lists
from dumpdb.recording.adapters.keras_support import hook_callbacks, hook_loading, model_of, report_frozen_layers
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.adapter import TensorFlowAdapter
from dumpdb.recording.adapters.tensorflow.capture.executions import ExecutionRunner
from dumpdb.recording.adapters.tensorflow.detection import is_variable
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import UPDATE_COUNT, OptimizerScalar, annotations_of
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of
from dumpdb.recording.adapters.tensorflow.state.variable_values import value_of
from dumpdb.recording.hooks.patching import hide_frame

_UNNAMED = re.compile(r"(input_layer|keras_tensor)(_[0-9]+)?(CLONE)*")  # The names that Keras makes up for inputs.
_EPOCH_RESULTS = "_get_metrics_result_or_logs"  # This method only repeats the results of the last batch.


class KerasHooks:
    """Tells the adapter about `fit` and `evaluate`, by wrapping Keras's callback list, trainer and optimizers."""

    def __init__(self, adapter: TensorFlowAdapter) -> None:
        self._adapter = adapter
        self._steps = adapter.steps
        self._last_fitted: int | None = None  # The id of the model of the latest `fit`.
        # The step functions that Keras made under the recorder.
        self._traced_here: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(self) -> None:
        """Installs the hooks. They are removed with the adapter's own."""
        wrap = self._adapter.patches.wrap
        other_threads = self._adapter.other_threads
        hook_callbacks(
            self._adapter.patches,
            keras.callbacks.CallbackList,
            before_fit=self._before_fit,
            after_fit=self._after_fit,
            on_epoch=self._on_epoch,
            before_batch=self._on_batch,
            after_batch=self._after_batch,
            on_test_logs=other_threads.on_logs,
        )
        wrap(keras.layers.Layer, "_get_call_context", before=other_threads.note_model, in_any_thread=True)
        for attribute in ("train_function", "test_function"):
            trainer = next(base for base in keras.Model.__mro__ if f"make_{attribute}" in vars(base))
            wrap(
                trainer,
                f"make_{attribute}",
                before=partial(self._before_making, attribute),
                after=partial(self._after_making, attribute),
            )
        self._steps.keras_arrays.attach(self._adapter.patches, keras.Model)
        hook_loading(self._adapter.patches, saving_lib, self._adapter.sink)
        wrap(BaseOptimizer, "apply", before=self._before_update, after=self._after_update)
        for optimizer in (BaseOptimizer, keras.optimizers.LossScaleOptimizer):
            wrap(optimizer, "scale_loss", after=self._on_scaled_loss)
        wrap(keras.Function, "_run_through_graph", before=self._on_inputs)
        for owner in keras.Model.__mro__:
            if _EPOCH_RESULTS in vars(owner):
                self._leave_unwatched(owner, _EPOCH_RESULTS)

    def _leave_unwatched(self, owner: type, name: str) -> None:
        """Wraps a method so that the ops that it runs are not recorded."""
        original = getattr(owner, name)

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            try:
                with self._adapter.guard:
                    return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        self._adapter.patches.replace(owner, name, unwatched)

    def _on_epoch(self, _: None, callbacks: Any, epoch: int, logs: Any = None) -> None:
        self._steps.epoch = epoch

    def _before_fit(self, callbacks: Any, logs: Any = None) -> None:
        """Reports the end of a training to the core if this `fit` is for another model than the previous `fit`.

        A `fit` that ends in skipped updates counts as stalled only if its model is not trained further.
        """
        if self._last_fitted not in (None, id(model_of(callbacks))):
            self._adapter.sink.on_training_end()
        self._last_fitted = id(model_of(callbacks))

    def _after_fit(self, *_: Any, **__: Any) -> None:
        """Clears the epoch and the batch, and frees the names of the losses, optimizers and variables for reuse.

        The next training, such as that of the same model unfrozen, may then report under the same names.
        """
        self._steps.epoch = None
        self._steps.batch = None
        self._adapter.subjects.release()
        self._adapter.variables.names.release()

    def _on_batch(self, _: None, callbacks: Any, batch: int, logs: Any = None) -> None:
        if not self._steps.has_begun:
            self._steps.close()
        self._steps.batch = batch

    def _after_batch(self, callbacks: Any, *_: Any, **__: Any) -> None:
        """Ends the segment. After a pass's first batch, when the model is built, it checks the layers' settings."""
        is_first = self._steps.batch == 0
        self._steps.close()
        self._steps.batch = None
        if not is_first or (model := model_of(callbacks)) is None:
            return
        if written := self._steps.written_by_last_evaluation:
            names = [layer.name for layer in model._flatten_layers() if _state_of_training_mode(layer) & written]
            if names:
                self._adapter.sink.on_observation(layer_lists.layers_in_training_mode(names))
        elif self._steps.epoch is not None:
            report_frozen_layers(model, self._adapter.sink)

    def _before_making(self, attribute: str, model: Any, force: bool = False) -> None:
        """Makes Keras trace its step function again, if it was traced before the recorder began.

        Only while a function is traced can the recorder see which of its tensors are the loss and the gradients.
        """
        function = getattr(model, attribute, None)
        if function not in self._traced_here and _is_made_by_keras(function):
            setattr(model, attribute, None)
        if attribute == "train_function":
            self._adapter.model = weakref.ref(model)

    def _after_making(self, attribute: str, _: None, model: Any, force: bool = False) -> None:
        """Remembers a new step function, and splits one that runs several steps per execution."""
        function = getattr(model, attribute)
        if function in self._traced_here or not _is_made_by_keras(function):
            return
        if model.steps_per_execution > 1 and hasattr(model, "_make_function"):  # An early Keras 3 lacks this method.
            adapter = self._adapter
            function = ExecutionRunner(function, model, adapter.guard, adapter.sink, self._steps, adapter.calls)
            setattr(model, attribute, function)
        self._traced_here.add(function)

    def _before_update(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Measures the optimizer's count of updates, and its learning rate if that is a variable or a schedule."""
        rate = optimizer._learning_rate
        subject = self._subject_of(optimizer)
        count = _handle(optimizer._iterations if hasattr(optimizer, "_iterations") else optimizer.iterations)
        scalars = [OptimizerScalar(subject, UPDATE_COUNT, handle=count)]
        if is_variable(rate):
            scalars.append(OptimizerScalar(subject, "learning_rate", handle=_handle(rate)))
            if _handle(rate)._id not in self._adapter.first_rates and private_api.is_initialized(_handle(rate)):
                self._adapter.first_rates[_handle(rate)._id] = float(value_of(_handle(rate))._numpy())
        elif isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            scalars.append(OptimizerScalar(subject, "learning_rate", handle=count, schedule=rate))
        self._steps.optimizers[scalars[-1].metric_key] = optimizer
        if tf.executing_eagerly():
            for scalar in scalars:
                self._steps.add_optimizer_scalar(scalar)
        else:
            annotations_of(tf.compat.v1.get_default_graph()).optimizer_scalars += scalars

    def _after_update(self, *_: Any, **__: Any) -> None:
        if tf.executing_eagerly():
            self._steps.end_update()

    def _on_scaled_loss(self, scaled: Tensor, optimizer: Any, loss: Tensor) -> None:
        """Remembers which loss a scaled loss comes from, so that the true loss and the scale are reported."""
        if scaled is loss or not isinstance(loss, tf.Tensor):
            return
        subject = self._subject_of(getattr(optimizer, "inner_optimizer", optimizer))
        if hasattr(optimizer, "dynamic_scale"):
            scale = OptimizerScalar(subject, "loss_scale", handle=_handle(optimizer.dynamic_scale))
        else:
            factor = getattr(optimizer, "initial_scale", optimizer.loss_scale_factor)
            scale = OptimizerScalar(subject, "loss_scale", number=factor)
        self._adapter.scaled_losses.append((scaled, loss, scale))

    def _on_inputs(self, function: Any, inputs: Any, *_: Any, **__: Any) -> None:
        """Gives each tensor that enters a functional model the name of its `keras.Input`, if the user chose one."""
        for keras_input, tensor in zip(function._inputs, keras.tree.flatten(inputs), strict=False):
            if _UNNAMED.fullmatch(keras_input.name) or not isinstance(tensor, tf.Tensor):
                continue
            if tf.is_symbolic_tensor(tensor):
                annotations_of(tensor.graph).input_names.setdefault(tensor.name, keras_input.name)
            else:
                self._steps.mark("input", tensor, keras_input.name)

    def _subject_of(self, optimizer: Any) -> str:
        return self._adapter.subjects.assign(id(optimizer), optimizer.name)


def _state_of_training_mode(layer: Any) -> set[int | None]:
    """Returns the keys of the variables that a dropout or batch norm layer writes only in training mode."""
    if isinstance(layer, keras.layers.Dropout | keras.layers.BatchNormalization):
        return set(map(key_of, layer.non_trainable_variables))
    return set()


def _is_made_by_keras(function: Any) -> bool:
    """Whether a step function is Keras's own. The program may have replaced it with a custom function."""
    if isinstance(function, tf.types.experimental.GenericFunction):
        function = inspect.unwrap(function.python_function)
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("keras.")


def _handle(variable: Any) -> Tensor:
    return private_api.components_of(variable)[0]._handle

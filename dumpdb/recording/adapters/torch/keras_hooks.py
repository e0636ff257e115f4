"""Hooks for what only Keras knows on its PyTorch backend: epochs, batches, learning rates and loss scales."""

from typing import Any

import keras
import torch
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_lib

from dumpdb.recording.adapters.keras_arrays import KerasArrays
from dumpdb.recording.adapters.keras_support import hook_callbacks, hook_loading, model_of, report_frozen_layers
from dumpdb.recording.adapters.torch.adapter import TorchAdapter


class KerasHooks:
    """Tells the adapter about `fit` and `evaluate`, by wrapping Keras's callback list and optimizers."""

    def __init__(self, adapter: TorchAdapter) -> None:
        self._adapter = adapter
        self._steps = adapter.steps
        self._epoch: int | None = None
        self._arrays = KerasArrays()

    def attach(self) -> None:
        """Installs the hooks. They are removed with the adapter's own."""
        patches = self._adapter.hooks.patches
        hook_callbacks(
            patches,
            keras.callbacks.CallbackList,
            before_fit=self._before_fit,
            after_fit=self._after_fit,
            on_epoch=self._on_epoch,
            before_batch=self._on_batch,
            after_batch=self._after_batch,
            on_test_logs=self._adapter.other_threads.on_logs,
        )
        self._arrays.attach(patches, keras.Model)
        self._adapter.loaders.keras_arrays = self._arrays
        hook_loading(patches, saving_lib, self._adapter.sink)
        patches.wrap(BaseOptimizer, "apply", before=self._before_update)
        patches.wrap(keras.optimizers.LossScaleOptimizer, "apply", before=self._before_scaled_update)
        patches.wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", after=self._on_scaled_loss)

    def _on_epoch(self, _: None, callbacks: Any, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def _before_fit(self, callbacks: Any, logs: Any = None) -> None:
        """Names the model's layers and variables again.

        Building a model calls its layers before they have variables, so the names found then are incomplete.
        """
        self._steps.close()
        if (model := model_of(callbacks)) is not None:
            self._adapter.models.name_keras(model)
        self._adapter.variables.rename()
        self._adapter.state.note_models()

    def _after_fit(self, *_: Any, **__: Any) -> None:
        self._epoch = None

    def _on_batch(self, _: None, callbacks: Any, batch: int, logs: Any = None) -> None:
        self._steps.close()
        self._steps.batch_position = self._epoch, batch

    def _after_batch(self, callbacks: Any, batch: int, logs: Any = None) -> None:
        """Treats the scalars in the logs as metrics that the program has read, and ends the segment."""
        for value in (logs or {}).values():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                self._steps.scalar_reads.read(value, uses_data=True)
        self._steps.close()
        self._steps.batch_position = None
        if batch == 0 and self._epoch is not None and (model := model_of(callbacks)) is not None:  # It is built by now.
            report_frozen_layers(model, self._adapter.sink)

    def _before_update(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._steps.add_rate(optimizer, [keras.ops.convert_to_tensor(optimizer.learning_rate)], optimizer.name)

    def _before_scaled_update(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._before_update(optimizer.inner_optimizer)
        self._steps.expect_update()

    def _on_scaled_loss(self, scaled: Any, optimizer: Any, loss: Any) -> None:
        scale = optimizer.dynamic_scale.value if optimizer.built else optimizer.initial_scale
        self._steps.add_scaled_loss(scaled, loss, scale)

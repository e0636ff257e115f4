"""Keras helpers that the adapters of all back ends share. This module imports neither Keras nor a back end."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters import layer_lists
from dumpdb.recording.hooks.patching import Hook, Patches

# Matches `path:function` for the functions of Keras that a user knows by name.
PUBLIC_KERAS_FUNCTION = (
    r".*/keras/src/(losses/losses|activations/activations|ops/(linalg|math|nn|numpy))\.py:(?!call$)[a-z]\w*"
)


def hook_callbacks(
    patches: Patches,
    callback_list: type,
    *,
    before_fit: Hook,
    after_fit: Hook,
    on_epoch: Hook,
    before_batch: Hook,
    after_batch: Hook,
    on_test_logs: Hook,
) -> None:
    """Hooks `keras.callbacks.CallbackList`, through which `fit` and `evaluate` announce their progress.

    The batch hooks run between the program's own callbacks and the batch. `on_epoch` and `before_batch` run after the
    hooked method, so their first argument is its result. `on_test_logs` runs in whichever thread evaluates.
    """
    patches.wrap(callback_list, "on_epoch_begin", after=on_epoch)
    patches.wrap(callback_list, "on_train_begin", before=before_fit)
    patches.wrap(callback_list, "on_train_end", before=after_fit)
    patches.wrap(callback_list, "on_test_end", before=on_test_logs, in_any_thread=True)
    for mode in ("train", "test"):
        patches.wrap(callback_list, f"on_{mode}_batch_begin", after=before_batch)
        patches.wrap(callback_list, f"on_{mode}_batch_end", before=after_batch)


def hook_loading(patches: Patches, saving_lib: Any, sink: Sink) -> None:
    """Tells the core when Keras loads weights or a whole model. Both go through one function of `saving_lib`."""
    if hasattr(saving_lib, "_load_state"):
        patches.wrap(saving_lib, "_load_state", before=lambda *_, **__: sink.on_checkpoint_loaded())


def model_of(callback_list: Any) -> Any:
    """Returns the model of a CallbackList, or None if a custom loop has given it none."""
    return getattr(callback_list, "model", None)


def report_frozen_layers(model: Any, sink: Sink) -> None:
    """Reports the outermost layers of a Keras model that are frozen, if it has any."""

    def frozen_in(layer: Any) -> Iterable[Any]:
        if not layer.trainable:
            return [layer] if layer.weights else []
        return [
            found for part in layer._flatten_layers(include_self=False, recursive=False) for found in frozen_in(part)
        ]

    def size_of(weights: Iterable[Any]) -> int:
        return sum(math.prod(weight.shape) for weight in {id(weight): weight for weight in weights}.values())

    if frozen := list(frozen_in(model)):
        share = size_of(weight for layer in frozen for weight in layer.weights) / max(size_of(model.weights), 1)
        sink.on_observation(layer_lists.frozen_layers([layer.name for layer in frozen], share))


def keras_variables_of(model: Any) -> list[Any]:
    """Returns a model's weights, the state of its random layers, and the variables of the optimizers that it holds."""
    optimizers = [value for value in vars(model).values() if hasattr(type(value), "apply_gradients")]
    of_metrics = set(map(id, getattr(model, "metrics_variables", ())))
    found = [*model.variables, *(variable for optimizer in optimizers for variable in optimizer.variables)]
    return [
        variable for variable in found if id(variable) not in of_metrics and getattr(variable, "_value", 0) is not None
    ]


def build_optimizers(models: Sequence[Any], optimizers: Sequence[Any]) -> None:
    """Makes the variables of Keras optimizers that have not stepped yet, where it is clear which weights they train.

    That is so for the optimizer that a model was compiled with, and if there is one optimizer, or one for each model.
    """
    pairs = [([model], model.optimizer) for model in models if getattr(model, "optimizer", None) is not None]
    if len(optimizers) == 1:
        pairs.append((list(models), optimizers[0]))
    elif len(optimizers) == len(models):
        pairs += [([model], optimizer) for model, optimizer in zip(models, optimizers, strict=True)]
    for trained, optimizer in pairs:
        weights = [weight for model in trained for weight in getattr(model, "trainable_variables", [model])]
        if weights and not optimizer.built:
            optimizer.build(weights)


def unique_variable_names(
    variables: Iterable[Any], name_of: Callable[[Any], str] = lambda variable: variable.path
) -> dict[str, Any]:
    """Returns variables by their names. The second with the same name gets `#2`."""
    counts: Counter[str] = Counter()
    named = {}
    for variable in {id(variable): variable for variable in variables}.values():
        counts[name := name_of(variable)] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = variable
    return named


def is_learning_rate(name: str) -> bool:
    """Whether a saved variable is the learning rate of a Keras optimizer."""
    return name.partition("#")[0].endswith("/learning_rate")


def weights_path(stem: Path) -> Path:
    """Returns the file that `save_keras_weights` writes. Keras insists on this suffix."""
    return stem.with_name(f"{stem.name}.weights.h5")


def save_keras_weights(model: Any, stem: Path) -> list[str]:
    """Saves the values that a model's variables hold at the moment, and returns a sentence on how to load them."""
    path = weights_path(stem)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_weights(path)
    return [f"The last good weights load with model.load_weights({str(path)!r})."]

"""The TensorFlow part of `dumpdb.restore`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from dumpdb.errors import InputError
from dumpdb.recording.adapters.keras_support import build_optimizers, keras_variables_of
from dumpdb.recording.adapters.tensorflow.detection import is_variable
from dumpdb.recording.adapters.tensorflow.saved_step.loading import StateLoader
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of
from dumpdb.recording.adapters.tensorflow.state.variable_values import value_of, worst_of
from dumpdb.recording.saved_step.variables import VariableLoader
from dumpdb.recording.step_contents import SavedStep, set_python_random_state


def own_rank() -> None:
    """Returns None, since every worker of a TensorFlow job holds the whole state."""


def restore(saved: SavedStep, objects: Sequence[Any], variables: VariableLoader, caller: FrameType) -> list[str]:
    """Loads a saved state into the objects. An optimizer's variable that is not saved and is spoiled is set to zero."""
    optimizers = [item for item in objects if hasattr(item, "apply_gradients")]
    models = [item for item in objects if not hasattr(item, "apply_gradients")]
    for model in models:
        if not (is_variable(model) or hasattr(model, "variables") or isinstance(model, tf.random.Generator)):
            raise InputError(f"A {type(model).__name__} cannot be restored. Pass models, optimizers and variables.")
        if getattr(model, "built", True) is False:
            raise InputError(f"The model `{model.name}` has no weights yet. Build it first, or call it on one batch.")
    build_optimizers([model for model in models if not isinstance(model, tf.random.Generator)], optimizers)
    optimizers += filter(None, (getattr(model, "optimizer", None) for model in models))
    of_optimizers = {key_of(variable) for optimizer in optimizers for variable in optimizer.variables}
    found = [variable for item in objects for variable in _variables_of(item)]
    for replicas in StateLoader(variables).load(found):
        if key_of(replicas[0]) in of_optimizers and worst_of(value_of(replicas[0].handle)):
            for replica in replicas:
                replica.assign(tf.zeros_like(replica))
    if state := saved["steps"][0]["inputs"]["details"]["random"]:
        set_python_random_state(state)
    return []


def rewound(saved: SavedStep, loader: Iterable[Any], count: int) -> Iterator[Any]:
    """Yields a dataset's batches from batch number `count` on."""
    return itertools.islice(loader, count, None)


def _variables_of(item: Any) -> list[Any]:
    if isinstance(item, tf.random.Generator):
        return [item.state]
    return [item] if is_variable(item) else keras_variables_of(item)

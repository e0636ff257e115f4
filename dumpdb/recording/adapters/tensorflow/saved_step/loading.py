"""Gives TensorFlow's variables the names that a saved step uses, and loads a saved state into them."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from dumpdb.recording.adapters.keras_support import unique_variable_names
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.private_api import DType
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of, own_name_of
from dumpdb.recording.adapters.tensorflow.state.variable_values import value_of
from dumpdb.recording.saved_step.matching import pair_names
from dumpdb.recording.saved_step.variables import VariableLoader


def named_variables(variables: Iterable[Any]) -> dict[str, Any]:
    """Returns variables by unique names, in the order in which they were made. Replicas count as one variable."""
    by_key = {key: variable for variable in variables if (key := key_of(variable)) is not None}
    handles = {key: private_api.components_of(variable)[0].handle for key, variable in by_key.items()}
    primaries = [by_key[key] for key in sorted(by_key) if private_api.primary_of(handles[key]) is handles[key]]
    return unique_variable_names(primaries, own_name_of)


class StateLoader:
    """Loads one saved state into variables, as they come to exist."""

    def __init__(self, variables: VariableLoader) -> None:
        self.seen: set[int | None] = set()  # The ids of the handles that have been dealt with.
        self._variables = variables

    def load(self, variables: Iterable[Any], only: Container[int | None] | None = None) -> list[Any]:
        """Loads those of the variables that are new and have a value, or `only` some of them by their handles' ids.

        Returns the variables for which nothing is saved.
        """
        handles = {name: private_api.components_of(variable) for name, variable in named_variables(variables).items()}
        new = {
            name: replicas
            for name, replicas in handles.items()
            if key_of(replicas[0]) not in self.seen and private_api.is_initialized(replicas[0].handle)
        }
        shapes = {name: private_api.variable_shape(replicas[0].handle) for name, replicas in new.items()}
        pairs = pair_names(shapes, self._variables.unused_shapes())
        unmatched = []
        for name, replicas in new.items():
            handle = replicas[0].handle
            if only is not None and handle._id not in only:
                continue
            self.seen.add(handle._id)
            if name not in pairs:
                unmatched.append(replicas)
            values = self._variables.values_for(name, pairs.get(name), lambda: np.asarray(value_of(handle)._numpy()))  # noqa: B023
            if values is not None:
                _assign(replicas, values)
        return unmatched


def _assign(replicas: Iterable[Any], values: np.ndarray[Any, Any]) -> None:
    for replica in replicas:
        dtype: DType = private_api.variable_dtype(replica.handle)
        with tf.init_scope(), tf.device(replica.handle.device):
            converted = values if dtype == tf.string else values.astype(dtype.as_numpy_dtype, copy=False)
            private_api.assign(replica.handle, tf.constant(converted, dtype))

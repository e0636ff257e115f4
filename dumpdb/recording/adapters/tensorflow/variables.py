"""The variables that the program uses. Each is known by the id of its handle."""

import gc
import itertools
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapters.names import Names
from dumpdb.recording.adapters.tensorflow import private
from dumpdb.recording.adapters.tensorflow.private import Tensor
from dumpdb.recording.replay.buffer import State, Tape


def is_variable(candidate: object) -> bool:
    """Of TensorFlow or of Keras. It asks the type, since an object may answer anything."""
    return any(
        each is tf.Variable or each.__name__ == "KerasVariable" or _is_keras(each) for each in type(candidate).__mro__
    )


def _is_keras(kind: type) -> bool:
    return kind.__name__ == "Variable" and kind.__module__.startswith("keras.")


def key_of(variable: Any) -> int | None:
    """None for one that stands in for an argument of a function, or has no value yet."""
    return getattr(getattr(private.components_of(variable)[0], "_handle", None), "_id", None)


class Variables:
    def __init__(self, tape: Tape) -> None:
        self.in_use: dict[Hashable, Tensor] = {}
        self.likenesses: dict[Hashable, private.Likeness] = {}
        self._resting: dict[Hashable, Tensor] = {}  # Those of the last snapshot.
        self._tape = tape
        self.names = Names()

    def is_known(self, key: int) -> bool:
        return key in self.in_use or key in self._resting

    def use(self, handle: Tensor) -> bool:
        """Returns whether it is a variable. Raises TensorFlow's error if it has no value yet."""
        if handle._id not in self._resting:
            dtype = private.variable_dtype(handle)
            if dtype is None or (value := private.elements_of(private.read(handle, dtype))) is None:
                return False
            self.likenesses[handle._id] = private.Likeness(handle.device, handle._handle_data)
            self._tape.meet(handle._id, value)
        self.in_use[handle._id] = handle
        return True

    def state(self) -> State:
        self._resting, self.in_use = self.in_use, {}
        return {key: self.value_of(key) for key in self._resting}

    def value_of(self, key: Hashable) -> NDArray[Any]:
        handle = self.in_use[key] if key in self.in_use else self._resting[key]
        value = private.elements_of(private.read(handle, private.variable_dtype(handle)))
        assert value is not None
        return value

    @contextmanager
    def set_to(self, state: State) -> Iterator[None]:
        """For a while, and then back to the very same bits."""
        handles = {key: handle for key, handle in (self._resting | self.in_use).items() if key in state}
        present = {key: self.value_of(key) for key in handles}
        try:
            for key, handle in handles.items():
                private.assign(handle, tf.constant(state[key]))
            yield
        finally:
            for key, handle in handles.items():
                private.assign(handle, tf.constant(present[key]))

    def name(self, variable: Any) -> str:
        key = key_of(variable)
        if key not in self.names:
            name = self.names.give(key, own_name_of(variable))
            for replica in private.components_of(variable)[1:]:
                self.names[replica.handle._id] = name
        return self.names[key]

    def name_of(self, key: Hashable) -> str:
        if key not in self.names:
            for variable in variables_by_key().values():
                self.name(variable)
        return self.names.give(key, "variable")


def variables_by_key() -> dict[int | None, Any]:
    """A handle does not lead back to its variable. That of Keras comes first, then that of a strategy."""
    objects, found = gc.get_objects(), dict[int | None, Any]()
    kinds = {kind for kind, each in {type(each): each for each in objects}.items() if is_variable(each)}
    variables = [each for each in objects if type(each) in kinds and key_of(each) is not None]
    for each in sorted(variables, key=lambda each: (isinstance(each, tf.Variable), -len(private.components_of(each)))):
        found.setdefault(key_of(each), each)
    return found


def own_name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or _name_in_program(variable)


def _name_in_program(variable: Any) -> str:
    name: str = variable.name.removesuffix(":0")
    if name != "Variable":
        return name
    for called, value in list(vars(sys.modules["__main__"]).items()):
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()
        if value is variable:
            return called
        if found := next(
            (f"{called}[{key!r}]" for key, part in itertools.islice(parts, 1000) if part is variable), None
        ):
            return found
    return name

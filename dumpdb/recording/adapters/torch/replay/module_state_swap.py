"""Puts the saved attributes of modules, optimizers and parameters back for a replay, and undoes that afterwards."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dumpdb.recording.adapters.torch.segments import parameter_attributes, program_rngs
from dumpdb.recording.adapters.torch.segments.entries import TENSOR_HOLDERS, CallEntry, ModuleState, TensorSlot
from dumpdb.recording.adapters.torch.tensors.pytree import leaves

_COPIED = program_rngs.KINDS | {np.ndarray}  # A replay gets deep copies of these.


class ModuleStateSwap:
    """Puts the attributes that modules had at the time of a call into those modules, until `undo`."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        """`resolve` returns the tensor that a replay should use for a slot or for a tensor of the program's."""
        self._resolve = resolve
        self._own: dict[int, tuple[Any, dict[str, Any]]] = {}  # Each changed object with its own attributes, by id.
        self._latest: dict[int, dict[str, Any]] = {}  # The saved attributes that each module got last, by its id.

    def install(self, call: CallEntry) -> None:
        """Gives the modules, optimizers and parameters of a call their saved attributes."""
        for saved in call.module_states:
            self._install(saved)
        states: dict[int, tuple[Tensor, dict[str, Any]]] = {
            id(tensor): (tensor, {})
            for saved in call.module_states
            for tensor in saved.parameters
            if type(tensor) is Parameter
        }
        for reference, attributes in call.parameter_states:
            if (parameter := reference()) is not None:
                states[id(parameter)] = parameter, attributes
        for parameter, attributes in states.values():
            self._own.setdefault(id(parameter), (parameter, vars(parameter).copy()))
            restored = parameter_attributes.restored(attributes, vars(parameter))
            vars(parameter).clear()
            vars(parameter).update(restored)

    def _install(self, saved: ModuleState) -> None:
        current = vars(saved.owner)
        earlier = self._latest.get(id(saved.owner))
        self._latest[id(saved.owner)] = saved.attributes
        for owner in (saved.owner, *_attribute_holders_of(saved)):
            self._own.setdefault(id(owner), (owner, vars(owner).copy()))
        if isinstance(saved.owner, Optimizer):
            attributes: dict[str, Any] = saved.attributes | {
                "param_groups": [group.copy() for group in saved.attributes["param_groups"]],
                "state": defaultdict(dict, {key: state.copy() for key, state in saved.attributes["state"].items()}),
            }
        else:
            attributes = {name: self._private_copy(value) for name, value in saved.attributes.items()}
            if earlier is not None:
                for name, value in saved.attributes.items():
                    if (
                        name in current
                        and name not in TENSOR_HOLDERS
                        and _is_left_by_call(value, earlier.get(name, value))
                    ):
                        attributes[name] = current[name]
            frozen = set(map(id, saved.frozen))
            for tensor in attributes["_parameters"].values():
                required_grad = id(tensor) not in frozen
                if tensor is not None and tensor.is_leaf and tensor.requires_grad != required_grad:
                    tensor.requires_grad_(required_grad)
        current.clear()
        current.update(attributes)

    def undo(self) -> None:
        """Gives every changed object its own attributes back."""
        for owner, attributes in self._own.values():
            for name in vars(owner).keys() - attributes.keys():
                del vars(owner)[name]
            vars(owner).update(attributes)
        self._own.clear()
        self._latest.clear()

    def _private_copy(self, value: Any) -> Any:
        """Copies an attribute deeply enough that a replayed call cannot change the program's original."""
        if isinstance(value, TensorSlot | Tensor):
            return self._resolve(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._private_copy, value))
        if type(value) in _COPIED:
            return copy.deepcopy(value)
        if type(value) in (set, deque):
            return value.copy()
        return {key: self._private_copy(item) for key, item in value.items()} if type(value) is dict else value


def _attribute_holders_of(saved: ModuleState) -> Iterator[Any]:
    """Yields the parameters and the plain objects of a module, on which its `forward` may keep attributes."""
    for value in (*saved.attributes.values(), *saved.parameters):
        if type(getattr(value, "__dict__", None)) is dict and not (callable(value) or isinstance(value, ModuleType)):
            yield value


def _is_left_by_call(value: Any, earlier_value: Any) -> bool:
    """Returns whether an attribute should stay as an earlier replayed call of the same segment has left it.

    That is true of a tensor with a graph, and of a list that calls change in place, such as a stack of activations.
    """
    if type(value) is list and value is earlier_value:
        return True
    return isinstance(value, Tensor | tuple | list) and any(tensor.grad_fn for tensor in leaves(value))

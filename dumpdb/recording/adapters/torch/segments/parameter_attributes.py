"""Saves the Python attributes of parameters before a call or a backward pass, and puts them back for a replay.

Hooks keep state there, as Opacus does with `grad_sample`, and the program resets it by assignments that run no op.
A tensor in an attribute is not kept, since it may be as large as all of a batch's gradients. A replay has its own.
Nothing here keeps a model alive: parameters are held weakly, and objects, which may refer to them, are not kept.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import compress, repeat
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from dumpdb.recording.adapters.torch.segments.entries import ParameterState
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict

_NOT_KEPT = object()  # Saved in place of all but scalars and short containers of them.
_SCALARS = (int, float, str, Enum, type(None))
_CONTAINERS = (list, dict, set)
_MOST_COPIED_ITEMS = 100


class ParameterAttributes:
    """Saves the attributes of plain parameters. Those of a subclass, such as FSDP's, belong to its library."""

    def __init__(self) -> None:
        self._latest: WeakIdDict[dict[str, Any]] = WeakIdDict()  # Reused while nothing changes, as is usual.

    def save(self, tensors: Sequence[Tensor | None]) -> list[ParameterState]:
        """Returns the attributes of those tensors that are parameters and have any."""
        states = []
        for tensor in compress(tensors, map(getattr, tensors, repeat("__dict__"), repeat(None))):  # Most have none.
            if type(tensor) is Parameter:
                attributes = tensor.__dict__
                saved = self._latest.get(tensor)
                if not (
                    saved and saved.keys() == attributes.keys() and all(map(is_, saved.values(), attributes.values()))
                ):
                    saved = {name: _saved_value(value) for name, value in attributes.items()}
                    self._latest.put(tensor, saved)
                states.append((weakref.ref(tensor), saved))
        return states


def tensors_on(states: Iterable[ParameterState]) -> Iterator[tuple[tuple[Tensor, str, int], Tensor]]:
    """Yields each tensor in the attributes of parameters that were just saved, after its place for `tensor_at`."""
    for reference, saved in states:
        for name, value in saved.items():
            if value is _NOT_KEPT and (parameter := reference()) is not None:
                for index, tensor in enumerate(leaves(vars(parameter)[name])):
                    yield (parameter, name, index), tensor


def tensor_at(parameter: Tensor, name: str, index: int) -> Tensor | None:
    """Returns one of the tensors in an attribute of a parameter, or None if there is no such tensor."""
    tensors = leaves(vars(parameter).get(name))
    return tensors[index] if index < len(tensors) else None


def restored(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes that a parameter has in a replay. One that was not kept has its current value."""
    values: dict[str, Any] = {name: current.get(name) if value is _NOT_KEPT else value for name, value in saved.items()}
    return {name: value.copy() if type(value) in _CONTAINERS else value for name, value in values.items()}


def _saved_value(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if type(value) not in (tuple, *_CONTAINERS) or len(value) > _MOST_COPIED_ITEMS:  # A log would be slow to copy.
        return _NOT_KEPT
    items = (*value, *value.values()) if type(value) is dict else value
    if not all(isinstance(item, _SCALARS) for item in items):
        return _NOT_KEPT
    return value.copy() if type(value) in _CONTAINERS else value

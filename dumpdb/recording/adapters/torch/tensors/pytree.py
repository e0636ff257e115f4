"""Finds and replaces the tensors inside arguments and results, in containers and in the attributes of objects.

`torch.utils._pytree` is unsuitable: it does not look into unregistered classes, such as a program's own batch objects,
and takes two to nine times as long on the arguments of an op.
"""

import copy
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ATOMIC_TYPES = {type(None), bool, int, float, str, slice, type(...), torch.dtype, torch.device, torch.Size, range}
# These are never searched: they are large, and hold no inputs of a call.
OPAQUE_TYPES = (ModuleType, torch.optim.Optimizer, torch.utils.data.Dataset, torch.utils.data.DataLoader)
_SEQUENCES = (tuple, list)
_DEEPEST_OBJECT = 3  # How many objects deep attributes are followed. Containers do not count.
_LONGEST_PLAIN_LIST = 64  # A longer list that starts with a number or a string is assumed to contain no tensors.


def map_leaves(value: Any, leaf: type, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Returns a copy of `value` in which `change` has replaced each object of the type `leaf`.

    Lists, arrays and torch generators are copied too, since a call may change them.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        if len(value) > _LONGEST_PLAIN_LIST and type(value[0]) in _ATOMIC_TYPES:
            return value[:]
        items = []
        for item in value:
            if type(item) is leaf:
                items.append(change(item))
            else:
                items.append(item if type(item) in _ATOMIC_TYPES else map_leaves(item, leaf, change, depth))
        return kind(items)
    if kind is dict:
        duplicate = value.copy()
        for key, item in value.items():
            if type(item) is leaf:
                duplicate[key] = change(item)
            elif type(item) not in _ATOMIC_TYPES:
                duplicate[key] = map_leaves(item, leaf, change, depth)
        return duplicate
    if kind in _ATOMIC_TYPES:
        return value
    if isinstance(value, leaf):
        return change(value)
    if isinstance(value, tuple):
        items = [map_leaves(item, leaf, change, depth) for item in value]
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    if kind is torch.Generator:
        return value.clone_state()
    if kind is np.ndarray:
        return value.copy()
    if _is_graph(kind):
        return _map_graph(value, leaf, change, depth)
    if depth == _DEEPEST_OBJECT or callable(value) or isinstance(value, (Tensor, *OPAQUE_TYPES)):
        return value
    return _map_object(value, leaf, change, depth + 1)


def _is_graph(kind: type) -> bool:
    """Returns whether a class is PyTorch Geometric's for a graph. Its objects are callable, and yet hold data."""
    return hasattr(kind, "edge_stores")


def _map_graph(graph: Any, leaf: type, change: Callable[[Any], Any], depth: int) -> Any:
    """Maps the tensors in a graph's stores. Only the graph's own `__copy__` makes stores that belong to the copy."""
    duplicate = copy.copy(graph)
    for store in duplicate.stores:
        store._mapping.update(map_leaves(store._mapping, leaf, change, depth))
    return duplicate


def _map_object(value: Any, leaf: type, change: Callable[[Any], Any], depth: int) -> Any:
    """Maps the attributes of an object, and its items if it is a dict. An object without leaves is not copied."""
    found = []

    def note_and_change(item: Any) -> Any:
        found.append(item)
        return change(item)

    attributes = map_leaves(dict(getattr(value, "__dict__", ())), leaf, note_and_change, depth)
    items = map_leaves(dict(value.items()), leaf, note_and_change, depth) if isinstance(value, dict) else {}
    if not found:
        return value
    duplicate = copy.copy(value)
    for key, item in items.items():
        duplicate[key] = item
    getattr(duplicate, "__dict__", {}).update(attributes)
    return duplicate


def leaves(value: Any, leaf: type = Tensor) -> list[Any]:
    """Returns all objects of the type `leaf` inside `value`, in order."""
    return [value] if isinstance(value, leaf) else _add_leaves([], (value,), leaf, 0)


def _add_leaves(found: list[Any], values: Iterable[Any], leaf: type, depth: int) -> list[Any]:
    """Appends the leaves inside `values` to `found`, and returns that. It calls itself only for containers."""
    for value in values:
        if isinstance(value, leaf):
            found.append(value)
        elif type(value) in _ATOMIC_TYPES:
            continue
        elif isinstance(value, _SEQUENCES):
            if len(value) <= _LONGEST_PLAIN_LIST or type(value[0]) not in _ATOMIC_TYPES:
                _add_leaves(found, value, leaf, depth)
        elif isinstance(value, dict):
            _add_leaves(found, value.values(), leaf, depth)
        elif _is_graph(type(value)):
            _add_leaves(found, [store._mapping for store in value.stores], leaf, depth)
        elif not (depth == _DEEPEST_OBJECT or callable(value) or isinstance(value, (Tensor, *OPAQUE_TYPES))):
            _add_leaves(found, getattr(value, "__dict__", {}).values(), leaf, depth + 1)
    return found

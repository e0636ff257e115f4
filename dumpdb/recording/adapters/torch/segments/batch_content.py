"""Copies a loader's batch as plain data, and fills another batch of the same loader with such a copy.

A batch may be an object of any class, which plain data cannot make again. So today's batch provides the objects.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dumpdb.recording.adapters.torch.tensors.host_copies import copy_to_host
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import tensor_of
from dumpdb.recording.adapters.torch.tensors.pytree import OPAQUE_TYPES, leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain, size_of
from dumpdb.recording.step_contents import LazyArray

_SCALARS = frozenset({type(None), bool, int, float, str})
_DEEPEST_OBJECT = 3
_MOST_UNUSED = 256
_MOST_UNUSED_BYTES = 32_000_000
_NOT_COPIED = {"not_copied": True}


class BatchCopy(NamedTuple):
    """A batch as `content_of` gives it, with copies of its tensors on the host."""

    content: Any
    nbytes: int


class UnusedBatches:
    """Copies of the latest batches, until a segment uses them. A trainer may fetch several ahead of time."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._copies: dict[object, BatchCopy] = {}
        self._used: dict[object, BatchCopy] = {}  # Since the last new batch. A GAN's second step may use them too.

    def add(self, key: object, batch: Any) -> None:
        """Copies a batch, unless it is larger than the limit, and drops the oldest copies."""
        self._used = {}
        nbytes = sum(map(size_of, leaves(batch))) + sum(array.nbytes for array in leaves(batch, np.ndarray))
        if nbytes <= self._most_bytes:
            self._copies[key] = BatchCopy(content_of(batch, copy_to_host), nbytes)
        while len(self._copies) > _MOST_UNUSED or (
            len(self._copies) > 2 and sum(copy.nbytes for copy in self._copies.values()) > _MOST_UNUSED_BYTES
        ):
            del self._copies[next(iter(self._copies))]

    def take(self, key: object) -> BatchCopy | None:
        """Returns the copy of a batch that a segment uses."""
        if key in self._copies:
            self._used[key] = self._copies.pop(key)
        return self._used.get(key)


def content_of(value: Any, convert: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """Returns a batch as lists and dictionaries, with what `convert` returns in place of each tensor.

    An object or a dictionary becomes {"items": ..., "attributes": ...}.
    """
    if isinstance(value, Tensor):
        return convert(value) if is_plain(value) else _NOT_COPIED
    if type(value) in _SCALARS or isinstance(value, np.number):
        return value
    if isinstance(value, list | tuple):
        if _SCALARS.issuperset(map(type, value)):
            return list(value)
        return [content_of(part, convert, depth) for part in value]
    if isinstance(value, np.ndarray):
        return _NOT_COPIED if value.dtype.kind in "OVMm" else value.copy()
    if type(value) is not dict:
        depth += 1
    if depth > _DEEPEST_OBJECT or isinstance(value, (type, *OPAQUE_TYPES)) or not _is_container(value):
        return _NOT_COPIED
    items = value.items() if isinstance(value, dict) else ()
    return {
        "items": {str(key): content_of(part, convert, depth) for key, part in items},
        "attributes": {name: content_of(part, convert, depth) for name, part in getattr(value, "__dict__", {}).items()},
    }


def _is_container(value: Any) -> bool:
    """Whether an object may hold a batch's data. PyTorch Geometric's graphs do, although they are callable."""
    is_function = callable(value) and not hasattr(type(value), "edge_stores") and not hasattr(value, "_mapping")
    return isinstance(value, dict) or (hasattr(value, "__dict__") and not is_function)


def filled(today: Any, content: Any) -> Any:
    """Returns today's batch with saved content, changing objects in it. Raises ValueError if they do not fit."""
    if isinstance(content, dict) and content.keys() == _NOT_COPIED.keys():
        if isinstance(today, Tensor | np.ndarray):
            raise ValueError("it holds a tensor that could not be saved, such as a sparse one")
        return today
    if isinstance(content, LazyArray):
        return _like(today, content.load())
    if isinstance(content, list):
        if not isinstance(today, list | tuple):
            raise ValueError(f"it has a list where today's has a {type(today).__name__}")
        parts = [
            filled(today[min(index, len(today) - 1)] if today else None, part) for index, part in enumerate(content)
        ]
        return type(today)(*parts) if hasattr(today, "_fields") else type(today)(parts)
    if isinstance(content, dict):
        return _filled_object(today, content)
    return content


def _filled_object(today: Any, content: dict[str, Any]) -> Any:
    if not _is_container(today) or isinstance(today, Tensor):
        raise ValueError(f"it has named parts where today's has a {type(today).__name__}")
    duplicate = dict(today) if type(today) is dict else today  # A list of them may be filled from one template.
    holders = (duplicate if isinstance(duplicate, dict) else {}), getattr(duplicate, "__dict__", {})
    for holder, saved in zip(holders, (content["items"], content["attributes"]), strict=True):
        for key, part in list(holder.items()):
            if str(key) in saved:
                holder[key] = filled(part, saved[str(key)])
            elif isinstance(part, Tensor):
                raise ValueError(f"it lacks `{key}`")
    return duplicate


def _like(today: Any, array: np.ndarray[Any, Any]) -> Any:
    """Returns saved values as an array or a tensor like today's. A fix may have changed the type of its floats."""
    if isinstance(today, np.ndarray):
        return array.astype(today.dtype) if array.dtype.kind in (today.dtype.kind, "O") else array
    tensor = tensor_of(array)
    if not isinstance(today, Tensor):
        return tensor
    is_same_kind = tensor.is_floating_point() == today.is_floating_point()
    return tensor.to(today.device, today.dtype if is_same_kind else tensor.dtype)

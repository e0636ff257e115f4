"""Follows the batches that the program takes eagerly from tf.data iterators, so that a saved step can hold them."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.trace.ops import Frame

_RECENT_BATCHES = 2
_DEEPEST_CALLER = 12
_DISTRIBUTING = ("tensorflow.python.distribute.", "tensorflow.python.data.ops.multi_device_iterator_ops")


@dataclass(eq=False, slots=True)
class DatasetPass:
    """One iterator over a dataset."""

    dataset: "weakref.ref[Any]"
    dataset_id: int
    number: int  # How many iterators over that dataset came before.
    count: int = 0  # The batches that it has given.
    location: Sequence[Frame] = ()  # Where the program took the first of them.


class IteratorBatch(NamedTuple):
    """A batch that an iterator has given. Tensors never change, so it needs no copy."""

    dataset_pass: DatasetPass
    number: int
    tensors: list[Tensor]


class IteratorWatcher:
    """Keeps the latest batches until a segment has used them. The parts that a strategy deals out do not count."""

    def __init__(self, stack_at: Callable[[FrameType], Sequence[Frame]]) -> None:
        self._stack_at = stack_at
        self._passes: weakref.WeakKeyDictionary[Any, DatasetPass] = weakref.WeakKeyDictionary()
        self._pass_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optional: tuple[int, DatasetPass] | None = None  # The id of the latest optional batch, and its pass.
        self._recent: deque[IteratorBatch] = deque(maxlen=_RECENT_BATCHES)

    def attach(self, patches: Patches) -> None:
        """Hooks the two ways to take a batch: `next`, and `get_next_as_optional` as in Keras's `fit`."""
        patches.wrap(private_api.OwnedIterator, "_create_iterator", after=self._on_iterator)
        patches.wrap(private_api.OwnedIterator, "_next_internal", after=self.on_batch)
        patches.wrap(private_api.OwnedIterator, "get_next_as_optional", after=self._on_optional)
        patches.wrap(private_api.Optional, "get_value", after=self._on_value)

    def pass_of(self, source: Any) -> DatasetPass | None:
        """Returns the pass of an iterator, or of the optional batch that was taken last."""
        if not tf.executing_eagerly():
            return None
        if isinstance(source, private_api.Optional):
            return self._optional[1] if self._optional and self._optional[0] == id(source) else None
        return self._passes.get(source)

    def batches_among(self, tensor_ids: Container[int]) -> list[IteratorBatch]:
        """Returns the recent batches that have a tensor with one of these ids."""
        return [batch for batch in self._recent if any(tensor._id in tensor_ids for tensor in batch.tensors)]

    def _on_iterator(self, _: None, iterator: Any, dataset: Any) -> None:
        if tf.executing_eagerly() and not _is_distributing(sys._getframe()):
            number = self._pass_counts[dataset] = self._pass_counts.get(dataset, -1) + 1
            self._passes[iterator] = DatasetPass(weakref.ref(dataset), id(dataset), number)

    def _on_optional(self, optional: Any, iterator: Any) -> None:
        dataset_pass = self.pass_of(iterator)
        self._optional = (id(optional), dataset_pass) if dataset_pass else None

    def _on_value(self, batch: Any, optional: Any, *_: Any, **__: Any) -> None:
        self.on_batch(batch, optional)
        self._optional = None

    def on_batch(self, batch: Any, source: Any) -> None:
        """Notes a batch that an iterator or an optional has given."""
        if dataset_pass := self.pass_of(source):
            if not dataset_pass.count:
                dataset_pass.location = self._stack_at(sys._getframe())
            self._recent.append(IteratorBatch(dataset_pass, dataset_pass.count, tensors_of(batch)))
            dataset_pass.count += 1


def tensors_of(batch: Any) -> list[Tensor]:
    """Returns the dense tensors of a batch. A ragged or sparse one has several."""
    return [
        part for part in tf.nest.flatten(batch, expand_composites=True) if isinstance(part, private_api.EagerTensor)
    ]


def _is_distributing(frame: FrameType | None) -> bool:
    for _ in range(_DEEPEST_CALLER):
        if frame and frame.f_globals.get("__name__", "").startswith(_DISTRIBUTING):
            return True
        frame = frame and frame.f_back
    return False

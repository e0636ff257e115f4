"""Reads rows of the arrays that today's `fit` was given, and batches of today's tf.data datasets."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapters.keras_arrays import Arrays
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.iterators import DatasetPass, tensors_of
from dumpdb.recording.saved_step import rows
from dumpdb.recording.step_contents import SavedBatch, loaded

_MOST_KEPT_BATCHES = 16  # A filter moves rows to earlier batches.


class IteratorDataset:
    """Implements `TodaysDataset` for a tf.data iterator. Only the arrays of `fit` have indices.

    Any other dataset is read up to the saved batch's position, which has the same rows if its shuffling is seeded.
    """

    def __init__(self, iterator: Any, dataset_pass: DatasetPass, own: Any, arrays: Arrays | None) -> None:
        """`own` is the batch that the iterator has just given."""
        self.size = arrays.size if arrays else None
        self._iterator = iterator
        self._pass = dataset_pass
        self._own = own
        self._arrays = arrays
        self._passed: deque[Any] = deque([own], maxlen=_MOST_KEPT_BATCHES)
        self._sources = arrays.sources_of(self.parts_of(own)) if arrays else []

    def fetch(self, saved: SavedBatch, keys: Sequence[int] | None) -> Any:
        if not (keys and self._arrays):
            return self._at_position(saved["epoch"] or 0, saved["number"])
        # A part that no array holds, such as the weights of `class_weight`, stays as it was saved.
        parts = [
            part[: len(keys)] if source is None else np.asarray(source)[list(keys)]
            for source, part in zip(self._sources, self._saved_parts(saved), strict=True)
        ]
        owns = self.parts_of(self._own)
        return self.filled(self._own, [part.reshape(-1, *own.shape[1:]) for part, own in zip(parts, owns, strict=True)])

    def rows_up_to_fetched(self) -> Sequence[rows.Parts]:
        batches = map(self.parts_of, self._passed)
        return [rows.row_of(parts, position) for parts in batches for position in range(len(parts[0]))]

    def parts_of(self, batch: Any) -> rows.Parts:
        return [part for part in map(private_api.elements_of, tensors_of(batch)) if part is not None]

    def filled(self, batch: Any, content: Any) -> Any:
        parts = tf.nest.flatten(batch, expand_composites=True)
        positions = [index for index, part in enumerate(parts) if isinstance(part, private_api.EagerTensor)]
        if len(positions) != len(content):
            raise ValueError(f"it has {len(content)} tensors, and today's has {len(positions)}")
        for index, values in zip(positions, loaded(content), strict=True):
            if values.ndim != parts[index].shape.rank:
                raise ValueError(f"a tensor has the shape {values.shape}, and today's {parts[index].shape}")
            parts[index] = tensor_like(parts[index], values)
        return tf.nest.pack_sequence_as(_without_shapes(batch), parts, expand_composites=True)

    def _saved_parts(self, saved: SavedBatch) -> list[NDArray[Any]]:
        """Returns a saved part for each of today's. If their number has changed, today's arrays must give them all."""
        parts: list[NDArray[Any]] = loaded(saved["content"])
        return parts if len(parts) == len(self._sources) else list(self.parts_of(self._own))

    def _at_position(self, pass_number: int, number: int) -> Any:
        """Returns a batch of a pass, or None if that takes too long. Each new iterator shuffles anew."""
        deadline = time.monotonic() + rows.SEARCH_SECONDS
        iterator, batch, position = self._iterator, self._own, self._pass.count - 1
        for _ in range(pass_number - self._pass.number):
            iterator = iter(self._pass.dataset() or ())
            batch, position = next(iterator), 0
            self._passed = deque([batch], maxlen=_MOST_KEPT_BATCHES)
            if time.monotonic() > deadline:
                return None
        for _ in range(number - position):
            self._passed.append(batch := next(iterator))
            if time.monotonic() > deadline:
                return None
        return batch if position <= number else None


def tensor_like(today: Any, values: NDArray[Any]) -> Any:
    """Returns saved values as a tensor of today's type, which a fix may have changed."""
    with np.errstate(all="ignore"):
        converted = values if today.dtype == tf.string else values.astype(today.dtype.as_numpy_dtype, copy=False)
    return tf.constant(converted, today.dtype)


def _without_shapes(batch: Any) -> Any:
    """Returns a batch's structure, in which a ragged or sparse tensor may get another size."""

    def relaxed(part: Any) -> Any:
        if isinstance(part, tf.RaggedTensor):
            return tf.RaggedTensorSpec([None] * part.shape.rank, part.dtype, part.ragged_rank, part.row_splits.dtype)
        return tf.SparseTensorSpec([None] * part.shape.rank, part.dtype) if isinstance(part, tf.SparseTensor) else part

    return tf.nest.map_structure(relaxed, batch)

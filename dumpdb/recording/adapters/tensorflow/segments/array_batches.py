"""Says which rows of the arrays that Keras was given are in a replayed batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapter import RowCheck
from dumpdb.recording.adapters.keras_arrays import Arrays
from dumpdb.recording.trace.batches import Batch, BatchPart, Sample, SampleAxis
from dumpdb.recording.trace.ops import Output, Trace


class ArrayBatch(NamedTuple):
    """Implements `SegmentData` for a batch of `fit` or `evaluate` on arrays. Only a replay sees what it holds."""

    arrays: Arrays
    epoch: int | None
    number: int

    def samples(self) -> Iterable[Sample]:
        return ()

    def row_checks(self) -> Iterable[RowCheck]:
        return ()

    def rows_of(self, parts: Sequence[NDArray[Any]]) -> list[int] | None:
        """Returns the rows of the arrays that the tensors of the whole batch hold, if all of them can be found."""
        try:
            found = self.arrays.find(parts, self._guesses(len(parts[0])))
        except (IndexError, TypeError, ValueError):  # Such as a table of pandas with texts in it.
            return None
        return None if None in found else [row for row in found if row is not None]

    def describe(self, trace: Trace, feeds: Mapping[Output, NDArray[Any]]) -> None:
        """Fills `trace.batches` for the feeds of the batch, which are given with their values."""
        shares: dict[int, dict[Output, NDArray[Any]]] = {}  # Those of each replica, by its first sample.
        for feed, values in feeds.items():
            if values.ndim and len(values) and ("input_name" in feed.node.attributes or not shares):
                share = shares.setdefault(feed.node.attributes.get("first_sample", 0), {})
                if len(values) == len(next(iter(share.values()), values)):
                    share[feed] = values
        sizes = {first: len(next(iter(share.values()))) for first, share in shares.items()}
        batch_size = max((first + size for first, size in sizes.items()), default=0)
        rows: list[int | None] = [None] * batch_size
        for first, share in shares.items():
            span = slice(first, first + sizes[first])
            try:
                rows[span] = self.arrays.find(
                    list(share.values()), (guess[span] for guess in self._guesses(batch_size))
                )
            except (TypeError, ValueError):  # Such as a table of pandas with texts in it.
                return
        if all(row is None for row in rows):
            return
        name = self.arrays.name
        samples = [Sample(at, row, None, self.number, None if row is None else name) for at, row in enumerate(rows)]
        batch = Batch(batch_size, samples, is_loaded=True)
        for first, share in shares.items():
            if axis := SampleAxis.along(0, np.arange(first, first + sizes[first])):
                trace.batches |= dict.fromkeys(share, BatchPart(batch, axis))

    def _guesses(self, size: int) -> Iterator[NDArray[Any]]:
        """Yields the rows that the batch has if Keras keeps their order, or shuffles them by its usual seeds.

        The shuffle is stateless, so it draws none of the program's random numbers.
        """
        every_row = np.arange(len(self.arrays.rows))
        for seed in (None, *dict.fromkeys([0, self.epoch or 0, (self.epoch or 0) + 1])):
            order = (
                every_row if seed is None else tf.random.experimental.stateless_shuffle(every_row, [seed, 0]).numpy()
            )
            yield order[self.number * size : (self.number + 1) * size]
            if self.number:  # The last batch may be smaller than the others.
                yield order[-size:]

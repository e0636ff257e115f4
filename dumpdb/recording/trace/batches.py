"""What an adapter tells a trace about its data: the batches, their samples, and where those lie in each tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_SAMPLES = 4096  # That are listed for one incident.
_MOST_LABELS = 1 << 22  # A reshape that spreads the samples over more positions than this is not followed.
Shape = tuple[int, ...]


class Sample(NamedTuple):
    """One example of a batch. The fields are the columns of the view `samples`; what is not known is None."""

    position: int | None
    dataset_index: int | None = None
    loss: float | None = None
    batch: int | None = None
    dataset: str | None = None  # The program's name for what `dataset_index` is an index of.
    fields: Mapping[str, str | int] | None = None  # Its short texts and ids.
    step: int | None = None  # Set only for a spike, which may have the samples of several steps.


@dataclass(eq=False, slots=True)
class Batch:
    """Examples that come into a step together."""

    size: int
    samples: Sequence[Sample] = ()  # One for each position, or none. Then come any whose position is not known.
    is_loaded: bool = False  # Whether a loader or a trainer made it, so that it is certain to be a batch.

    def sample_at(self, position: int) -> Sample:
        """Returns what is known of the example at a position."""
        return self.samples[position] if self.samples else Sample(position)


@dataclass(frozen=True, eq=False, slots=True)
class SampleAxis:
    """The axis of a tensor along which its samples lie, with a label for the sample at each index of that axis.

    A label repeats if the axis is merged with another, such as that of tokens or of attention heads. If the whole
    tensor belongs to one sample, `axis` is None and there is one label.
    """

    axis: int | None
    labels: NDArray[np.int64]

    @classmethod
    def along(cls, axis: int | None, labels: NDArray[Any]) -> "SampleAxis | None":
        """Returns the axis for these labels, or None if there are none."""
        if not labels.size:
            return None
        return cls(None, labels[:1]) if labels[0] == labels[-1] and (labels == labels[0]).all() else cls(axis, labels)

    @classmethod
    def of_labels(cls, labels: NDArray[Any]) -> "SampleAxis | None":
        """Finds the axis in an array with the label of each element. Returns None if they vary along several."""
        if not labels.size:
            return None
        labels = np.asarray(labels[tuple(slice(None) if stride else slice(1) for stride in labels.strides)])
        lines = [np.moveaxis(labels, axis, -1)[(0,) * (labels.ndim - 1)] for axis in range(labels.ndim)]
        axis = next((axis for axis, line in enumerate(lines) if (line != line[0]).any()), None)
        found = cls(axis, np.array(labels.flat[:1] if axis is None else lines[axis], np.int64))
        return found if (found.spread(labels.ndim) == labels).all() else None

    def spread(self, rank: int) -> NDArray[np.int64]:
        """Returns the labels in a shape that broadcasts to the tensor, which has `rank` axes."""
        return self.labels.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def other_axes(self, rank: int) -> tuple[int, ...]:
        """Returns the axes to reduce for one value per label, in a tensor with `rank` axes."""
        return tuple(axis for axis in range(rank) if axis != self.axis)

    def label_at(self, index: Sequence[int]) -> int:
        """Returns the label of one element."""
        return int(self.labels[0 if self.axis is None else index[self.axis]])

    def moved(self, axis: int) -> "SampleAxis":
        """Returns the same labels on another axis."""
        return self if axis == self.axis else SampleAxis(axis, self.labels)

    def reshaped(self, before: Shape, after: Shape) -> "SampleAxis | None":
        """Returns the axis after a reshape, or None if the samples then lie along several."""
        if self.axis is None:
            return self
        stride = math.prod(before[self.axis + 1 :])
        span = stride * before[self.axis]
        if not span or math.prod(before) != math.prod(after):
            return None
        for axis, length in enumerate(after):
            if (math.prod(after[axis + 1 :]), length) == (stride, before[self.axis]):
                return self.moved(axis)
        return self._regrouped(stride, span, after)

    def _regrouped(self, stride: int, span: int, after: Shape) -> "SampleAxis | None":
        """Follows a reshape that merges the axis with its neighbours, or splits it.

        In row-major order a label covers `stride` elements, and the labels start again after `span`.
        """
        strides = [math.prod(after[axis + 1 :]) for axis in range(len(after))]
        # The labels cannot vary along an axis that lies within one label, or that steps over all of them.
        lengths = [
            1 if stride % (size * length) == 0 or size % span == 0 else length
            for size, length in zip(strides, after, strict=True)
        ]
        if math.prod(lengths) > _MOST_LABELS:
            return None
        offsets = sum(grid * size for grid, size in zip(np.indices(lengths, sparse=True), strides, strict=True))
        return self.of_labels(self.labels[offsets % span // stride])

    def rows_of(self, values: NDArray[Any], label: int) -> NDArray[Any]:
        """Returns the elements of a tensor that belong to one sample."""
        if self.axis is None:
            return values
        (positions,) = np.nonzero(self.labels == label)
        return np.asarray(values.take(positions[0] if len(positions) == 1 else positions, self.axis))


class BatchPart(NamedTuple):
    """Says that a tensor holds samples of a batch. The labels of `axis` are their positions in the batch."""

    batch: Batch
    axis: SampleAxis

"""Follows the samples of a step's batches through its ops, to know which sample an element of a tensor belongs to."""

import bisect
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.trace.batches import Batch, BatchPart, Sample, SampleAxis
from dumpdb.recording.trace.ops import Output, Trace, TracedOp
from dumpdb.recording.trace.sample_rules import IGNORES_VALUES, JOINS, NoAxis, Placement, joined, rule_for

# Ops whose first matrix has the batch on a known axis. They show whether a model takes its batch second.
_ATTENTION = re.compile(r"_scaled_dot_product_\w+(?<!backward)|(badd)?bmm")
_RECURRENT = re.compile(r"mkldnn_rnn_layer|_cudnn_rnn|miopen_rnn")


@dataclass(eq=False, slots=True)
class _Source:
    """A batch, with the range of labels that stand for its samples."""

    batch: Batch
    first_label: int
    first_position: int = 0  # Not 0 for the share of a replica.
    # Where two sources meet, the one with the higher rank is taken to be the batch that both belong to.
    rank: tuple[int, int] = (0, 0)


class SampleFlow:
    """Knows the axis of samples of each tensor in a trace. A *label* is a number for one sample of the step."""

    def __init__(self, trace: Trace, batch_second: Collection[Output] = ()) -> None:
        """`batch_second` are the feeds that have their samples along their second axis."""
        self.placements: dict[Output, Placement] = {}  # Of the tensors that are computed from samples.
        self.misread: set[Output] = set()  # Feeds whose samples reach attention or an RNN on the axis of time.
        self._trace = trace
        self._sources: list[_Source] = []
        self._same = np.arange(0)  # For each label, an equal one whose source tells more, or itself.
        self._checked_feeds = 0  # A bit mask, like `TracedOp.feeds`.
        self._add_feeds(batch_second)
        for node in trace.nodes:
            if node.feeds and node.role != "feed" and node.context.phase != "update":
                self._follow(node)

    @classmethod
    def of(cls, trace: Trace) -> "SampleFlow":
        """Follows a trace's samples. Data is taken to have its batch first, unless the model shows that it has not."""
        flow = cls(trace)
        if not flow.misread:
            return flow
        shapes = {feed.shape[:2] for feed in flow.misread if len(set(feed.shape[:2])) > 1}
        second = cls(trace, flow.misread | {feed for feed, _ in trace.feeds if feed.shape[:2] in shapes})
        return flow if second.misread else second

    def axis_of(self, output: Output) -> SampleAxis | None:
        """Returns a tensor's axis of samples, on which equal samples have equal labels. None if it has none."""
        found = self.placements.get(output)
        return SampleAxis(found.axis, self._resolved(found.labels)) if isinstance(found, SampleAxis) else None

    def batch_of(self, label: int) -> Batch:
        return self._source_of(label).batch

    def labels_of(self, batch: Batch) -> range:
        """Returns the labels of a batch's samples. There are none if no tensor of the trace holds them."""
        first = next((source.first_label for source in self._sources if source.batch is batch), None)
        return range(0) if first is None else range(first, first + batch.size)

    def sample_of(self, label: int) -> Sample:
        """Returns what is known of the sample with a label."""
        source = self._source_of(label)
        position = label - source.first_label
        return source.batch.sample_at(position)._replace(position=source.first_position + position)

    def _source_of(self, label: int) -> _Source:
        return self._sources[bisect.bisect(self._sources, label, key=lambda source: source.first_label) - 1]

    def _resolved(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        while not np.array_equal(same := self._same[labels], labels):
            labels = same
        return labels

    def _add_source(self, batch: Batch, first_position: int) -> _Source:
        self._sources.append(_Source(batch, len(self._same), first_position))
        self._same = np.append(self._same, len(self._same) + np.arange(batch.size))
        return self._sources[-1]

    def _add_feeds(self, batch_second: Collection[Output]) -> None:
        known = self._trace.batches
        lengths = {len(part.axis.labels) for part in known.values() if part.batch.is_loaded}
        sources: dict[Batch, _Source] = {}
        for feed, _ in self._trace.feeds:
            if not (part := _part_of(feed, known.get(feed), feed in batch_second, lengths)):
                continue
            batch, axis = part
            if batch not in sources:
                offset = 0 if batch.samples else feed.node.attributes.get("first_sample", 0)
                sources[batch] = self._add_source(batch, offset)
            source = sources[batch]
            # Of two tensors that rows were taken from, the one with the larger rows is more likely the dataset.
            row_size = math.prod(feed.shape) // len(axis.labels)
            source.rank = max(source.rank, (2, 0) if batch.is_loaded else (1, row_size) if batch.samples else (0, 0))
            self.placements[feed] = SampleAxis(axis.axis, axis.labels + source.first_label)

    def _follow(self, node: TracedOp) -> None:
        inputs = {given: self.placements[given] for given in node.operands if given in self.placements}
        if not inputs or IGNORES_VALUES.fullmatch(node.op_type):
            return
        if node.feeds & ~self._checked_feeds and node.context.phase == "forward":
            self._check_batch_axis(node)
        for output in node.outputs:
            if output in self.placements:
                continue
            if JOINS.fullmatch(node.op_type):
                self._merge([axis for axis in inputs.values() if _lies_across_joint(axis, node)])
                placement = joined(output, self.placements)
            else:
                placement = self._merge([_through(given, found, output) for given, found in inputs.items()])
            self.placements[output] = self._found_again(output) if placement is NoAxis.LOST else placement

    def _check_batch_axis(self, node: TracedOp) -> None:
        """Notes the feeds of the first attention or RNN that they reach, if it has its batch on another axis."""
        tensors = [given for given in node.operands if given.shape]
        if _RECURRENT.fullmatch(node.op_type):
            given = tensors[0]
            expected = 0 if node.attributes.get("batch_first") and node.op_type != "mkldnn_rnn_layer" else 1
        elif _ATTENTION.fullmatch(node.op_type):
            given, other = tensors[-2:] if node.op_type.endswith("bmm") else tensors[:2]
            expected = 0
            if not other.node.feeds:  # A linear layer.
                return
        else:
            return
        found = self.placements.get(given)
        is_first = not given.node.feeds & self._checked_feeds
        if is_first and isinstance(found, SampleAxis) and found.axis not in (None, expected):
            self.misread.update(feed for feed, _ in self._trace.feeds_of(given.node))
        self._checked_feeds |= given.node.feeds

    def _merge(self, found: list[Placement | None]) -> Placement:
        """Decides where an output's samples lie, from where those of each input end up."""
        axes = [axis for axis in found if isinstance(axis, SampleAxis)]
        spread = [axis for axis in axes if axis.axis is not None]
        if not spread and (NoAxis.MIXED in found or NoAxis.LOST in found or not axes):
            return NoAxis.LOST if NoAxis.LOST in found else NoAxis.MIXED
        if len(axes) == 1:
            return axes[0]
        # A mask or a table of positions may look like a batch too. The real one is known, or else lies further out.
        best, *others = sorted(spread or axes, key=lambda axis: (not self._is_loaded(axis), axis.axis))
        for other in others:
            if other.axis == best.axis and other.labels is not best.labels and len(other.labels) == len(best.labels):
                if not (paired := self._pair(best, other)):
                    return NoAxis.MIXED
                best = paired
        return best

    def _is_loaded(self, axis: SampleAxis) -> bool:
        return self.batch_of(int(self._resolved(axis.labels[:1])[0])).is_loaded

    def _pair(self, one: SampleAxis, other: SampleAxis) -> SampleAxis | None:
        """Handles an op that pairs the rows of two tensors, such as outputs and targets. None if it mixes samples."""
        pair = [self._resolved(one.labels), self._resolved(other.labels)]
        if np.array_equal(pair[0], pair[1]):
            return one
        kept, merged = sorted(pair, key=lambda labels: self._source_of(labels[0]).rank, reverse=True)
        major, minor = self._source_of(kept[0]), self._source_of(merged[0])
        if major is minor or self._source_of(merged.min()) is not self._source_of(merged.max()):
            return None
        if major.rank == minor.rank and major.batch.samples:
            # Two datasets, or two rows of one: the position is clear, but neither row is the sample.
            positions = kept - major.first_label
            if not np.array_equal(positions, merged - minor.first_label):
                return None
            both = self._add_source(Batch(int(positions.max()) + 1, is_loaded=major.batch.is_loaded), 0)
            both.rank = (3, 0)
            return SampleAxis(one.axis, positions + both.first_label)
        same = self._same.copy()
        same[merged] = kept
        is_one_to_one = np.array_equal(same[merged], kept)
        is_acyclic = np.array_equal(same[kept], kept)  # Two samples of a batch must not stand for each other.
        if not is_acyclic:
            return None
        if is_one_to_one and major.rank < (3, 0):
            self._same = same
        return SampleAxis(one.axis, kept) if is_one_to_one or major.rank > minor.rank else None

    def _found_again(self, output: Output) -> Placement:
        """Takes the first axis of a tensor for that of the samples, if one batch of that length flows into it."""
        if output.node.context.phase != "forward" or not output.shape:
            return NoAxis.LOST if output.dtype is None or output.shape else NoAxis.MIXED
        axes = (self.axis_of(feed) for feed, _ in self._trace.feeds_of(output.node))
        fitting = [axis.labels for axis in axes if axis and len(axis.labels) == output.shape[0]]
        if fitting and all(np.array_equal(labels, fitting[0]) for labels in fitting):
            return SampleAxis.along(0, fitting[0]) or NoAxis.LOST
        return NoAxis.LOST


def _through(given: Output, placement: Placement, output: Output) -> Placement | None:
    """Returns where the samples of one input lie in an output."""
    if isinstance(placement, NoAxis) or placement.axis is None:
        return placement
    if output.dtype in (None, "object"):
        return NoAxis.LOST
    try:
        return rule_for(output.node.op_type)(given, placement, output)
    except (LookupError, ValueError, TypeError, ZeroDivisionError):  # A custom op may have the name of a known one.
        return NoAxis.LOST


def _lies_across_joint(placement: Placement, node: TracedOp) -> bool:
    """Whether a concatenation leaves an input's axis of samples as it is, so that it pairs the rows of its inputs."""
    if not isinstance(placement, SampleAxis) or placement.axis is None:
        return False
    part, whole = node.inputs[0][1].shape, node.outputs[0].shape
    return len(part) < len(whole) or whole[placement.axis : placement.axis + 1] == placement.labels.shape


def _part_of(feed: Output, known: BatchPart | None, is_second: bool, lengths: set[int]) -> BatchPart | None:
    """Returns which samples a feed holds, or None if it is no batch. `lengths` are those of the loaded batches."""
    if not feed.shape or 0 in feed.shape:
        return None
    is_second = is_second and len(feed.shape) > 1
    if known and known.batch.is_loaded:
        is_swapped = is_second and known.axis.axis == 0 and feed.shape[0] == feed.shape[1]
        return BatchPart(known.batch, known.axis.moved(1)) if is_swapped else known
    axes = [1] if is_second else [0, 1][: len(feed.shape)]
    axis = next((axis for axis in axes if not lengths or feed.shape[axis] in lengths), None)
    if known and known.axis.axis is not None and not is_second and not lengths:
        return known
    if axis is None:
        return None
    if known and (known.axis.axis == axis or (known.axis.axis is None and not is_second)):
        return known
    samples = SampleAxis.along(axis, np.arange(feed.shape[axis]))
    return BatchPart(Batch(feed.shape[axis]), samples) if samples else None

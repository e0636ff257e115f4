"""Works out which sample of the batch each bad value of a trace begins in, and what is unusual about that sample.

The results are attributes of the op, which docs/recording-format.md lists.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.trace.batches import MOST_SAMPLES, Batch, Sample
from dumpdb.recording.trace.ops import UNEXPECTED_OP_ERRORS, Output, Trace, TracedOp, makes_bad
from dumpdb.recording.trace.sample_flow import SampleFlow
from dumpdb.recording.trace.sample_losses import sample_losses

_OUTLIER_RATIO = 10  # How many times larger than all other samples an outlier is.
_LONE_OUTLIER_RATIO = 1000  # The same, if nothing else points to that sample.
_FEWEST_OTHERS = 3  # That it is compared with.
_MOST_DESCRIBED = 200  # Of the ops that make only -Inf, as masks do, those whose inputs are searched.


def note_samples(trace: Trace) -> list[Sample]:
    """Gives each op that makes a bad value, or that has a culprit, the attributes that name its sample.

    Returns the step's samples if the trace lists them, those of the batches with a bad value first.
    """
    faulty = [node for node in trace.nodes if node.culprit or makes_bad(node)]
    bad_outputs = {node: next((output for output in node.outputs if output.is_bad), None) for node in faulty}
    for node, bad in bad_outputs.items():
        if bad:
            node.attributes["first_bad_index"] = bad.first_bad_index
    try:
        return _find_samples(trace, bad_outputs) if faulty or trace.lists_samples else []
    except UNEXPECTED_OP_ERRORS:
        return []


def _find_samples(trace: Trace, faulty: Mapping[TracedOp, Output | None]) -> list[Sample]:
    finder = _SampleFinder(trace)
    described = 0
    for node, bad in faulty.items():
        if node.feeds and node.context.phase != "update":
            is_mask = bad is not None and bad.has_only_negative_infinity and not node.culprit
            described += is_mask
            finder.note(node, bad, describes=not is_mask or described <= _MOST_DESCRIBED)
    return list(itertools.islice(finder.samples(), MOST_SAMPLES)) if trace.lists_samples else []


class _SampleFinder:
    """Finds the samples of the ops of one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._flow = SampleFlow.of(trace)
        self._faulty_batches: list[Batch] = []
        self._magnitudes: dict[Output, NDArray[Any]] = {}

    def note(self, node: TracedOp, bad: Output | None, describes: bool) -> None:
        """Sets the attributes of one op. `bad` is its bad output, if it has one."""
        if "sample" in node.attributes:  # An op of the input pipeline, which works on one sample.
            return
        label, bad_labels = self._label_at_fault(node, bad)
        feeds = [feed for feed, _ in self._trace.feeds_of(node)] if describes else []
        if node.op_type != "input" and (outlier := self._outlier(feeds, label, bad_labels, bad)):
            label, node.attributes["outlier"] = outlier
        if label is None:
            if bad_labels:
                node.attributes["bad_samples"] = node.attributes["batch_size"] = len(bad_labels)
            return
        sample = self._flow.sample_of(label)
        self._faulty_batches.append(self._flow.batch_of(label))
        facts = {"sample": sample.position, "dataset_index": sample.dataset_index, "dataset": sample.dataset}
        facts |= {"sample_batch": sample.batch, "bad_samples": len(bad_labels) if len(bad_labels) > 1 else None}
        node.attributes |= {name: fact for name, fact in facts.items() if fact is not None}
        if node.op_type != "input":
            node.attributes |= self._blank_input(feeds, label)

    def samples(self) -> Iterator[Sample]:
        """Yields the samples of the batches that an adapter has described, or that have a loss."""
        flow = self._flow
        losses = sample_losses(self._trace, flow)
        known = [part.batch for part in self._trace.batches.values() if part.batch.is_loaded]
        # Other batches count only if no loader made any. The rows of tables, such as noise levels, would be among them.
        others = [] if known else [*self._faulty_batches[:1], *map(flow.batch_of, losses)]
        listed = dict.fromkeys([*known, *others])
        for batch in sorted(listed, key=lambda batch: batch not in self._faulty_batches):
            for label in flow.labels_of(batch):
                yield flow.sample_of(label)._replace(loss=losses.get(label))
            yield from batch.samples[batch.size :]

    def _label_at_fault(self, node: TracedOp, bad: Output | None) -> tuple[int | None, set[int]]:
        """Returns the first sample on which an op fails, or None if it fails on all, and all on which it does."""
        if node.culprit:
            given, index = node.culprit
            if (axis := self._flow.axis_of(given)) and len(index) == len(given.shape):
                return axis.label_at(index), set()
        if not (bad and (axis := self._flow.axis_of(bad))):
            return None, set()
        first = axis.label_at(bad.first_bad_index)
        if axis.axis is None:
            return first, {first}
        if bad.values is not None:
            flags = np.isnan(bad.values) if bad.has_nan else np.isinf(bad.values)
            labels = axis.labels[flags.any(axis.other_axes(len(bad.shape)))]
        else:
            count, nans, highs, lows = (int(number or 0) for number in bad.statistics[:4])
            labels = axis.labels if (nans or highs + lows) == count else np.array([first])
        bad_labels = set(labels.tolist())
        is_whole_batch = len(bad_labels) >= max(self._flow.batch_of(first).size, len(np.unique(axis.labels)))
        return None if is_whole_batch else first, bad_labels

    def _blank_input(self, feeds: list[Output], label: int) -> dict[str, Any]:
        """Looks for an input in which one sample is all zeros, all True or all -100, and others are not."""
        for feed, blank_rows in self._trace.feeds:
            axis = self._flow.axis_of(feed) if feed in feeds and "input_name" in feed.node.attributes else None
            if not axis or axis.axis is None or label not in axis.labels:
                continue
            found = {"blank_input": feed.node.attributes["input_name"]}
            if feed.values is None:
                if axis.axis == 0 and blank_rows.issuperset(np.flatnonzero(axis.labels == label).tolist()):
                    return found
                continue
            row = axis.rows_of(feed.values, label)
            value = row.flat[0]
            if row.size < 2 or (row != value).any() or (feed.values == value).all():
                continue
            if row.dtype.kind == "b" or (row.dtype.kind == "i" and value < 0):
                return found | {"blank_value": str(value)}
            if value == 0:
                return found
        return {}

    def _outlier(
        self, feeds: list[Output], label: int | None, bad_labels: set[int], bad: Output | None
    ) -> tuple[int, dict[str, Any]] | None:
        """Looks for an input in which a sample is far larger than the others, and returns that sample and the facts.

        The sample must be `label`. If that is None it may be any, but must stand out further unless the op overflows.
        """
        found: list[tuple[float, int, dict[str, Any]]] = []
        for feed in feeds:
            axis = self._flow.axis_of(feed)
            if not axis or axis.axis is None or feed.values is None or "float" not in str(feed.dtype):
                continue
            if feed not in self._magnitudes:
                values = np.nan_to_num(abs(feed.values.astype(np.float64)), nan=0, posinf=0)
                self._magnitudes[feed] = values.max(axis.other_axes(len(feed.shape)))
            magnitudes = self._magnitudes[feed]
            suspect = int(axis.labels[magnitudes.argmax()]) if label is None else label
            is_other = ~np.isin(axis.labels, [suspect, *(() if label is None else bad_labels)])
            if suspect not in axis.labels or len(np.unique(axis.labels[is_other])) < _FEWEST_OTHERS:
                continue
            own, others = float(magnitudes[axis.labels == suspect].max()), float(magnitudes[is_other].max())
            is_alone = label is None and not (bad and not bad.has_nan and not bad.has_only_negative_infinity)
            if others and own >= others * (_LONE_OUTLIER_RATIO if is_alone else _OUTLIER_RATIO):
                name = feed.node.attributes.get("input_name")
                found.append((own / others, suspect, {"input": name, "magnitude": own, "others": others}))
        return max(found, key=lambda outlier: outlier[0])[1:] if found else None
